"""How long a rank's steps take, and which part of them it waits."""

import statistics
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from platoon_like.ddp.devices import LAG, Device, Mark

REMEMBERED = 64  # steps, which is more than anyone asks for


class Step(NamedTuple):
    """One step of one rank, in seconds."""

    whole: float
    backward: float  # the backward pass that ends it, with its wait
    wait: float  # for the mean, with nothing left to compute
    passes: float = 0.0  # from its first forward pass that trains


class Timing(NamedTuple):
    """One step of all ranks, in seconds.

    The rank that comes last waits for the link alone. So the least of the ranks' times leave out
    whatever the script did before, such as loading data or evaluating.
    """

    whole: float
    backward: float  # the least
    transfer: float  # the least wait
    wait: float  # the mean wait


def pooled(each_rank: Sequence[Sequence[Step]]) -> list[Timing]:
    timings = []
    for steps in zip(*each_rank, strict=True):
        wholes, backwards, waits, _ = zip(*steps, strict=True)
        whole, wait = statistics.fmean(wholes), statistics.fmean(waits)
        timings.append(Timing(whole, min(backwards), min(waits), wait))
    return timings


def least_wait(each_rank: Sequence[Sequence[Step]]) -> float:
    """The share of its time that the rank waits which waits least, and so sets the pace."""
    return min(sum(s.wait for s in steps) / sum(s.whole for s in steps) for steps in each_rank)


class StepTimer:
    """It takes marks on the device's clock, and reads them `LAG` steps later."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._unread = deque[tuple[Mark, ...]]()
        self._steps = deque[Step](maxlen=REMEMBERED)
        self._previous_end: Mark = None
        self._forward_began: Mark = None

    def begin_forward(self) -> None:
        self._forward_began = self._forward_began or self._device.mark()

    def add(self, backward_began: Mark, wait_began: Mark, ended: Mark) -> float:
        """Note a step. Returns the wait of the earlier one that can now be read, or else 0."""
        began, forward = self._previous_end or backward_began, self._forward_began or backward_began
        self._unread.append((began, backward_began, wait_began, forward, ended))
        self._previous_end, self._forward_began = ended, None
        if len(self._unread) <= LAG:
            return 0.0
        *beginnings, end = self._unread.popleft()
        self._steps.append(Step(*(self._device.seconds(began, end) for began in beginnings)))
        return self._steps[-1].wait

    def latest(self, count: int) -> list[Step]:
        """The last of these steps ended `LAG` steps ago."""
        return list(self._steps)[-count:]
