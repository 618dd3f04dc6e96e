"""One worker's way through the epochs, and through the run's budget."""

import time
from collections.abc import Callable, Iterator

from platoon_like.config.schema import NEVER
from platoon_like.ipc import messages
from platoon_like.ipc.block import Halt
from platoon_like.worker.connection import Connection
from platoon_like.worker.data.cursor import RoundRobin, SharedCursor
from platoon_like.worker.data.steps import Steps


class Epochs:
    """Counts a worker's epochs, and tells whether its loops go on and how far the run has come.

    A script epoch is one number from `worker.epochs()`. It is usually one epoch of the data.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection, self._block, self._slot = connection, connection.block, connection.slot
        config = connection.config
        self._stop = config.stop
        self._example_limit = config.stop.examples or NEVER
        self._limit = config.stop.epochs or NEVER
        self._counted = 0  # script epochs begun or skipped by this process
        self._earlier_examples = self._slot.examples  # those of this rank's earlier processes
        self.cursor = (RoundRobin if config.run.deterministic else SharedCursor)(connection)
        self.steps = Steps(connection)
        self.planned = self._limit  # how many epochs of the data the run is to have
        self.size = 0  # the positions in an epoch, once the script has asked for batches
        self.used = False  # whether the script lets the run count its epochs
        self.stopped: bool | None = None  # as the latest round has decided; None outside rounds
        self.validating = False
        self.on_repeat: Callable[[], None] | None = None  # called once it has gone back an epoch

    @property
    def running(self) -> bool:
        block = self._block
        if halted := block.halt != Halt.NO:
            self._connection.check()
        if self.steps.under_way:  # a step that has begun must still get its batches
            return True
        if (stopped := self.stopped) is None:
            stopped = halted or block.examples >= self._example_limit
        if stopped or self._slot.epoch >= self._limit or self.steps.used_up:
            self._slot.loop_ended = time.monotonic()
            return False
        return True

    @property
    def has_budget(self) -> bool:
        return self.progress_is_smooth or 1 < self.planned < NEVER

    @property
    def progress_is_smooth(self) -> bool:
        """Whether progress moves at each step.

        With a budget of epochs and data of the script's own, it moves only as an epoch ends.
        """
        by_batches, by_steps = self.planned != NEVER and self.size, self.steps.are_the_budget
        return bool(self._stop.examples or self._stop.seconds or by_batches or by_steps)

    @property
    def progress(self) -> float:
        stop, started = self._stop, self._block.started
        seconds = time.monotonic() - started if started else 0.0
        epochs = self.cursor.position / self.size if self.size else self._slot.epoch
        shares = [
            self._block.examples / stop.examples if stop.examples else 0.0,
            epochs / self.planned if self.planned != NEVER else 0.0,
            seconds / stop.seconds if stop.seconds else 0.0,
            self.steps.progress,
        ]
        return min(max(shares), 1.0)

    def count(self, n: int | None) -> Iterator[int]:
        self.used, slot = True, self._slot
        numbers = range(NEVER if n is None else n)
        self._reopen_the_last(len(numbers))
        done_before_resume = max(slot.script_epoch - self._counted, 0)
        to_do = numbers[done_before_resume:]
        self._counted += len(numbers) - len(to_do)
        if n is not None:
            self.planned = min(max(slot.epoch + len(to_do), 1), self._limit)
        for number in to_do:
            if not self.running:
                return
            self._counted, begun = self._counted + 1, slot.epoch
            slot.epoch_begun, slot.loop_ended = begun + 1, 0
            try:
                yield number
            finally:
                slot.epoch_begun, slot.loop_ended = 0, time.monotonic()
            if self.running or slot.epoch > begun:  # else the run's end cut the epoch short
                slot.epoch, slot.script_epoch = max(slot.epoch, begun + 1), self._counted
            if number == 0 and not self.size and (own := slot.examples - self._earlier_examples):
                self._guess_size(own * self._connection.machines.size)

    def announce(self, size: int, examples: int) -> None:
        self.used = True
        if size != self.size:
            self._connection.ask(messages.Epoch(self._connection.rank, examples, size))
            self.size = size

    def _reopen_the_last(self, n: int) -> None:
        """Run the last of `n` epochs again if the script is through them and batches are owed.

        The script may not have asked for its batches yet, so the size is the controller's.
        """
        slot, done = self._slot, self._slot.script_epoch - self._counted
        if 0 < done == n and self._block.owed_from < slot.epoch * self._block.epoch_size:
            slot.epoch, slot.script_epoch = slot.epoch - 1, slot.script_epoch - 1
            if self.on_repeat:
                self.on_repeat()

    def _guess_size(self, examples: int) -> None:
        connection = self._connection
        # In an ordered run only rank 0 guesses, or the guess would depend on who is quickest.
        if connection.rank == 0 or not connection.config.ordered:
            connection.ask(messages.Epoch(connection.rank, examples, None))
