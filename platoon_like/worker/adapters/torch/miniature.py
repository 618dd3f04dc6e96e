"""A small copy of an optimizer, on which to try what it does."""

import copy
import enum
import types
from typing import Any

import torch
from torch.optim import Optimizer

SIDE, GROUPS, TENSORS = 32, 3, 2  # at most: an axis's length, groups, and tensors a group
RATE = 1e-4  # so that its steps are small beside the weights

_INERT = (
    type(None),
    int,
    float,
    str,
    enum.Enum,
    type,
    types.FunctionType,
    torch.dtype,
    torch.device,
)


def weights_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def miniature(optimizer: Optimizer) -> Optimizer:
    """Copy the optimizer with every tensor cut down alike, and with none of the script's hooks."""
    copies: dict[int, Any] = {}
    originals: list[Optimizer] = []
    _prepare(optimizer, copies, originals)
    for original in originals:  # copying an optimizer itself would leave out its attributes
        vars(copies[id(original)]).update(copy.deepcopy(_attributes(original), copies))
    small: Optimizer = copies[id(optimizer)]
    del small.param_groups[GROUPS:]
    for group in small.param_groups:
        del group["params"][TENSORS:]
        changes = {"lr": RATE, "weight_decay": 0.0}
        group |= {key: value for key, value in changes.items() if group.get(key) is not None}
    if train := getattr(small, "train", None):  # a schedule-free one begins in eval mode
        train()
    return small


def _prepare(value: Any, copies: dict[int, Any], originals: list[Optimizer]) -> None:
    """Fill `deepcopy`'s memo with small tensors.

    An object of an unknown type raises, since it may be huge or lead to the real model.
    """
    if id(value) in copies or isinstance(value, _INERT):
        return
    if isinstance(value, torch.Tensor):
        cut = value.detach()[(slice(SIDE),) * value.dim()].clone()
        copies[id(value)] = cut.requires_grad_(value.requires_grad)
        return
    if isinstance(value, Optimizer):
        copies[id(value)] = object.__new__(type(value))
        originals.append(value)
        value = _attributes(value)
    elif isinstance(value, types.MethodType):
        value = [value.__self__]
    elif not isinstance(value, dict | list | tuple | set):
        raise TypeError(type(value))
    for part in value.items() if isinstance(value, dict) else value:
        _prepare(part, copies, originals)


def _attributes(optimizer: Optimizer) -> dict[str, Any]:
    """The optimizer's attributes, without its hooks.

    The `step` that a scheduler puts there is left out too, since it would step the real optimizer.
    """
    attributes = {name: value for name, value in vars(optimizer).items() if name != "step"}
    return {name: {} if name.endswith("_hooks") else value for name, value in attributes.items()}
