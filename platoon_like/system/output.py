"""Standard output and standard error, which may be pipes that nobody reads."""

import select
from collections.abc import Callable

PATIENCE_SECONDS = 1


class Output:
    """A descriptor that may be a full pipe, which must not block its writer for good.

    When it fills up, `has_room` waits for a second, and after that only while `must_wait()`.
    """

    def __init__(self, descriptor: int, must_wait: Callable[[], bool] = lambda: False) -> None:
        self.descriptor, self._must_wait, self._stalled = descriptor, must_wait, False

    def has_room(self) -> bool:
        """Whether `select.PIPE_BUF` bytes can be written without blocking."""
        seconds = 0 if self._stalled else PATIENCE_SECONDS
        while not (room := select.select([], [self.descriptor], [], seconds)[1]):
            if not self._must_wait():
                break
            seconds = PATIENCE_SECONDS
        self._stalled = not room
        return bool(room)
