"""Whether ranks may compute at weights of their own, from the notes of their reviews."""

import math
import statistics
from collections import deque
from collections.abc import Sequence

import msgspec

from platoon_like.config import price, warmup
from platoon_like.config.warmup import AGREEMENT_STEPS, Evidence
from platoon_like.ddp.equal import TOO_SOON
from platoon_like.ddp.timer import Step, least_wait

WINDOW = 10  # steps, that one review measures


class ReviewNote(msgspec.Struct, array_like=True):
    """What a rank brings to a review."""

    obstacle: str | None
    agreement: float
    persistence: float
    steps: list[Step]


class Readiness:
    """With a `worth` of 0, time plays no part."""

    def __init__(self, ranks: int, worth: float) -> None:
        self._ranks, self._worth = ranks, worth
        self._windows = deque[tuple[float, ...]](maxlen=AGREEMENT_STEPS // WINDOW)
        self._is_unlike = False

    def decide(self, notes: Sequence[ReviewNote]) -> tuple[bool, str]:
        """Whether noise dominates and leaving DDP pays, and why or why not."""
        agreement = statistics.fmean(note.agreement for note in notes)
        if math.isfinite(agreement):
            persistence = statistics.fmean(note.persistence for note in notes)
            self._windows.append((agreement, persistence, least_wait([n.steps for n in notes])))
        if len(self._windows) != self._windows.maxlen:
            return False, TOO_SOON
        agreement, persistence, cost = map(statistics.fmean, zip(*self._windows, strict=True))
        self._is_unlike = bool(warmup.unlike_data(persistence, self._is_unlike))
        measured = agreement, cost, None, persistence, self._is_unlike
        evidence = Evidence(self._ranks, 0, *measured, method=price.Method.RANKS)
        return warmup.decide(evidence, self._worth)
