"""Finding out whether an optimizer writes the weights from a copy of its own.

Two miniature copies of it are given the same gradients, and one has its weights shifted as an
exchange would. An optimizer that works on the weights as it finds them keeps that shift. The
gradients are zero by then, since some choose their steps by how far the weights have come.
"""

import warnings

import torch
from torch.optim import Optimizer

from platoon_like.worker.adapters.torch import library
from platoon_like.worker.adapters.torch.miniature import miniature, weights_of

STEPS = 30  # before the shift and after it; Lookahead may make its copy only after several
KEPT = 0.9  # the share of the shift that must survive


def undoes_exchanges(optimizer: Optimizer) -> bool:
    """Whether the optimizer overwrites an exchange's change to the weights.

    Also False if it cannot be tried, as when it needs a closure or sparse gradients.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            return all(_share_kept(optimizer, direction) < KEPT for direction in (1, -1))
    except Exception:
        return False


def _share_kept(optimizer: Optimizer, direction: int) -> float:
    plain, shifted = miniature(optimizer), miniature(optimizer)
    pairs = list(zip(weights_of(plain), weights_of(shifted), strict=True))
    generator, device = torch.Generator().manual_seed(0), str(pairs[0][0].device)

    def signs(like: torch.Tensor) -> torch.Tensor:
        return torch.randn(like.shape, generator=generator, device="cpu").sign().to(like)

    def gap_after(steps: int, gradient: float = 0.0) -> torch.Tensor:
        for _ in range(steps):
            for one, other in pairs:
                one.grad = gradient * signs(one)
                other.grad = one.grad.clone()
            noise = library.random_state(device)
            plain.step()
            library.set_random_state(noise, device)
            shifted.step()
        return torch.cat([(b.detach().double() - a.detach()).flatten() for a, b in pairs])

    gap_after(STEPS, gradient=1.0)
    for _, weights in pairs:
        weights.data += direction * signs(weights) * weights.data.abs().max().clamp(min=0.25) / 16
    shift = gap_after(1)  # what a constraint, such as a mask or a clamp, has let through
    return float(gap_after(STEPS) @ shift / (shift @ shift)) if shift.any() else 0.0
