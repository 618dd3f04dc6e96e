"""Leaving the run however the script ends, and showing our own errors without a traceback."""

import atexit
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import TracebackType

from platoon_like.errors import Error

DEFER_SECONDS = 1
JOB_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


def defer_signals(run_is_interrupted: Callable[[], bool]) -> None:
    """Survive SIGTERM and SIGUSR1 if they interrupt the whole run.

    A job scheduler signals all of a job's processes at once, and a worker must live on to write its
    part of the checkpoint. A signal for this process alone still ends it.
    """

    def handle(number: int, _: object) -> None:
        deadline = time.monotonic() + DEFER_SECONDS
        while time.monotonic() < deadline:
            if run_is_interrupted():
                return
            time.sleep(0.01)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    def undo() -> None:
        for number in numbers:
            if signal.getsignal(number) is handle:
                signal.signal(number, signal.SIG_DFL)

    numbers = [n for n in JOB_SIGNALS if signal.getsignal(n) is signal.SIG_DFL]
    if threading.current_thread() is threading.main_thread():
        for number in numbers:
            signal.signal(number, handle)
        os.register_at_fork(after_in_child=undo)


def heed_only_the_parent() -> None:
    """Make a DataLoader's process ignore SIGTERM and SIGUSR1, unless its parent sends them.

    If a job scheduler's signal ended that process, its worker would fail before the checkpoint.
    """

    def listen() -> None:
        while signal.sigwaitinfo(JOB_SIGNALS).si_pid != os.getppid():
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)
    threading.Thread(target=listen, daemon=True).start()


class ExitGuard:
    """Calls `close(error)` when the script ends, with the exception that ended it or None.

    `close` returns True when someone else will show the error.
    """

    def __init__(self, close: Callable[[BaseException | None], bool]) -> None:
        self._close = close
        self._previous_hook, sys.excepthook = sys.excepthook, self._on_exception
        atexit.register(self._on_exit)

    def _on_exception(
        self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        ends_script = not (hasattr(sys, "ps1") or sys.flags.inspect)
        if ends_script and isinstance(error, Error):
            if not self._close(error):
                print(f"platoon-like: {error}", file=sys.stderr)
            sys.exit(error.exit_status)
        self._previous_hook(kind, error, traceback)
        if ends_script:
            self._close(error)

    def _on_exit(self) -> None:
        try:
            # A hook that the script installed later may have kept the exception from ours.
            self._close(None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))
        except Error as error:
            if not self._close(error):
                print(f"platoon-like: {error}", file=sys.stderr)
        except SystemExit:
            pass  # the run was aborted, and the script is leaving anyway
