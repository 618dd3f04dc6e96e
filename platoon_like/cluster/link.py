"""Collectives between machines. Only bytes and tensors are sent, and nothing is pickled.

They go through gloo, from host memory. NCCL would take turns with a worker on its GPU.
"""

import contextlib
import re
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, Self, TypeVar

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor

from platoon_like.config.machines import MEETING_SECONDS, Machines
from platoon_like.errors import Error

T = TypeVar("T")

FRAME_BYTES = 256  # most talks fit in one, and then need one collective
LENGTH_BYTES = 4
CHUNK_ELEMENTS = 2**24  # so that the timeout need not grow with the model


@contextlib.contextmanager
def _with_the_others() -> Iterator[None]:
    """Turn a failure of torch.distributed into an Error that blames another machine.

    Such failures are plain RuntimeErrors. So is running out of memory, which is left as it is.
    """
    try:
        yield
    except RuntimeError as error:
        if re.search("out of memory|allocate memory|bad_alloc", str(error)):
            raise
        detail = re.sub(r"^\[.*?\] ", "", str(error)).partition("\n")[0].partition(". ")[0]
        raise Error(f"another machine is gone or silent ({detail})") from None


class Link:
    """One machine's connection to the others.

    Each method raises Error if a machine is gone, or is silent for `seconds`.
    """

    @_with_the_others()
    def __init__(self, store: dist.Store, machines: Machines, seconds: float) -> None:
        self.index, self.count = machines.index, len(machines.workers)
        self._timeout = timedelta(seconds=seconds)
        self._group: Any = dist.ProcessGroupGloo(store, self.index, self.count, self._timeout)

    @classmethod
    @_with_the_others()
    def between_controllers(cls, machines: Machines, seconds: float) -> Self:
        """Link the controllers. They first wait for each other, since some take longer to start."""
        assert machines.store, "a run on several machines has a store"
        torch.set_num_threads(1)
        patience, address = timedelta(seconds=MEETING_SECONDS), machines.store
        client = dist.TCPStore(address.host, address.port, timeout=patience)
        store = dist.PrefixStore(f"{address.prefix}/controllers", client)
        store.set(str(machines.index), "")
        store.wait(list(map(str, range(len(machines.workers)))))
        return cls(store, machines, seconds)

    def talk(self, own: T) -> list[T]:
        """Send a struct to all machines. Returns every machine's struct, in their order."""
        data = msgspec.msgpack.encode(own)
        framed = len(data).to_bytes(LENGTH_BYTES) + data
        frames = self._gather_bytes(framed[:FRAME_BYTES], FRAME_BYTES)
        ends = [LENGTH_BYTES + int.from_bytes(frame[:LENGTH_BYTES]) for frame in frames]
        if (more := max(ends) - FRAME_BYTES) > 0:
            rests = self._gather_bytes(framed[FRAME_BYTES:], more)
            frames = [frame + rest for frame, rest in zip(frames, rests, strict=True)]
        return [
            msgspec.msgpack.decode(frame[LENGTH_BYTES:end], type=type(own))
            for frame, end in zip(frames, ends, strict=True)
        ]

    def gather(self, own: Tensor) -> Tensor:
        """Send a tensor to all machines. Returns every machine's, along a new first axis.

        It is sent to each directly, since a ring would wait for the link once for each machine.
        """
        return self.swap(own.expand(self.count, *own.shape).contiguous())

    def swap(self, parts: Tensor) -> Tensor:
        """Send each machine its row. Returns the row that each has sent here."""
        received = torch.empty_like(parts)
        self._run(self._group.alltoall_base, received, parts, [], [])
        return received

    def sum(self, tensor: Tensor) -> Tensor:
        """Sum a tensor over all machines, in place."""
        for chunk in torch.split(tensor, CHUNK_ELEMENTS):
            self._run(self._group.allreduce, [on_host := chunk.cpu()])
            chunk.copy_(on_host)
        return tensor

    def take_leads(self, tensor: Tensor) -> None:
        for chunk in torch.split(tensor, CHUNK_ELEMENTS):
            self._run(self._group.broadcast, on_host := chunk.cpu(), 0)
            chunk.copy_(on_host)

    def close(self) -> None:
        """Drop the connection, so that machines which still wait for this one fail at once."""
        self._group = None

    def _gather_bytes(self, data: bytes, size: int) -> list[bytes]:
        own = torch.frombuffer(bytearray(data.ljust(size)), dtype=torch.uint8)
        return list(map(bytes, self.gather(own).numpy()))

    @_with_the_others()
    def _run(self, collective: Callable[..., dist.Work], *arguments: object) -> None:
        collective(*arguments).wait(self._timeout)
