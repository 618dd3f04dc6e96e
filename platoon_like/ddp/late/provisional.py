"""The private weights of a rank whose mean comes late: the center after a provisional step.

With Adam's second moment v, and the rank's own newest gradient g, scaled as the script last did:

    u = clamp(β₁² u + (1 − β₁) g / (√v + ε), −1, 1)        x = center − REACH η u

The direction u is the rank's own, and begins as Adam's. If it were made from the shared momentum
at each step, a rank's noise would come back in its next gradient, and grow where the loss is steep.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Adam, AdamW, Optimizer

from platoon_like.ddp.devices import Device
from platoon_like.ddp.private import PrivateModel, PrivateWeights, gradients_of, pieces_of
from platoon_like.ddp.writes import checksums

REACH = 1.3  # which, like the square of β₁, was tuned on the small GPT


def obstacle(optimizer: Optimizer, parameters: Sequence[Tensor]) -> str | None:
    """Why no provisional step can be taken for these parameters of it, if none can."""
    name = type(optimizer).__name__
    if type(optimizer) not in (Adam, AdamW):
        return f"the optimizer is {name}, and only PyTorch's Adam and AdamW may be late"
    for parameter in parameters:
        moment = optimizer.state.get(parameter, {}).get("exp_avg_sq")
        if moment is None or moment.device != parameter.device:
            return f"{name} has no state beside some of its weights"
    return None


class AdamPiece(PrivateWeights):
    """Parameters of one of an optimizer's groups, which have all taken `steps` steps.

    `own` holds the direction u from `advance`, and the weights x from `make_weights`.
    """

    def __init__(
        self, parameters: list[nn.Parameter], optimizer: Optimizer, group: int, steps: int
    ) -> None:
        super().__init__(parameters)
        self._optimizer, self._group = optimizer, group
        self._steps = steps  # counted here, since the host would wait for a GPU's own count
        self._length: float | Tensor = 0.0  # of the provisional step, in units of u
        self.has_weights = False
        self._add(self._state("exp_avg"), 1 / (1 - self._betas[0] ** steps))

    def advance(self, gradients: list[Tensor], factor: float) -> None:
        """Take in the gradients of a step, before the optimizer takes it."""
        group, (beta1, _) = self._optimizer.param_groups[self._group], self._betas
        if self.has_weights:
            torch._foreach_sub_(self.own_views, self.parameters)
        self.own *= beta1**2 / self._length if self.has_weights else beta1**2
        self._add(gradients, (1 - beta1) * (-factor if group["maximize"] else factor))
        self.own.nan_to_num_(0, 0, 0).clamp_(-1, 1)
        self._steps, self._length, self.has_weights = self._steps + 1, group["lr"] * -REACH, False

    def make_weights(self, is_center_written: Tensor) -> None:
        """After a write to the center, such as a load, they are the center itself."""
        if self.has_weights:
            for own, center in zip(self.own_views, self.parameters, strict=True):
                torch.where(is_center_written, center, own, out=own)
            return
        self._length, self.has_weights = is_center_written.logical_not() * self._length, True
        self.own *= self._length
        torch._foreach_add_(self.own_views, self.parameters)

    @property
    def _betas(self) -> list[float]:
        return list(map(float, self._optimizer.param_groups[self._group]["betas"]))

    def _state(self, key: str) -> list[Tensor]:
        return [self._optimizer.state[each][key] for each in self.parameters]

    def _add(self, tensors: list[Tensor], factor: float) -> None:
        """Add them to u, over √v + ε with Adam's correction for bias."""
        group = self._optimizer.param_groups[self._group]
        bias = math.sqrt(1 - self._betas[1] ** self._steps)
        roots = torch._foreach_sqrt(self._state("max_" * group["amsgrad"] + "exp_avg_sq"))
        torch._foreach_add_(roots, group["eps"] * bias)
        torch._foreach_addcdiv_(self.own_views, tensors, roots, factor * bias)


class ProvisionalWeights(PrivateModel[AdamPiece]):
    """It also notices what a forward pass writes to them."""

    def __init__(
        self, parameters: Sequence[nn.Parameter], optimizers: Sequence[Optimizer], device: Device
    ) -> None:
        """It waits for the device."""
        super().__init__(piece for each in optimizers for piece in _pieces(parameters, each))
        self._device = device
        self._checksums = self._is_written = torch.zeros((), dtype=torch.bool, device=device.device)
        self._read: Callable[[], Tensor] | None = None

    def advance(self, factor: float) -> None:
        """Take in the rank's own gradients, which the script would multiply by `factor`."""
        for piece in self.pieces:
            piece.advance(gradients_of(piece.parameters), factor)

    @torch.no_grad()
    def before_forward(self, is_center_written: Tensor) -> None:
        for piece in self.pieces:
            piece.make_weights(is_center_written)
        self._checksums = self._sum_bits()

    def after_forward(self) -> None:
        self._is_written = self._is_written | (self._sum_bits() != self._checksums).any()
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
