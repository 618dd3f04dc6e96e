"""Each method's best settings and its budget, all from the tuning seed."""

import functools
from collections.abc import Callable

from baseline import Baseline
from crews import Crews
from msgspec.structs import replace
from trials import POST_LOCAL, POWER_SGD, Trial

LARGEST = 64  # period or rank
EARLIEST = 2  # the step at which PowerSGD can begin


def warmup_steps(crews: Crews, auto: Trial) -> int:
    """Until noise dominates, even if leaving lockstep then would not pay us."""
    return crews.run(replace(auto, settings=(("sync.worth", 0),))).lockstep_steps


def post_local(crews: Crews, baseline: Baseline, ddp: Trial, warmup: int, tau: int = 4) -> Trial:
    """With or without `auto`'s rate factor, and then at its best period."""
    first = replace(ddp, method=POST_LOCAL, local_from=warmup, tau=tau)
    cost = functools.partial(_seconds_needed, crews, baseline)
    return _best(min(first, replace(first, with_rate_factor=True), key=cost), "tau", cost)


def power_sgd(crews: Crews, baseline: Baseline, ddp: Trial, warmup: int) -> Trial:
    """With or without `auto`'s warm-up, and then at its best rank."""
    first = replace(ddp, method=POWER_SGD, local_from=warmup, rank=8)
    cost = functools.partial(_seconds_needed, crews, baseline)
    return _best(min(first, replace(first, local_from=EARLIEST), key=cost), "rank", cost)


def fitted(crews: Crews, baseline: Baseline, trial: Trial, pause: float = 0.0) -> Trial:
    """On the budget that gives DDP's loss, and on no less than DDP's."""
    stretch = baseline.stretch(crews.run(trial, pause).loss - crews.run(baseline.trial).loss)
    return replace(trial, stretch=max(round(stretch, 2), 1.0))


def _seconds_needed(crews: Crews, baseline: Baseline, trial: Trial) -> float:
    outcome = crews.run(trial)
    return outcome.seconds * baseline.stretch(outcome.loss - crews.run(baseline.trial).loss)


def _best(best: Trial, setting: str, cost: Callable[[Trial], float]) -> Trial:
    """The setting is halved and doubled, until neither is better."""
    while True:
        value = getattr(best, setting)
        near = [replace(best, **{setting: v}) for v in (value // 2, 2 * value) if 1 <= v <= LARGEST]
        if (better := min(best, *near, key=cost)) == best:
            return best
        best = better
