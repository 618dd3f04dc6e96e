"""Every private member of PyTorch that the ranks use. If one is missing, the run stays with DDP."""

import contextlib
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel as DDP

ENGINE = "_engine_run_backward"  # of torch.autograd; `backward` and `grad` both end in it


def missing(ddp: DDP) -> str | None:
    """What this PyTorch lacks, or this module's process group cannot do, if anything."""
    try:
        getattr(torch.autograd, ENGINE), torch.autograd.Variable._execution_engine.queue_callback
        dist._register_comm_hook, torch.optim.Optimizer.profile_hook_step  # noqa: B018
        torch._C._will_engine_execute_node  # noqa: B018
        is_in_backward(), store(), has_hook(ddp), uses_python_reducer(ddp), counts_ranks(ddp)
        collective_counter(ddp.process_group, ddp.device)()
        timeout_of(ddp.process_group, ddp.device), groups(), collectives_of(ddp.process_group)
    except (AttributeError, RuntimeError, TypeError) as error:
        return f"PyTorch {torch.__version__} lacks something that platoon-like needs ({error})"
    return None


def collective_counter(group: Any, device: torch.device) -> Callable[[], int]:
    """A function that tells how many collectives the group has run, the script's and DDP's."""
    counter: Callable[[], int] = group._get_backend(device)._get_sequence_number_for_group
    return counter


def groups() -> list[Any]:
    """All the process groups that this rank is in."""
    return list(dist.distributed_c10d._world.pg_map)


def collectives_of(group: Any) -> int:
    """How many collectives a group has run, in those of its backends that count them."""
    count = 0
    for device in group._device_types:
        with contextlib.suppress(RuntimeError):
            count += collective_counter(group, device)()
    return count


def timeout_of(group: Any, device: torch.device) -> timedelta:
    timeout: timedelta = group._get_backend(device).options._timeout
    return timeout


def store() -> Any:
    """The key-value store through which the script's ranks have found each other."""
    return dist.distributed_c10d._get_default_store()


def has_hook(ddp: Any) -> bool:
    """Whether the script has given DDP a communication hook, written in Python or built in."""
    return bool(ddp._get_ddp_logging_data().get("comm_hook"))


def register_hook(ddp: DDP, hook: Callable[[None, dist.GradBucket], Future[Tensor]]) -> None:
    """Unlike `register_comm_hook`, it leaves nothing in `ddp` that a pickle would take along."""
    dist._register_comm_hook(ddp.reducer, None, hook)


def uses_python_reducer(ddp: DDP) -> bool:
    return bool(getattr(ddp, "_use_python_reducer", False))


def counts_ranks(ddp: DDP) -> bool:
    """Whether `Join` has told DDP to divide by the ranks that still train, and not by all."""
    return bool(ddp._join_config.enable and not ddp._divide_by_initial_world_size)


def is_enabled(join: Any) -> bool:
    return bool(getattr(join, "_enable", True))


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def will_get_gradient(parameter: Tensor) -> bool:
    """Whether the backward pass under way reaches it, outside any reentrant checkpoint."""
    return torch._C._will_engine_execute_node(get_gradient_edge(parameter).node)


def after_backward(callback: Callable[[], None]) -> None:
    """Call it when the backward pass under way has computed all, before later callbacks."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)
