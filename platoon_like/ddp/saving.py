"""Saves: that of `platoon-like save`, and the script's own distributed checkpoints."""

import functools
from typing import Any

import safetensors.torch
import torch
from torch.nn.parallel import DistributedDataParallel as DDP

from platoon_like.ddp.status import Status
from platoon_like.errors import Error
from platoon_like.run.directory import RunDir
from platoon_like.system import disk


def save(modules: list[DDP], run: RunDir, status: Status) -> None:
    """Write the model's weights, apart from frozen ones. A failure is only reported."""
    inner = [ddp.module for ddp in modules]
    model = inner[0] if len(inner) == 1 else torch.nn.ModuleList(inner)
    names = {}  # of each tensor, the first if it is tied
    for name, tensor in reversed(model.state_dict(keep_vars=True).items()):
        is_frozen = isinstance(tensor, torch.nn.Parameter) and not tensor.requires_grad
        if isinstance(tensor, torch.Tensor) and not is_frozen:
            names[tensor] = name
    copies = {name: t.detach().to("cpu", copy=True).contiguous() for t, name in names.items()}
    try:
        with disk.replacing(run.center) as partial:
            partial.write_bytes(safetensors.torch.save(copies, {"format": "pt"}))
        status.save_failure = None
    except Error as error:
        status.save_failure = str(error)


@functools.cache
def save_checkpoints_from_one_rank() -> None:
    """`torch.distributed.checkpoint` takes each tensor that all ranks have from any one of them.
    It would pair one rank's first moments with another's second, so make it take all from one.
    """
    from torch.distributed.checkpoint.default_planner import DefaultSavePlanner

    create = DefaultSavePlanner.create_global_plan

    @functools.wraps(create)
    def from_the_lowest_rank(planner: Any, all_plans: Any) -> Any:
        planner.dedup_save_to_lowest_rank = True
        return create(planner, all_plans)

    DefaultSavePlanner.create_global_plan = from_the_lowest_rank  # type: ignore[method-assign, assignment]
