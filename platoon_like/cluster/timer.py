"""`cluster.bits = "auto"`: whether this machine finds whole joins too slow."""

import contextlib
from collections.abc import Callable, Iterator

from platoon_like.config.schema import Cluster

ONE_BIT = "joins send one bit a weight, since a whole one takes longer than a step"


class JoinTimer:
    """Times joins by the steps that a worker takes meanwhile.

    Once joins have taken more than a step each, it wants one bit for the rest of the run.
    """

    def __init__(self, config: Cluster, steps: Callable[[], float]) -> None:
        self._decides, self._steps = config.bits == "auto", steps
        self._joins, self._steps_taken = 0, 0.0
        self.wants_one_bit = config.bits == 1

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        before = self._steps()
        yield
        self._joins += 1
        self._steps_taken += self._steps() - before
        self.wants_one_bit |= self._decides and self._steps_taken > self._joins
