"""State dicts as JSON and raw arrays. Unlike a pickle, reading them back can run no code."""

import dataclasses
import json
import sys
import zlib
from collections import Counter, deque
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np

from platoon_like.errors import Error
from platoon_like.run.weights import Blob, Bytes
from platoon_like.worker.adapters import frameworks

_ROOT = "tree"
_COLLECTIONS = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}


def check(tree: Any) -> None:
    """Raise the Error that `pack` would, without copying any tensor."""
    pack(tree, copying=False)


def pack(tree: Any, copying: bool = True, lossy: bool = False) -> dict[str, Blob]:
    """Encode a state dict as named blobs: one of JSON, and one for each array.

    An object of an unknown type is refused. With `lossy`, it is left out instead, and a dataclass
    is reduced to its fields.
    """
    blobs: dict[str, Blob] = {}

    def keep(data: Bytes) -> str:
        blobs[name := f"{_ROOT}.{len(blobs)}"] = _blob(data)
        return name

    def encode(value: Any, path: str) -> Any:
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSU":
            kind = "ndarray" if isinstance(value, np.ndarray) else "scalar"
            return [kind, keep(np.ravel(value).view(np.uint8)), value.dtype.str, value.shape]
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, bytes):
            return ["bytes", keep(np.frombuffer(value, np.uint8))]
        if isinstance(value, Mapping):
            pairs = [[encode(k, path), encode(v, f"{path}[{k!r}]")] for k, v in value.items()]
            return ["counter" if isinstance(value, Counter) else "dict", pairs]
        if isinstance(value, deque):
            return ["deque", encode(list(value), path), value.maxlen]
        for kind, collection in _COLLECTIONS.items():
            if isinstance(value, collection):
                items: Any = value
                return [kind, [encode(item, f"{path}[{i}]") for i, item in enumerate(items)]]
        if (pytorch := frameworks.if_pytorch()) and pytorch.is_dense(value):
            if not copying:
                return None
            data, *description = pytorch.to_bytes(value)
            return ["tensor", keep(data), *description]
        if pytorch and (parts := pytorch.sparse_parts(value)):
            return ["sparse", *(encode(part, path) for part in parts)]
        if "cupy" in sys.modules and isinstance(value, sys.modules["cupy"].ndarray):
            return ["cupy", encode(value.get(), path)] if copying else None
        if lossy:
            fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
            return encode([getattr(value, field.name) for field in fields], path)
        raise Error(
            f"checkpoint{path} is a {type(value).__name__}; a state_dict may hold numbers, "
            "strings, arrays, tensors and plain collections of them"
        )

    text = json.dumps(encode(tree, ""))
    return {**blobs, _ROOT: _blob(np.frombuffer(text.encode(), np.uint8))}


def unpack(saved: Mapping[str, Bytes], device: str) -> Any:
    """Decode the blobs from `pack`. What lay on a GPU comes back on `device`."""

    def decode(node: Any) -> Any:
        match node:
            case ["ndarray" | "scalar" as kind, name, dtype, shape]:
                array = saved[name].view(dtype).reshape(shape).copy()
                return array if kind == "ndarray" else array[()]
            case ["bytes", name]:
                return saved[name].tobytes()
            case ["dict" | "counter" as kind, pairs]:
                mapping = {decode(key): decode(value) for key, value in pairs}
                return mapping if kind == "dict" else Counter(mapping)
            case ["deque", items, longest]:
                return deque(decode(items), longest)
            case ["tensor", name, dtype, shape, on_gpu]:
                return _pytorch().from_bytes(saved[name], dtype, shape, device if on_gpu else "cpu")
            case ["sparse", *parts]:
                return _pytorch().from_sparse_parts(*map(decode, parts))
            case ["cupy", array]:
                cupy = sys.modules.get("cupy")
                return cupy.asarray(decode(array)) if cupy and device != "cpu" else decode(array)
            case [kind, items]:
                return _COLLECTIONS[kind](map(decode, items))
        return node

    return decode(json.loads(saved[_ROOT].tobytes()))


def digest(tree: Any) -> int:
    """A checksum of the data in `tree`, for comparing it between workers."""
    return zlib.crc32(b"".join(blob.data.tobytes() for blob in pack(tree, lossy=True).values()))


def _pytorch() -> ModuleType:
    from platoon_like.worker.adapters.torch import library

    return library


def _blob(data: Bytes) -> Blob:
    return Blob("uint8", data.shape, data)
