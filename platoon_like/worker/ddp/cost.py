"""The most that leaving DDP could save, which is known without trying it.

A rank stands waiting for some of DDP's collectives. The rest run behind its backward pass, and
cannot slow that by more than they would take alone.
"""

import statistics
import time
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from platoon_like.worker.ddp.tally import WINDOW

MOST_WAITS = 10_000  # far more than in a window, but a script may never come to a review


class WaitTimer:
    """On the device's own clock, since the script runs ahead of a GPU."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._began: Any = None
        self._waits = deque[tuple[Any, Any]](maxlen=MOST_WAITS)

    def begin(self) -> None:
        """The waits of several DDP modules may overlap, and then count once."""
        self._began = self._began or self._now()

    def end(self) -> None:
        if self._began:
            self._waits.append((self._began, self._now()))
            self._began = None

    def take(self) -> float:
        """The seconds waited since the call before."""
        waits, self._waits = self._waits, deque(maxlen=MOST_WAITS)
        if self._device.type != "cuda":
            return float(sum(end - begin for begin, end in waits))
        torch.cuda.synchronize(self._device)
        return float(sum(begin.elapsed_time(end) for begin, end in waits)) / 1000

    def _now(self) -> Any:
        if self._device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        return torch.cuda.current_stream(self._device).record_event(event)


def avoidable_wait(windows: Iterable[Sequence[float]]) -> float:
    """For a step, from what each rank has waited in each window.

    All ranks take the same steps, so the one that waits least sets their pace. Its longest window
    is left out, since that may hold a rare pause.
    """
    by_rank = map(sorted, zip(*windows, strict=True))
    return min(statistics.fmean(waits[:-1] or waits) for waits in by_rank) / WINDOW
