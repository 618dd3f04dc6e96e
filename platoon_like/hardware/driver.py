"""What the CUDA driver says of the visible GPUs. It needs no CuPy, and keeps no context.

The driver itself applies CUDA_VISIBLE_DEVICES and CUDA_DEVICE_ORDER, so indices, UUIDs and MIG
UUIDs mean here exactly what they mean to a worker.
"""

import contextlib
import ctypes
import functools
import uuid
from ctypes import byref, c_int
from typing import Any

from platoon_like.errors import Error
from platoon_like.hardware.machine import Gpu, bus_id

DRIVER = "libcuda.so.1"
COMPUTE_MODE = 20  # CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, which is 0 when processes may share
CAPABILITY = (75, 76)  # the attributes for its major and its minor number
TEXT_BYTES = 256


@functools.cache
def gpu_count() -> int:
    """The number of visible GPUs, which is 0 without a working driver."""
    count = c_int()
    failed = not version() or _library().cuInit(0) or _library().cuDeviceGetCount(byref(count))
    return 0 if failed else count.value


def gpus() -> list[Gpu]:
    """Describe the visible GPUs, leaving their NUMA nodes and links for the caller to fill in."""
    return [_describe(_device(index)) for index in range(gpu_count())]


def capabilities() -> list[tuple[int, ...]]:
    """Each visible GPU's compute capability, like (9, 0)."""
    each = map(_device, range(gpu_count()))
    return [tuple(_attribute(device, number) for number in CAPABILITY) for device in each]


def can_access(index: int, peer: int) -> bool:
    answer = c_int()
    failed = _library().cuDeviceCanAccessPeer(byref(answer), _device(index), _device(peer))
    return not failed and bool(answer.value)


def free_memory(index: int) -> int:
    """A GPU's free bytes, as seen from a context that lasts only for this call.

    That takes a fraction of a second. The answer is 0 if no context can be made there.
    """
    device, context = _device(index), ctypes.c_void_p()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    with contextlib.suppress(Error), contextlib.ExitStack() as held:
        _call("cuDevicePrimaryCtxRetain", byref(context), device)
        held.callback(_call, "cuDevicePrimaryCtxRelease_v2", device)
        _call("cuCtxPushCurrent_v2", context)
        held.callback(_call, "cuCtxPopCurrent_v2", byref(context))
        _call("cuMemGetInfo_v2", byref(free), byref(total))
    return free.value


def version() -> str | None:
    """The newest CUDA that the driver supports, like "13.0"; None with no driver."""
    number = c_int()
    try:
        _library().cuDriverGetVersion(byref(number))
    except OSError:
        return None
    return f"{number.value // 1000}.{number.value % 1000 // 10}" if number.value else None


def _describe(device: c_int) -> Gpu:
    name, bus = ctypes.create_string_buffer(TEXT_BYTES), ctypes.create_string_buffer(TEXT_BYTES)
    identity, memory = ctypes.create_string_buffer(16), ctypes.c_size_t()
    _call("cuDeviceGetName", name, TEXT_BYTES, device)
    _call("cuDeviceGetPCIBusId", bus, TEXT_BYTES, device)
    _call("cuDeviceGetUuid_v2", identity, device)  # a MIG instance's own, not its GPU's
    _call("cuDeviceTotalMem_v2", byref(memory), device)
    kind = "MIG" if b"MIG" in name.value.split() else "GPU"
    return Gpu(
        name=name.value.decode(errors="replace"),
        uuid=f"{kind}-{uuid.UUID(bytes=identity.raw)}",
        bus=bus_id(bus.value.decode()),
        memory=memory.value,
        exclusive=_attribute(device, COMPUTE_MODE) != 0,
    )


def _attribute(device: c_int, number: int) -> int:
    value = c_int()
    _call("cuDeviceGetAttribute", byref(value), number, device)
    return value.value


def _device(index: int) -> c_int:
    device = c_int()
    _call("cuDeviceGet", byref(device), index)
    return device


def _call(function: str, *arguments: Any) -> None:
    if not hasattr(library := _library(), function):
        raise Error(f"the NVIDIA driver is too old to have {function}; CUDA 12 needs version 525")
    if code := library[function](*arguments):
        raise Error(f"the NVIDIA driver's {function} failed with error {code}; see nvidia-smi")


def _library() -> ctypes.CDLL:
    return ctypes.CDLL(DRIVER)
