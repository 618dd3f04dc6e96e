"""Measuring how well the ranks' gradients agree, while DDP averages them.

A hook on each parameter sees the rank's own gradient before DDP does. Unlike a communication hook
it can be taken off again, and it leaves DDP's arithmetic, and the script's own hook, alone.
"""

import functools
import heapq
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np
import torch

from platoon_like.config.warmup import TENSORS
from platoon_like.worker.adapters.torch.library import is_dense
from platoon_like.worker.adapters.torch.optimizer import untraced

SMALLEST = 0.1  # of the mean size, for a vector to be measured


class Sample(msgspec.Struct, array_like=True):
    """Of one step, with a number for each tensor."""

    mean: list[float]  # the mean gradient's squared norm
    excess: list[float]  # of this rank's own over that, summed over the step's passes
    used: list[int]  # the elements that have a gradient, which in an embedding are few


def agreement(samples: Sequence[Sample]) -> float | None:
    """From each rank's sample of one step. None if a gradient has overflowed."""
    mean, used = np.array(samples[0].mean), np.array(samples[0].used)
    with np.errstate(invalid="ignore"):
        own = mean + np.mean([sample.excess for sample in samples], axis=0)
    if not (np.isfinite(own).all() and (usable := (used > 0) & (own > 0)).any()):
        return None
    return statistics.fmean(mean[usable] / own[usable], used[usable].tolist())


def _largest(parameters: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """A hook costs as much on a bias as on a matrix, and a bias weighs next to nothing."""
    found = heapq.nlargest(TENSORS, parameters, torch.numel)
    least = SMALLEST * sum(map(torch.numel, found)) / len(found)
    return [tensor for tensor in found if tensor.numel() >= least or tensor.dim() > 1]


class Meter:
    """For one DDP module's parameters."""

    def __init__(self, parameters: Sequence[torch.Tensor], charge: Callable[[float], None]) -> None:
        """`charge` is told the seconds that its hooks take."""
        self._charge = charge
        self._tensors: list[Any] = _largest(parameters)
        self._zero = torch.zeros((), device=self._tensors[0].device)
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []
        self._own: dict[int, torch.Tensor] | None = None  # norms, during a pass
        self._squares: tuple[torch.Tensor, torch.Tensor] | None = None  # as in Sample
        self._used: list[int] = []

    def begin_pass(self) -> None:
        if not self._hooks:
            self._used = []
            self._hooks = [
                tensor.register_post_accumulate_grad_hook(untraced(functools.partial(self._see, i)))
                for i, tensor in enumerate(self._tensors)
                if tensor.requires_grad
            ]
        if all(tensor.grad is None for tensor in self._tensors):
            self._squares = None  # the script has dropped what it had, as in a GAN
        self._own = {}

    def end_pass(self) -> None:
        if (seen := self._own) is None:
            return
        gradients, self._own = [tensor.grad for tensor in self._tensors], None
        mean = torch.stack(list(map(self._norm, gradients))).square()
        own = torch.stack([seen.get(i, self._zero) for i in range(len(gradients))]).square()
        self._squares = mean, own - mean + (self._squares[1] if self._squares else 0)
        if not any(self._used):
            counts = [g.count_nonzero() if is_dense(g) else self._zero.long() for g in gradients]
            self._used = torch.stack(counts).tolist()

    def take(self) -> Sample | None:
        """As its optimizer steps."""
        squares, self._squares = self._squares, None
        return squares and Sample(squares[0].tolist(), squares[1].tolist(), self._used)

    def pause(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _see(self, index: int, tensor: torch.Tensor) -> None:
        if self._own is not None:
            began = time.perf_counter()
            self._own[index] = self._norm(tensor.grad)
            self._charge(time.perf_counter() - began)

    def _norm(self, gradient: torch.Tensor | None) -> torch.Tensor:
        if not is_dense(gradient):
            return self._zero
        wide = torch.promote_types(gradient.dtype, torch.float32)
        norm: torch.Tensor = torch.linalg.vector_norm(gradient.detach(), dtype=wide)
        return norm
