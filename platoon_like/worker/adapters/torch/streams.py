"""Whether the script has CUDA streams or graphs of its own, whose work may use the weights."""

import functools
import gc
from collections.abc import Callable
from typing import Any

import torch
from torch.cuda import CUDAGraph, Stream

# Only recent versions of PyTorch have the second kind.
GRAPHS: tuple[Any, ...] = (
    CUDAGraph,
    getattr(getattr(torch, "accelerator", None), "Graph", CUDAGraph),
)


class Watch:
    """Finds the CUDA streams and graphs that exist, and notices each later one.

    A process needs only one, which `watch()` returns.
    """

    def __init__(self) -> None:
        things = gc.get_objects()
        self.has_graphs = any(issubclass(type(thing), GRAPHS) for thing in things)
        self.has_streams = any(issubclass(type(t), Stream) and t.stream_id for t in things)
        self.before_a_capture: list[Callable[[], None]] = []
        for kind in set(GRAPHS):
            kind.capture_begin = self._noticing(kind.capture_begin)
        make: Callable[..., Stream] = Stream.__new__

        def make_stream(kind: type[Stream], *arguments: Any, **options: Any) -> Any:
            self.has_streams |= options.get("stream_id") != 0  # 0 is the default stream
            return make(kind, *arguments, **options)

        Stream.__new__ = staticmethod(make_stream)  # type: ignore[method-assign, assignment]

    def _noticing(self, capture: Callable[..., None]) -> Callable[..., None]:
        def capture_begin(*arguments: Any, **options: Any) -> None:
            self.has_graphs = True
            for callback in self.before_a_capture:
                callback()
            capture(*arguments, **options)

        return capture_begin


watch = functools.cache(Watch)


def current(device: str) -> int:
    return 0 if device == "cpu" else int(torch.cuda.current_stream(device).cuda_stream)


def only(device: str) -> int | None:
    """The stream that all of the script's work is on, if it is known to have no other."""
    if device == "cpu":
        return None
    seen, stream = watch(), current(device)  # the watch sees a foreign stream as it is fetched
    return None if seen.has_streams else stream
