"""A check that a path to the center carries data intact, both ways.

With the IOMMU on, peer access can lose or corrupt data while every call reports success. So one
process fills a scratch center with a pattern; another pulls it, checks it and pushes a second
one; and the first checks that. Both go through the passes that training uses.
"""

import contextlib

import msgspec
import numpy as np
from numpy.typing import NDArray

from platoon_like.center.layout import Layout, Tensor
from platoon_like.center.locks import Locks
from platoon_like.center.native import Op
from platoon_like.center.store import Center, Handle
from platoon_like.errors import USE_HOST, Error
from platoon_like.hardware import location as locations
from platoon_like.system import shared_memory

CHECK_BYTES = 4 << 20  # for each GPU
OUTWARD, BACK = 1, 2  # the seeds of the two patterns


class Finding(msgspec.Struct, frozen=True):
    problem: str | None = None
    bytes_per_second: float | None = None  # bytes of the center that are exchanged each second

    @classmethod
    def of(cls, error: Exception) -> "Finding":
        return cls(str(error).removesuffix(f"; {USE_HOST}"))


class Scratch:
    """A small center that holds the first pattern, in the process that owns it.

    It has locks of its own, so it never delays training.
    """

    def __init__(self, location: str, name: str) -> None:
        self._name, size = name, CHECK_BYTES * max(len(locations.gpus(location)), 1)
        self._center = Center.create(location, size, name, Locks().initialise())
        self.handle = self._center.handle
        self._transfer(Op.PUSH, _pattern(OUTWARD, size))

    def confirm(self, visit: Finding, device: str) -> Finding:
        """Check that the pattern the visitor wrote has arrived, and if so return its finding."""
        if visit.problem:
            return visit
        found = np.empty(self.handle.size // 4, np.float32)
        self._transfer(Op.PULL, found)
        if wrong := _wrong(found, BACK):
            return Finding(f"a test pattern that {device} wrote arrived corrupt ({wrong})")
        return visit

    def close(self) -> None:
        self._center.close()
        shared_memory.remove(self._name)

    def _transfer(self, op: Op, values: NDArray[np.float32]) -> None:
        with contextlib.closing(self._center.make_pass("cpu", lambda: None)) as walk:
            walk.bind(flat_rows(values.ctypes.data, values.nbytes))
            walk.run(op)


def visit(handle: Handle, device: str, weights_device: str) -> Finding:
    """Check the pattern in another process's scratch center, and write the second one.

    It reaches the center as a worker on `device` does, with weights on `weights_device`.
    """
    try:
        with contextlib.ExitStack() as held:
            center = Center.open(handle, Locks().initialise(), device)
            held.callback(center.close)
            if handle.on_host:  # removed now, so that a killed owner leaves nothing behind
                shared_memory.remove(handle.keys[0].decode())
            walk = center.make_pass(weights_device, lambda: None)
            held.callback(walk.close)
            walk.bind(flat_rows(weights := walk.allocate(handle.size), handle.size))
            found, answer = np.empty(handle.size // 4, np.float32), _pattern(BACK, handle.size)
            walk.run(Op.PULL)
            walk.copy(found.ctypes.data, weights, handle.size)
            if wrong := _wrong(found, OUTWARD):
                return Finding(f"a test pattern that {device} read was corrupt ({wrong})")
            walk.copy(weights, answer.ctypes.data, handle.size)
            walk.run(Op.PUSH)
            return Finding()
    except (Error, RuntimeError) as error:  # CuPy's errors are RuntimeErrors
        return Finding.of(error)


def flat_rows(address: int, size: int) -> NDArray[np.int64]:
    return Layout((Tensor("pattern", "float32", (size // 4,), (0,)),)).rows([address])


def _pattern(seed: int, size: int) -> NDArray[np.float32]:
    """Values that differ at every position, so that misplaced data shows as well as lost data."""
    return np.random.default_rng(seed).standard_normal(size // 4, np.float32)


def _wrong(found: NDArray[np.float32], seed: int) -> str | None:
    count = np.count_nonzero(found != _pattern(seed, found.nbytes))
    return f"{count:,} of {found.size:,} values differ" if count else None
