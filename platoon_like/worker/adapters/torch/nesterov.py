"""Nesterov's momentum for PyTorch's Adam and AdamW, which have no setting for it.

Adam steps along its momentum m' = β₁m + (1 − β₁)g. Nesterov's step is along β₁m' + (1 − β₁)g,
which is β₁²m + (1 − β₁²)g. So Adam takes its step with β₁² in place of β₁, and the momentum that
it has stored is then corrected to m'. Between steps, its state is that of a plain Adam.
"""

from typing import Any

import torch
from torch.optim import Adam, AdamW, Optimizer

Group = dict[str, Any]


def applies(optimizer: Optimizer, group: Group) -> bool:
    """Whether the group's momentum is known to be a moving average of `.grad` as it stands."""
    if type(optimizer) not in (Adam, AdamW) or group["maximize"] or not group["betas"][0]:
        return False
    decays_apart = group.get("decoupled_weight_decay", type(optimizer) is AdamW)
    return bool(decays_apart or not group["weight_decay"])


def betas(group: Group) -> tuple[Any, Any]:
    """The betas with which Adam's step is Nesterov's."""
    first, second = group["betas"]
    return first * first, second


def bias_factor(group: Group, step: int) -> float:
    """The factor on the rate that turns Adam's correction for bias, under `betas`, into Nesterov's.

    Adam divides by 1 − β₁²ᵗ, where the gradients in Nesterov's direction weigh 1 − β₁ᵗ⁺¹ in all.
    """
    first = float(group["betas"][0])
    return (1 - first ** (2 * step)) / (1 - first ** (step + 1))


@torch.no_grad()
def correct_momentum(optimizer: Optimizer, group: Group) -> None:
    """Make the momentum plain Adam's, after a step with `betas`. The group has its own again."""
    if getattr(optimizer, "found_inf", False):  # a GradScaler has told a fused step to do nothing
        return
    if stepped := [tensor for tensor in group["params"] if tensor.grad is not None]:
        momenta = [optimizer.state[tensor]["exp_avg"] for tensor in stepped]
        gradients = [tensor.grad for tensor in stepped]
        torch._foreach_lerp_(momenta, gradients, 1 - 1 / float(group["betas"][0]))
