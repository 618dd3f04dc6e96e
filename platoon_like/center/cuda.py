"""GPU memory that one process owns and the others open through CUDA IPC."""

import contextlib
from collections.abc import Sequence

import cupy
from cupy.cuda import runtime

from platoon_like.errors import USE_HOST, Error
from platoon_like.hardware.machine import gpu_index

EXPORT_GRANULE = 2 << 20


def select(device: str) -> None:
    """Make a GPU this thread's current one, and leave it so.

    Going back to the one before, as `with cupy.cuda.Device` does, would make a context of several
    hundred MB on GPU 0.
    """
    runtime.setDevice(gpu_index(device))


class OwnedMemory:
    """The center's shards on GPUs, in the process that allocates and exports them.

    Each is an allocation of its own, since an array from CuPy's pool may start in the middle of
    one.
    """

    def __init__(self, devices: Sequence[str], size: int) -> None:
        """Allocate `size` bytes on each of `devices`."""
        self.device, self._devices = devices[0], devices
        self._memories, self.handles = [], list[bytes]()
        for device in devices:
            try:
                select(device)
                self._memories.append(memory := cupy.cuda.Memory(size + -size % EXPORT_GRANULE))
                self.handles.append(runtime.ipcGetMemHandle(memory.ptr))
            except runtime.CUDARuntimeError as error:
                self.close()
                raise Error(
                    f"cannot share a center of {size / 1e6:,.0f} MB on {device} ({error}); "
                    f"{USE_HOST}"
                ) from None
        self.addresses: list[int] = [memory.ptr for memory in self._memories]

    def open_to(self, device: str) -> None:
        """Let this process's kernels on `device` reach every shard, by enabling peer access."""
        select(device)
        for other in set(self._devices) - {device}:
            try:
                runtime.deviceEnablePeerAccess(gpu_index(other))
            except runtime.CUDARuntimeError as error:
                if "AlreadyEnabled" not in str(error):
                    raise Error(f"{device} cannot reach {other} ({error}); {USE_HOST}") from None

    def close(self) -> None:
        self._memories.clear()


class ImportedMemory:
    """The center's shards as another process exported them, each mapped for one of `devices`."""

    def __init__(self, handles: Sequence[bytes], devices: Sequence[str]) -> None:
        self.device, self._devices = devices[0], devices
        self.addresses: list[int] = []
        for handle, device in zip(handles, devices, strict=True):
            try:
                select(device)
                self.addresses.append(runtime.ipcOpenMemHandle(handle))
            except runtime.CUDARuntimeError as error:
                self.close()
                raise Error(f"cannot open the center from {device} ({error}); {USE_HOST}") from None

    def open_to(self, device: str) -> None:
        """Do nothing: opening the IPC handles has already enabled peer access."""

    def close(self) -> None:
        for address, device in zip(self.addresses, self._devices, strict=False):
            with contextlib.suppress(runtime.CUDARuntimeError):  # the context has failed before
                select(device)
                runtime.ipcCloseMemHandle(address)
