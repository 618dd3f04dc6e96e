"""The run's step: all workers' steps divided by their number, which is where DDP would be."""

import time
import warnings
from collections.abc import Callable, Iterator

from platoon_like.config.schema import NEVER
from platoon_like.errors import Error
from platoon_like.worker.connection import Connection

MOST_REPEATS = 100  # how often a loop's body may run with no step


class Steps:
    def __init__(self, connection: Connection) -> None:
        self._block, self._slot, self._workers = connection.block, connection.slot, connection.size
        self._limit = self.planned = connection.config.stop.steps or NEVER
        self._most = self._counted_to = 0
        self._begun_at = -1  # this worker's own steps when `count` last yielded

    @property
    def current(self) -> int:
        return self._total() // self._workers

    @property
    def are_the_budget(self) -> bool:
        return self.planned != NEVER

    @property
    def progress(self) -> float:
        return self._total() / (self.planned * self._workers) if self.are_the_budget else 0.0

    @property
    def used_up(self) -> bool:
        return self._limit != NEVER and self.current >= self._limit

    @property
    def under_way(self) -> bool:
        """Whether `count` has given the script a step that it has yet to take."""
        return bool(self._begun_at == self._slot.steps)

    def count(self, n: int, running: Callable[[], bool]) -> Iterator[int]:
        if 0 < n <= self._counted_to < NEVER:
            warnings.warn(
                f"iterations({n}) yields nothing, because it counts from the run's start and an "
                f"earlier loop went to {self._counted_to}; give it the number at which it ends",
                stacklevel=3,
            )
        self.planned = max(min(n, self._limit), 1)
        return self._count(n, running)

    def _count(self, n: int, running: Callable[[], bool]) -> Iterator[int]:
        slot, repeats = self._slot, 0
        slot.loop_ended = 0
        try:
            while running() and (step := self.current) < n:
                self._begun_at = slot.steps
                yield step
                repeats, self._begun_at = repeats + 1 if self.under_way else 0, -1
                if repeats >= MOST_REPEATS:
                    raise Error(
                        f"the loop over iterations() has gone round {repeats} times with no call "
                        "of worker.step(). It counts optimizer steps, so accumulate gradients in "
                        "an inner loop"
                    )
            self._counted_to = n
        finally:
            self._begun_at, slot.loop_ended = -1, time.monotonic()

    def _total(self) -> int:
        self._most = max(self._most, self._block.steps(self._slot))
        return self._most
