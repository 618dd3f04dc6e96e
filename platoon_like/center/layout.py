"""Where each of a model's tensors lies in the center."""

import math
from collections.abc import Collection, Sequence
from itertools import zip_longest

import msgspec
import numpy as np
from numpy.typing import NDArray

from platoon_like.center.native import Format, Role

FLOATS = {
    "float16": Format.FLOAT16,
    "bfloat16": Format.BFLOAT16,
    "float32": Format.FLOAT32,
    "float64": Format.FLOAT64,
}
NARROW = ("float16", "bfloat16")
ITEM_BYTES = {
    "bool": 1,
    "bfloat16": 2,
    **{f"float{bits}": bits // 8 for bits in (16, 32, 64)},
    **{f"{kind}{bits}": bits // 8 for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}
ALIGNMENT = 64


class Tensor(msgspec.Struct, frozen=True):
    """A dense tensor. `order` lists its axes as they lie in memory, outermost first."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    order: tuple[int, ...]
    buffer: bool = False  # a statistic, such as BatchNorm's, which no optimizer trains
    local: bool = False  # each worker keeps its own, and the center a copy of one of them

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]

    @property
    def center_bytes(self) -> int:
        return self.nbytes * (2 if self.dtype in NARROW else 1)

    @property
    def role(self) -> Role:
        return Role.LOCAL if self.local else Role.BUFFER if self.buffer else Role.TRAINED

    @property
    def trained(self) -> bool:
        return self.dtype in FLOATS and self.role is Role.TRAINED

    def widened(self) -> "Tensor":
        """This tensor as the center holds it, where 16-bit floats are float32."""
        return msgspec.structs.replace(self, dtype="float32") if self.dtype in NARROW else self

    def __str__(self) -> str:
        permuted = list(self.order) != sorted(self.order)
        order = f", memory order {list(self.order)}" if permuted else ""
        return f"{self.name!r} ({self.dtype} {list(self.shape)}{order}{', local' * self.local})"


class Frozen(msgspec.Struct, frozen=True):
    """A tensor that stays out of the center, so it must be and remain the same in every worker."""

    name: str
    digest: int

    def __str__(self) -> str:
        return f"{self.name!r} (frozen, checksum {self.digest:08x})"


class Layout(msgspec.Struct, frozen=True):
    """A model's tensors, in the order that the center holds them."""

    tensors: tuple[Tensor, ...]
    frozen: tuple[Frozen, ...] = ()

    @property
    def size(self) -> int:
        """The center's size in bytes."""
        return sum(_aligned(tensor.center_bytes) for tensor in self.tensors)

    def widened(self) -> "Layout":
        return Layout(tuple(tensor.widened() for tensor in self.tensors), self.frozen)

    def anchor_bytes(self, roles: Collection[Role]) -> list[int]:
        """The bytes that each tensor's anchor x₀ needs. Only floats with these roles keep one."""
        return [
            _aligned(tensor.center_bytes) * (tensor.dtype in FLOATS and tensor.role in roles)
            for tensor in self.tensors
        ]

    def rows(self, addresses: Sequence[int], anchors: Sequence[int] = ()) -> NDArray[np.int64]:
        """The table that a pass works from, for weights at these addresses.

        It has one `Row` (see native/region.h) for each tensor. A pass leaves alone a tensor whose
        address is 0.
        """
        rows, begin = [], 0
        anchors = anchors or [0] * len(addresses)
        for tensor, address, anchor in zip(self.tensors, addresses, anchors, strict=True):
            kind = FLOATS.get(tensor.dtype, Format.BYTES)
            size = tensor.center_bytes
            rows.append((address, begin, begin + size * bool(address), kind, tensor.role, anchor))
            begin += _aligned(size)
        return np.array(rows, np.int64)

    def difference(self, center: "Layout") -> str | None:
        """Describe the first tensor in which this layout differs from the center's."""
        pairs = (
            *zip_longest(self.tensors, center.tensors),
            *zip_longest(self.frozen, center.frozen),
        )
        for ours, theirs in pairs:
            if ours != theirs:
                return f"it has {ours or 'nothing'} where the center has {theirs or 'nothing'}"
        return None


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT
