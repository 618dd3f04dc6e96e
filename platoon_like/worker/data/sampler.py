"""The batches that one worker takes from each epoch's seeded order, and which it has trained on."""

import math
import sys
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from platoon_like.errors import Error
from platoon_like.worker.connection import Connection
from platoon_like.worker.data.cursor import PADDING, Shares
from platoon_like.worker.data.epochs import Epochs
from platoon_like.worker.data.orders import Order, Shuffled
from platoon_like.worker.phases.exchanger import Exchanger

T = TypeVar("T")

# A script is ended once it has made this many empty iterations, for this long, after the run's end.
SPINS, SPIN_SECONDS = 1000, 5


class PendingBatch(NamedTuple):
    indices: Any  # as an Order gives them
    mark: int  # handed to the cursor when the script is given the batch
    padding: bool = False  # such a batch only keeps the worker in step, and has no weight


class Iteration:
    """One loop of the script over its batches. A loader draws them ahead of time."""

    def __init__(self, epoch: int, draw: Callable[[], PendingBatch | None], shares: Shares) -> None:
        self.epoch, self.shares, self._draw = epoch, shares, draw
        self._least = shares.batch_size if shares.drop_last else 0
        self.inherited: deque[PendingBatch] = deque()  # to be drawn before any new ones
        self.ahead: deque[PendingBatch] = deque()  # drawn, and not yet given to the script
        self.first: list[PendingBatch] = []  # given to the script before its first step

    def __iter__(self) -> Iterator[Any]:
        while batch := self.inherited.popleft() if self.inherited else self._draw():
            if len(batch.indices) >= self._least:
                self.ahead.append(batch)
                yield batch.indices.copy()


