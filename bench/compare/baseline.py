"""DDP at its best on a task, and what a loss above DDP's costs in examples."""

import math
import sys
from typing import NamedTuple

from crews import Crews
from msgspec.structs import replace
from trials import BIG_BATCH, Task, Trial

SHORTER, LONGER = 0.7, 1.4  # budgets far enough apart to outweigh a run's own noise


class Baseline(NamedTuple):
    """From the tuning seed."""

    trial: Trial
    slope: float  # how far the loss falls when the logarithm of the budget grows by 1

    def stretch(self, excess: float) -> float:
        """The examples, over DDP's, that a method needs if it ends that much above DDP.

        A schedule spans its budget, so a run cannot just be stopped when it reaches a loss.
        """
        return math.exp(excess / self.slope)


def tuned_ddp(crews: Crews, task: Task, workers: int) -> Baseline:
    """Rates are tried a factor of √2 apart, until the best has a worse one on each side."""

    def at(place: int) -> Trial:
        return Trial(task, BIG_BATCH, workers, float(f"{task.eta * 2 ** (place / 2):.2g}"))

    place = 0
    while step := min((0, -1, 1), key=lambda step: crews.run(at(place + step)).loss):
        place += step
    return ddp_at(crews, at(place))


def ddp_at(crews: Crews, trial: Trial) -> Baseline:
    """For a trial whose rate is known to be DDP's best."""
    shorter, longer = (crews.run(replace(trial, stretch=s)).loss for s in (SHORTER, LONGER))
    slope = (shorter - longer) / math.log(LONGER / SHORTER)
    if not 0 < slope < math.inf:
        sys.exit(f"DDP's loss does not fall with its budget: {shorter:.3f}, then {longer:.3f}")
    return Baseline(trial, slope)
