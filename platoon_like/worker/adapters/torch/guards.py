"""Holding back each use of a PyTorch weight until the exchange in flight is done with it.

Hooks on modules would miss a weight that is read without its module being called. So until a
weight's stripes are done, fetching it from its module waits. For references that the script already
holds, its class is also swapped for one that PyTorch consults at almost every operation.
The tensors themselves stay the same objects, and between exchanges nothing of this is left.
"""

import bisect
import itertools
import os
import sys
import threading
import warnings
import weakref
from collections import Counter, UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch._dynamo import convert_frame
from torch._dynamo.callback import callback_handler
from torch.nn import Module, Parameter

from platoon_like.worker.adapters.model import Survey
from platoon_like.worker.adapters.torch import streams

_PLAIN: tuple[type, ...] = (Parameter, torch.Tensor)
# These read no values. Optimizers ask for some of them before the forward pass.
_FIELDS = ("grad", "requires_grad", "shape", "dtype", "device", "ndim", "is_cuda")
_HARMLESS = {
    *(getattr(torch.Tensor, field).__get__ for field in _FIELDS),
    *(getattr(torch.Tensor, method) for method in ("size", "dim", "numel")),
    torch.Tensor.grad.__set__,  # type: ignore[union-attr]
}


class _Post(NamedTuple):
    """An attribute to swap until the center's first `need` bytes are done."""

    need: int
    owner: object
    name: str
    guard: Callable[[Any], object]  # makes the guard from the attribute's plain value


class Guards:
    """Makes each use of a weight wait for the exchange in flight.

    `wait_for(n)` waits until the center's first n bytes are done, and returns how many are.
    """

    def __init__(self, model: Module, wait_for: Callable[[int], int]) -> None:
        self._model, self._wait_for = model, wait_for
        self._classes = {plain: _guarded(plain, self._admit) for plain in _PLAIN}
        self._survey: Survey | None = None
        self._scripted = any(isinstance(m, torch.jit.ScriptModule) for m in model.modules())
        self._needs: dict[int, int] = {}  # by a tensor's id
        self._posts: list[_Post] = []  # the largest need first
        self._posted: list[tuple[_Post, object]] = []  # each with its attribute's plain value
        self._weights: list[torch.Tensor] = []  # with the views of them that the modules hold
        self._unguarded: list[torch.Tensor] = []  # those of a class that cannot be swapped
        self._lifting = threading.Lock()
        alive = weakref.ref(self)  # these hooks last as long as the process

        def wait_for_all(*_: object) -> None:
            if guards := alive():
                guards._wait(sys.maxsize)

        callback_handler.register_start_callback(wait_for_all)  # or it would compile guards
        streams.watch().before_a_capture.append(wait_for_all)
        os.register_at_fork(before=wait_for_all)  # a child has no thread to wait for

    def obstacle(self) -> str | None:
        """Why guards cannot work, if the weights may be read without Python seeing it."""
        # A compiled function may use any model, so all that counts is whether there is one.
        if convert_frame.FRAME_COUNTER:
            return "the script uses torch.compile"
        if streams.watch().has_graphs:
            return "the script uses CUDA graphs"
        return "the model uses TorchScript" if self._scripted else None

    def see_everything(self, survey: Survey) -> bool:
        """Whether the script has no view of a weight, and no CUDA stream, that the guards miss."""
        if survey.device != "cpu" and streams.only(survey.device) is None:
            return False
        if survey is not self._survey:
            self._plan(survey)
        return not self._unguarded and not _have_other_views(self._weights)

    def post(self, survey: Survey) -> int:
        """Guard every weight. Return the bytes to wait for now, for those that have no guard."""
        if survey is not self._survey:
            self._plan(survey)
        self._posted = [(post, getattr(post.owner, post.name)) for post in self._posts]
        for post, plain in self._posted:
            object.__setattr__(post.owner, post.name, post.guard(plain))
        for tensor in self._unguarded:
            warnings.warn(
                f"sync.overlap cannot guard a {type(tensor).__name__}, so step() waits until "
                "the exchange has passed the last of them",
                stacklevel=1,
            )
        return max((self._needs[id(tensor)] for tensor in self._unguarded), default=0)

    def lift(self, done: int = sys.maxsize) -> None:
        """Take the guards off the weights in the center's first `done` bytes."""
        with self._lifting:
            while self._posted and self._posted[-1][0].need <= done:
                post, plain = self._posted[-1]
                object.__setattr__(post.owner, post.name, plain)
                self._posted.pop()

    def _admit(self, tensor: object) -> None:
        self._wait(self._needs.get(id(tensor), 0))

    def _wait(self, size: int) -> None:
        if (next_up := self._posted[-1:]) and next_up[0][0].need <= size:
            self.lift(self._wait_for(size))

    def _plan(self, survey: Survey) -> None:
        """Work out which bytes of the center each tensor must wait for.

        That goes by address, so that tied weights and views wait for the tensor that they lie in.
        """
        ends = survey.layout.rows(survey.addresses)[:, 2].tolist()
        spans = sorted(
            (view.address, view.end, end)
            for view, end in zip(survey.views, ends, strict=True)
            if view.tensor.nbytes
        )
        modules = list(self._model.modules())
        tensors = {id(t): t for module in modules for t in _tensors(vars(module).values())}
        self._needs = needs = {key: _need(tensor, spans) for key, tensor in tensors.items()}
        self._survey, self._weights = survey, [t for key, t in tensors.items() if needs[key]]
        self._unguarded = [t for t in self._weights if type(t) not in self._classes]
        self._posts = [
            _Post(needs[id(tensor)], tensor, "__class__", self._classes.get)
            for tensor in self._weights
            if type(tensor) in self._classes
        ]
        for module, name in itertools.product(modules, ("_parameters", "_buffers")):
            if need := max(
                (needs.get(id(t), 0) for t in getattr(module, name).values()), default=0
            ):
                self._posts.append(_Post(need, module, name, partial(_Table, self._admit)))
        self._posts.sort(key=lambda post: -post.need)


