"""The memory that holds the center, in shards on the host or on GPUs."""

import ctypes
import math
import mmap
from collections.abc import Callable, Sequence
from typing import Protocol

import msgspec

from platoon_like.center import passes
from platoon_like.center.locks import MAX_STRIPES, Locks
from platoon_like.center.passes import IN_FLIGHT, Pass, Stripes
from platoon_like.hardware import location as locations
from platoon_like.hardware import memory
from platoon_like.system import shared_memory

MIB = 1 << 20


class Handle(msgspec.Struct, frozen=True):
    """What a worker needs to open the center."""

    location: str  # as in hardware/location.py
    size: int
    keys: list[bytes]  # one segment's name for all host shards, or an IPC handle for each on a GPU
    planes: int  # equal parts of `size`: the center itself, then what its rule needs
    stripe_bytes: int

    @property
    def shards(self) -> list[str]:
        return locations.shards(self.location)

    @property
    def on_host(self) -> bool:
        return not locations.gpus(self.location)

    @property
    def shard_bytes(self) -> int:
        plane = self.size // self.planes
        return self.planes * passes.plane_bytes(plane, self.stripe_bytes, len(self.shards))


class Memory(Protocol):
    addresses: list[int]  # of the shards
    device: str  # the device through which this process reaches the shards

    def open_to(self, device: str) -> None: ...

    def close(self) -> None: ...


class HostMemory:
    device = "cpu"

    def __init__(self, mapping: mmap.mmap, handle: Handle) -> None:
        first, self.close = shared_memory.address(mapping), mapping.close
        self.addresses = [first + k * handle.shard_bytes for k in range(len(handle.shards))]

    def open_to(self, device: str) -> None:
        """Do nothing: a GPU's pass pins the host memory for itself."""


def stripe_bytes(location: str, size: int, mib: float | None = None) -> int:
    """The size of a stripe, in whole pages. `mib` is the user's wish for the smallest.

    On the host, short stripes keep waits short, but below 1 MiB they form a convoy when workers
    outnumber cores. On a GPU each stripe costs a launch and a wait, so they are few and large.
    Every shard gets the same number of stripes. With several shards on GPUs that is two at least,
    since a pass holds two stripes at once.
    """
    shards, on_gpus = len(locations.shards(location)), bool(locations.gpus(location))
    most, smallest = (8 * shards, 64 * MIB) if on_gpus else (MAX_STRIPES, MIB)
    if mib:
        most, smallest = MAX_STRIPES, math.ceil(mib * MIB)
    fewest = IN_FLIGHT if on_gpus and shards > 1 and not mib else 1
    each = max(min(size // smallest, most, MAX_STRIPES) // shards, fewest)
    stripe = -(-size // (each * shards))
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
        nodes: Sequence[int] = (),
    ) -> "Center":
        """Allocate a center. If it is on the host, the caller must later remove the segment `name`.

        Host shards are dealt to the NUMA `nodes`, and a single one is interleaved over them.
        """
        stripe = stripe_bytes(location, size // planes, stripe_mib)
        handle = Handle(location, size, [name.encode()], planes, stripe)
        if handle.on_host:
            homes = map(memory.preferring, memory.deal(nodes, len(handle.shards)))
            mapping = shared_memory.create(name, handle.shard_bytes, list(homes))
            return cls(handle, HostMemory(mapping, handle), locks)
        from platoon_like.center import cuda

        owned = cuda.OwnedMemory(handle.shards, handle.shard_bytes)
        return cls(msgspec.structs.replace(handle, keys=owned.handles), owned, locks)

    @classmethod
    def open(cls, handle: Handle, locks: Locks, device: str) -> "Center":
        """Open another process's center, for a worker on `device`."""
        if handle.on_host:
            mapping = shared_memory.attach(handle.keys[0].decode())
            return cls(handle, HostMemory(mapping, handle), locks)
        from platoon_like.center import cuda

        via = [shard if device == "cpu" else device for shard in handle.shards]
        return cls(handle, cuda.ImportedMemory(handle.keys, via), locks)

    def make_pass(self, device: str, check: Callable[[], None], in_flight: int = IN_FLIGHT) -> Pass:
        """A pass for weights that lie on `device`. `check` is as in Stripes."""
        handle, shards = self.handle, self._memory.addresses
        size, stripe = handle.size // handle.planes, handle.stripe_bytes
        locks, gate = map(ctypes.addressof, (self._locks.stripes, self._locks.gate))
        stripes = Stripes(shards, size, stripe, locks, check, gate, handle.planes, in_flight)
        if device == "cpu" and handle.on_host:
            return Pass(stripes)
        from platoon_like.center.cuda_passes import KernelPass, PinnedPass, StagedPass

        if device == "cpu":
            return StagedPass(stripes, self._memory.device)
        self._memory.open_to(device)
        return (PinnedPass if handle.on_host else KernelPass)(stripes, device)
