"""A few thousand of a model's weights or gradients, always from the same places."""

import math
from collections.abc import Callable, Sequence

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
        self._runs: list[tuple[int, str, int, int]] = []  # the row, dtype, offset and length
        for row, size in enumerate(sizes):
            for offset in range(-first % spacing, size, spacing):
                length = min(RUN_LENGTH, size - offset)
                self._runs.append((row, layout.tensors[row].dtype, offset, length))
            first += size

    def read(self, addresses: Sequence[int], copy: Callable[[int, int, int], None]) -> Sample:
        """Read the tensors at `addresses`, with zeros for any whose address is 0."""
        parts = [np.zeros(0)]
        for row, dtype, offset, length in self._runs:
            part = np.zeros(length, "uint16" if dtype == "bfloat16" else dtype)
            if addresses[row]:
                copy(part.ctypes.data, addresses[row] + offset * ITEM_BYTES[dtype], part.nbytes)
            parts.append((part.astype("uint32") << 16).view("f4") if dtype == "bfloat16" else part)
        with np.errstate(invalid="ignore"):  # a gradient may have overflowed
            return np.concatenate(parts)
