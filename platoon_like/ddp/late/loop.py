"""Whether the script's loop is plain, which is when its gradients may come one step late.

A plain step zeroes the gradients, and has one averaged backward pass over the same weights as
before. It may scale the gradients by a fixed factor, and clip their norm. Each of its optimizers
then takes one step, and nothing else writes to the weights.

Writes are told by values, which are equal in all ranks, and not by what a rank was seen to do. One
rank may well evaluate other weights, and put the center back.
"""

import contextlib
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from platoon_like.ddp.devices import Device
from platoon_like.ddp.late import provisional
from platoon_like.ddp.private import gradients_of
from platoon_like.ddp.writes import checksums

NO_STEP = "a backward pass was not followed by the usual step, once for each weight"
NO_TRAINING = "a backward pass did not follow a forward pass in training mode"
OTHER_WEIGHTS = "the weights that have gradients changed from one step to the next"
NOT_ZEROED = "the script kept its gradients from one step to the next"
NOT_FINITE = "a gradient was NaN or infinite"
RESCALED = "the script changed its gradients by more than a fixed factor and a clip of their norm"
WRITTEN = "the script wrote to its weights"
REMEMBERED = 32  # steps, whose gradients must all have been scaled by one rule
TOLERANCE = 0.02  # of a norm, for the rounding of bfloat16


class Scaling:
    """Whether the script turns each gradient's norm n into min(k n, limit), for one k and limit.

    Any other factor may come from the batch, and would then meet the wrong batch's gradient.
    """

    def __init__(self) -> None:
        self._steps = deque[tuple[float, float]](maxlen=REMEMBERED)

    @property
    def factor(self) -> float:
        """By which the latest gradient was scaled."""
        return self._steps[-1][0] if self._steps else 1.0

    def fits(self, given: float, stepped_on: float) -> bool:
        if given:
            self._steps.append((stepped_on / given, stepped_on))
        if not self._steps:
            return True
        k, limit = (max(each) * (1 - TOLERANCE) for each in zip(*self._steps, strict=True))
        return all(factor >= k or norm >= limit for factor, norm in self._steps)


class PlainLoop:
    """It watches from the end of one averaged backward pass.

    Its figures are sent to the host as a backward pass begins, and are read as it ends. A GPU has
    that whole pass in its queue meanwhile.
    """

    def __init__(
        self, parameters: Sequence[nn.Parameter], device: Device, frozen: Sequence[Tensor] = ()
    ) -> None:
        self.parameters, self._device, self._frozen = parameters, device, frozen
        self.trained = self._with_gradients()
        self.optimizers: list[Optimizer] = []  # the usual ones, in the order of their steps
        self._shares: dict[Optimizer, list[nn.Parameter]] = {}  # of the trained weights
        self.scaling = Scaling()
        self._zero = torch.zeros((), dtype=torch.float32, device=device.device)
        self.begin_step()

    @property
    def has_stepped(self) -> bool:
        return bool(self._stepped) and self._stepped == self.optimizers

    def all_optimizers(self) -> list[Optimizer]:
        """Those that have stepped any of the trained weights."""
        return list(self._shares)

    def begin_step(self) -> None:
        """Call it once the script's gradients are in place."""
        self._given = self._norm(gradients_of(self.trained))
        self._stepped: list[Optimizer] = []
        self._stepped_on = self._zero
        self._sizes: Tensor | None = None  # of the weights, as the optimizers have left them
        self._is_written = self._zero.bool()
        self._left_over: Tensor | None = None
        self._read: Callable[[], Tensor] | None = None

    def after_optimizer(self, optimizer: Optimizer) -> None:
        if optimizer not in self._shares:
            trained = set(map(id, self.trained))
            if not (share := [each for each in _listed_in(optimizer) if id(each) in trained]):
                return
            self._shares[optimizer] = share
        if self._stepped.count(optimizer) < 2:  # the script may have gone on without DDP
            self._stepped.append(optimizer)
            norm = self._norm(gradients_of(self._shares[optimizer]))
            self._stepped_on, self._sizes = self._stepped_on.hypot(norm), self._norms(self.trained)

    def look_for_writes(self) -> Tensor:
        """Whether the script has changed its weights since its optimizers' steps."""
        if self._sizes is not None:
            self._is_written = self._is_written | (self._norms(self.trained) != self._sizes).any()
        return self._is_written

    @contextlib.contextmanager
    def forward_at_the_center(self) -> Iterator[None]:
        """A frozen teacher that the pass updates would follow each rank's private weights."""
        before = checksums(self._frozen, self._device.device) if self._frozen else None
        yield
        self.look_for_writes()
        if before is not None:
            self._is_written |= (checksums(self._frozen, self._device.device) != before).any()

    def before_backward(self) -> None:
        """Call it for each backward pass that follows a forward pass in training mode."""
        if self._left_over is None:
            self._left_over = self._norm(gradients_of(self.trained))
        figures = self._given, self._stepped_on, self._left_over, self._is_written.float()
        self._read = self._device.download(torch.stack(figures))

    def fault(self) -> str | None:
        """What was not plain about the step that is ending, if anything."""
        self.optimizers = self.optimizers or list(dict.fromkeys(self._stepped))
        for optimizer in self._stepped:
            if obstacle := provisional.obstacle(optimizer, self._shares[optimizer]):
                return obstacle
        stepped = (each for optimizer in self._stepped for each in self._shares[optimizer])
        if not self.has_stepped or sorted(map(id, stepped)) != sorted(map(id, self.trained)):
            return NO_STEP
        if list(map(id, self._with_gradients())) != list(map(id, self.trained)):
            return OTHER_WEIGHTS
        if not self._read:
            return NO_TRAINING
        given, stepped_on, left_over, is_written = self._read().tolist()
        if is_written:
            return WRITTEN
        if not math.isfinite(given + stepped_on):
            return NOT_FINITE
        if left_over:
            return NOT_ZEROED
        return None if self.scaling.fits(given, stepped_on) else RESCALED

    def _with_gradients(self) -> list[nn.Parameter]:
        return [each for each in self.parameters if each.grad is not None]

    def _norm(self, tensors: Sequence[Tensor]) -> Tensor:
        return self._norms(tensors).square().sum().sqrt() if tensors else self._zero

    @torch.no_grad()
    def _norms(self, tensors: Sequence[Tensor]) -> Tensor:
        dtype = torch.promote_types(tensors[0].dtype, torch.float32)
        return torch.stack(torch._foreach_norm(list(tensors), 2, dtype)).to(self._zero)


def _listed_in(optimizer: Optimizer) -> list[nn.Parameter]:
    """A tied weight may be listed twice."""
    return [each for group in optimizer.param_groups for each in group["params"]]
