"""Holding back the script's signal handlers, which may save, while the model lacks the center."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType

SIGNALS = ("SIGTERM", "SIGINT", "SIGUSR1", "SIGUSR2", "SIGHUP", "SIGALRM", "SIGQUIT", "SIGXCPU")

_NUMBERS = [signal.Signals[name] for name in SIGNALS]
_held: list[Callable[[], object]] | None = None  # the calls that wait, while they are held back


@dataclass(frozen=True)
class _Handler:
    scripts: Callable[[int, FrameType | None], object]

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _held is None:
            self.scripts(number, frame)
        else:
            _held.append(lambda: self.scripts(number, frame))


def wrap_handlers() -> None:
    """Make the script's present handlers ones that can be held back."""
    for number in _NUMBERS if _is_main_thread() else ():
        if callable(handler := signal.getsignal(number)) and not isinstance(handler, _Handler):
            signal.signal(number, _Handler(handler))


@contextlib.contextmanager
def held_back() -> Iterator[None]:
    """The wrapped handlers of signals that arrive inside it run as it ends."""
    global _held
    if _held is not None or not _is_main_thread():
        yield
        return
    _held = calls = list[Callable[[], object]]()
    try:
        yield
    finally:
        _held = None
        for call in calls:
            call()


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