class Sampler:
    def __init__(self, connection: Connection, epochs: Epochs) -> None:
        self._slot, self._epochs, self._cursor = connection.slot, epochs, epochs.cursor
        run = connection.config.run
        self._connection = connection
        self.machines = connection.machines
        self._shares_batches = connection.size > 1 and not run.deterministic
        self._may_peek = connection.returning and not run.deterministic
        self._iteration: Iteration | None = None
        self._yielded: int | None = None  # the examples given to the script since its last step
        self._has_stepped = False
        self._untrained_epoch = False  # whether the script has used up an epoch with no step
        self._spins, self._spinning_since = 0, math.inf
        self.announce = epochs.announce
        self.exchanger: Exchanger | None = None  # from attach() until finish() or close()

    @property
    def seed(self) -> int:
        return self._connection.seed

    def untrained(self) -> int | None:
        """The examples of the step under way, or None if the script has data of its own."""
        return self._yielded

    def trained(self) -> int:
        """Note a step. Returns its examples, or 1 if the script has data of its own."""
        yielded, self._yielded, self._has_stepped = self._yielded, None, True
        self._untrained_epoch = False
        if yielded is None:
            return 1
        self._slot.mark_trained()
        return yielded

    def shuffled(self, size: int) -> Order:
        connection = self._connection
        return Shuffled(size, connection.data_seed, connection.block.whole_permutation)

    def count_streamed(self, examples: int, position: int) -> None:
        """Note that the script is given a batch of a stream, which no cursor deals out."""
        self._yielded, self._slot.given_position = (self._yielded or 0) + examples, position

    def forget_streamed(self) -> None:
        self._yielded = None

    def preview(self, order: Order, shares: Shares) -> Iteration:
        """An iteration over the whole first epoch, which uses up none of the run's batches."""
        size = shares.batch_size
        spans = ((at, min(at + size, order.size)) for at in range(0, order.size, size))
        batches = (PendingBatch(order.indices(0, *span), 0) for span in spans)
        return Iteration(0, lambda: next(batches, None), shares)

    def needs_a_peek(self) -> bool:
        """Whether to lend the script a batch, so that its `next(iter(batches))` does not fail.

        That is needed once at most, by a worker that returns to an epoch which is used up.
        """
        used_up = self._cursor.position >= (self._slot.epoch + 1) * self._epochs.size
        before_loop = not (self._slot.epoch_begun or self._has_stepped)
        needed = self._may_peek and used_up and before_loop
        self._may_peek &= not needed
        return needed

    def begin(self, order: Order, shares: Shares) -> Iteration:
        """Begin an iteration, with the unused batches of an abandoned one of the same epoch."""
        self.expect_a_step()
        epoch, before = self._slot.epoch, self._iteration
        self._iteration = new = Iteration(epoch, lambda: self._draw(order, epoch, shares), shares)
        if before and before.epoch == epoch:
            if not self._has_stepped:  # the script only peeked at them
                new.inherited += before.first
                self._yielded = None
            new.inherited += before.ahead + before.inherited
        return new

    def iterate(
        self, iteration: Iteration, load: Callable[[Iteration], Iterable[T]]
    ) -> Iterator[T]:
        """Give the script what `load` makes of the iteration's indices, counting as it goes."""
        epochs, slot, given = self._epochs, self._slot, 0
        slot.iterating_until, slot.loop_ended = math.inf, 0
        if not (more := epochs.running):  # a loader would start its processes for nothing
            self.end_a_loop_that_spins()
        try:
            while more:
                for batch in load(iteration):
                    if not epochs.running:
                        break
                    given += self._give(iteration)
                    yield batch
                    if self._iteration is not iteration:
                        raise Error(
                            "the run's batches were iterated twice at once; "
                            "to evaluate on the training set, use a plain loader"
                        )
                more = epochs.running and self._has_more(iteration)
        finally:
            if self._iteration is iteration:
                slot.iterating_until = time.monotonic()
        if self.exchanger and epochs.running:
            slot.epoch = iteration.epoch + 1
            self._untrained_epoch = (self._yielded or 0) >= given > 2 * iteration.shares.batch_size
        elif self.exchanger and self._spins < 2:
            self.exchanger.wind_up()  # before the script acts on what it takes for an epoch's end

    def expect_a_step(self) -> None:
        if self._untrained_epoch:
            self._untrained_epoch, self._yielded = False, None
            warnings.warn(
                "an epoch of the run's batches was used up with no call of worker.step(); call it "
                "after each optimizer step, and evaluate on the training set with a plain loader",
                stacklevel=1,
            )

    def _give(self, iteration: Iteration) -> int:
        batch = iteration.ahead.popleft()
        examples = 0 if batch.padding else len(batch.indices)
        self._yielded = (self._yielded or 0) + examples
        self._cursor.give(batch.mark)
        if not self._has_stepped:
            iteration.first.append(batch)
        return examples

    def _has_more(self, iteration: Iteration) -> bool:
        """Whether to draw again in an epoch that has run out.

        In the last epoch a worker waits for the others, since nobody else would take over the
        batches of one that dies.
        """
        if not self.exchanger:
            return False
        if self.exchanger.has_more(iteration.epoch, iteration.shares):
            return True
        if not (self._shares_batches and iteration.epoch + 1 == self._epochs.planned):
            return False
        return self.exchanger.await_batches(self._epochs.planned * self._epochs.size)

    def end_a_loop_that_spins(self) -> None:
        self._spins += 1
        self._spinning_since = min(self._spinning_since, now := time.monotonic())
        if self._spins > SPINS and now > self._spinning_since + SPIN_SECONDS:
            print(
                "platoon-like: the run has ended and the script still asks for batches, so it "
                "exits here; loop over worker.epochs(), or while worker.running",
                file=sys.stderr,
            )
            sys.exit(0)

    def _draw(self, order: Order, epoch: int, shares: Shares) -> PendingBatch | None:
        if not (self.exchanger and self._epochs.running):
            return None
        cursor, size = self._cursor, self._epochs.size
        if (span := self.exchanger.draw(epoch, shares)) is None:
            return None
        if span == PADDING:
            repeated = order.indices(epoch, 0, min(shares.batch_size, size))
            return PendingBatch(repeated, cursor.mark(), True)
        its_epoch, offset = divmod(span[0], size)  # an owed batch may be of an earlier epoch
        indices = order.indices(its_epoch, offset, offset + span[1] - span[0])
        return PendingBatch(indices, cursor.mark())
