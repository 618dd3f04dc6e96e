"""What a worker does alike in every phase."""

import abc
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from platoon_like.center import native
from platoon_like.center.native import Op
from platoon_like.ipc import messages
from platoon_like.ipc.block import Span
from platoon_like.run.timeline import Kind
from platoon_like.worker.checkpoint import Checkpointer
from platoon_like.worker.connection import Connection
from platoon_like.worker.data.cursor import Shares
from platoon_like.worker.data.epochs import Epochs
from platoon_like.worker.exchange.replica import Replica
from platoon_like.worker.phases.persistence import OwnMoves
from platoon_like.worker.reporting import Reporter
from platoon_like.worker.settings import LiveSettings
from platoon_like.worker.validation import Validator


class Parts(NamedTuple):
    """The parts of a worker that last from one phase to the next."""

    connection: Connection
    epochs: Epochs
    settings: LiveSettings
    replica: Replica
    checkpointer: Checkpointer
    validator: Validator
    reporter: Reporter
    batch: Callable[[], int | None]  # the examples of the step under way, if the run has dealt them
    proceed: Callable[[messages.Proceed], "Exchanger"]  # enters the phase that it names


class Exchanger(abc.ABC):
    """A worker's behaviour in one phase: how it draws batches, exchanges, saves and validates."""

    def __init__(self, parts: Parts) -> None:
        self._connection, self._epochs, self._settings, self._replica = parts[:4]
        self._checkpointer, self._validator, self._reporter, self._batch, self._proceed = parts[4:]
        self._block, self._slot = parts.connection.block, parts.connection.slot
        self._all_syncs = self._block.address_of("all_syncs")
        self._changes_seen, self._syncs_seen, self._unsynced = -1, self._block.all_syncs, 0
        self._own_moves = OwnMoves(parts.connection, parts.replica)
        if timeline := self._connection.timeline:
            self.step = timeline.between(self.step)  # type: ignore[method-assign]

    @abc.abstractmethod
    def step(self, examples: int, metrics: Mapping[str, Any]) -> None: ...

    def proceed(self, proceed: messages.Proceed) -> None:
        """Go on training, after taking over or saving state if the controller asks for that."""
        if proceed.take_over:
            self._checkpointer.take_over(proceed.take_over)
        if proceed.save:
            self._checkpointer.save()

    def average_gradients(self, given: object, examples: int | None) -> None:  # noqa: B027
        """Only lockstep averages gradients, so the other phases do nothing here."""

    def close(self) -> None:  # noqa: B027
        """Undo what the phase has set up, when it ends for this worker."""

    def draw(self, epoch: int, shares: Shares) -> Span | None:
        """Take the next batch of that epoch, or None if there is none for this worker."""
        return self._epochs.cursor.take(epoch, shares.epoch_size, shares.batch_size)

    def has_more(self, epoch: int, shares: Shares) -> bool:
        """Whether to draw again in an epoch that had no more for this worker."""
        return self._epochs.cursor.reopen(epoch, shares)

    def sync(self) -> None:
        self._connection.check()
        self._settings.refresh()
        self._exchange()
        self._replica.land()

    def pull(self) -> None:
        self._connection.check()
        self._replica.transfer(Op.PULL_SHARED)
        self._syncs_seen = self._block.all_syncs

    def flush(self) -> None:
        """Exchange, if any of this worker's steps have not reached the center yet."""
        if self._unsynced:
            self.sync()
        self._replica.land()

    def wind_up(self) -> None:
        """Send the last steps to the center, and save the state for the run's final checkpoint."""
        self.flush()
        self._reporter.report()
        self._checkpointer.save_if_stale()

    def await_batches(self, before: int) -> bool:
        """Wait for batches that another worker may leave untrained. Return whether any came."""
        self.flush()
        request = messages.AwaitBatches(self._connection.rank, before)
        while not (proceed := self._connection.ask(request, messages.Proceed | None)):
            self._checkpointer.save()
        self._proceed(proceed)
        return bool(proceed.batches)

    @abc.abstractmethod
    def _exchange(self) -> None: ...

    def _count_exchange(self) -> None:
        slot, total = self._slot, native.add(self._all_syncs, 1)
        slot.syncs += 1
        slot.mark_synced()
        slot.staleness, self._syncs_seen, self._unsynced = total - 1 - self._syncs_seen, total, 0

    def _wait(self, request: messages.Request, reply_type: Any) -> Any:
        start = time.monotonic()
        reply = self._connection.ask(request, reply_type)
        self._slot.wait_seconds += time.monotonic() - start
        if self._connection.timeline:
            self._connection.timeline.add(Kind.WAIT, start)
        return reply
