"""How an optimizer's steps follow its gradients, its rate and its weight decay.

Names do not tell: one library's SGD and Lion have Adam's settings. So a miniature takes some steps,
and another takes them with one of those three doubled.
"""

import contextlib
import functools
import math
import warnings
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from platoon_like.worker.adapters.torch.miniature import miniature, weights_of

STEPS = 8  # RAdam's first five are SGD's
SMALL, HUGE = 1e-3, 1e4  # a realistic gradient, and a factor that makes the miniature's rate 1
TOLERANCE = 0.1
RAMP = 0.95  # the decay assumed for an optimizer with no average of squared gradients

Group = dict[str, Any]


class Scaling(NamedTuple):
    normalised: bool  # its steps do not grow with the gradients; else they do in proportion
    decays_apart: bool  # it is normalised, and its weight decay is no part of the gradient
    caps_rate: bool = False  # as PyTorch's Adafactor does, at 1/√t


def measure(optimizer: Optimizer) -> Scaling | None:
    """Find out how the optimizer's steps scale, by trying a miniature.

    Returns None if it cannot be tried, if its steps do not follow its rate, or if they are neither
    independent of the gradients' size nor proportional to it.
    """
    device = weights_of(optimizer)[0].device
    with (
        contextlib.suppress(Exception),
        warnings.catch_warnings(action="ignore"),
        torch.random.fork_rng([device] if device.type == "cuda" else []),
    ):
        grows = functools.partial(_grows, optimizer)
        normalised = grows("gradient", 1, by=1) and grows("gradient", SMALL, by=1)
        if grows("rate", 1) and (normalised or grows("gradient", 1)):
            decays_apart = normalised and grows("decay", 10, gradient=0)
            return Scaling(normalised, decays_apart, caps_rate=not grows("rate", HUGE))
    return None


def own_share(group: Group, own_steps: int, steps: int) -> float:
    """The share of a normalised optimizer's divisor that comes from the latest `own_steps`."""
    if (power := group.get("beta2_decay", group.get("decay_rate"))) and power > -1:  # Adafactor
        forgotten = (steps ** (1 + power) - (steps - own_steps) ** (1 + power)) / (1 + power)
        return 1.0 if own_steps == steps else 1 - math.exp(-forgotten)
    if "initial_accumulator_value" in group:  # Adagrad sums them all
        return own_steps / steps
    if (decay := moment_decay(group)) is None:
        return 1 - RAMP**own_steps
    return (1 - decay**own_steps) / (1 - decay**steps)


def moment_decay(group: Group) -> float | None:
    """The decay of the moving average of squared gradients: Adam's β₂, or RMSprop's alpha."""
    decay = group["betas"][1] if "betas" in group else group.get("alpha", group.get("rho"))
    return float(decay) if decay and group.get("eps") else None


def _moves(
    optimizer: Optimizer, gradient: float = 1, rate: float = 1, decay: float = 0
) -> list[float]:
    """How far each tensor moves in its last step, before which the rate is changed."""
    small, generator = miniature(optimizer), torch.Generator().manual_seed(0)

    def noise(like: torch.Tensor) -> torch.Tensor:
        return torch.randn(like.shape, generator=generator, device="cpu").to(like.device)

    _start_afresh(small)
    weights = [tensor for tensor in weights_of(small) if tensor.numel()]
    for tensor in weights:
        tensor.data = noise(tensor).sign() / 8
    for step in range(1, STEPS + 1):
        for group in small.param_groups:
            group["lr"] *= rate if step == STEPS else 1
            group["weight_decay"] = decay
        before = [tensor.detach().clone() for tensor in weights]
        for tensor in weights:
            tensor.grad = gradient * (1 + noise(tensor) / 4)
        small.step()
    return [float((now.detach() - was).norm()) for now, was in zip(weights, before, strict=True)]


def _grows(optimizer: Optimizer, key: str, value: float, by: float = 2, **others: float) -> bool:
    """Whether the steps grow `by` that factor when the argument `key` of `_moves` is doubled."""
    before, after = (_moves(optimizer, **{key: n * value}, **others) for n in (1, 2))
    pairs = zip(before, after, strict=True)
    return all(b > 0 and math.isclose(a / b, by, rel_tol=TOLERANCE) for b, a in pairs)


def _start_afresh(small: Optimizer) -> None:
    """Drop the miniature's state. State that it was made with, as Adagrad's is, becomes float32."""
    for tensor, state in list(small.state.items()):
        if isinstance(state, dict) and state.get("step") == 0:
            state |= {key: part.float() for key, part in state.items() if torch.is_tensor(part)}
        elif torch.is_tensor(tensor):
            del small.state[tensor]
