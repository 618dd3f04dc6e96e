"""Whether lateness pays. That follows from measured times alone, alike in all ranks.

Late and punctual steps take turns. Lateness moves a wait from one rank to another, so the passes
are compared, from the first forward pass to the end of the step. They are timed in the rank that
spent least on them, and the rest of a step counts alike for both ways. An evaluation or a cold
cache then favours neither.
"""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from platoon_like.ddp.choice import SURE, milliseconds
from platoon_like.ddp.timer import Step

TURNS = (True, False, False, True)  # whether each is late; there and back, which cancels a drift
TURN_STEPS, UNTIMED_STEPS = 8, 2  # the first steps of a turn begin or end the lateness
MOST_STEPS = 72  # that are timed of each way
EXAMPLES = 1.03  # that a late run needs, over DDP's. docs/comparison.md has the measurements.


class LateTrial(NamedTuple):
    on_time_seconds: float  # for a step
    late_seconds: float
    error: float  # the standard error of the difference between those two
    steps: int  # of each way

    @property
    def saving(self) -> float:
        """The share of the time to a loss, so with the added examples."""
        return 1 - EXAMPLES * self.late_seconds / self.on_time_seconds

    @property
    def doubt(self) -> float:
        return SURE * self.error / self.on_time_seconds

    def __str__(self) -> str:
        on_time, late = map(milliseconds, self[:2])
        return (
            f"steps took {on_time} on time, and {late} late: {1 / (1 - self.saving):.1f} times as "
            f"fast with that cost, from {self.steps} steps of each"
        )


def could_pay(wait: float, worth: float) -> bool:
    """Whether lateness would pay, if it saved all of the share `wait` of a step."""
    return 1 - EXAMPLES * (1 - wait) > worth


class LateChoice:
    """One trial. Give `take` the steps of each round of `TURNS`, until it has an outcome."""

    def __init__(self, worth: float) -> None:
        self._worth = worth
        self._timed: dict[bool, list[Step]] = {False: [], True: []}

    def take(self, each_rank: Sequence[Sequence[Step]]) -> LateTrial | None:
        steps = min(each_rank, key=lambda own: sum(step.passes for step in own))
        for at, step in enumerate(steps):
            if at % TURN_STEPS >= UNTIMED_STEPS:
                self._timed[TURNS[at // TURN_STEPS]].append(step)
        trial = _compare(self._timed[False], self._timed[True])
        is_clear = abs(trial.saving - self._worth) >= trial.doubt
        return trial if is_clear or trial.steps >= MOST_STEPS else None

    def why_on_time(self, trial: LateTrial) -> str | None:
        if trial.saving <= self._worth:
            saving = max(trial.saving, 0)
            return f"in a trial, lateness saved {saving:.0%} of the time, counting its examples"
        if trial.saving <= trial.doubt:
            return "in a trial, the times varied too much to tell whether lateness pays"
        return None


def _compare(on_time: list[Step], late: list[Step]) -> LateTrial:
    """What lateness adds outside the passes, as by its checks, shows in the shortest rest."""
    passes = [[step.passes for step in way] for way in (on_time, late)]
    rests = [[step.whole - step.passes for step in way] for way in (on_time, late)]
    rest, added = statistics.fmean(rests[0] + rests[1]), max(min(rests[1]) - min(rests[0]), 0)
    error = math.sqrt(sum(map(statistics.variance, passes)) / len(late))
    before, after = (rest + statistics.fmean(way) for way in passes)
    return LateTrial(before, after + added, error, len(late))
