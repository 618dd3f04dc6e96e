"""What it takes to reach DDP's final loss, on DDP's own settings.

A schedule spans its budget, so a run cannot just be stopped when it gets there. Each method is run
on several budgets instead, and the one that would give DDP's loss is interpolated.
"""

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from crews import Crews
from msgspec.structs import replace
from race import SEARCH_SEED, best_eta, half_speed
from trials import BIG_BATCH, DDP, GPT, ONE_SEAT, PERIODIC, TASKS, Outcome, Task, Trial

SEEDS = (1, 2, 3)
LONGER, SHORTER = (1.15, 1.5, 2.0), (0.85, 0.7, 0.5)
RACERS = (DDP, PERIODIC, "easgd", "allreduce", "auto")
FINAL_ONLY = 10**6  # rounds between snapshots


class Case(NamedTuple):
    name: str
    task: Task
    workers: Sequence[int]
    rate: float = 1.0  # of the best for DDP
    in_full: bool = False  # also try the default rule, and shorter budgets if auto is ahead


class Parity(NamedTuple):
    eta: float
    theirs: float  # DDP's final loss
    default: float | None  # that of easgd on the same budget
    ours: float
    stretch: float | None  # the examples that auto needs, over DDP's; None if no more than those


_GPT = replace(GPT, rounds=FINAL_ONLY)
_FASHION = replace(TASKS["Fashion-MNIST"], metric="loss", sign=1, target=0, rounds=FINAL_ONLY)
CASES = [
    Case("GPT", _GPT, (2, 4, 8), in_full=True),
    Case("GPT, β₂ = 0.999", replace(_GPT, user=(("beta2", 0.999),)), (2, 4, 8)),
    Case("GPT, a third of the rate", _GPT, (2, 4, 8), 1 / 3),
    Case("Fashion-MNIST", replace(_FASHION, steps=350, epochs=9, eta=0.06), (8,), in_full=True),
]


SWITCH_CASES = [
    Case("GPT", _GPT, (2, 4, 8)),
    Case("GPT, Muon", replace(_GPT, user=(("optimizer", "Muon"),), eta=0.008), (4,)),
    Case("GPT, Adafactor", replace(_GPT, user=(("optimizer", "Adafactor"),), eta=0.03), (4,)),
]


def final_loss(outcomes: Iterable[Outcome]) -> float:
    return statistics.mean(outcome.final_badness for outcome in outcomes)


def parity(crews: Crews, case: Case, workers: int) -> Parity:
    """One process with the whole batch stands in for DDP, whose arithmetic it has."""
    eta = ddps_best_eta(crews, _GPT if case.task.script == GPT.script else case.task, workers)
    trial = Trial(case.task, BIG_BATCH, workers, float(f"{eta * case.rate:.3g}"), 0)
    theirs, auto = mean_loss(crews, trial), replace(trial, method="auto")
    default = mean_loss(crews, replace(trial, method="easgd")) if case.in_full else None
    ours = mean_loss(crews, auto)
    stretch = needed_stretch(crews, auto, theirs) if case.in_full or ours > theirs else None
    return Parity(trial.eta, theirs, default, ours, stretch)


def chosen_switch(crews: Crews, case: Case, workers: int) -> tuple[Parity, list[float]]:
    """With the warm-up that the run chooses, and that warm-up's share of the steps by seed."""
    ddp = Trial(case.task, BIG_BATCH, workers, ddps_best_eta(crews, case.task, workers), 0)
    theirs, auto = mean_loss(crews, ddp), replace(ddp, method="auto", warmup="auto")
    outcomes, steps = [crews.run(replace(auto, seed=seed)) for seed in SEEDS], case.task.steps or 1
    ours = final_loss(outcomes)
    stretch = needed_stretch(crews, auto, theirs) if ours > theirs else None
    shares = [(outcome.switched_at or steps) / steps for outcome in outcomes]
    return Parity(ddp.eta, theirs, None, ours, stretch), shares


def race(crews: Crews, workers: int, seeds: int) -> dict[tuple[str, bool], list[Outcome]]:
    """Each method's runs on the budget that it needs, or on the longest, with a slow worker too."""
    ddp = Trial(_GPT, DDP, workers, ddps_best_eta(crews, _GPT, workers), 0)
    pause = half_speed([crews.run(replace(ddp, method=ONE_SEAT, workers=1, seed=s)) for s in SEEDS])
    target, entries = mean_loss(crews, ddp), []
    for slow in (False, True):
        for method in RACERS:
            trial = replace(ddp, method=method, slow=slow and method in ("easgd", "auto"))
            exact = method in (DDP, "allreduce")
            stretch = 1 if exact else min(needed_stretch(crews, trial, target, pause), LONGER[-1])
            entries.append(
                replace(trial, task=GPT, slow=slow, stretch=math.ceil(stretch * 100) / 100)
            )
    results: dict[tuple[str, bool], list[Outcome]] = {}
    for seed in range(1, seeds + 1):  # the methods take turns, so that noise hits them alike
        for trial in entries:
            outcome = crews.run(replace(trial, seed=seed), pause)
            results.setdefault((trial.method, trial.slow), []).append(outcome)
    return results


def ddps_best_eta(crews: Crews, task: Task, workers: int) -> float:
    def run(eta: float) -> Outcome:
        return crews.run(Trial(task, BIG_BATCH, workers, eta, SEARCH_SEED))

    return best_eta(run, task).trial.eta


def mean_loss(crews: Crews, trial: Trial, pause: float = 0.0) -> float:
    return final_loss(crews.run(replace(trial, seed=seed), pause) for seed in SEEDS)


def needed_stretch(crews: Crews, trial: Trial, target: float, pause: float = 0.0) -> float:
    before, gap = 1.0, mean_loss(crews, trial, pause) - target
    for stretch in LONGER if gap > 0 else SHORTER:
        then = mean_loss(crews, replace(trial, stretch=stretch), pause) - target
        if (then > 0) != (gap > 0):
            return before + (stretch - before) * gap / (gap - then)
        before, gap = stretch, then
    return math.inf if gap > 0 else before
