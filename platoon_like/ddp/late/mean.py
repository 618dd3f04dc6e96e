"""The mean of all of a model's gradients, which stays under way while the next step computes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.futures import Future

from platoon_like.cluster.bits import BLOCK
from platoon_like.ddp import mean
from platoon_like.ddp.mean import Mean
from platoon_like.ddp.peers import Peers
from platoon_like.ddp.private import Layout

PART_ELEMENTS = 2**22  # that are sent at once, which bounds the temporary tensors


class Flags(NamedTuple):
    """What a rank says of its step. They go with the mean, and arrive true if any rank's was."""

    late: bool  # it gave the script the mean of the step before
    on_time: bool
    written: bool  # its forward pass wrote to its private weights


class LateMean:
    """All ranks send the same messages whether they are late or on time, so none can hang."""

    def __init__(self, parameters: Sequence[nn.Parameter], peers: Peers, bits: int) -> None:
        self._device, self._bits = peers.device, bits
        self._mean = Mean(peers.own_group, peers.machines, peers.device)
        self._flats: list[Tensor] = []
        self._views: dict[int, Tensor] = {}  # by the id of the parameter
        for dtype in dict.fromkeys(each.dtype for each in parameters):
            layout = Layout(alike := [each for each in parameters if each.dtype == dtype])
            self._flats.append(alike[0].new_zeros(layout.size + BLOCK))
            self._device.share_with_jobs(self._flats[-1])
            self._views.update(zip(map(id, alike), layout.views(self._flats[-1]), strict=True))
        self._flags = self._flats[0][-BLOCK:][: len(Flags._fields)]
        self._arrival: Future[Tensor] | None = None
        self._read: Callable[[], Tensor]

    def views(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        """Fill them before `start`. They hold the mean after `wait`."""
        return [self._views[id(each)] for each in parameters]

    def clear(self) -> None:
        torch._foreach_zero_(self._flats)

    def start(self, flags: Flags) -> None:
        self._flags.copy_(self._device.upload(torch.tensor(flags, device="cpu")))
        self._arrival = self._device.start(self._average)

    def wait(self) -> tuple[Flags, bool]:
        """The ranks' flags, and whether the mean is finite."""
        assert self._arrival, "a mean has been started"
        self._arrival.wait()
        *flags, not_finite = map(bool, self._read().tolist())
        return Flags(*flags), not not_finite

    def _average(self) -> Tensor:
        for flat in self._flats:
            bits = min(self._bits, 16) if flat.dtype == torch.bfloat16 else self._bits
            for part in torch.split(flat, PART_ELEMENTS):
                self._mean.average(part, bits)
        total = torch.stack([flat.sum(dtype=torch.float32) for flat in self._flats]).sum() * 0
        figures = torch.cat([self._flags.float(), total[None]])  # that total is 0, or NaN
        self._read = self._device.download(figures)
        return figures


def room_for(parameters: Sequence[nn.Parameter], bits: int) -> int:
    """The most bytes that lateness takes: the mean, the private weights, and one part's codes."""
    elements = min(sum(map(torch.numel, parameters)), PART_ELEMENTS)
    return 2 * sum(each.nbytes for each in parameters) + mean.room_for(elements, bits)
