"""A rank's examples and steps, and how long those take."""

import statistics
import time
from collections import deque

from torch.optim import Optimizer

from platoon_like.center import native
from platoon_like.worker.ddp.connection import RankConnection

WINDOW = 10  # steps
WINDOWS_BEFORE, WINDOWS_AFTER = 5, 1000  # that the time of a step is taken from, around the switch


class StepTimer:
    """The median of the latest windows' means. Each leaves out its slowest step, which may hold
    an evaluation or a checkpoint.
    """

    def __init__(self, windows: int) -> None:
        self._window: list[float] = []
        self._means = deque[float](maxlen=windows)
        self.seconds = 0.0  # until a window is full

    def add(self, seconds: float) -> None:
        self._window.append(seconds)
        if len(self._window) == WINDOW:
            self._means.append(statistics.fmean(sorted(self._window)[:-1]))
            self._window, self.seconds = [], statistics.median(self._means)


class Tally:
    def __init__(self, connection: RankConnection) -> None:
        self.connection, self._slot = connection, connection.slot
        self._examples = connection.block.address_of("asynchronous_examples")
        self._stepped: set[int]  # the optimizers that have, in the latest step
        self.steps = self.examples = 0  # in this process
        self._field: str | None = None  # of the slot, that the time of a step goes to
        self._began = 0.0  # the step under way
        self.time_ddp()

    def time_ddp(self) -> None:
        """For a new model, which has other optimizers."""
        self._stepped = set()
        self._slot.ddp_step_seconds = self._slot.switched_step_seconds = 0
        self._time("ddp_step_seconds", WINDOWS_BEFORE)

    def time_switched(self) -> None:
        self._time("switched_step_seconds", WINDOWS_AFTER)

    def keep_times(self) -> None:
        self._field = None

    def leave_out(self, seconds: float) -> None:
        """Of the step under way: DDP itself would not have spent them."""
        self._began += seconds

    def count_examples(self, examples: int) -> None:
        self.examples += examples
        self._slot.unsynced_examples += examples
        native.add(self._examples, examples)

    def count_step(self, optimizer: Optimizer) -> None:
        """Several optimizers in turn make one step."""
        if self._stepped and id(optimizer) not in self._stepped:
            self._stepped.add(id(optimizer))
            return
        self._stepped, now = {id(optimizer)}, time.perf_counter()
        self.steps += 1
        self._slot.steps += 1
        if self._field:
            self._timer.add(now - self._began)
            setattr(self._slot, self._field, self._timer.seconds)
        self._began = now

    def _time(self, field: str, windows: int) -> None:
        self._field = field
        self._timer, self._began = StepTimer(windows), time.perf_counter()
