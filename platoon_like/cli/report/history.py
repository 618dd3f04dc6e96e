"""What a run's files say that it has done, whether it is live, has ended or has crashed."""

from dataclasses import dataclass, field
from typing import Self, TypeVar

from msgspec.structs import replace

from platoon_like.config.schema import Config
from platoon_like.errors import Error
from platoon_like.ipc.scores import Score
from platoon_like.run import best, events
from platoon_like.run.directory import RunDir
from platoon_like.run.events import Placement, Progress, Validation, WorkerLost
from platoon_like.run.summary import Summary

_Point = TypeVar("_Point", Progress, Validation)


@dataclass
class History:
    """One run's config, summary and events, as a report needs them.

    `incidents` are lost workers, resumes and changes of settings, each with its examples.
    """

    name: str
    config: Config
    summary: Summary
    best: Score | None
    progress: list[Progress] = field(default_factory=list)
    validations: list[Validation] = field(default_factory=list)
    lost_workers: list[WorkerLost] = field(default_factory=list)
    incidents: list[tuple[int, str]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    placement: Placement | None = None
    _vacant: dict[int, tuple[int, int]] = field(default_factory=dict)  # see `_lose`

    @classmethod
    def read(cls, run: RunDir, name: str) -> Self:
        """Read a run from its files alone, since its controller may be suspended or far away."""
        summary = _summary(run)
        try:
            config = run.read_config()
            # The summary of a live or crashed run may be older than its last validations.
            score = best.score(run.best, config.validation.metric) or summary.best
            history = cls(name, config, summary, score)
            for event in events.read(run.events):
                history._take(event)
        except (OSError, ValueError) as error:
            raise Error(f"cannot read the run in {run}: {error}") from None
        history._reconcile()
        return history

    @property
    def metric(self) -> str:
        return self.config.validation.metric

    @property
    def score(self) -> float | None:
        return self.best.metrics.get(self.metric) if self.best else None

    def name_of(self, rank: int) -> str:
        return "the validator" if rank == len(self.config.run.devices) else f"worker {rank}"

    def reached(self, target: float) -> Validation | None:
        """The first validation that was at least as good as `target`."""
        beats, metric = self.config.validation.beats, self.metric
        return next((v for v in self.validations if not beats(target, v.metrics.get(metric))), None)

    def _take(self, event: events.Event) -> None:
        match event:
            case Validation():
                _extend(self.validations, event)
            case Progress():
                _extend(self.progress, event)
            case Placement():
                self.placement = event
            case WorkerLost():
                self._lose(event)
            case events.Connected() if event.rank in self._vacant:
                loss, incident = self._vacant.pop(event.rank)
                self.lost_workers[loss] = replace(self.lost_workers[loss], restarted=True)
                self.incidents[incident] = self._incident(self.lost_workers[loss])
            case events.Start(resumed=True):
                self.incidents.append((event.examples, "the run was resumed"))
            case events.WarmedUp():
                self.incidents.append((event.examples, f"the warm-up ended: {event.sync}"))
            case events.Returned():
                who = "ranks" if self.summary.under_torchrun else "workers"
                text = f"the {who} became equal again: {event.reason}"
                self.incidents.append((event.examples, text))
            case events.Set():
                changes = " ".join(f"{key}={value}" for key, value in event.changes.items())
                self.incidents.append((event.examples, f"set {changes}"))
            case events.Warned() if event.text not in self.warnings:
                self.warnings.append(event.text)

    def _lose(self, loss: WorkerLost) -> None:
        """Record a lost worker, and note where, so that the record can be corrected.

        The event tells only of the launcher's restarts. A restart by hand or by a resume shows
        later, when a process connects in that rank.
        """
        self._vacant[loss.rank] = len(self.lost_workers), len(self.incidents)
        self.lost_workers.append(loss)
        self.incidents.append(self._incident(loss))

    def _incident(self, loss: WorkerLost) -> tuple[int, str]:
        fate = "restarted" if loss.restarted else "lost"
        return loss.examples, f"{self.name_of(loss.rank)} was {fate}: {loss.cause}"

    def _reconcile(self) -> None:
        """Bring the summary and the curves to the same point, whichever was written last."""
        summary = self.summary
        if self.progress and (last := self.progress[-1]).seconds > summary.seconds:
            self.summary = replace(
                summary, examples=last.examples, seconds=last.seconds, workers=last.workers
            )
        elif summary.examples:
            _extend(self.progress, Progress(summary.examples, summary.seconds, summary.workers))


def _summary(run: RunDir) -> Summary:
    summary, address = run.read_summary(), run.address()
    may_live = (address.live() or not address.local) if address else summary.state == "starting"
    return summary if may_live else run.outcome()


def _extend(points: list[_Point], point: _Point) -> None:
    """Append a point, and drop any that a resume from an earlier checkpoint has made void."""
    while points and (points[-1].examples > point.examples or points[-1].seconds >= point.seconds):
        points.pop()
    points.append(point)
