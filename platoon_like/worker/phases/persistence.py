"""Whether a worker that trains apart has data of its own kind.

Such a worker steps the same way again and again, and each exchange takes it back. So its own moves
are correlated, even when they are far apart and the direction in which it has really travelled
is left out. Noise has no such correlation.
"""

import statistics
import time
from collections import deque

import numpy as np

from platoon_like.config.schema import NEVER
from platoon_like.config.warmup import rarity
from platoon_like.worker.connection import Connection
from platoon_like.worker.exchange.replica import Replica
from platoon_like.worker.exchange.sample import Sample

# Between two measured moves lie at least this many steps,
STEPS, SECONDS = 32, 0.05  # and this long, so that measuring takes no noticeable time
FADED = 3  # so do this many lifetimes of the momentum, which would otherwise look persistent
MOVES = 8  # the persistence is a mean over this many


def correlation(one: Sample, other: Sample, apart_from: Sample | None = None) -> float | None:
    """The cosine of two samples, less the part that lies along `apart_from`.

    It is None if a sample is all zeros or is not finite.
    """
    with np.errstate(all="ignore"):
        product = one @ other
        if apart_from is not None and (square := apart_from @ apart_from):
            product -= (one @ apart_from) * (other @ apart_from) / square
        cosine = product / np.sqrt((one @ one) * (other @ other))
    return float(cosine) if np.isfinite(cosine) else None


class OwnMoves:
    """Now and then, measures the worker's move from one exchange to the next."""

    def __init__(self, connection: Connection, replica: Replica) -> None:
        self._slot, self._replica = connection.slot, replica
        self._first_step, self._measured_at, self._count = self._slot.steps, 0.0, 0
        self._due = self._first_step + STEPS if connection.machines.size > 1 else NEVER
        self._start: Sample | None = None  # of the move that is being measured
        self._latest: tuple[Sample, Sample] | None = None  # a move's start, and the move
        self._correlations = deque[float](maxlen=MOVES)

    def after_exchange(self) -> None:
        if self._slot.steps >= self._due and time.monotonic() >= self._measured_at + SECONDS:
            self._start = self._replica.sample()

    def before_exchange(self) -> None:
        if (start := self._start) is None:
            return
        with np.errstate(all="ignore"):  # the exchange is about to refuse weights that diverged
            move = self._replica.sample() - start
        if self._latest:
            self._note(correlation(move, self._latest[1], apart_from=start - self._latest[0]))
        self._start, self._latest, self._measured_at = None, (start, move), time.monotonic()
        # Odd and even gaps take turns, or weights that swing at every step would look persistent.
        steps, self._count = self._slot.steps, self._count + 1
        self._due = steps + self._gap(steps - self._first_step) + self._count % 2

    def _gap(self, steps: int) -> int:
        optimizers = self._replica.model.optimizers
        momentum = optimizers.momentum() if optimizers else 0.0
        return max(STEPS * rarity(steps), round(FADED / (1 - momentum)))

    def _note(self, latest: float | None) -> None:
        if latest is not None:
            self._correlations.append(latest)
        if len(self._correlations) == MOVES:
            self._slot.persistence = statistics.fmean(self._correlations)
