"""A module's gradients, made ready for a pass."""

import contextlib
import heapq
from collections.abc import Sequence

import torch

from platoon_like.errors import Error
from platoon_like.worker.adapters.model import Gradients
from platoon_like.worker.adapters.torch.library import without_gradients

Trained = tuple[int, str, torch.Tensor]  # a parameter, with its place in the layout and its name


def gather(trained: Sequence[Trained], tensors: int) -> Gradients:
    addresses, unused = [0] * tensors, 0
    for index, name, parameter in trained:
        if (gradient := parameter.grad) is None:
            unused |= 1 << index
            gradient = parameter.grad = torch.zeros_like(parameter)
        elif gradient.layout != torch.strided or gradient.dtype != parameter.dtype:
            kind = gradient.dtype if gradient.layout == torch.strided else "sparse"
            raise Error(
                f"the gradient of {name!r} is {kind}; allreduce, and so a warm-up, needs dense "
                "gradients of the weights' own dtype"
            )
        elif gradient.stride() != parameter.stride():
            gradient = parameter.grad = torch.empty_like(parameter).copy_(gradient)
        addresses[index] = gradient.data_ptr()

    def forget(bits: int) -> None:
        for index, _, parameter in trained:
            if bits >> index & 1:
                parameter.grad = None

    def aside() -> contextlib.AbstractContextManager[None]:
        return without_gradients(parameter for *_, parameter in trained)

    def largest(count: int) -> list[torch.Tensor]:
        found = heapq.nlargest(count, (parameter for *_, parameter in trained), torch.numel)
        return [p.new_zeros(1) if p.grad is None else p.grad for p in found] or [torch.zeros(1)]

    def squares(count: int) -> list[float]:
        return [norm**2 for norm in torch.stack(torch._foreach_norm(largest(count))).tolist()]

    def used(count: int) -> list[int]:
        return torch.stack([gradient.count_nonzero() for gradient in largest(count)]).tolist()

    owners = [parameter.grad for *_, parameter in trained]
    return Gradients(addresses, unused, forget, aside, True, squares, used, owners)
