"""`sync.overlap = "auto"`: whether blocking exchanges take long enough to be worth hiding."""

import itertools
import statistics

EXCHANGES = 8  # each verdict is on the median of this many, so that one stall decides nothing
LEAST_SHARE = 0.02  # of a worker's time
# Guarding a tensor takes up to 6 µs of each exchange, and overlap may hide only a third of one.
LEAST_SECONDS_A_TENSOR = 20e-6


def overlap_pays(exchange_seconds: float, period_seconds: float, tensors: int) -> bool:
    """Whether to hide an exchange that takes this much of each period, for this many tensors."""
    return exchange_seconds > max(LEAST_SHARE * period_seconds, LEAST_SECONDS_A_TENSOR * tensors)


class BlockingCost:
    """Times a worker's blocking exchanges, until overlap would pay.

    That verdict is final, since a hidden exchange no longer shows what a blocking one would cost.
    """

    def __init__(self, tensors: int) -> None:
        self._tensors, self._pays = tensors, False
        self._readings: list[tuple[float, float]] = []

    def is_worth_hiding(self, now: float, exchanging_seconds: float) -> bool:
        """Call this before each exchange, with the time that all earlier ones have taken."""
        if not self._pays:
            self._readings.append((exchanging_seconds, now))
            if len(self._readings) > EXCHANGES:
                exchange, period = map(_median_gap, zip(*self._readings, strict=True))
                self._pays = overlap_pays(exchange, period, self._tensors)
                del self._readings[:-1]
        return self._pays


def _median_gap(readings: tuple[float, ...]) -> float:
    return statistics.median(later - earlier for earlier, later in itertools.pairwise(readings))
