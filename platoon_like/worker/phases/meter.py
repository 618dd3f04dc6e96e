"""What a worker in lockstep measures, so that the run can choose when its warm-up ends."""

import statistics
import time

from platoon_like.config import warmup
from platoon_like.config.warmup import Evidence
from platoon_like.ipc.notes import Note, pooled_evidence, summed_squares
from platoon_like.worker.adapters.model import Gradients, Model
from platoon_like.worker.connection import Connection
from platoon_like.worker.data.steps import Steps

AGREEMENT_STEPS = 10  # that it is a mean over
TENSORS = 256  # the largest, since a note has no room for all
EVERY_STEP_UNTIL = 200  # and after that ever more rarely
FEWEST_TIMED, TIMING_MEMORY = 15, 200  # steps


class Meter:
    """Unless the warm-up is "auto", it measures nothing."""

    def __init__(self, connection: Connection, steps: Steps, model: Model) -> None:
        self._slot, self._steps, self._config = connection.slot, steps, connection.config
        self._optimizers = optimizers = model.optimizers
        self._obstacle: str | None = "the script attaches no optimizer, whose rate could be raised"
        if optimizers and self._config.sync.measures_warmup:
            self._obstacle = optimizers.obstacle(connection.machines.size)
        self._measures = self._config.sync.measures_warmup and not self._obstacle
        self._timed, self._spent, self._passed = 0, 0.0, 0.0
        self._last: tuple[float, float] | None = None  # the time, and the seconds spent by then
        self.pooled: Evidence | None = None  # the whole run's, from the latest notes

    @property
    def may_leave(self) -> bool:
        return bool(self.pooled and warmup.decide(self.pooled, self._config.worth)[0])

    def evidence(self) -> Evidence | None:
        if not self._config.sync.measures_warmup:
            return None
        recent = self._optimizers.agreements if self._optimizers else []
        agreement = statistics.fmean(recent) if len(recent) == AGREEMENT_STEPS else None
        cost = self._spent / self._passed if self._timed >= FEWEST_TIMED and self._passed else None
        return Evidence(1, self._steps.current, agreement, cost, self._obstacle)

    def own_squares(self, gradients: Gradients | None) -> list[float]:
        """For its note, if the agreement is due. Noise that dominates will go on to."""
        if not (self._measures and gradients) or (self.pooled and self.pooled.noise_dominates):
            return []
        step = self.pooled.step + 1 if self.pooled else self._steps.current  # alike in all
        due = step % (1 + step // EVERY_STEP_UNTIL) == 0
        return [square for square, _ in gradients.squares(TENSORS)] if due else []

    def after_the_mean(self, gradients: Gradients | None, notes: list[Note]) -> None:
        self.pooled = pooled = pooled_evidence(notes)
        if not (pooled and gradients and self._optimizers and (sums := summed_squares(notes))):
            return
        if any(not note.gives or note.not_finite for note in notes):
            return
        tensors = zip(gradients.squares(TENSORS), sums, strict=True)
        if used := [(mean * pooled.workers / own, size) for (mean, size), own in tensors if own]:
            recent = [*self._optimizers.agreements, statistics.fmean(*zip(*used, strict=True))]
            self._optimizers.agreements = recent[-AGREEMENT_STEPS:]

    def time_a_step(self) -> None:
        if not self._measures:
            return
        now = time.monotonic(), self._slot.sync_seconds + self._slot.wait_seconds
        if last := self._last:
            self._timed, kept = self._timed + 1, 1 - 1 / TIMING_MEMORY
            self._passed = kept * self._passed + now[0] - last[0]
            self._spent = kept * self._spent + now[1] - last[1]
        self._last = now

    def skip_a_step(self) -> None:
        """One with a round in it, which may hold a validation or a checkpoint."""
        self._last = None
