"""Weights in host memory, and their safetensors files."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors
from numpy.typing import NDArray

from platoon_like.center.layout import ITEM_BYTES, Layout, Tensor
from platoon_like.errors import Error
from platoon_like.system import disk

Bytes = NDArray[np.uint8]


@dataclass(frozen=True)
class Blob:
    """A tensor's bytes in row-major order, whichever framework it came from."""

    dtype: str
    shape: tuple[int, ...]
    data: Bytes


def write(path: Path, blobs: Mapping[str, Blob], metadata: Mapping[str, str]) -> None:
    specs = {
        name: safetensors.TensorSpec(
            dtype=b.dtype, shape=b.shape, data_ptr=b.data.ctypes.data, data_len=b.data.nbytes
        )
        for name, b in blobs.items()
    }
    try:
        with disk.replacing(path) as partial:
            partial.touch()
            mode = partial.stat().st_mode  # as the umask has it; safetensors keeps a file private
            safetensors.serialize_file(specs, partial, {"format": "pt", **metadata})
            partial.chmod(mode)
    except safetensors.SafetensorError as error:
        raise Error(f"cannot write {path}: {error}") from None


def read(path: Path) -> dict[str, Bytes]:
    """Read each tensor's bytes straight into an array.

    The safetensors library would hold the file in memory twice to give raw bytes.
    """
    try:
        with safetensors.safe_open(path, "numpy") as checked, path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            spans = ((name, header[name]["data_offsets"]) for name in checked.offset_keys())
            return {name: np.fromfile(file, np.uint8, end - begin) for name, (begin, end) in spans}
    except (OSError, safetensors.SafetensorError) as error:
        raise Error(f"cannot read {path}: {error}") from None


def read_header(path: Path) -> tuple[dict[str, str], dict[str, tuple[int, ...]]]:
    """The metadata, and each tensor's shape. Both are empty if the file is missing or damaged."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            names = file.keys()
            shapes = {name: tuple(file.get_slice(name).get_shape()) for name in names}
            return file.metadata() or {}, shapes
    except (OSError, safetensors.SafetensorError):
        return {}, {}


class HostWeights:
    """Room for one copy of a model: each tensor's bytes, in the model's own dtype and order."""

    def __init__(
        self, layout: Layout, saved: Mapping[str, Bytes] | None = None, prefix: str = ""
    ) -> None:
        """Start from zeros, or from the `saved` tensors whose names begin with `prefix`."""
        self.layout = layout
        self.buffers = [
            _as_stored(t, saved[prefix + t.name]) if saved else np.zeros(t.nbytes, np.uint8)
            for t in layout.tensors
        ]

    @property
    def addresses(self) -> list[int]:
        return [buffer.ctypes.data for buffer in self.buffers]

    def blobs(self, prefix: str = "") -> dict[str, Blob]:
        """Give up the tensors for writing. This empties the object, so no second copy is made."""
        blobs = {}
        for tensor in self.layout.tensors:
            items = self.buffers.pop(0).view(f"u{ITEM_BYTES[tensor.dtype]}")
            stored = items.reshape([tensor.shape[axis] for axis in tensor.order])
            data = stored.transpose(np.argsort(tensor.order)).ravel().view(np.uint8)
            blobs[prefix + tensor.name] = Blob(tensor.dtype, tensor.shape, data)
        return blobs


def _as_stored(tensor: Tensor, data: Bytes) -> Bytes:
    items = data.view(f"u{ITEM_BYTES[tensor.dtype]}").reshape(tensor.shape)
    return items.transpose(tensor.order).ravel().view(np.uint8)
