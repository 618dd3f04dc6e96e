"""`platoon-like save`: one rank writes the weights that the script sees."""

import safetensors.torch
import torch
from torch.nn.parallel import DistributedDataParallel as DDP

from platoon_like.ddp.status import Status
from platoon_like.errors import Error
from platoon_like.run.directory import RunDir
from platoon_like.system import disk


def save(modules: list[DDP], run: RunDir, status: Status) -> None:
    """Frozen parameters are left out, as they are from every center. A failure is only reported."""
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
