"""A rank's private weights, which stand in for the center only while PyTorch computes."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from platoon_like.cluster.bits import BLOCK
from platoon_like.ddp.codes import blocks_of


class PrivateWeights:
    """For parameters of one dtype. They hold the center, and keep their own memory for it.

    `own` has the private weights, and `center` a copy of the center. Both are flat, with each
    tensor at the start of a block. Their difference is the rank's **offset**.
    """

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        self._parameters: list[Tensor] = list(parameters)
        *self._starts, size = itertools.accumulate(
            (BLOCK * blocks_of(each.numel()) for each in parameters), initial=0
        )
        self.own, self.center = (parameters[0].new_zeros(size) for _ in range(2))
        self._own_views, self._center_views = self.views(self.own), self.views(self.center)
        self.offset_sums = self.own.new_zeros((), dtype=torch.float32)  # finite if all have been
        self.follow_center()

    def views(self, flat: Tensor) -> list[Tensor]:
        """The tensors in a flat one, each with its parameter's shape and memory order."""
        return [
            flat.as_strided(each.shape, torch.empty_like(each, device="meta").stride(), start)
            for each, start in zip(self._parameters, self._starts, strict=True)
        ]

    @torch.no_grad()
    def follow_center(self) -> Tensor:
        """Take up what the script has written to the parameters. Returns where it has not.

        A write replaces the rank's unsent steps too, as a load must. A step that is not finite
        is dropped, or it would spoil the weights that the script goes back to.
        """
        offset = self.own.sub_(self.center)
        self.offset_sums += offset.sum(dtype=torch.float32)
        torch._foreach_sub_(self._center_views, self._parameters)
        kept = self.center == 0
        torch._foreach_copy_(self._center_views, self._parameters)
        offset.nan_to_num_(0, 0, 0).mul_(kept).add_(self.center)
        return kept

    def move_center(self, change: Tensor, views: list[Tensor]) -> None:
        """Add a flat `change`, of which `views` are the tensors. The private weights stay."""
        self.center += change
        torch._foreach_add_([each.data for each in self._parameters], views)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Point the parameters at the private weights. Whatever is written to them stays there."""
        centers = [each.data for each in self._parameters]
        try:
            for parameter, own in zip(self._parameters, self._own_views, strict=True):
                parameter.data = own
            yield
        finally:
            for parameter, own, center in zip(
                self._parameters, self._own_views, centers, strict=True
            ):
                written, parameter.data = parameter.data, center
                if written.data_ptr() not in (own.data_ptr(), center.data_ptr()):  # `.data = ...`
                    own.copy_(written)

    @contextlib.contextmanager
    def brought_back(self) -> Iterator[None]:
        """The script may have moved or cast a model that it has done with. Undo that meanwhile."""
        places = [(each.device, each.dtype) for each in self._parameters]
        for parameter in self._parameters:
            parameter.data = parameter.data.to(self.own)
        yield
        for parameter, place in zip(self._parameters, places, strict=True):
            parameter.data = parameter.data.to(*place)
