"""Bindings for host.cpp, and the GPU kernel's source."""

import ctypes
import enum
import itertools
import sysconfig
from collections.abc import Callable
from ctypes import c_bool, c_char, c_double, c_int, c_int64, c_uint32, c_void_p
from pathlib import Path
from typing import Any

_HERE = Path(__file__).parent


class Op(enum.IntEnum):
    """The updates that a pass can apply. rules.h defines them, in the same order."""

    PULL = 0
    PUSH = 1
    ANCHOR = 2
    EXCHANGE = 3
    DOWNPOUR = 4
    OFFER = 5
    RECOIL = 6
    SUM = 7
    OUTER = 8
    MEAN = 9
    ADD_GRADIENT = 10
    TAKE_GRADIENT = 11
    PULL_SHARED = 12  # pulls all but the local tensors
    JOIN = 13
    CORRECTED_EXCHANGE = 14
    ANCHOR_UNCORRECTED = 15
    ANCHOR_CORRECTED = 16


class Format(enum.IntEnum):
    BYTES = 0
    FLOAT16 = 1
    BFLOAT16 = 2
    FLOAT32 = 3
    FLOAT64 = 4


class Role(enum.IntEnum):
    TRAINED = 0
    BUFFER = 1
    LOCAL = 2


class _Member(ctypes.Structure):
    _fields_ = (("path", ctypes.c_char_p), ("offset", c_int64), ("code", c_char))


def _struct(name: str) -> Any:
    """The ctypes class for a struct in host.cpp's table."""
    types = {b"P": c_void_p, b"q": c_int64, b"I": c_uint32, b"i": c_int, b"d": c_double}
    table = ctypes.pointer(_Member.in_dll(_keeping_gil, "members"))
    fields, end = list[tuple[str, Any]](), 0
    for member in itertools.takewhile(lambda member: member.path, iter(table)):
        owner, *_, field = member.path.decode().split(".")
        if owner == name:
            kind = types[member.code] if field else c_char * 0
            fields += [(f"_to_{field}", c_char * (member.offset - end)), (field or "_end", kind)]
            end = member.offset + ctypes.sizeof(kind)
    return type(name, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})


def kernel_source() -> str:
    names = ("formats.h", "rules.h", "region.h", "kernel.cu")
    return "".join((_HERE / name).read_text("utf-8") for name in names)


def _bind(library: ctypes.CDLL, name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
    function = library[name]
    function.restype, function.argtypes = result, arguments
    return function


_PATH = str(_HERE / f"_host{sysconfig.get_config_var('EXT_SUFFIX')}")
_releasing_gil, _keeping_gil = ctypes.CDLL(_PATH), ctypes.PyDLL(_PATH)

Lock, Gate, Gpu, Walk, Job = map(_struct, ("Lock", "Gate", "Gpu", "Walk", "Job"))

init_locks = _bind(_keeping_gil, "init_locks", c_int, c_void_p, c_int64)
take = _bind(_releasing_gil, "take", c_bool, c_void_p, c_int64)
drop = _bind(_keeping_gil, "drop", None, c_void_p, c_int64)
walk_stripes = _bind(_releasing_gil, "walk_stripes", c_bool, c_void_p, c_void_p)
abandon = _bind(_releasing_gil, "abandon", None, c_void_p)
pass_turn = _bind(_keeping_gil, "pass_turn", None, c_void_p, c_uint32)
wait_for_turn = _bind(_releasing_gil, "wait_for_turn", c_bool, c_void_p, c_uint32)
count_pass = _bind(_keeping_gil, "count_pass", None, c_void_p)
cancel_passes = _bind(_keeping_gil, "cancel_passes", None, c_void_p)
await_passes = _bind(_releasing_gil, "await_passes", c_uint32, c_void_p, c_uint32)
serve = _bind(_releasing_gil, "serve", None, c_void_p)
order = _bind(_keeping_gil, "order", None, c_void_p)
await_stripes = _bind(_releasing_gil, "await_stripes", c_uint32, c_void_p, c_uint32)
encode = _bind(_releasing_gil, "encode", None, c_void_p, c_void_p, c_void_p, c_int64)
decode = _bind(
    _releasing_gil, "decode", None, c_void_p, c_void_p, c_int64, c_void_p, c_void_p, c_int64
)
encode_bytes = _bind(_releasing_gil, "encode_bytes", None, c_void_p, c_void_p, c_int64)
decode_bytes = _bind(
    _releasing_gil, "decode_bytes", None, c_void_p, c_int64, c_int64, c_double, c_void_p, c_int64
)
add = _bind(_keeping_gil, "add", c_int64, c_void_p, c_int64)
replace = _bind(_keeping_gil, "replace", c_bool, c_void_p, c_int64, c_int64)
