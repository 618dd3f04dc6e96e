"""NUMA memory policies, by system call: libnuma may not be installed.

A policy belongs to a thread, passes to the threads and processes that it starts, and governs
pages allocated from then on.
"""

import contextlib
import ctypes
import errno
import os
import platform
from collections.abc import Iterator, Sequence
from ctypes import c_long, c_ulong

DEFAULT, PREFERRED, INTERLEAVE = 0, 1, 3
MAX_NODES = 1024

# The system call numbers of set_mempolicy and get_mempolicy.
_SET, _GET = {"x86_64": (238, 239), "aarch64": (237, 236), "ppc64le": (261, 260)}.get(
    platform.machine(), (None, None)
)
_syscall = ctypes.CDLL(None, use_errno=True).syscall


def obstacle() -> str | None:
    """Why this thread should be given no policy, if there is a reason."""
    mode = ctypes.c_int()
    refusal = _call(_GET, ctypes.byref(mode), None, c_ulong(0), None, c_ulong(0))
    if mode.value != DEFAULT:
        return "one is already set, as by numactl"
    return refusal or prefer(())


def prefer(nodes: Sequence[int]) -> str | None:
    """Take memory from one node, from several in turn or, given none, from the nearest.

    Returns the reason if the system refuses. A full node is no error: pages then come from another.
    """
    mode = (DEFAULT, PREFERRED, INTERLEAVE)[min(len(nodes), 2)]
    mask = (c_ulong * (MAX_NODES // 64))()
    for node in nodes:
        mask[node // 64] |= 1 << node % 64
    return _call(_SET, c_long(mode), mask, c_ulong(MAX_NODES + 1))  # Linux reads one bit fewer


def deal(nodes: Sequence[int], shards: int) -> list[Sequence[int]]:
    """The nodes for each shard: all of them for a single one, and otherwise one each, in turn."""
    if shards == 1 or not nodes:
        return [nodes] * shards
    return [[nodes[shard % len(nodes)]] for shard in range(shards)]


@contextlib.contextmanager
def preferring(nodes: Sequence[int]) -> Iterator[None]:
    """Take memory from `nodes` inside the block. With none, or if refused, nothing changes."""
    with contextlib.ExitStack() as restore:
        if nodes and not prefer(nodes):
            restore.callback(prefer, ())
        yield


def _call(number: int | None, *arguments: object) -> str | None:
    if number is not None and _syscall(c_long(number), *arguments) >= 0:
        return None
    code = errno.ENOSYS if number is None else ctypes.get_errno()
    advice = "; in Docker, add --cap-add SYS_NICE" if code == errno.EPERM else ""
    return f"the system refuses it: {os.strerror(code)}{advice}"
