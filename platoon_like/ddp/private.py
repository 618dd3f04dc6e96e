"""A rank's private weights, which stand in for the center only while PyTorch computes."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

from platoon_like.cluster.bits import BLOCK
from platoon_like.ddp import signals
from platoon_like.ddp.codes import blocks_of

PIECE_ELEMENTS = 2**23  # that are worked on at once, unless one tensor has more
CUDA_GRAPHS = "the script has CUDA graphs, whose replays would not use private weights"


class Layout:
    """Where tensors lie in a flat one: each at the start of a block."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        *starts, self.size = itertools.accumulate(
            (BLOCK * blocks_of(each.numel()) for each in tensors), initial=0
        )
        self._places = [
            (each.shape, torch.empty_like(each, device="meta").stride(), start)
            for each, start in zip(tensors, starts, strict=True)
        ]

    def views(self, flat: Tensor) -> list[Tensor]:
        """The tensors in a flat one, each with its original's shape and memory order."""
        return [flat.as_strided(*place) for place in self._places]


class PrivateWeights(Layout):
    """For parameters of one dtype. They hold the center, and the flat `own` the private weights."""

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        super().__init__(parameters)
        self.parameters: list[Tensor] = list(parameters)
        self.own = parameters[0].new_zeros(self.size)
        self.own_views = self.views(self.own)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Point the parameters at the private weights. Whatever is written to them stays there."""
        centers = [each.data for each in self.parameters]
        try:
            for parameter, own in zip(self.parameters, self.own_views, strict=True):
                parameter.data = own
            yield
        finally:
            for parameter, own, center in zip(
                self.parameters, self.own_views, centers, strict=True
            ):
                written, parameter.data = parameter.data, center
                if written.data_ptr() not in (own.data_ptr(), center.data_ptr()):  # `.data = ...`
                    own.copy_(written)


class OffsetWeights(PrivateWeights):
    """Private weights that last. `center` is a flat copy of the center, and their difference is
    the rank's **offset**.
    """

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        super().__init__(parameters)
        self.center = torch.zeros_like(self.own)
        self._center_views = self.views(self.center)
        self.offset_sums = self.own.new_zeros((), dtype=torch.float32)  # finite if all have been
        self.follow_center()

    @torch.no_grad()
    def follow_center(self) -> Tensor:
        """Take up what the script has written to the parameters. Returns where it has not.

        A write replaces the rank's unsent steps too, as a load must. A step that is not finite
        is dropped, or it would spoil the weights that the script goes back to.
        """
        offset = self.own.sub_(self.center)
        self.offset_sums += offset.sum(dtype=torch.float32)
        torch._foreach_sub_(self._center_views, self.parameters)
        kept = self.center == 0
        torch._foreach_copy_(self._center_views, self.parameters)
        offset.nan_to_num_(0, 0, 0).mul_(kept).add_(self.center)
        return kept

    def move_center(self, change: Tensor, views: list[Tensor]) -> None:
        """Add a flat `change`, of which `views` are the tensors. The private weights stay."""
        self.center += change
        torch._foreach_add_([each.data for each in self.parameters], views)

    @contextlib.contextmanager
    def brought_back(self) -> Iterator[None]:
        """The script may have moved or cast a model that it has done with. Undo that meanwhile."""
        places = [(each.device, each.dtype) for each in self.parameters]
        for parameter in self.parameters:
            parameter.data = parameter.data.to(self.own)
        yield
        for parameter, place in zip(self.parameters, places, strict=True):
            parameter.data = parameter.data.to(*place)


Piece = TypeVar("Piece", bound=PrivateWeights)


class PrivateModel(Generic[Piece]):
    """The private weights of all of a model's pieces."""

    def __init__(self, pieces: Iterable[Piece]) -> None:
        self.pieces = list(pieces)
        self.is_in_use = False

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """It may be nested. A signal handler, which may save, runs only once the center is back."""
        if self.is_in_use:
            yield
            return
        with signals.held_back(), contextlib.ExitStack() as held:
            held.callback(torch.clear_autocast_cache)  # which may hold casts of private weights
            held.callback(setattr, self, "is_in_use", False)
            self.is_in_use = True
            for piece in self.pieces:
                held.enter_context(piece.in_use())
            yield


def gradients_of(parameters: Sequence[Tensor]) -> list[Tensor]:
    return [each.grad for each in parameters if each.grad is not None]


def pieces_of(parameters: Sequence[nn.Parameter]) -> Iterator[list[nn.Parameter]]:
    """Lists of one dtype, which are small enough to keep temporary tensors small."""
    for dtype in dict.fromkeys(each.dtype for each in parameters):
        piece, size = list[nn.Parameter](), 0
        for parameter in (each for each in parameters if each.dtype == dtype):
            if piece and size + parameter.numel() > PIECE_ELEMENTS:
                yield piece
                piece, size = [], 0
            piece.append(parameter)
            size += parameter.numel()
        yield piece
