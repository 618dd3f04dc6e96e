"""Processes and signals."""

import contextlib
import ctypes
import os
import resource
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import msgspec

PR_SET_PDEATHSIG = 1

_prctl = ctypes.CDLL(None).prctl


class Process(msgspec.Struct, frozen=True):
    """A process id, with the start time that tells it from a later user of the same id."""

    pid: int
    started: int

    @classmethod
    def current(cls) -> Self:
        return cls.of(os.getpid())

    @classmethod
    def of(cls, pid: int) -> Self:
        return cls(pid, _start_time(pid) or 0)

    def alive(self) -> bool:
        return _start_time(self.pid) == self.started

    def stopped(self) -> bool:
        """Whether the process is suspended, as by SIGSTOP."""
        return _stat(self.pid)[:1] == [b"T"]

    def kill(self, number: signal.Signals = signal.SIGKILL) -> None:
        if self.alive():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def abort(self) -> None:
        """Send SIGABRT, at which `faulthandler` shows the process's stacks. It dumps no core."""
        with contextlib.suppress(OSError):
            resource.prlimit(self.pid, resource.RLIMIT_CORE, (0, 0))
        self.kill(signal.SIGABRT)
        self.kill(signal.SIGCONT)

    def descendants(self) -> list["Process"]:
        parents = {pid: int(fields[1]) for pid in _pids() if (fields := _stat(pid))}
        family = [self.pid]
        for elder in family:
            family += [pid for pid, parent in parents.items() if parent == elder]
        return [Process.of(pid) for pid in family[1:]]

    def signal_group(self, number: signal.Signals) -> None:
        """Signal the group that the process leads or led, unless another process now has its id."""
        if _start_time(self.pid) in (None, self.started):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, number)


NO_PROCESS = Process(2**31 - 1, -1)  # beyond the ids that Linux gives out


def environments() -> Iterator[tuple[Process, list[bytes]]]:
    """The user's processes, each with the NAME=value entries that it was started with."""
    for pid in _pids():
        with contextlib.suppress(OSError):
            entries = Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
            yield Process.of(pid), entries


@contextlib.contextmanager
def noting_signals() -> Iterator[list[signal.Signals]]:
    """Turn the signals that end a run into entries of a list. `nohup` keeps its effect."""
    noted: list[signal.Signals] = []
    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                before = signal.signal(number, lambda n, _: noted.append(signal.Signals(n)))
                restore.callback(signal.signal, number, before)
        yield noted


def die_with_parent(number: signal.Signals) -> None:
    """Have this process sent that signal when the one that started it ends."""
    _prctl(PR_SET_PDEATHSIG, number)


def is_a_thread_running(name: str) -> bool:
    """Whether this process has a thread of that name which is on a CPU, or waits for one."""
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            if f"({name}) R ".encode() in (thread / "stat").read_bytes():
                return True
    return False


def describe_exit(returncode: int) -> str:
    """`subprocess`'s return code in words."""
    if returncode >= 0:
        return f"exit status {returncode}"
    names = {int(number): number.name for number in signal.Signals}
    return f"killed by {names.get(-returncode, f'signal {-returncode}')}"


def _pids() -> list[int]:
    return [int(path.name) for path in Path("/proc").glob("[0-9]*")]


def _start_time(pid: int) -> int | None:
    """When a process started, or None once all its threads have ended, reaped or not."""
    if not (fields := _stat(pid)):
        return None
    state, threads, started = fields[0], int(fields[17]), int(fields[19])
    return None if state in (b"Z", b"X") and threads <= 1 else started


def _stat(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat that follow the process's name, or none if it is gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return []
