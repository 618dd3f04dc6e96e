"""Giving a process its CPUs, its memory policy and its number of threads."""

import contextlib
import os
from pathlib import Path

from platoon_like.hardware import memory
from platoon_like.hardware.affinity import Affinity
from platoon_like.hardware.machine import format_ranges

THREADS = "OMP_NUM_THREADS"  # every numerical library heeds it, unless its own is set
OWN_THREADS = ("MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def before_exec(affinity: Affinity) -> None:
    """Pin a child between fork and exec. It cannot report there, so failures are ignored."""
    if affinity.cpus:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, affinity.cpus)
    if affinity.memory:
        memory.prefer(affinity.memory)


def move_process(affinity: Affinity) -> str | None:
    """Pin a running process, within the CPUs that it has. Returns what fell short, if anything."""
    if not affinity.cpus:
        return None
    allowed = os.sched_getaffinity(0)
    if not (cpus := allowed & set(affinity.cpus)):
        return (
            f"this worker was started on CPUs {format_ranges(allowed)} and stays there, "
            f"although the run has {format_ranges(affinity.cpus)} for it"
        )
    try:
        _pin_threads(cpus)
    except OSError as error:
        return f"this worker cannot be pinned ({error.strerror}), and runs on any CPU"
    if affinity.memory and (reason := memory.obstacle() or memory.prefer(affinity.memory)):
        return f"this worker has no memory policy for node {affinity.memory[0]} ({reason})"
    return None


def user_set_threads() -> bool:
    return any(os.environ.get(name) for name in (THREADS, *OWN_THREADS))


def limit_threads(count: int) -> None:
    """Shrink the thread pools that exist, and size those to come. None is ever enlarged."""
    from threadpoolctl import ThreadpoolController  # only workers started by hand need it

    os.environ[THREADS] = str(count)
    for pool in ThreadpoolController().lib_controllers:
        if (pool.num_threads or 0) > count:
            pool.set_num_threads(count)


def _pin_threads(cpus: set[int]) -> None:
    """Pin all this process's threads, including any that an unpinned one starts meanwhile."""
    moved: set[int] = set()
    while threads := {int(task.name) for task in Path("/proc/self/task").iterdir()} - moved:
        for thread in threads:
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread, cpus)
        moved |= threads
