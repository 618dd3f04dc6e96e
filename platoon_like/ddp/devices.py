"""What differs between training on a CPU and on a GPU: the clock, and work in the background.

The host runs ahead of a GPU. So nothing here waits for the work that was queued last. Times and
values are asked for at once, and are read `LAG` steps later, when the GPU has long had them.
"""

import contextlib
import ctypes
import math
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.futures import Future

LAG = 2  # steps

Mark = Any  # a moment on a device's clock
Job = Callable[[], Tensor]


class Device(Protocol):
    device: torch.device
    has_thread: bool
    """Whether jobs run in a thread, whose collectives then need a process group of their own."""

    def mark(self) -> Mark:
        """The moment at which the device has done all that was queued so far."""

    def seconds(self, began: Mark, ended: Mark) -> float: ...

    def start(self, job: Job) -> Future[Tensor]:
        """Run `job` in the background, after the work queued so far and after earlier jobs."""

    def share_with_jobs(self, values: Tensor) -> None:
        """Keep its memory from other uses until the jobs are over, even if it is freed before."""

    def upload(self, values: Tensor) -> Tensor:
        """Copy a tensor from host memory to the device."""

    def download(self, values: Tensor, work: Any = None) -> Callable[[], Tensor]:
        """Begin to copy a tensor to the host, after any collective `work` that fills it."""

    def free_bytes(self) -> float: ...

    def release_memory(self) -> None:
        """Let the script have the memory again that earlier jobs have used and freed."""

    def is_capturing(self) -> bool:
        """Whether work now goes into a CUDA graph, whose replays will run no Python."""

    def synchronize(self) -> None:
        """Wait for all that the script has queued. That empties a GPU's queue."""

    def close(self) -> None:
        """Wait for the jobs, as far as an exit needs that."""


def device_of(device: torch.device) -> Device:
    return Gpu(device) if device.type == "cuda" else Cpu()


class Cpu:
    device, has_thread = torch.device("cpu"), True

    def __init__(self) -> None:
        self._jobs = queue.SimpleQueue[tuple[Job, Future[Any]] | None]()
        self._thread = threading.Thread(target=self._serve, name="platoon-like-mean", daemon=True)

    def mark(self) -> Mark:
        return time.perf_counter()

    def seconds(self, began: Mark, ended: Mark) -> float:
        return float(ended - began)

    def start(self, job: Job) -> Future[Tensor]:
        if not self._thread.ident:
            self._thread.start()
        self._jobs.put((job, outcome := Future[Any]()))
        return outcome.then(Future.wait)  # only so does an exception reach DDP's C++ as one

    def share_with_jobs(self, values: Tensor) -> None:
        pass

    def upload(self, values: Tensor) -> Tensor:
        return values

    def download(self, values: Tensor, work: Any = None) -> Callable[[], Tensor]:
        def read() -> Tensor:
            if work:
                work.wait()
            return values

        return read

    def free_bytes(self) -> float:
        return math.inf

    def release_memory(self) -> None:
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc keeps it for the thread
            trim(0)

    def is_capturing(self) -> bool:
        return False

    def synchronize(self) -> None:
        pass

    def close(self) -> None:
        if self._thread.is_alive():
            self._jobs.put(None)
            self._thread.join()

    def _serve(self) -> None:
        while order := self._jobs.get():
            _run(*order)
            del order  # or its tensors would live until the next one


class Gpu:
    """NCCL's `wait()` holds up a stream and not the host, so a job only needs a stream."""

    has_thread = False

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._jobs, self._copies = torch.cuda.Stream(device), torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def mark(self) -> Mark:
        event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        return torch.cuda.current_stream(self.device).record_event(event)

    def seconds(self, began: Mark, ended: Mark) -> float:
        ended.synchronize()
        return float(began.elapsed_time(ended)) / 1000

    def start(self, job: Job) -> Future[Tensor]:
        outcome = Future[Tensor](devices=[self.device])
        with self._following(self._jobs), torch.no_grad():
            outcome.set_result(job())  # whoever awaits it then waits for this stream
        return outcome

    def share_with_jobs(self, values: Tensor) -> None:
        values.record_stream(self._jobs)

    def upload(self, values: Tensor) -> Tensor:
        return values.pin_memory().to(self.device, non_blocking=True)

    def download(self, values: Tensor, work: Any = None) -> Callable[[], Tensor]:
        with self._following(self._copies):
            if work:
                work.wait()
            copy, done = values.to("cpu", non_blocking=True), self.mark()
            values.record_stream(self._copies)

        def read() -> Tensor:
            done.synchronize()
            return copy

        return read

    def free_bytes(self) -> float:
        return torch.cuda.mem_get_info(self.device)[0]

    def release_memory(self) -> None:
        """PyTorch's allocator does that by itself, once the script needs it."""

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def synchronize(self) -> None:
        torch.cuda.current_stream(self.device).synchronize()

    def close(self) -> None:
        pass

    def _following(self, stream: Any) -> contextlib.AbstractContextManager[Any]:
        """Make `stream` the current one, behind all that the current one has queued."""
        stream.wait_stream(torch.cuda.current_stream(self.device))
        return torch.cuda.stream(stream)


def _run(job: Job, outcome: Future[Any]) -> None:
    try:
        with torch.no_grad():
            result = job()
    except Exception as error:
        outcome.set_exception(error)
    else:
        outcome.set_result(result)
