"""A user's model as the center sees it: named blocks of memory."""

import contextlib
import difflib
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from platoon_like.center.layout import FLOATS, ITEM_BYTES, Frozen, Layout, Tensor
from platoon_like.errors import Error

if TYPE_CHECKING:
    from platoon_like.worker.adapters.torch.optimizers import Optimizers


@dataclass(frozen=True)
class View:
    """One tensor where it lies. Holding `owner` keeps that memory from being freed or reused."""

    tensor: Tensor
    address: int
    device: str
    owner: Any

    @classmethod
    def of(
        cls,
        name: str,
        dtype: str,
        shape: Sequence[int],
        strides: Sequence[float],
        address: int,
        device: str,
        owner: Any,
        buffer: bool = False,
        local: bool = False,
    ) -> "View":
        """Describe a tensor, or refuse one that a pass cannot handle. `strides` counts elements."""
        if dtype not in ITEM_BYTES:
            remedy = "; register a constant buffer with persistent=False" * buffer
            raise Error(f"{name!r} is {dtype}; weights may be {', '.join(FLOATS)}{remedy}")
        order = _memory_order(shape, strides)
        if order is None or address % ITEM_BYTES[dtype]:
            raise Error(f"{name!r} is a strided or unaligned view; give it memory of its own")
        return cls(Tensor(name, dtype, tuple(shape), order, buffer, local), address, device, owner)

    @property
    def end(self) -> int:
        return self.address + self.tensor.nbytes


@dataclass(frozen=True)
class Survey:
    """All of a model's tensors at one moment."""

    views: list[View]
    layout: Layout
    device: str

    @classmethod
    def of(cls, views: Iterable[View], frozen: Iterable[Frozen] = ()) -> "Survey":
        views = list(views)
        sized = [view for view in views if view.tensor.nbytes]
        if not any(view.tensor.dtype in FLOATS for view in sized):
            raise Error("the model has no trainable floating-point weights")
        for view in sized:
            if view.device != sized[0].device:
                raise Error(
                    f"{sized[0].tensor.name!r} is on {sized[0].device} and {view.tensor.name!r} "
                    f"on {view.device}; move the whole model to worker.device"
                )
        tied = set(_tied(sized))
        views = [view for view in views if view.tensor.name not in tied]
        return cls(views, Layout(tuple(v.tensor for v in views), tuple(frozen)), sized[0].device)

    @property
    def addresses(self) -> list[int]:
        return [view.address for view in self.views]


class Gradients(NamedTuple):
    """A model's gradients, laid out as their weights are. Zeros stand in for missing ones."""

    addresses: list[int]  # for each tensor of the layout; 0 for one that is not trained
    unused: int  # a bit for each tensor that has only zeros
    forget: Callable[[int], None]  # takes such bits, and sets those gradients back to None
    set_aside: Callable[[], contextlib.AbstractContextManager[None]]  # hides them from the script
    may_overflow: bool  # whether a loss scaler may handle a gradient that is not finite
    # For the n largest gradients: their squared norms, and their counts of nonzero elements.
    squares: Callable[[int], list[float]] = lambda _: []
    used: Callable[[int], list[int]] = lambda _: []
    owners: Sequence[Any] = ()  # they keep `addresses` valid, even after `forget`


class Model(Protocol):
    """What the worker needs from a framework."""

    user_model: Any

    @property
    def unoptimized(self) -> str | None:
        """The name of a trainable tensor that no optimizer has, if there is one."""

    @property
    def optimizers(self) -> "Optimizers | None": ...

    def survey(self) -> Survey: ...

    def moved(self, steps: int | None = None) -> bool:
        """A quick check of whether the latest survey may be out of date.

        If `steps` gives the steps since the last call, a large model is checked one part a step.
        """

    def stream(self, device: str) -> int | None:
        """The CUDA stream that writes to the weights, if it is known that no other does."""

    def gradients(self, given: Any, optimizer: int | None) -> Gradients:
        """The gradients of the surveyed tensors. `given` is what the script passed, if anything."""

    def optimizer_of(self, name: str) -> int: ...

    def own_state(self) -> dict[str, Any]:
        """What a checkpoint must hold beside the tensors and the script's `state`, by name."""

    def before_first_step(self) -> None: ...

    def after_first_step(self) -> list[str]:
        """Refuse what the first step shows to be wrong. Return the buffers that may be queues."""

    def evaluating(self) -> contextlib.AbstractContextManager[None]:
        """Put the model in evaluation mode, and restore its mode afterwards."""


def local_names(local: Iterable[str], names: Collection[str]) -> set[str]:
    """The `names` that are in `local`, or lie under a submodule that is."""
    found = set()
    for wanted in local:
        if not (named := {name for name in names if f"{name}.".startswith(f"{wanted}.")}):
            nearest = "".join(difflib.get_close_matches(wanted, names, n=1, cutoff=0))
            raise Error(
                f"local names {wanted!r}, and the model has no parameter, persistent buffer or "
                f"submodule that holds one by that name; the nearest is {nearest!r}"
            )
        found |= named
    return found


def _memory_order(shape: Sequence[int], strides: Sequence[float]) -> tuple[int, ...] | None:
    """The axes from outermost to innermost, or None if the elements leave gaps or repeat."""
    if math.prod(shape) == 0:
        return tuple(range(len(shape)))
    # An axis of length 1 may have any stride, so it keeps its place.
    long_axes = [axis for axis, length in enumerate(shape) if length > 1]
    inner_first = sorted(long_axes, key=lambda axis: strides[axis])
    step = 1
    for axis in inner_first:
        if strides[axis] != step:
            return None
        step *= shape[axis]
    return tuple(inner_first.pop() if length > 1 else axis for axis, length in enumerate(shape))


def _tied(views: list[View]) -> Iterator[str]:
    """The names of tensors that lie within another tensor, which is exchanged for both."""
    outer, *others = sorted(views, key=lambda view: (view.address, -view.end))
    for view in others:
        if view.address >= outer.end:
            outer = view
        elif view.end <= outer.end and view.tensor.dtype == outer.tensor.dtype:
            yield view.tensor.name
        else:
            raise Error(
                f"{outer.tensor.name!r} and {view.tensor.name!r} overlap in part; "
                "give each memory of its own"
            )
