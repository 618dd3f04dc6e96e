"""The private weights of a rank whose mean comes late: the center after a provisional step.

With Adam's moments m and v, and the rank's own newest gradient g, scaled as the script last did:

    x = center − REACH η clamp((β₁ m + (1 − β₁) g) / (√v + ε), −1, 1)

Both moments have Adam's corrections for bias. The step is linear in g, so the ranks' mean of x is
close to where the late mean will take the center. Nothing of it is kept.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Adam, AdamW, Optimizer

from platoon_like.ddp.devices import Device
from platoon_like.ddp.private import PrivateModel, PrivateWeights, pieces_of
from platoon_like.ddp.writes import checksums

REACH = 1.5  # steps. Looking further than one damps oscillations, as Nesterov's momentum does.


def obstacle(optimizer: Optimizer, parameters: Sequence[Tensor]) -> str | None:
    """Why no provisional step can be taken for these parameters of it, if none can."""
    name = type(optimizer).__name__
    if type(optimizer) not in (Adam, AdamW):
        return f"the optimizer is {name}, and only PyTorch's Adam and AdamW may be late"
    if not all(map(optimizer.state.get, parameters)):
        return f"{name} has no state for some of its weights"
    return None


class AdamPiece(PrivateWeights):
    """Parameters of one of an optimizer's groups, which have all taken `steps` steps."""

    def __init__(
        self, parameters: list[nn.Parameter], optimizer: Optimizer, group: int, steps: int
    ) -> None:
        super().__init__(parameters)
        self._optimizer, self._group, self._steps = optimizer, group, steps

    def count_step(self) -> None:
        """A GPU's optimizer has its count on the device, where the host would wait for it."""
        self._steps += 1

    def step(self, factor: Tensor, share: Tensor) -> None:
        """Turn the gradient in `own` into the weights after that `share` of a step."""
        group, own, views = self._optimizer.param_groups[self._group], self.own, self.own_views
        states = [self._optimizer.state.get(each) for each in self.parameters]
        if not all(states):  # the script has just reset its optimizer
            torch._foreach_copy_(views, self.parameters)
            return
        beta1, beta2 = map(float, group["betas"])
        first_bias, second_bias = 1 - beta1 ** (self._steps + 1), math.sqrt(1 - beta2**self._steps)
        own *= factor * ((beta1 - 1) if group["maximize"] else (1 - beta1))
        torch._foreach_add_(views, [state["exp_avg"] for state in states], alpha=beta1)  # type: ignore[index]
        key = "max_exp_avg_sq" if group["amsgrad"] else "exp_avg_sq"
        roots = torch._foreach_sqrt([state[key] for state in states])  # type: ignore[index]
        torch._foreach_add_(roots, group["eps"] * second_bias)
        torch._foreach_div_(views, roots)
        one = first_bias / second_bias
        own.nan_to_num_(0, 0, 0).clamp_(-one, one).mul_(share * (group["lr"] * -REACH / one))
        torch._foreach_add_(views, self.parameters)


class ProvisionalWeights(PrivateModel):
    """Its memory holds the rank's own gradient, until the next forward pass makes weights of it."""

    pieces: list[AdamPiece]  # type: ignore[assignment]

    def __init__(
        self, parameters: Sequence[nn.Parameter], optimizers: Sequence[Optimizer], device: Device
    ) -> None:
        """It waits for the device."""
        super().__init__(piece for each in optimizers for piece in _pieces(parameters, each))
        self.parameters = [each for piece in self.pieces for each in piece.parameters]
        self.views = [view for piece in self.pieces for view in piece.own_views]
        self._device, self._has_weights = device, False
        self._is_written: Tensor | None = None
        self._read: Callable[[], Tensor] | None = None

    def keep(self, gradients: list[Tensor]) -> None:
        """Take the rank's own gradients of a step. The optimizers have yet to take that step."""
        torch._foreach_copy_(self.views, gradients)
        self._has_weights, self._is_written, self._read = False, None, None
        for piece in self.pieces:
            piece.count_step()

    @torch.no_grad()
    def prepare(self, factor: Tensor, is_center_written: Tensor) -> None:
        """Call it before each forward pass. After a write such as a load, they are the center."""
        if self._has_weights:
            for own, center in zip(self.views, self.parameters, strict=True):
                torch.where(is_center_written, center, own, out=own)
        else:
            for piece in self.pieces:
                piece.step(factor, is_center_written.logical_not())
        self._has_weights, self._checksums = True, self._sum_bits()

    def look_for_writes(self) -> None:
        """Call it after each forward pass."""
        is_written = (self._sum_bits() != self._checksums).any()
        self._is_written = is_written if self._is_written is None else self._is_written | is_written
        self._read = self._device.download(self._is_written)

    def copy_if_written(self) -> list[Tensor] | None:
        """Each piece in host memory, if a forward pass has written to any."""
        if self._read and self._read().item():
            return [piece.own.to("cpu", copy=True) for piece in self.pieces]
        return None

    def _sum_bits(self) -> Tensor:
        return checksums([piece.own for piece in self.pieces], self._device.device)


def _pieces(parameters: Sequence[nn.Parameter], optimizer: Optimizer) -> Iterator[AdamPiece]:
    wanted = set(map(id, parameters))
    for number, group in enumerate(optimizer.param_groups):
        by_steps: dict[int, list[nn.Parameter]] = {}
        for parameter in (each for each in group["params"] if id(each) in wanted):
            by_steps.setdefault(int(optimizer.state[parameter]["step"]), []).append(parameter)
        for steps, alike in by_steps.items():
            yield from (AdamPiece(piece, optimizer, number, steps) for piece in pieces_of(alike))
