"""What a worker in lockstep measures, so that the run can choose when its warm-up ends."""

import math
import statistics
import time

from platoon_like.config import warmup
from platoon_like.config.warmup import AGREEMENT_STEPS, TENSORS, Evidence
from platoon_like.ipc.notes import LockstepNote, pooled_evidence, summed_squares
from platoon_like.worker.adapters.model import Gradients, Model
from platoon_like.worker.connection import Connection
from platoon_like.worker.data.steps import Steps

FEWEST_TIMED, TIMING_MEMORY = 15, 200  # steps


class Meter:
    """Measures the gradients' agreement and the cost of averaging, if the warm-up is "auto"."""

    def __init__(self, connection: Connection, steps: Steps, model: Model) -> None:
        self._steps, self._config = steps, connection.config
        self._optimizers = optimizers = model.optimizers
        self._reports = self._config.sync.measures_warmup
        self._obstacle: str | None = "the script attaches no PyTorch optimizer"
        if optimizers and self._reports:
            self._obstacle = optimizers.obstacle(connection.machines.size)
        self._measures = self._reports and not self._obstacle
        self._step = steps.current
        self._tensors: list[tuple[float, int]] = []  # each one's agreement and used elements
        self._timed, self._spent, self._elapsed = 0, 0.0, 0.0
        self._began: float | None = None  # when this step began, if it is timed
        self.averaging_seconds = 0.0  # in this step, including waiting and measuring
        self.pooled: Evidence | None = None  # all workers' evidence, from the latest notes

    @property
    def may_leave(self) -> bool:
        return bool(self.pooled and warmup.decide(self.pooled, self._config.worth)[0])

    def evidence(self) -> Evidence | None:
        if not self._reports:
            return None
        recent = self._optimizers.agreements if self._optimizers else []
        agreement = statistics.fmean(recent) if len(recent) == AGREEMENT_STEPS else None
        is_timed = self._timed >= FEWEST_TIMED and self._elapsed
        cost = self._spent / self._elapsed if is_timed else None
        return Evidence(1, self._steps.current, agreement, cost, self._obstacle)

    def own_squares(self, gradients: Gradients | None) -> list[float]:
        """The squared norms of this worker's largest gradients, if this step is measured."""
        if not (self._measures and gradients):
            return []
        due = self._step % warmup.rarity(self._step) == 0
        return gradients.squares(TENSORS) if due else []

    def after_the_mean(self, gradients: Gradients | None, notes: list[LockstepNote]) -> None:
        """Record how far the workers' gradients agreed, from the mean's norm and their own.

        Each tensor counts by its elements that have a gradient, which in an embedding are few.
        """
        if not self._reports:
            return
        self.pooled = pooled = pooled_evidence(notes)
        usable = all(note.gives and not note.not_finite for note in notes)
        if pooled and gradients and usable and (sums := summed_squares(notes)):
            tensors = zip(gradients.squares(TENSORS), sums, gradients.used(TENSORS), strict=True)
            self._tensors += [
                (mean * pooled.workers / own, used)
                for mean, own, used in tensors
                if used and 0 < own < math.inf
            ]

    def end_a_step(self) -> None:
        if not (self._measures and self._optimizers):
            return
        if tensors := self._tensors:
            recent = [*self._optimizers.agreements, statistics.fmean(*zip(*tensors, strict=True))]
            self._optimizers.agreements, self._tensors = recent[-AGREEMENT_STEPS:], []
        self._step = (self.pooled.step if self.pooled else self._step) + 1  # alike in all workers
        now = time.monotonic()
        if self._began is not None:
            self._timed, kept = self._timed + 1, 1 - 1 / TIMING_MEMORY
            self._elapsed = kept * self._elapsed + now - self._began
            self._spent = kept * self._spent + self.averaging_seconds
        self._began, self.averaging_seconds = now, 0.0

    def skip_a_step(self) -> None:
        """Leave this step untimed, since its round may hold a validation or a checkpoint."""
        self._began = None
