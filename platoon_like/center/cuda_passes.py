"""The passes in which the weights, the center or both are on a GPU."""

import contextlib
import ctypes
import mmap
import warnings
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime
from numpy.typing import NDArray

from platoon_like.center import cuda, native
from platoon_like.center.passes import Pass, Stripes
from platoon_like.hardware.driver import DRIVER
from platoon_like.hardware.machine import gpu_index

# With no fused multiply-add the bits are the CPU's, except that CuPy flushes subnormal float32s.
OPTIONS = ("--std=c++17", "--fmad=false")
THREADS = 256
CHUNK_BYTES = 32 << 10
PORTABLE_AND_MAPPED = 3  # the flags of pinned memory, for which CuPy has no names
URGENT = -100  # a stream's priority, which CUDA clamps to the highest that it has
# The kernel's tally before a pass: each thread's distance, then the first tensor that diverged.
BLANK = np.array([0] * THREADS + [-1], np.int32)


class GpuPass(Pass):
    """A pass whose GPU work native code queues, on a stream that the script never uses."""

    def __init__(self, stripes: Stripes, device: str) -> None:
        super().__init__(stripes)
        cuda.select(device)
        self._device, self._stream = device, cupy.cuda.Stream(non_blocking=True, priority=URGENT)
        self._ready = cupy.cuda.Event(block=True, disable_timing=True)
        driver, context = ctypes.CDLL(DRIVER), ctypes.c_void_p()
        driver.cuCtxGetCurrent(ctypes.byref(context))
        self._gpu = native.Gpu(context=context, stream=self._stream.ptr, ready=self._ready.ptr)
        for name in (name for name, _ in native.Gpu._fields_ if name.startswith("cu")):
            setattr(self._gpu, name, ctypes.cast(driver[name], ctypes.c_void_p))
        self.state.gpu = ctypes.addressof(self._gpu)

    def conclude(self, background: bool = False) -> int | None:
        if self.state.error:  # not an Error, since a restart brings a fresh context
            raise RuntimeError(f"an exchange on the GPU failed with CUDA error {self.state.error}")
        return super().conclude(background)

    def _stage(self) -> None:
        """Work on a copy of each stripe in pinned memory, which the CPU and the GPU both reach."""
        size = self.stripes.planes * self.stripes.stripe_bytes
        self._held.append(memory := cupy.cuda.PinnedMemory(size, PORTABLE_AND_MAPPED))
        self._gpu.stage, self.state.in_flight = memory.ptr, 1


class StagedPass(GpuPass):
    """A pass for weights in host memory and a center on a GPU, by a pinned copy of each stripe."""

    def __init__(self, stripes: Stripes, device: str) -> None:
        super().__init__(stripes, device)
        self._stage()


class KernelPass(GpuPass):
    """A pass for weights on a GPU, whose kernel works straight on a center in GPU memory."""

    def __init__(self, stripes: Stripes, device: str) -> None:
        super().__init__(stripes, device)
        kernel = cupy.RawKernel(native.kernel_source(), "update_kernel", options=OPTIONS).kernel
        events = [cupy.cuda.Event(disable_timing=True) for _ in range(stripes.in_flight)]
        handles = np.array([event.ptr for event in events], np.uintp)
        self._held += kernel, events, handles
        self._tally, gpu, self.state.in_flight = self.allocate(BLANK.nbytes), self._gpu, len(events)
        gpu.kernel, gpu.events = kernel.ptr, handles.ctypes.data
        gpu.threads, gpu.chunk, gpu.diverged = THREADS, CHUNK_BYTES, self._tally + 4 * THREADS
        self.copy(self._tally, BLANK.ctypes.data, BLANK.nbytes)

    def bind(self, rows: NDArray[np.int64]) -> None:
        cuda.select(self._device)
        if len(rows) != self.state.row_count:  # gradients are bound anew at each step
            self.state.rows, self.state.row_count = self.allocate(rows.nbytes), len(rows)
        self.copy(self.state.rows, rows.ctypes.data, rows.nbytes)

    def arm(self, *arguments: Any) -> None:
        super().arm(*arguments)
        self._gpu.distances = self._tally if self.measuring else 0

    def conclude(self, background: bool = False) -> int | None:
        if not self.state.error:
            self.copy((tally := BLANK.copy()).ctypes.data, self._tally, BLANK.nbytes)
            self.state.diverged = tally[-1]
            self.state.distance = tally[:-1].view(np.float32).sum(dtype=np.float64)
            if self.measuring or tally[-1] >= 0:
                self.copy(self._tally, BLANK.ctypes.data, BLANK.nbytes)
        return super().conclude(background)

    def settle(self, stream: int | None = None) -> None:
        cuda.select(self._device)
        if stream is None:
            runtime.deviceSynchronize()
        else:
            runtime.streamSynchronize(stream)

    def follow(self, stream: int) -> None:
        cuda.select(self._device)
        runtime.eventRecord(self._ready.ptr, stream)

    def copy(self, destination: int, source: int, size: int) -> None:
        runtime.memcpyAsync(destination, source, size, runtime.memcpyDefault, self._stream.ptr)
        self._stream.synchronize()

    def array(self, address: int, size: int, dtype: str) -> Any:
        memory = cupy.cuda.UnownedMemory(address, size, None, gpu_index(self._device))
        length = size // np.dtype(dtype).itemsize
        return cupy.ndarray((length,), dtype, cupy.cuda.MemoryPointer(memory, 0))

    def allocate(self, size: int) -> int:
        self._held.append(memory := cupy.cuda.Memory(size))  # outside CuPy's pool
        return int(memory.ptr)


class PinnedPass(KernelPass):
    """A pass for weights on a GPU and a host center, which is pinned and mapped into the GPU."""

    def __init__(self, stripes: Stripes, device: str) -> None:
        super().__init__(stripes, device)
        first, size = stripes.shards[0], len(stripes.shards) * stripes.planes * stripes.plane_bytes
        try:  # host shards lie one after another
            runtime.hostRegister(first, size + -size % mmap.PAGESIZE, PORTABLE_AND_MAPPED)
            mapped = runtime.pointerGetAttributes(first).devicePointer
            self.locate([mapped + shard - first for shard in stripes.shards])
        except runtime.CUDARuntimeError as error:
            warnings.warn(f"cannot pin the center ({error}); using slower copies", stacklevel=1)
            self._stage()

    def close(self) -> None:
        if not self._gpu.stage:
            with contextlib.suppress(runtime.CUDARuntimeError):  # the context has failed before
                cuda.select(self._device)
                runtime.hostUnregister(self.stripes.shards[0])
