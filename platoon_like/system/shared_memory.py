"""POSIX shared memory."""

import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
import shutil
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import posix_ipc

from platoon_like.errors import Error
from platoon_like.text import sizes


def create(
    name: str, size: int, parts: Sequence[AbstractContextManager[object]] = (nullcontext(),)
) -> mmap.mmap:
    """A new segment of zeros that only this user can open.

    It has `size` bytes for each of `parts`. A part is a context manager, such as a NUMA policy,
    within which its bytes are allocated.
    """
    size += -size % mmap.PAGESIZE
    segment = posix_ipc.SharedMemory(name, posix_ipc.O_CREX, mode=0o600)
    try:
        fcntl.flock(segment.fd, fcntl.LOCK_SH)  # held with the mapping: see ipc/leftovers.py
        for index, part in enumerate(parts):
            with part:  # allocate now, or a lack of room would be a bus error at a later write
                os.posix_fallocate(segment.fd, index * size, size)
        return mmap.mmap(segment.fd, 0)
    except OSError as error:
        segment.unlink()
        size *= len(parts)
        if error.errno != errno.ENOSPC:
            raise Error(f"cannot make {size:,} bytes of shared memory: {error.strerror}") from None
        needed, free = sizes(size, shutil.disk_usage("/dev/shm").free)
        raise Error(
            f"the run needs {needed} of shared memory and {free} is free; "
            "in Docker, raise --shm-size"
        ) from None
    finally:
        segment.close_fd()


def attach(name: str) -> mmap.mmap:
    try:
        segment = posix_ipc.SharedMemory(name)
    except posix_ipc.ExistentialError:
        raise Error(f"the run's shared memory ({name}) is gone") from None
    try:
        return mmap.mmap(segment.fd, 0, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)
    finally:
        segment.close_fd()


def remove(name: str) -> None:
    with contextlib.suppress(posix_ipc.ExistentialError):
        posix_ipc.unlink_shared_memory(name)


def address(mapping: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(mapping))
