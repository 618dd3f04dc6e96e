"""What a worker in lockstep measures, so that the run can choose when its warm-up ends."""

import contextlib
import math
import statistics
import time
from collections.abc import Iterator

import numpy as np

from platoon_like.config import warmup
from platoon_like.config.settings import Settings
from platoon_like.config.warmup import TENSORS, Evidence
from platoon_like.ipc.notes import LockstepNote, pooled_evidence, summed_squares
from platoon_like.worker.adapters.model import Gradients
from platoon_like.worker.exchange.sample import Sample
from platoon_like.worker.phases.exchanger import Parts

FEWEST_TIMED, TIMING_MEMORY = 15, 200  # steps


class Meter:
    """Measures how the gradients differ and what averaging costs, if the warm-up is "auto"."""

    def __init__(self, parts: Parts) -> None:
        self._connection, self._replica = connection, replica = parts.connection, parts.replica
        self._steps, self._config = parts.epochs.steps, connection.config
        self._checkpointer = parts.checkpointer
        self._reports = self._config.sync.measures_warmup
        self._obstacle: str | None = "the script attaches no PyTorch optimizer"
        if (optimizers := replica.model.optimizers) and self._reports:
            self._obstacle = optimizers.obstacle(connection.machines.size)
        is_priced = self._config.sync.rule == "auto"
        self._method = optimizers.kind().method if optimizers and is_priced else None
        self._measures = self._reports and not self._obstacle
        self._step = self._steps.current
        self._tau: int | None = None
        self._tensors: list[tuple[float, int]] = []  # each one's agreement and used elements
        self._own: Sample | None = None  # of the gradients that are being averaged
        self._deviations: list[Sample] = []  # of this step's gradients from their means
        self._timed = 0
        self._began: float | None = None  # when this step began, if it is timed
        self._averaging = self._passing = 0.0  # seconds of this step; the first include the second
        self._sums = np.zeros(4)  # fading: of steps, and of their seconds, averaging and passing
        self.pooled: Evidence | None = None  # all workers' evidence, from the latest notes

    @property
    def may_leave(self) -> bool:
        return bool(self.pooled and warmup.decide(self.pooled, self._config.worth)[0])

    def expect(self, settings: Settings) -> None:
        """Note the period after the switch, unless the run will choose it."""
        self._tau = None if settings.auto_tau else settings.tau

    def evidence(self) -> Evidence | None:
        if not self._reports:
            return None
        recent = self._checkpointer.recent_gradients
        steps, seconds, averaging, passing = self._sums.tolist()
        is_timed = self._timed >= FEWEST_TIMED and seconds
        return Evidence(
            workers=1,
            step=self._steps.current,
            agreement=recent.agreement,
            cost=averaging / seconds if is_timed else None,
            obstacle=self._obstacle,
            persistence=recent.persistence,
            was_unlike=recent.was_unlike,
            exchange=passing / 2 / seconds if is_timed else 0.0,  # one pass, where a mean takes two
            tau=self._tau,
            step_seconds=seconds / steps if is_timed else 0.0,
            apart_seconds=self._connection.block.apart_seconds,
            method=self._method,
        )

    @contextlib.contextmanager
    def averaging(self) -> Iterator[None]:
        """Time the averaging of gradients, with its waiting."""
        slot = self._connection.slot
        start, passes = time.monotonic(), slot.sync_seconds
        yield
        self._averaging += time.monotonic() - start
        self._passing += slot.sync_seconds - passes

    def before_the_mean(self, gradients: Gradients | None) -> list[float]:
        """Return the squared norms of this worker's largest gradients, if this step is measured."""
        if not (self._measures and gradients) or self._step % warmup.rarity(self._step):
            return []
        with self._untimed():
            self._own = self._replica.sample(gradients)
            return gradients.squares(TENSORS)

    def after_the_mean(self, gradients: Gradients | None, notes: list[LockstepNote]) -> None:
        """Record how far the workers' gradients agreed, and how this one's differed from the mean.

        Each tensor counts by its elements that have a gradient, which in an embedding are few.
        """
        if not self._reports:
            return
        self.pooled = pooled = pooled_evidence(notes)
        if pooled and pooled.persistence is not None:
            unlike = warmup.unlike_data(pooled.persistence, pooled.was_unlike)
            self._checkpointer.recent_gradients.was_unlike = bool(unlike)
        sample, self._own = self._own, None
        usable = all(note.gives and not note.not_finite for note in notes)
        if pooled and gradients and usable and (sums := summed_squares(notes)):
            with self._untimed():
                means, counts = gradients.squares(TENSORS), gradients.used(TENSORS)
                if sample is not None:
                    self._deviations.append(sample - self._replica.sample(gradients))
            self._tensors += [
                (mean * pooled.workers / own, used)
                for mean, own, used in zip(means, sums, counts, strict=True)
                if used and 0 < own < math.inf
            ]

    def end_a_step(self) -> None:
        if not self._measures:
            return
        if self._tensors and self._deviations:
            agreement = statistics.fmean(*zip(*self._tensors, strict=True))
            self._checkpointer.recent_gradients.add(agreement, np.sum(self._deviations, axis=0))
        self._tensors, self._deviations = [], []
        self._step = (self.pooled.step if self.pooled else self._step) + 1  # alike in all workers
        now = time.monotonic()
        if self._began is not None:
            self._timed += 1
            self._sums *= 1 - 1 / TIMING_MEMORY
            self._sums += 1, now - self._began, self._averaging, self._passing
        self._began, self._averaging, self._passing = now, 0.0, 0.0

    def skip_a_step(self) -> None:
        """Leave this step untimed, since its round may hold a validation or a checkpoint."""
        self._began = None

    @contextlib.contextmanager
    def _untimed(self) -> Iterator[None]:
        """Take measuring out of the step and its averaging, since a long lockstep has little."""
        start = time.monotonic()
        yield
        self._averaging -= (seconds := time.monotonic() - start)
        if self._began is not None:
            self._began += seconds
