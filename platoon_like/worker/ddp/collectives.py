"""What the ranks tell each other, through the script's own process group."""

import collections
import os
import secrets
import time
from typing import Any, TypeVar

import msgspec
import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

from platoon_like.config.machines import Machines
from platoon_like.worker import serialize

T = TypeVar("T")

TIMED_BYTES, TIMED_TURNS = 4 << 20, 3


class Collectives:
    def __init__(self, ddp: DDP) -> None:
        self._group: Any = ddp.process_group
        self.device = ddp.device
        self.rank, self.size = dist.get_rank(self._group), dist.get_world_size(self._group)

    @property
    def count(self) -> int:
        """Of all that the group has made, the script's and DDP's among them."""
        return int(self._group._get_sequence_number_for_group())

    @property
    def timeout_seconds(self) -> float:
        return float(self._group._get_backend(self.device).options._timeout.total_seconds())

    def machines(self) -> Machines:
        """torchrun numbers the ranks machine by machine."""
        nodes = self.gather(int(os.environ.get("GROUP_RANK", 0)), int)
        sizes = collections.Counter(nodes)
        return Machines(list(sizes.values()), list(sizes).index(nodes[self.rank]))

    def new_store(self) -> dist.Store:
        """The group's, with keys that no earlier attempt has used."""
        token, *_ = self.gather(secrets.token_hex(8), str)
        return dist.PrefixStore(f"platoon-like/{token}", self._group.get_group_store())

    def gather(self, value: T, kind: Any) -> list[T]:
        """Each rank's."""
        data = np.frombuffer(msgspec.msgpack.encode(value), np.uint8)
        sizes = [int(size[0]) for size in self._gather(np.array([len(data)]))]
        parts = self._gather(np.pad(data, (0, max(sizes) - len(data))))
        return [
            msgspec.msgpack.decode(part[:size].tobytes(), type=kind)
            for part, size in zip(parts, sizes, strict=True)
        ]

    def first(self, problem: str | None) -> str | None:
        """The problem of the first rank that has one."""
        return next(filter(None, self.gather(problem, str | None)), None)

    def broadcast(self, tree: Any) -> Any:
        """Rank 0's, with its tensors in host memory."""
        own = {name: b.data for name, b in serialize.pack(tree).items()} if self.rank == 0 else {}
        sizes, *_ = self.gather({name: len(data) for name, data in own.items()}, dict[str, int])
        for name, size in sizes.items():
            data = torch.tensor(own.get(name, np.empty(size, np.uint8)), device=self.device)
            dist.broadcast(data, dist.get_global_rank(self._group, 0), self._group)
            own[name] = data.cpu().numpy()
        return serialize.unpack(own, "cpu")

    def time_all_reduce(self, size: int) -> float:
        """The seconds that `size` bytes take. A large size is scaled up from a smaller one."""
        elements, turns = min(size, TIMED_BYTES) // 4 + 1, []
        data = torch.zeros(elements, dtype=torch.float32, device=self.device)
        for _ in range(TIMED_TURNS):
            began = time.perf_counter()
            dist.all_reduce(data, group=self._group)
            data[0].item()  # which waits for a GPU
            turns.append(time.perf_counter() - began)
        return max(self.gather(min(turns), float)) * max(size / TIMED_BYTES, 1)

    def _gather(self, values: np.ndarray[Any, Any]) -> list[np.ndarray[Any, Any]]:
        own = torch.tensor(values, device=self.device)
        parts = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(parts, own, self._group)
        return [part.cpu().numpy() for part in parts]
