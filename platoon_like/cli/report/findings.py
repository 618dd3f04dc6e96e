"""What a run's figures show, in words: each finding names its figure and what to try."""

from collections.abc import Iterator
from statistics import fmean, median

from platoon_like.cli.report.history import History
from platoon_like.run.summary import WorkerSummary
from platoon_like.text import number

COSTLY_SYNC = 0.1  # of the workers' time
COSTLY_VALIDATION = 0.2  # of the workers' time
SLOW = 0.75  # a worker is slow below this share of the others' steps a second
DRIFT = 2  # workers drift if their distance grows by this factor after the run's second quarter
FEWEST_STEPS = 20  # before speeds mean anything
FEWEST_DISTANCES = 3  # that a quarter of the run must have, for a drift to be judged


def findings(run: History) -> list[str]:
    workers = run.summary.workers
    return [
        *_ending(run),
        *(run.summary.verdict or ()),
        *_lockstep(run),
        *_losses(run),
        *_overheads(run),
        *_slow_workers(workers),
        *_drift(run),
        *run.warnings,  # a run across sockets among them
    ]


def _ending(run: History) -> Iterator[str]:
    if run.summary.state in ("failed", "interrupted"):
        verb = "failed" if run.summary.state == "failed" else "was interrupted"
        yield f"the run {verb} after {run.summary.examples:,} examples: {run.summary.reason}"


def _lockstep(run: History) -> Iterator[str]:
    if run.summary.sync.staying and not run.summary.under_torchrun:
        yield f"the run stays in lockstep, because {run.summary.sync.staying}"


def _losses(run: History) -> Iterator[str]:
    for rank in sorted({loss.rank for loss in run.lost_workers}):
        losses = [loss for loss in run.lost_workers if loss.rank == rank]
        times = "once" if len(losses) == 1 else f"{len(losses)} times"
        fate = "was restarted" if losses[-1].restarted else "did not come back"
        yield f"{run.name_of(rank)} died {times} and {fate}: {losses[-1].cause}"


def _overheads(run: History) -> Iterator[str]:
    workers = [] if run.summary.under_torchrun else run.summary.workers  # whose verdict has advice
    sync = run.summary.sync
    if not (total := sum(worker.seconds for worker in workers)):
        return
    syncing = sum(worker.sync_seconds for worker in workers) / total
    waiting = sum(worker.wait_seconds for worker in workers) / total
    validating = sum(worker.validation_seconds for worker in workers) / total
    if syncing + waiting > COSTLY_SYNC:
        has_period = not (sync.warming_up or sync.auto_tau or sync.rule == "allreduce")
        remedy = "; a larger tau makes it rarer, but needs more examples" * has_period
        yield (
            f"{syncing + waiting:.0%} of the workers' time is lost to syncing "
            f"({syncing:.0%} in exchanges, {waiting:.0%} waiting){remedy}"
        )
    if validating > COSTLY_VALIDATION:
        yield (
            f"{validating:.0%} of the workers' time goes to validation; "
            "raise validation.every, or set validation.device"
        )


def _slow_workers(workers: list[WorkerSummary]) -> Iterator[str]:
    """Find workers that are slower than the rest. Time spent validating or waiting is left out."""
    if max((worker.steps for worker in workers), default=0) < FEWEST_STEPS:
        return
    speeds = [(w, w.steps / w.train_seconds) for w in workers if w.train_seconds]
    for worker, speed in speeds:
        others = [its_speed for other, its_speed in speeds if other is not worker]
        if others and speed < SLOW * median(others):
            yield (
                f"worker {worker.rank} is slow: {number(speed)} steps a second, against the "
                f"others' {number(median(others))}; see what else uses {worker.device}, "
                "and how its data is loaded"
            )


def _drift(run: History) -> Iterator[str]:
    """Find whether the workers' distance from the center has grown over the run.

    The first quarter is left out: workers start on the center, so distances must rise then.
    """
    quarters: list[list[float]] = [[], [], [], []]
    for point in run.progress:
        alive = (worker for worker in point.workers if not worker.dead)
        if distances := [w.distance for w in alive if w.distance is not None]:
            quarter = min(3, 4 * point.examples // max(run.summary.examples, 1))
            quarters[quarter].append(fmean(distances))
    if min(len(quarters[1]), len(quarters[3])) < FEWEST_DISTANCES:
        return
    early, late = median(quarters[1]), median(quarters[3])
    if late > DRIFT * early:
        remedy = "lower tau or eta" + (", or raise beta" if run.summary.sync.beta else "")
        yield (
            f"the workers are drifting apart: their distance from the center grew from "
            f"{number(early)} in the run's second quarter to {number(late)} in its last; {remedy}"
        )
