"""Collectives between the controllers. Only bytes and tensors are sent, and nothing is pickled."""

import contextlib
import os
import re
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from platoon_like.config.machines import MEETING_SECONDS, Machines
from platoon_like.errors import Error

FRAME_BYTES = 256  # most talks fit in one, and then need one collective
LENGTH_BYTES = 4
CHUNK_ELEMENTS = 2**24  # so that the timeout need not grow with the model


@contextlib.contextmanager
def _with_the_others() -> Iterator[None]:
    """Most errors of torch.distributed are plain RuntimeErrors, as that of no memory is."""
    try:
        yield
    except RuntimeError as error:
        if re.search("out of memory|allocate memory|bad_alloc", str(error)):
            raise
        detail = re.sub(r"^\[.*?\] ", "", str(error)).partition("\n")[0].partition(". ")[0]
        raise Error(f"another machine is gone or silent ({detail})") from None


class Link:
    """Each method raises Error if a machine is gone, or is silent for `seconds`."""

    @_with_the_others()
    def __init__(self, machines: Machines, seconds: float) -> None:
        assert machines.store, "several machines have one"
        torch.set_num_threads(1)
        self._count, self._timeout = len(machines.workers), timedelta(seconds=seconds)
        patience, address = timedelta(seconds=MEETING_SECONDS), machines.store
        client = dist.TCPStore(address.host, address.port, timeout=patience)
        store = dist.PrefixStore(f"{address.prefix}/controllers", client)
        store.set(str(machines.index), "")
        store.wait(list(map(str, range(self._count))))
        dist.init_process_group(
            "gloo", store=store, rank=machines.index, world_size=self._count, timeout=self._timeout
        )
        self._bulk: Any = None  # the group for tensors, if that is not gloo's
        self.device = "cpu"  # where they must be

    @_with_the_others()
    def use_nccl(self, device: str) -> None:
        os.environ["TORCH_NCCL_BLOCKING_WAIT"] = "1"  # or a timeout ends the process, unsaved
        torch.cuda.set_device(device)
        self._bulk, self.device = dist.new_group(backend="nccl", timeout=self._timeout), device

    def gather(self, data: bytes) -> list[bytes]:
        """Each machine's `data`."""
        framed = len(data).to_bytes(LENGTH_BYTES) + data
        frames = self._gather(framed[:FRAME_BYTES], FRAME_BYTES)
        ends = [LENGTH_BYTES + int.from_bytes(frame[:LENGTH_BYTES]) for frame in frames]
        if (more := max(ends) - FRAME_BYTES) > 0:
            rests = self._gather(framed[FRAME_BYTES:], more)
            frames = [frame + rest for frame, rest in zip(frames, rests, strict=True)]
        return [frame[LENGTH_BYTES:end] for frame, end in zip(frames, ends, strict=True)]

    @_with_the_others()
    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """In place."""
        for chunk in torch.split(tensor, CHUNK_ELEMENTS):
            dist.all_reduce(chunk, group=self._bulk)
        return tensor

    @_with_the_others()
    def take_leads(self, tensor: torch.Tensor) -> None:
        for chunk in torch.split(tensor, CHUNK_ELEMENTS):
            dist.broadcast(chunk, 0, group=self._bulk)

    @_with_the_others()
    def _gather(self, data: bytes, size: int) -> list[bytes]:
        own = torch.frombuffer(bytearray(data.ljust(size)), dtype=torch.uint8)
        everyones = [torch.empty_like(own) for _ in range(self._count)]
        dist.all_gather(everyones, own)
        return [tensor.numpy().tobytes() for tensor in everyones]
