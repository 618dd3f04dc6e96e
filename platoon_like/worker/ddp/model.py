"""A script's DDP modules as one model, of the tensors that DDP keeps equal."""

from collections.abc import Mapping, Sequence

import torch
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import Optimizer

from platoon_like.worker.adapters.torch.module import ModuleModel, named_tensors


class Wrapped:
    """What is known of a DDP module. It holds no tensor, so that the script can free them."""

    def __init__(self, ddp: DDP) -> None:
        averaged = [  # DDP decides that once, whatever is frozen later
            tensor
            for name, tensor in ddp.module.named_parameters()
            if tensor.requires_grad and name not in ddp.parameters_to_ignore
        ]
        self.averaged = set(map(id, averaged))
        self.gradient_bytes = sum(tensor.nbytes for tensor in averaged)
        self.syncs = False  # whether its latest forward pass was outside `no_sync()`
        self.awaited = False  # whether the backward pass of that has yet to begin
        self.trains_in_eval_mode = False

    def is_being_trained(self, ddp: DDP) -> bool:
        """By the backward pass under way, which `autograd.grad` does not, and so DDP ignores."""
        trained = (t for t in ddp.module.parameters() if t.requires_grad and id(t) in self.averaged)
        try:
            return any(
                torch._C._will_engine_execute_node(get_gradient_edge(t).node) for t in trained
            )
        except RuntimeError:  # `autograd.grad` was asked for that very parameter
            return False


class DDPModel(ModuleModel):
    """Frozen weights, and buffers that DDP does not broadcast, remain each rank's own."""

    def __init__(self, modules: Mapping[DDP, Wrapped], optimizers: Sequence[Optimizer]) -> None:
        self.wrappers = list(modules)
        inner = [ddp.module for ddp in modules]
        whole = inner[0] if len(inner) == 1 else torch.nn.ModuleList(inner)
        self.averaged = {key for wrapped in modules.values() for key in wrapped.averaged}
        shared = self.averaged | {
            id(buffer)
            for ddp in modules
            for name, buffer in ddp.module.named_buffers()
            if ddp.broadcast_buffers and name not in ddp.parameters_to_ignore
        }
        self._names = {name for name, t in named_tensors(whole).items() if id(t) in shared}
        super().__init__(whole, list(optimizers), (), [])
        self._frozen_versions = {}
        self._sharers = {
            module
            for ddp in modules
            for module in ddp.modules()
            if any(id(tensor) in self.averaged for tensor in module.parameters())
        }

    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: t for name, t in super().tensors().items() if name in self._names}

    def is_in(self, module: torch.nn.Module) -> bool:
        return module in self._sharers
