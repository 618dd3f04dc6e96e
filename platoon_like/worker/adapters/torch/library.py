"""PyTorch's device, threads, generators and tensors."""

import contextlib
import itertools
import os
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import TypeGuard

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from platoon_like.hardware.machine import gpu_index
from platoon_like.run.weights import Bytes

SAMPLES = 4096
TRIAL_STEPS = 10


def has_gpus() -> bool:
    return torch.cuda.is_available()


def select(device: str) -> None:
    os.environ["ACCELERATE_TORCH_DEVICE"] = device  # else Accelerate may choose another
    if device != "cpu":
        torch.cuda.set_device(gpu_index(device))


def limit_threads(count: int) -> None:
    torch.set_num_threads(min(count, torch.get_num_threads()))


def seed(value: int) -> None:
    torch.manual_seed(value)


def generator_digest() -> int:
    return torch.initial_seed()


def warn_of_steps(text: str) -> Callable[[], None]:
    """Warn with `text` once any optimizers have taken TRIAL_STEPS steps.

    Returns a function that stops the counting.
    """
    steps = itertools.count(1)

    def count(*_: object) -> None:
        if next(steps) == TRIAL_STEPS:
            warnings.warn(text, stacklevel=1)

    return register_optimizer_step_post_hook(count).remove


def random_state(device: str) -> list[torch.Tensor]:
    on_gpu = device != "cpu" and torch.cuda.is_available()
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if on_gpu else [])]


def set_random_state(state: list[torch.Tensor], device: str) -> None:
    torch.set_rng_state(state[0])
    if len(state) > 1 and device != "cpu" and torch.cuda.is_available():
        torch.cuda.set_rng_state(state[1], device)


def is_dense(value: object) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided


def sparse_parts(value: object) -> tuple[torch.Tensor, torch.Tensor, list[int]] | None:
    """A sparse tensor's indices, values and shape, uncoalesced to keep later roundings the same."""
    if isinstance(value, torch.Tensor) and value.is_sparse:
        return value._indices(), value._values(), list(value.shape)
    return None


def from_sparse_parts(
    indices: torch.Tensor, values: torch.Tensor, shape: list[int]
) -> torch.Tensor:
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)


def to_bytes(value: torch.Tensor) -> tuple[Bytes, str, list[int], bool]:
    """A dense tensor's bytes, dtype and shape, and whether it was on a GPU."""
    dense = torch.empty(value.shape, dtype=value.dtype, device="cpu").copy_(value.detach())
    data = dense.reshape(-1).view(torch.uint8).numpy() if dense.numel() else np.empty(0, np.uint8)
    return data, str(value.dtype).removeprefix("torch."), list(value.shape), value.is_cuda


def from_bytes(data: Bytes, dtype: str, shape: list[int], device: str) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
    if tensor.numel():
        tensor.reshape(-1).view(torch.uint8).numpy()[:] = data
    return tensor.to(device if torch.cuda.is_available() else "cpu")


def sample(tensor: torch.Tensor) -> torch.Tensor:
    """A copy of evenly spaced values, which is quick to make of a large tensor."""
    flat = tensor.detach().reshape(-1)
    spaced = flat[:: len(flat) // SAMPLES | 1].cpu()
    return torch.empty(spaced.shape, dtype=spaced.dtype, device="cpu").copy_(spaced)


def checksum(tensor: torch.Tensor) -> int:
    return zlib.crc32(sample(tensor).view(torch.uint8).numpy().tobytes())


@contextlib.contextmanager
def without_gradients(parameters: Iterable[torch.Tensor]) -> Iterator[None]:
    """Take the parameters' gradients away, and put the same tensors back afterwards."""
    kept = [(parameter, parameter.grad) for parameter in parameters]
    for parameter, _ in kept:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, gradient in kept:
            parameter.grad = gradient
