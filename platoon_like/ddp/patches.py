"""Where a rank's events come from.

PyTorch's classes are wrapped, and the script's objects are left alone: a hook on a module would
go with it into every copy and every pickle.
"""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import Optimizer

from platoon_like.config import resolve
from platoon_like.ddp import internals
from platoon_like.ddp.rank import Rank
from platoon_like.ddp.rule import Scope
from platoon_like.run.directory import RunDir
from platoon_like.worker.adapters.torch.optimizer import untraced

Function = Callable[..., Any]

_untraced_itself: Callable[[Function], Function] = functools.partial(untraced, recursive=False)
_ranks: list[Rank] = []  # this process's is the last, after those of the parents that forked it


def install(at_exit: contextlib.ExitStack, config: str, directory: str) -> None:
    """`config` is TOML. `directory` is the run's, and is empty if it has none."""

    def begin_rank() -> None:
        """A forked child keeps its parent's too, since freeing a group there would crash."""
        _ranks.append(Rank(resolve.load(config), RunDir(directory) if directory else None))

    begin_rank()
    os.register_at_fork(after_in_child=begin_rank)
    at_exit.callback(lambda: _ranks[-1].close())
    _wrap(DDP, "__init__", _construct)
    _wrap(DDP, "forward", _forward)
    _wrap(DDP, "register_comm_hook", _register_comm_hook)
    _wrap(Join, "__enter__", _join)
    _wrap(torch.cuda.CUDAGraph, "capture_begin", _capture_begin)
    if hasattr(torch.autograd, internals.ENGINE):
        _wrap(torch.autograd, internals.ENGINE, _backward)
    if resolve.load(config).sync.kind.elastic and hasattr(Optimizer, "profile_hook_step"):
        # Each class of optimizer passes its `step` through this, which adds the script's hooks.
        _wrap(Optimizer, "profile_hook_step", _inside_the_hooks, static=True)
        _wrap(torch.GradScaler, "scale", _scale)


def _wrap(owner: Any, name: str, around: Function, static: bool = False) -> None:
    """`around` takes the original function, and then its arguments."""
    wrapped = _wrapped(getattr(owner, name), around)
    setattr(owner, name, staticmethod(wrapped) if static else wrapped)


def _wrapped(original: Function, around: Function) -> Function:
    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    return wrapped


class _Within:
    """A scope of the rank's, which torch.compile leaves alone while it compiles what is inside."""

    @untraced
    def __init__(self, scope: Callable[[Rank], Scope]) -> None:
        self._make_scope = scope

    @untraced
    def __enter__(self) -> "_Within":
        self._scope = self._make_scope(_ranks[-1])
        self._scope.__enter__()
        return self

    @untraced
    def __exit__(self, *error: Any) -> None:
        self._scope.__exit__(*error)

    @_untraced_itself
    def outside(self, closure: Function) -> Any:
        """Call the script's closure from within, with the scope left meanwhile."""
        self.__exit__(None, None, None)
        try:
            return closure()
        finally:
            self.__enter__()


@untraced
def _construct(construct: Function, ddp: DDP, /, *args: Any, **kwargs: Any) -> None:
    construct(ddp, *args, **kwargs)
    _ranks[-1].wrap(ddp)


@_untraced_itself
def _forward(forward: Function, ddp: DDP, /, *args: Any, **kwargs: Any) -> Any:
    with _Within(lambda rank: rank.forward(ddp, (args, kwargs))):
        return forward(ddp, *args, **kwargs)


@_untraced_itself
def _backward(run: Function, roots: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _Within(lambda rank: rank.backward(roots, kwargs.get("accumulate_grad", False))):
        return run(roots, *args, **kwargs)


def _inside_the_hooks(add_hooks: Function, step: Function) -> Any:
    return add_hooks(_wrapped(step, _step))


@_untraced_itself
def _step(step: Function, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
    with _Within(lambda rank: rank.optimizer_step(optimizer)) as within:
        if args and callable(args[0]):
            args = (functools.partial(within.outside, args[0]), *args[1:])
        elif callable(closure := kwargs.get("closure")):
            kwargs["closure"] = functools.partial(within.outside, closure)
        return step(optimizer, *args, **kwargs)


def _register_comm_hook(register: Function, ddp: DDP, /, state: object, hook: Function) -> None:
    if not _ranks[-1].takes_hook(ddp, functools.partial(hook, state)):
        register(ddp, state, hook)


def _join(enter: Function, join: Join) -> Any:
    """Ranks that have run out of data answer DDP's collectives, and would not answer ours."""
    if internals.is_enabled(join):
        _ranks[-1].leave_to_ddp("the script uses Join, for uneven inputs")
    return enter(join)


def _capture_begin(begin: Function, /, *args: Any, **kwargs: Any) -> Any:
    _ranks[-1].status.has_cuda_graphs = True
    return begin(*args, **kwargs)


def _scale(scale: Function, scaler: torch.GradScaler, /, *args: Any, **kwargs: Any) -> Any:
    _ranks[-1].status.scales_loss |= scaler.is_enabled()
    return scale(scaler, *args, **kwargs)
