"""What a script would do across ranks under DDP, while it trains.

Workers do not wait for each other, so a gather or a mean has this worker's values alone. That will
do for a log. It is refused as soon as it would change what is trained.
"""

import contextlib
import itertools
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any, ClassVar
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from platoon_like.errors import UsageError

# These ask for a process group all the time, and are right without one.
LIBRARIES = re.compile(r"(torch(metrics)?|transformers|accelerate|lightning|peft|platoon_like)\b")
COLLECTIVE = re.compile(r"(?i).gather|gather.|all_reduce|reduce_scatter|all_to_all|broadcast$")


def refusal(what: str) -> UsageError:
    return UsageError(
        f"{what} needs DDP's collectives, and workers do not wait for each other. Do without it, "
        "or take platoon_like out of the script and start that with `platoon-like torchrun`"
    )


def called_by_a_library() -> bool:
    """Whether the function that asks this was."""
    return bool(LIBRARIES.match(sys._getframe(2).f_globals.get("__name__", "")))


class OwnValues(torch.Tensor):
    """What would have come from all ranks, and whatever is computed from that."""

    model: ClassVar[torch.nn.Module | None] = None  # while it trains

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = super().__torch_function__(function, types, args, kwargs)  # type: ignore[no-untyped-call]
        if cls.model is None:
            return result
        writes = getattr(function, "__name__", "").endswith("_") and not isinstance(args[0], cls)
        with torch._C.DisableTorchFunctionSubclass():
            outputs = tree_leaves([result, args[0] if writes else None])
            tensors = [output for output in outputs if isinstance(output, torch.Tensor)]
            if any(t.requires_grad or (writes and _lies_in(cls.model, t)) for t in tensors):
                raise refusal("training on values that are gathered or reduced across ranks")
        return result

    def __format__(self, spec: str) -> str:
        return format(self.as_subclass(torch.Tensor), spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain: Any = self.as_subclass(torch.Tensor)
        return plain.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone()


def _lies_in(model: torch.nn.Module, tensor: torch.Tensor) -> bool:
    gradients = (p.grad for p in model.parameters() if p.grad is not None)
    own = itertools.chain(model.parameters(), model.buffers(), gradients)
    address = tensor.untyped_storage().data_ptr()
    return any(not t.is_sparse and t.untyped_storage().data_ptr() == address for t in own)


class Collectives:
    """They are watched from `watch` until `close`, whenever `training()` holds."""

    def __init__(self, training: Callable[[], bool]) -> None:
        self._training, self._patches = training, contextlib.ExitStack()
        self._watching = self._used = False

    @property
    def apply(self) -> bool:
        """Whether other ranks would now have other values."""
        return self._watching and self._training()

    def watch(self, model: torch.nn.Module) -> None:
        for name, module in model.named_modules():
            if isinstance(module, torch.nn.SyncBatchNorm):
                raise refusal(f"the SyncBatchNorm {name!r}")
        OwnValues.model, self._watching = model, True
        self._patches.callback(setattr, OwnValues, "model", None)
        self._replace(torch.distributed.is_initialized, self._asking)

    def mark_results_of(self, function: Callable[..., Any]) -> None:
        self._replace(function, lambda plain: lambda *a, **k: self.mark(plain(*a, **k)))

    def mark(self, values: Any) -> Any:
        if not self.apply:
            return values
        self._used = True
        return tree_map_only(torch.Tensor, lambda t: t.detach().as_subclass(OwnValues), values)

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Around a training step, which may fail for want of the other ranks' values."""
        self._used = False
        try:
            yield
        except (IndexError, RuntimeError, ValueError) as error:
            if self.apply and "process group has not been initialized" in str(error):
                raise refusal("a call of torch.distributed") from error
            if self._used and not isinstance(error, torch.OutOfMemoryError):
                error.add_note(str(refusal("If that comes of a gather, then the step")))
            raise

    def close(self) -> None:
        self._watching = False
        self._patches.close()

    def _replace(self, function: Any, wrap: Callable[[Any], Any]) -> None:
        """Wherever it has been imported."""
        name, wrapped = function.__name__, wrap(function)
        for module in list(sys.modules.values()):
            if getattr(module, "__dict__", {}).get(name) is function:
                self._patches.enter_context(mock.patch.object(module, name, wrapped))

    def _asking(self, is_initialized: Callable[[], bool]) -> Callable[[], bool]:
        def ask() -> bool:
            if not torch.compiler.is_compiling() and self.apply:
                _object_to_a_skipped_collective(sys._getframe(1))
            return is_initialized()

        return ask


def _object_to_a_skipped_collective(asker: Any) -> None:
    """Code that finds no process group leaves out its collectives, without a word. In a module's
    forward pass they are part of the model. Elsewhere they may be for a log.
    """
    for frame, line in traceback.walk_stack(asker):
        if LIBRARIES.match(frame.f_globals.get("__name__", "")):
            return
        if any(map(COLLECTIVE.search, frame.f_code.co_names)):
            what = f"{frame.f_code.co_name}(), at {frame.f_code.co_filename}:{line},"
            if any(f.f_code.co_name == "_call_impl" for f, _ in traceback.walk_stack(frame)):
                raise refusal(what)
            warnings.warn(f"unless it only logs, {refusal(what)}", stacklevel=1)
            return
