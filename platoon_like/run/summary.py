"""The summary of a run, which `status` shows and summary.json keeps."""

import statistics
from typing import Literal

import msgspec

from platoon_like.config import warmup
from platoon_like.config.settings import Settings
from platoon_like.ipc.scores import Metrics, Score

State = Literal["starting", "running", "finished", "interrupted", "failed"]
Absence = Literal["dead", "restarting", "left"]


class WorkerSummary(msgspec.Struct, frozen=True, omit_defaults=True):
    """One rank's figures. The counts and times include the rank's earlier processes."""

    rank: int
    pid: int
    device: str
    steps: int
    syncs: int
    restarts: int
    train_seconds: float
    sync_seconds: float
    wait_seconds: float
    validation_seconds: float
    distance: float | None  # of its weights from the center, just before a recent exchange
    staleness: int  # how many exchanges the other workers made between its latest two
    metrics: Metrics
    absent: Absence | None = None  # why no process is at work in this rank
    persistence: float | None = None  # of its own moves when apart: 0 for noise, and at most 1
    steps_irregularly: bool = False  # its optimizers sit out steps, or have gained groups

    @property
    def dead(self) -> bool:
        """Whether the worker has died and nothing has taken its place, so its metrics are old."""
        return self.absent == "dead"

    @property
    def seconds(self) -> float:
        return self.train_seconds + self.sync_seconds + self.wait_seconds + self.validation_seconds

    @property
    def shares(self) -> dict[str, float]:
        total = self.seconds or 1
        return {
            "training": self.train_seconds / total,
            "syncing": self.sync_seconds / total,
            "waiting": self.wait_seconds / total,
            "validating": self.validation_seconds / total,
        }


class StepSeconds(msgspec.Struct, frozen=True):
    """How long a step takes as DDP's, and in the way that replaced that."""

    ddp: float | None = None
    switched: float | None = None


class Summary(msgspec.Struct, frozen=True, kw_only=True):
    format: int = 1
    state: State = "starting"
    reason: str | None = None
    examples: int = 0
    seconds: float = 0.0
    progress: float | None = None  # the share of the budget used, if there is one
    sync: Settings
    center: str | None = None
    best: Score | None = None
    last: Score | None = None
    workers: list[WorkerSummary] = []
    step_seconds: StepSeconds | msgspec.UnsetType = msgspec.UNSET
    verdict: list[str] | msgspec.UnsetType = msgspec.UNSET  # what the ranks of a DDP script found

    @property
    def under_torchrun(self) -> bool:
        return self.step_seconds is not msgspec.UNSET

    @property
    def unlike_data(self) -> str | None:
        """Say that the workers have unlike data, if they have and if they train apart."""
        measured = [worker.persistence for worker in self.workers if worker.persistence]
        if self.sync.warming_up or not measured:
            return None
        finding = warmup.unlike_data(statistics.fmean(measured))
        return finding and f"{finding}; mix the data across the workers, or use --rule allreduce"

    @property
    def ended(self) -> bool:
        return self.state not in ("starting", "running")
