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
    """Runs of elements, of which each of a layout's trained tensors has an equal share.

    Shares by size would all fall in a large embedding, where few rows have a gradient.
    """

    def __init__(self, layout: Layout) -> None:
        sizes = [math.prod(tensor.shape) * tensor.trained for tensor in layout.tensors]
        rows, starts = [row for row, size in enumerate(sizes) if size], set()
        for run in range(RUNS if rows else 0):  # from the end, so that the model's head has one
            index, share = divmod(run * len(rows), RUNS)
            row = rows[-1 - index]
            starts.add((row, sizes[row] * share // RUNS // RUN_LENGTH * RUN_LENGTH))
        # For each dtype: each run's row of the layout, and its offset and size in bytes.
        self._runs: dict[str, list[tuple[int, int, int]]] = {}
        for row, start in sorted(starts):
            item = ITEM_BYTES[dtype := layout.tensors[row].dtype]
            place = row, start * item, min(RUN_LENGTH, sizes[row] - start) * item
            self._runs.setdefault(dtype, []).append(place)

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
