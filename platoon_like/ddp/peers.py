"""The other ranks: which machines they are on, and the notes that all of them compare."""

import functools
import os
import socket
from collections.abc import Callable, Generator
from typing import Any, TypeVar

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor

from platoon_like.config import resolve
from platoon_like.config.machines import difference
from platoon_like.config.schema import Config
from platoon_like.ddp import internals
from platoon_like.ddp.devices import LAG, Device
from platoon_like.errors import Error

T = TypeVar("T")
Steps = Generator[None, None, T]  # it goes on at the end of each step, and comes to a T

NOTE_BYTES, LENGTH_BYTES = 2048, 2
ABSENT = "some ranks were started without platoon-like, or cannot use it"


class Introduction(msgspec.Struct):
    machine: str
    config: str


def introduce(number: int, config: Config) -> None:
    """Tell the others of this rank, as it makes its DDP module of that `number`.

    It goes through the store, since a rank without platoon-like would answer no collective.
    """
    machine = f"{socket.gethostname()} {os.environ.get('GROUP_RANK')}"
    key, own = _key(number, dist.get_rank()), Introduction(machine, resolve.dump(config))
    internals.store().set(key, msgspec.json.encode(own).decode())
    internals.store().get(key)  # `set` does not wait for the store to have it


def meet(number: int) -> list[str]:
    """Each rank's machine. Call it once all have made that module. Error tells of an obstacle."""
    keys = [_key(number, rank) for rank in range(dist.get_world_size())]
    if not internals.store().check(keys):
        raise Error(ABSENT)
    ranks = [msgspec.json.decode(t, type=Introduction) for t in internals.store().multi_get(keys)]
    configs = {rank.machine: rank.config for rank in ranks}
    if differs := difference(list(configs.values())):
        raise Error(differs)
    return [rank.machine for rank in ranks]


def wait(steps: int) -> Steps[None]:
    for _ in range(steps):
        yield


class Peers:
    """All ranks must use their group and compare notes together, at the end of a step."""

    def __init__(self, group: Any, device: Device, machines: list[str]) -> None:
        self.group, self.device, self.machines = group, device, machines
        self.size = len(machines)

    @functools.cached_property
    def own_group(self) -> Any:
        """A second process group, so that the script's collectives never queue behind a mean."""
        timeout = internals.timeout_of(self.group, self.device.device)
        return dist.new_group(timeout=timeout, backend=dist.get_backend(self.group))

    def collective_count(self) -> int:
        """How many collectives this rank has run in all of the script's process groups."""
        own = vars(self).get("own_group")
        groups = (group for group in {self.group, *internals.groups()} if group is not own)
        return sum(internals.collectives_of(group) for group in groups)

    def compare(self, note: T, lag: int = LAG) -> Steps[list[T]]:
        """Each rank's note, `lag` steps from now."""
        read = self._gather(note)
        yield from wait(lag)
        return read()

    def compare_now(self, note: T) -> list[T]:
        """Each rank's note. It waits for the device."""
        return self._gather(note)()

    def take_rank_0s(self, tensor: Tensor) -> None:
        """Overwrite a tensor, on any device and in any memory order."""
        self.group.broadcast([sent := tensor.data.to(self.device.device).contiguous()]).wait()
        tensor.data.copy_(sent)

    def sum(self, tensor: Tensor) -> None:
        """Overwrite a tensor with its sum over the ranks."""
        self.group.allreduce([total := tensor.data.to(self.device.device).contiguous()]).wait()
        tensor.data.copy_(total)

    def _gather(self, note: T) -> Callable[[], list[T]]:
        data = msgspec.msgpack.encode(note)
        framed = bytearray((len(data).to_bytes(LENGTH_BYTES) + data).ljust(NOTE_BYTES))
        own = self.device.upload(torch.frombuffer(framed, dtype=torch.uint8))
        frames = own.new_empty(self.size, NOTE_BYTES)
        work = self.group.allgather([list(frames)], [own])
        download = self.device.download(frames, work)
        return lambda: [_decode(bytes(frame), type(note)) for frame in download().numpy()]


def _decode(frame: bytes, kind: type[T]) -> T:
    end = LENGTH_BYTES + int.from_bytes(frame[:LENGTH_BYTES])
    return msgspec.msgpack.decode(frame[LENGTH_BYTES:end], type=kind)


def _key(number: int, rank: int) -> str:
    return f"platoon-like/{number}/{rank}"
