"""A worker's batches, for a trainer that must know after each step whether an epoch has ended."""

import itertools
from collections.abc import Callable, Generator, Iterator
from typing import Any

from platoon_like.config.schema import NEVER
from platoon_like.worker.data.batches import Batches
from platoon_like.worker.participant import Participant


class Feed:
    """After a step it draws the next batch at once. So an iteration is never empty unless the
    run is over, and an epoch in which this worker gets no batch is passed over.
    """

    def __init__(
        self, participant: Participant, loader: Any, before_batch: Callable[[], None]
    ) -> None:
        self._participant, self._loader, self._before_batch = participant, loader, before_batch
        self.dataset, self.batch_size = loader.dataset, loader.batch_size
        self._ahead: list[Any] = []
        self._batches: Iterator[Any] = iter(())
        self._steps_per_epoch, self._step_limit = 0, NEVER
        self.epoch = -1  # of the batch that was drawn last
        self.epoch_ended = self.over = False
        self.in_step = False  # the trainer has batches that it has yet to take a step on

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        self.epoch_ended = self.over
        while not self.epoch_ended and self.has_more():
            self._before_batch()
            self.in_step = True
            yield self._ahead.pop()

    @property
    def step(self) -> int:
        """Where DDP would be. It pads each epoch to whole steps, so without a limit of steps this
        goes by the data.
        """
        participant = self._participant
        if self._step_limit != NEVER or not isinstance(self._loader, Batches):
            return min(participant.epochs.steps.current, self._step_limit)
        examples = (participant.exchanger or participant.connection.block).examples
        return examples * self._steps_per_epoch // self._loader.examples

    def plan(self, steps_per_epoch: int, epochs: int | None, steps: int | None) -> None:
        self._steps_per_epoch, self._step_limit = steps_per_epoch, steps or NEVER
        run = self._participant.epochs
        self._epochs = run.count(epochs)
        self._steps = run.steps.count(steps, lambda: run.running) if steps else itertools.count()

    def has_more(self) -> bool:
        """Of this epoch. Ask only for a batch that the step under way would take."""
        if not self._ahead:
            self._ahead += itertools.islice(self._batches, 1)
        return bool(self._ahead)

    def advance(self) -> None:
        """Call it before the first step, and after each."""
        self.in_step, self.over = False, next(self._steps, None) is None
        while not (self.over or self.has_more()):
            epoch = next(self._epochs, None)
            self.epoch_ended, self.over = True, epoch is None
            if epoch is not None:
                self.epoch, self._batches = epoch, iter(self._loader)
        if self.over:
            self.close()

    def close(self) -> None:
        self.in_step, self.epoch_ended, self.over = False, True, True
        for loop in (self._batches, self._epochs, self._steps):
            if isinstance(loop, Generator):
                loop.close()
