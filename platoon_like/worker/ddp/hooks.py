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
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from platoon_like.worker.adapters.torch.optimizer import untraced
from platoon_like.worker.ddp.rank import Rank

Method = Callable[..., Any]

LOOKS = ("state_dict", "load_state_dict", "__getstate__", "_apply")  # copies, and `to()`


def install(at_exit: contextlib.ExitStack) -> None:
    rank = Rank()
    _wrap(DDP, "__init__", untraced(rank.wrap))
    _wrap(DDP, "forward", functools.partial(_forward, untraced(rank.forward)))
    _wrap(DDP, "_sync_buffers", untraced(rank.sync_buffers))
    _wrap(Join, "__enter__", rank.join)
    for name in LOOKS:
        _wrap(Module, name, functools.partial(_look, rank))
    _wrap(Module, "train", functools.partial(_set_mode, rank))
    register_optimizer_step_pre_hook(untraced(lambda optimizer, *_: rank.begin_step(optimizer)))
    register_optimizer_step_post_hook(untraced(lambda optimizer, *_: rank.end_step(optimizer)))
    os.register_at_fork(after_in_child=rank.disown)
    at_exit.callback(rank.close)


def _wrap(owner: type, name: str, around: Method) -> None:
    """`around` takes the method, and then its arguments."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def wrapped(self: object, /, *args: Any, **kwargs: Any) -> Any:
        return around(method, self, *args, **kwargs)

    setattr(owner, name, wrapped)


@functools.partial(untraced, recursive=False)  # the module inside may well be compiled
def _forward(begin: Method, forward: Method, ddp: DDP, /, *args: Any, **kwargs: Any) -> Any:
    with begin(ddp, (args, kwargs)) as under_way:
        under_way.output = forward(ddp, *args, **kwargs)
    return under_way.output


def _look(rank: Rank, method: Method, module: Module, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or not rank.shows_center_in(module):
        return method(module, *args, **kwargs)
    with untraced(rank.looking)():
        return method(module, *args, **kwargs)


def _set_mode(rank: Rank, train: Method, module: Module, /, mode: bool = True) -> Any:
    return train(module, mode) if mode else _look(rank, train, module, mode)
