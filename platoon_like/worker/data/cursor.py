"""Where a worker's next batch comes from. A position is epoch × examples an epoch + offset."""

from typing import NamedTuple

from platoon_like.center import native
from platoon_like.ipc import messages
from platoon_like.ipc.block import Span
from platoon_like.worker.connection import Connection

PADDING = (0, 0)  # for a share of a step that has fewer examples than there are workers


class Shares(NamedTuple):
    """An epoch, cut so that all workers take the same steps and have a batch for each."""

    epoch_size: int
    batch_size: int
    drop_last: bool
    workers: int
    steps: int = 0  # if another machine takes more than these examples need

    @property
    def examples(self) -> int:
        return self.epoch_size - self.epoch_size % self.batch_size * self.drop_last

    def share(self, step: int, seat: int) -> Span | None:
        """Offsets in the epoch, or None after its last step, whose examples are shared evenly."""
        begin = step * self.workers * self.batch_size
        if (left := min(self.examples - begin, self.workers * self.batch_size)) <= 0:
            return (self.examples, self.examples) if step < self.steps else None
        if self.drop_last:  # the script wants whole batches
            low, high = (min(n * self.batch_size, left) for n in (seat, seat + 1))
        else:
            low, high = (-(-n * left // self.workers) for n in (seat, seat + 1))
        return begin + low, begin + high


class SharedCursor:
    """One cursor for all: whoever is ready takes the next batch, so nobody needs resharding."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._block, self._slot = connection.block, connection.slot
        self._cursor = self._block.address_of("cursor")
        self._shared_epoch, self._steps = -1, 0  # the shares that it has taken of that epoch
        self._takes_the_rest = False

    @property
    def position(self) -> int:
        return int(self._block.cursor)

    def mark(self) -> int:
        """What to tell `give` of the batch just taken."""
        return int(self._slot.taken)

    def give(self, mark: int) -> None:
        """The script's next step trains on that batch, and on those before it."""
        self._slot.given = mark

    def take(self, epoch: int, epoch_size: int, batch_size: int) -> Span | None:
        """The next batch, which the slot now holds, or None when the epoch has no more."""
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
        """As `take`, but no more than this worker's share."""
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
        """Whether this worker has had its share of that epoch, and another's is not taken."""
        shared = epoch == self._shared_epoch and not self._takes_the_rest
        return shared and self.position < epoch * shares.epoch_size + shares.examples

    def reopen(self, epoch: int, shares: Shares) -> bool:
        """If so, it goes on to take that."""
        self._takes_the_rest |= (is_open := self.is_open(epoch, shares))
        return is_open


class RoundRobin:
    """For deterministic runs: of all the run's batches, every p-th is this rank's."""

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
        """Its number in the epoch."""
        offset = max(self._drawn, self.position, epoch * epoch_size) - epoch * epoch_size
        if offset >= epoch_size:
            return None
        batch, earlier = offset // batch_size, epoch * -(-epoch_size // batch_size)
        return int(batch + (self._rank - batch - earlier) % self._workers)
