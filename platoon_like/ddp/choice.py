"""In how many bits gradients are sent. It follows from measured times alone, alike in all ranks.

The run first watches DDP. Only if fewer bits could save enough do the ways of sending take turns,
in a **trial**. A way changes nothing but the backward pass, so those are compared, and the rest of
a step counts alike for all. A step that grows, or an evaluation, then favours none.
"""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from platoon_like.ddp.timer import Timing

AS_DDP = 32  # bits, or whatever the gradients have
WATCHED_STEPS, MOST_STEPS = 8, 40  # that are timed of the chosen way, and of each way in a trial
BLOCK_STEPS, WARMING_STEPS = 5, 1  # of a turn. The first is left out: TCP is slow after idling.
SURE = 2.5  # standard errors
FIRST_REST, REST_AFTER_A_TRIAL, LONGEST_REST = 16, 500, 10_000  # steps; each is twice the last
MUCH = 0.25  # of a step, for waiting that is worth advice


class Trial(NamedTuple):
    """The outcome of a trial, for the fastest way that has fewer bits."""

    bits: int
    ddp_seconds: float  # for a step
    seconds: float
    error: float  # the standard error of the difference between those two
    steps: int  # of each way

    @property
    def saving(self) -> float:
        return 1 - self.seconds / self.ddp_seconds


class Waits(NamedTuple):
    """For which shares of a step the ranks wait: for the link, and for each other."""

    transfer: float = 0.0
    uneven: float = 0.0

    @classmethod
    def of(cls, timings: Sequence[Timing]) -> "Waits":
        whole, _, transfer, wait = map(sum, zip(*timings, strict=True))
        return cls(transfer / whole, (wait - transfer) / whole)


class Choice:
    """Send the steps of `plan` in its bits, and give their timings to `take`. Then, unless another
    round of a trial follows, send `rest` steps in `bits`.
    """

    def __init__(self, worth: float) -> None:
        """With a `worth` of 0, the fewest bits are taken, and time plays no part."""
        self._worth, self._last_rest = worth, 0
        self._rounds: list[tuple[int, Timing]] | None = None  # of the trial under way
        self.waits = Waits()  # under the chosen way
        self.bits, self.plan, self.rest = AS_DDP, [AS_DDP] * WATCHED_STEPS, 0
        self.trial: Trial | None = None  # the latest

    def take(self, timings: Sequence[Timing], ways: Sequence[int]) -> None:
        """`ways` are the fewer bits that the ranks may use."""
        self.rest = 0
        if self._rounds is not None:
            steps = enumerate(zip(self.plan, timings, strict=True))
            self._rounds += (step for at, step in steps if at % BLOCK_STEPS >= WARMING_STEPS)
            self._judge(self._rounds)
            return
        self.waits = Waits.of(timings)
        if ways and not self._worth:
            self.bits, self.plan = min(ways), [min(ways)] * WATCHED_STEPS
        elif ways and self.waits.transfer * (1 - min(ways) / AS_DDP) > self._worth:
            turns = [AS_DDP, *ways]  # there and back, which cancels a steady drift
            self.plan = [bits for bits in turns + turns[::-1] for _ in range(BLOCK_STEPS)]
            self._rounds = []
            return
        self._rest_for(FIRST_REST)

    def why_ddp(self) -> str | None:
        """Why the times keep the run with DDP, if they do."""
        if self.bits != AS_DDP:
            return None
        if not (trial := self.trial):
            return f"DDP's all-reduce costs {self.waits.transfer:.0%} of a step here"
        if trial.saving > self._worth:
            return f"in a trial, the times of {trial.bits} bits and of DDP varied too much to tell"
        return f"in a trial, {trial.bits} bits saved {max(trial.saving, 0):.0%} of a step"

    def speed_up(self) -> str | None:
        if self.bits == AS_DDP or not (trial := self.trial):
            return None
        before, after = map(milliseconds, trial[1:3])
        return (
            f"steps took {before} as DDP's, and {after} with {trial.bits} bits: "
            f"{trial.ddp_seconds / trial.seconds:.1f} times as fast, "
            f"from {trial.steps} steps of each"
        )

    def advice(self, rule: str, waits: Waits | None = None) -> str | None:
        """What would help, if the ranks wait much. `waits` replaces those that it has measured."""
        transfer, uneven = waits or self.waits
        if transfer > max(MUCH, uneven) and rule == "allreduce":
            return "the default rule, equal, would try sending a quarter of these bytes"
        if transfer > max(MUCH, uneven) and self.bits != AS_DDP and rule == "equal":
            return (
                f"ranks still wait for {transfer + uneven:.0%} of a step; --rule auto "
                "sends a sixth of the bytes of 8 bits, but trains a little differently"
            )
        if uneven > MUCH:
            return (
                f"ranks wait for the slowest one for {uneven:.0%} of a step; "
                "batches of like length and quicker loading would help"
            )
        return None

    def _judge(self, rounds: list[tuple[int, Timing]]) -> None:
        trials = (_compare(rounds, bits) for bits in set(self.plan) - {AS_DDP})
        trial = min(trials, key=lambda each: (each.seconds, each.bits))
        doubt = SURE * trial.error / trial.ddp_seconds
        if abs(trial.saving - self._worth) < doubt and trial.steps < MOST_STEPS:
            return
        self.trial, self.bits = (
            trial,
            trial.bits if trial.saving > max(self._worth, doubt) else AS_DDP,
        )
        self.waits = Waits.of([timing for bits, timing in rounds if bits == self.bits])
        self._rest_for(REST_AFTER_A_TRIAL)
        if self.bits == AS_DDP:
            self._rounds, self.plan = None, [AS_DDP] * WATCHED_STEPS
        else:
            self._rounds = []

    def _rest_for(self, least: int) -> None:
        self.rest = self._last_rest = min(max(2 * self._last_rest, least), LONGEST_REST)


def milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:,.{int(seconds < 0.1)}f} ms"


def _compare(rounds: list[tuple[int, Timing]], bits: int) -> Trial:
    others = statistics.fmean(timing.whole - timing.backward for _, timing in rounds)
    ddp, own = ([t.backward for way, t in rounds if way == each] for each in (AS_DDP, bits))
    error = math.sqrt((statistics.variance(ddp) + statistics.variance(own)) / len(own))
    return Trial(
        bits, others + statistics.fmean(ddp), others + statistics.fmean(own), error, len(own)
    )
