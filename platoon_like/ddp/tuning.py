"""The bits and the period of elastic exchanges, from how long their means take."""

import math
from typing import Literal

from platoon_like.config.price import LONGEST, period_cost

WAITING = 0.05  # of a step, from which fewer bits or a longer period are worth their examples
QUICKER = 0.7  # of the time of 8 bits, that 1 bit must stay under; else the link's delay decides


class Tuning:
    """Exchanges begin with 8 bits and τ = 1. Ranks that wait try 1 bit before a longer τ."""

    def __init__(self, bits: int | Literal["auto"], ranks: int) -> None:
        self._ranks, self._may_try = ranks, bits == "auto"
        self._steps_with_8_bits: float | None = None  # while 1 bit is tried
        self.bits, self.tau = 8 if bits == "auto" else bits, 1
        self.steps_for_a_mean = math.inf  # until one has been timed

    @property
    def is_trying(self) -> bool:
        return self._steps_with_8_bits is not None

    def take(self, steps: float, wait: float) -> None:
        """A recent mean ended so many `steps` after the beginning of the step in which it was sent.

        `wait` is the share of their time that the ranks have lately waited.
        """
        before, is_slow = self.steps_for_a_mean, steps > 1 and wait > WAITING
        if self._steps_with_8_bits is not None:
            if steps > QUICKER * self._steps_with_8_bits:
                self.bits, steps = 8, self._steps_with_8_bits
            before, self._steps_with_8_bits = math.inf, None
        elif is_slow and self._may_try:
            self.bits, self._may_try, self._steps_with_8_bits = 1, False, steps
            return
        self.steps_for_a_mean = steps if before == math.inf else (before + steps) / 2
        best = best_period(self.steps_for_a_mean, self._ranks)
        self.tau = best if is_slow else min(best, self.tau)


def best_period(steps_for_a_mean: float, ranks: int) -> int:
    """The τ with the least time to a loss. A longer one hides more of the mean, and costs examples.

    A mean comes up to a period late, so a step of the period costs twice what it costs a `Worker`.
    """
    k = 2 * period_cost(ranks)
    periods = range(1, min(math.ceil(steps_for_a_mean), LONGEST - 1) + 2)
    return min(periods, key=lambda tau: max(steps_for_a_mean / tau, 1) * (1 + k * (tau - 1)))
