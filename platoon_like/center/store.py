"""The memory that holds the center, on the host or on a GPU."""

import ctypes
import math
import mmap
from collections.abc import Callable
from typing import Protocol

import msgspec

from platoon_like.center.locks import MAX_STRIPES, Locks
from platoon_like.center.passes import IN_FLIGHT, Pass, Stripes
from platoon_like.system import shared_memory

MIB = 1 << 20


class Handle(msgspec.Struct, frozen=True):
    """What a worker needs to open the center."""

    location: str  # "host" or "cuda:N"
    size: int
    key: bytes  # a segment's name, or a CUDA IPC handle
    planes: int  # equal parts of `size`: the center itself, then what its rule needs
    stripe_bytes: int


class Memory(Protocol):
    address: int
    device: str  # through which this process reaches it

    def close(self) -> None: ...


class HostMemory:
    device = "cpu"

    def __init__(self, mapping: mmap.mmap) -> None:
        self.address = shared_memory.address(mapping)
        self.close = mapping.close


def stripe_bytes(location: str, size: int, mib: float | None = None) -> int:
    """The size of a stripe, in whole pages. `mib` is the user's wish for the smallest.

    On the host, short stripes keep waits short, but below 1 MiB they form a convoy when workers
    outnumber cores. On a GPU each stripe costs a launch and a wait, so they are few and large.
    """
    most, smallest = (MAX_STRIPES, MIB) if location == "host" else (8, 64 * MIB)
    if mib:
        most, smallest = MAX_STRIPES, math.ceil(mib * MIB)
    stripe = -(-size // min(max(size // smallest, 1), most))
    return stripe + -stripe % mmap.PAGESIZE


class Center:
    """The center, open in this process."""

    def __init__(self, handle: Handle, memory: Memory, locks: Locks) -> None:
        self.handle, self._memory, self._locks, self.close = handle, memory, locks, memory.close

    @classmethod
    def create(
        cls,
        location: str,
        size: int,
        name: str,
        locks: Locks,
        planes: int = 1,
        stripe_mib: float | None = None,
    ) -> "Center":
        """Allocate it. The creator removes the segment `name`, which a host center uses."""
        stripe = stripe_bytes(location, size // planes, stripe_mib)
        if location == "host":
            handle = Handle(location, size, name.encode(), planes, stripe)
            return cls(handle, HostMemory(shared_memory.create(name, size)), locks)
        from platoon_like.center import cuda

        memory = cuda.OwnedMemory(location, size)
        return cls(Handle(location, size, memory.handle, planes, stripe), memory, locks)

    @classmethod
    def open(cls, handle: Handle, locks: Locks, device: str) -> "Center":
        """Open another process's center, for a worker on `device`."""
        if handle.location == "host":
            return cls(handle, HostMemory(shared_memory.attach(handle.key.decode())), locks)
        from platoon_like.center import cuda

        via = handle.location if device == "cpu" else device
        return cls(handle, cuda.ImportedMemory(handle.key, via), locks)

    def make_pass(self, device: str, check: Callable[[], None], in_flight: int = IN_FLIGHT) -> Pass:
        """A pass for weights that lie on `device`. `check` is as in Stripes."""
        location, planes = self.handle.location, self.handle.planes
        size = self.handle.size // planes
        locks, gate = map(ctypes.addressof, (self._locks.stripes, self._locks.gate))
        address, stripe = self._memory.address, self.handle.stripe_bytes
        stripes = Stripes(address, size, stripe, locks, check, gate, planes, in_flight)
        if device == "cpu" and location == "host":
            return Pass(stripes)
        from platoon_like.center.cuda_passes import KernelPass, PinnedPass, StagedPass

        if device == "cpu":
            return StagedPass(stripes, self._memory.device)
        return (PinnedPass if location == "host" else KernelPass)(stripes, device)
