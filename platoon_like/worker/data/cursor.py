"""Where a worker's next batch comes from. A position is epoch × examples an epoch + offset."""

from typing import NamedTuple

from platoon_like.center import native
from platoon_like.ipc import messages
from platoon_like.ipc.block import Span
from platoon_like.worker.connection import Connection

PADDING = (0, 0)  # the span of a worker for which an epoch's last step has no example left


class Shares(NamedTuple):
    """An epoch, cut so that all workers take the same steps and have a batch for each."""

    epoch_size: int
    batch_size: int
    drop_last: bool
    workers: int
    steps: int = 0  # the least number of steps, since another machine's examples may need more

    @property
    def examples(self) -> int:
        return self.epoch_size - self.epoch_size % self.batch_size * self.drop_last

    def share(self, step: int, rank: int) -> Span | None:
        """The offsets in the epoch of one worker's batch at one step, or None after the last step.

        The last step's examples are shared evenly among the workers.
        """
        begin = step * self.workers * self.batch_size
        if (left := min(self.examples - begin, self.workers * self.batch_size)) <= 0:
            return (self.examples, self.examples) if step < self.steps else None
        if self.drop_last:  # the script wants whole batches
            low, high = (min(n * self.batch_size, left) for n in (rank, rank + 1))
        else:
            low, high = (-(-n * left // self.workers) for n in (rank, rank + 1))
        return begin + low, begin + high


class SharedCursor:
    """One cursor for all of a machine's workers. Whichever is ready takes the next batch."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._block, self._slot = connection.block, connection.slot
        self._cursor = self._block.address_of("cursor")
        self._shared_epoch, self._steps = -1, 0  # an epoch, and this worker's steps in it
        self._takes_the_rest = False

    @property
    def position(self) -> int:
        return int(self._block.cursor)

    def mark(self) -> int:
        """The number of the batch just taken. Pass it to `give` when the script gets that batch."""
        return int(self._slot.taken)

    def give(self, mark: int) -> None:
        """Note that the script's next step trains on the marked batch and on those before it."""
        self._slot.given = mark

    def take(self, epoch: int, epoch_size: int, batch_size: int) -> Span | None:
        """Take the next batch and note it in the worker's slot. None if the epoch has no more."""
        block, slot = self._block, self._slot
        first, last = epoch * epoch_size, (epoch + 1) * epoch_size
        if block.owed_from < last:
            claim = messages.ClaimBatch(self._connection.rank, last, batch_size)
            owed: Span | None = self._connection.ask(claim, Span | None)
            if owed:
                return owed
        while (cursor := block.cursor) < last:
            begin = max(cursor, first)  # an epoch that the script left early is over
            span = begin, min(begin + batch_size, last)
            slot.hold(span)  # first, so that a death here repeats a batch and never skips one
            if native.replace(self._cursor, cursor, span[1]):
                return span
            slot.taken -= 1
        return None

    def take_share(self, epoch: int, shares: Shares) -> Span | None:
        """Take the next batch in lockstep, where a worker gets only its share of each step."""
        if epoch != self._shared_epoch:
            self._shared_epoch, self._steps, self._takes_the_rest = epoch, 0, False
        if self._takes_the_rest:
            return self.take(epoch, shares.epoch_size, shares.batch_size)
        if not (share := shares.share(self._steps, self._connection.rank)):
            return None
        self._steps += 1
        size = share[1] - share[0]
        return self.take(epoch, shares.epoch_size, size) if size else PADDING

    def is_open(self, epoch: int, shares: Shares) -> bool:
        """Whether this worker has had its share of the epoch, while some batches are left."""
        shared = epoch == self._shared_epoch and not self._takes_the_rest
        return shared and self.position < epoch * shares.epoch_size + shares.examples

    def reopen(self, epoch: int, shares: Shares) -> bool:
        """Let this worker take what the others have left of the epoch. False if nothing is left."""
        self._takes_the_rest |= (is_open := self.is_open(epoch, shares))
        return is_open


class RoundRobin:
    """The cursor of a deterministic run. With p workers, each takes every p-th batch."""

    def __init__(self, connection: Connection) -> None:
        self._rank, self._workers = connection.rank, connection.size
        self._slot = connection.slot
        self._drawn = 0

    @property
    def position(self) -> int:
        return int(self._slot.position)

    def mark(self) -> int:
        return self._drawn

    def give(self, mark: int) -> None:
        self._slot.given_position = mark

    def take(self, epoch: int, epoch_size: int, batch_size: int) -> Span | None:
        first, batch = epoch * epoch_size, self._next_batch(epoch, epoch_size, batch_size)
        if batch is None or batch * batch_size >= epoch_size:
            return None
        self._drawn = first + min((batch + 1) * batch_size, epoch_size)
        return first + batch * batch_size, self._drawn

    def take_share(self, epoch: int, shares: Shares) -> Span | None:
        first = epoch * shares.epoch_size
        batch = self._next_batch(epoch, shares.epoch_size, shares.batch_size)
        if batch is None or not (share := shares.share(*divmod(batch, self._workers))):
            return None
        is_last = shares.share(batch // self._workers + 1, 0) is None
        self._drawn = first + (shares.epoch_size if is_last else share[1])
        return (first + share[0], first + share[1]) if share[0] < share[1] else PADDING

    def is_open(self, epoch: int, shares: Shares) -> bool:
        return False

    reopen = is_open

    def _next_batch(self, epoch: int, epoch_size: int, batch_size: int) -> int | None:
        """The number, within the epoch, of this worker's next batch. None past the epoch's end."""
        offset = max(self._drawn, self.position, epoch * epoch_size) - epoch * epoch_size
        if offset >= epoch_size:
            return None
        batch, earlier = offset // batch_size, epoch * -(-epoch_size // batch_size)
        return int(batch + (self._rank - batch - earlier) % self._workers)
