"""GPU memory that one process owns and the others open through CUDA IPC."""

import contextlib

import cupy
from cupy.cuda import runtime

from platoon_like.errors import USE_HOST, Error
from platoon_like.hardware.machine import gpu_index

EXPORT_GRANULE = 2 << 20


def select(device: str) -> None:
    """Make a GPU this thread's current one, and leave it so: going back to the one before, as
    `with cupy.cuda.Device` does, would make a context of several hundred MB on GPU 0.
    """
    runtime.setDevice(gpu_index(device))


class OwnedMemory:
    """An allocation of its own: an array from CuPy's pool may start in the middle of one."""

    def __init__(self, device: str, size: int) -> None:
        self.device = device
        try:
            select(device)
            self._memory = cupy.cuda.Memory(size + -size % EXPORT_GRANULE)
            self.address: int = self._memory.ptr
            self.handle: bytes = runtime.ipcGetMemHandle(self.address)
        except runtime.CUDARuntimeError as error:
            raise Error(
                f"cannot share a center of {size / 1e6:,.0f} MB on {device} ({error}); {USE_HOST}"
            ) from None

    def close(self) -> None:
        del self._memory


class ImportedMemory:
    """Another process's allocation, mapped for `device`."""

    def __init__(self, handle: bytes, device: str) -> None:
        self.device = device
        try:
            select(device)
            self.address: int = runtime.ipcOpenMemHandle(handle)
        except runtime.CUDARuntimeError as error:
            raise Error(f"cannot open the center from {device} ({error}); {USE_HOST}") from None

    def close(self) -> None:
        with contextlib.suppress(runtime.CUDARuntimeError):  # the context has failed before
            select(self.device)
            runtime.ipcCloseMemHandle(self.address)