class _Table(UserDict[str, Any]):
    """Stands before a module's own dict of tensors, and calls `admit` on each that is fetched."""

    def __init__(self, admit: Callable[[object], None], tensors: dict[str, Any]) -> None:
        self._admit, self.data = admit, tensors

    def __getitem__(self, name: str) -> Any:
        self._admit(tensor := self.data[name])
        return tensor

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


def _guarded(plain: type, admit: Callable[[torch.Tensor], None]) -> type:
    """A subclass of `plain` that calls `admit`, which must turn the tensor back into a `plain`."""

    class Guarded(plain):  # type: ignore[misc]
        @classmethod
        def __torch_function__(
            cls,
            function: Callable[..., Any],
            types: object,
            args: Iterable[Any] = (),
            kwargs: Mapping[str, Any] | None = None,
        ) -> Any:
            kwargs = kwargs or {}
            if function not in _HARMLESS:
                for tensor in _tensors((*args, *kwargs.values())):
                    if type(tensor) is cls:
                        admit(tensor)
                return function(*args, **kwargs)
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)

        def __deepcopy__(self, memo: dict[int, Any]) -> Any:
            admit(self)  # or the copy would be of this class
            return self.__deepcopy__(memo)

    return Guarded


def _have_other_views(tensors: list[torch.Tensor]) -> bool:
    """Whether any tensor but these lies in their memory, as `.data` or a graph's saved view does.

    A storage counts its tensors, and its own Python object.
    """
    known = Counter(tensor.untyped_storage() for tensor in tensors)
    return any(torch._C._storage_Use_Count(s._cdata) > n + 1 for s, n in known.items())


def _tensors(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)
        elif isinstance(value, dict):
            yield from _tensors(value.values())
        elif isinstance(value, slice):
            yield from _tensors((value.start, value.stop, value.step))


def _need(tensor: torch.Tensor, spans: list[tuple[int, int, int]]) -> int:
    """How many of the center's bytes must be done before `tensor` is used; 0 if it is no weight.

    `spans` has each weight's first and last address, and its end in the center.
    """
    if tensor.layout != torch.strided or tensor.is_nested or not tensor.numel():
        return 0
    first = tensor.data_ptr()
    reach = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    last = first + reach * tensor.element_size()
    # A flat tensor that the weights are views of covers several spans.
    low = bisect.bisect_right(spans, first, key=lambda span: span[1])
    high = bisect.bisect_right(spans, last, key=lambda span: span[0])
    return max((end for _, _, end in spans[low:high]), default=0)
