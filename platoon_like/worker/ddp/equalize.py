"""Going back to DDP, which keeps the ranks equal only if they begin so."""

import gc
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from platoon_like.worker.adapters.torch.miniature import weights_of
from platoon_like.worker.ddp.collectives import Collectives


def equalize(
    collectives: Collectives, tensors: Mapping[str, torch.Tensor], optimizers: Sequence[Optimizer]
) -> None:
    """All take rank 0's weights and optimizer state, as they would from its checkpoint."""
    trained = [(each, tensor) for each in optimizers for tensor in weights_of(each)]
    states = [each.state.get(tensor, {}) for each, tensor in trained]
    scalers = [o for o in gc.get_objects() if issubclass(type(o), torch.GradScaler)]
    scales = [scaler.state_dict() for scaler in scalers if scaler.is_enabled()]
    weights, states, scales = collectives.broadcast([tensors, states, scales[:1]])
    for name, value in weights.items():
        tensors[name].data.copy_(value)
    for (optimizer, tensor), state in zip(trained, states, strict=False):
        own = optimizer.state.pop(tensor, {})
        if state:
            optimizer.state[tensor] = {k: _placed(v, own.get(k), tensor) for k, v in state.items()}
    for scaler in scalers if scales else ():
        kept = {key: scales[0][key] for key in ("scale", "_growth_tracker")}
        scaler.load_state_dict(scaler.state_dict() | kept)


def _placed(value: Any, own: Any, parameter: torch.Tensor) -> Any:
    """Where the rank's own was, and in its memory order."""
    if not isinstance(value, torch.Tensor):
        return value
    if isinstance(own, torch.Tensor) and own.shape == value.shape:
        return own.copy_(value)
    return value.to(parameter.device) if value.dim() else value
