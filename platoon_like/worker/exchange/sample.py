"""A few thousand of a model's weights or gradients, always from the same places."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from platoon_like.center.layout import ITEM_BYTES, Layout

RUNS, RUN_LENGTH = 32, 128  # each run of elements is one copy from the weights' device

Sample = NDArray[np.float64]


class Places:
    """Runs of elements that are evenly spaced over a layout's trained tensors."""

    def __init__(self, layout: Layout) -> None:
        sizes = [math.prod(tensor.shape) * tensor.trained for tensor in layout.tensors]
        spacing, first = max(sum(sizes) // RUNS, RUN_LENGTH), 0
        # For each dtype: each run's row of the layout, and its offset and size in bytes.
        self._runs: dict[str, list[tuple[int, int, int]]] = {}
        for row, (tensor, size) in enumerate(zip(layout.tensors, sizes, strict=True)):
            item = ITEM_BYTES[tensor.dtype]
            for offset in range(-first % spacing, size, spacing):
                run = row, offset * item, min(RUN_LENGTH, size - offset) * item
                self._runs.setdefault(tensor.dtype, []).append(run)
            first += size

    def read(self, addresses: Sequence[int], copy: Callable[[int, int, int], None]) -> Sample:
        """Read the tensors at `addresses`, with zeros for any whose address is 0."""
        parts = [np.zeros(0)]
        for dtype, runs in self._runs.items():
            data = np.zeros(sum(size for *_, size in runs), np.uint8)
            destination = data.ctypes.data
            for row, offset, size in runs:
                if addresses[row]:
                    copy(destination, addresses[row] + offset, size)
                destination += size
            parts.append(_floats(data, dtype))
        with np.errstate(invalid="ignore"):  # a gradient may have overflowed
            return np.concatenate(parts)


def _floats(data: NDArray[np.uint8], dtype: str) -> NDArray[Any]:
    if dtype == "bfloat16":  # the upper half of a float32
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return data.view(dtype)
