"""What `worker.loader` returns for an iterable dataset."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate, default_convert

from platoon_like.config.schema import NEVER
from platoon_like.errors import Error, UsageError
from platoon_like.ipc.block import STREAM_EPOCH
from platoon_like.worker import serialize
from platoon_like.worker.adapters import frameworks
from platoon_like.worker.adapters.torch.samplers import epoch_seed
from platoon_like.worker.connection import Connection
from platoon_like.worker.data.epochs import Epochs
from platoon_like.worker.data.sampler import Sampler

MOST_UNTRAINED = 2  # an epoch with more batches than this must have a call of step()

Counted = tuple[int, Any]  # the number of a batch's examples, and the batch


class Stream:
    """Every worker reads the whole stream under the same seeds, and keeps every p-th batch."""

    def __init__(
        self,
        connection: Connection,
        epochs: Epochs,
        sampler: Sampler,
        dataset: Any,
        batch_size: int | None,
        options: dict[str, Any],
    ) -> None:
        self._connection, self._epochs, self._sampler = connection, epochs, sampler
        self.dataset, self.batch_size, epochs.used = dataset, batch_size, True
        batched, self._generator = batch_size is not None, torch.Generator()
        collate = options.get("collate_fn") or (default_collate if batched else default_convert)
        options |= {
            "collate_fn": functools.partial(_count, collate, batched),
            "generator": self._generator,
        }
        self._loader = DataLoader(dataset, batch_size, **options)
        self._dealing = False
        self._position = 0  # the position after the latest batch that was yielded
        self._began = -1, 0  # the worker's steps and that position, at the latest iteration's start

    def __len__(self) -> int:
        return -(-len(self._loader) // self._connection.machines.size)

    def __iter__(self) -> Iterator[Any]:
        """Yield this worker's share of an epoch.

        Before `attach`, in a validation and after `finish`, it yields the whole stream, and uses up
        no epoch.
        """
        if self._sampler.exchanger is None or self._epochs.validating:
            yield from (batch for _, (_, batch) in self._read(0, itertools.count()))
        elif self._epochs.running:
            yield from self._share()
        else:
            self._sampler.end_a_loop_that_spins()

    def _share(self) -> Iterator[Any]:
        slot, machines = self._connection.slot, self._connection.machines
        rank, workers = machines.rank(self._connection.rank), machines.size
        self._dealing = self._connection.block.streams = True
        if self._began[0] == slot.steps:  # the script only peeked
            self._position = self._began[1]
            self._sampler.forget_streamed()
        self._position = max(self._position, slot.position)
        self._began, epoch, given = (slot.steps, self._position), slot.epoch, 0
        if (done := max(self._position - epoch * STREAM_EPOCH, 0)) < STREAM_EPOCH:
            own = itertools.count(done + (rank - done) % workers, workers)
            for number, (examples, batch) in self._read(epoch, own):
                if not self._epochs.running:
                    return
                self._position, given = epoch * STREAM_EPOCH + number + 1, given + 1
                self._sampler.count_streamed(examples, self._position)
                yield batch
        if not done and slot.steps == self._began[0] and given > MOST_UNTRAINED:
            raise Error(
                "an iterable dataset from worker.loader() was read to its end with no call of "
                "worker.step(); evaluate in the validate function, or with a plain DataLoader"
            )
        if self._epochs.running:
            if not (done or given) and self._epochs.planned == NEVER:
                raise UsageError(
                    f"the iterable dataset has fewer than {workers} batches in epoch {epoch}, and "
                    "each worker needs one; it must begin anew each time that it is iterated"
                )
            slot.epoch = epoch + 1

    def _read(self, epoch: int, wanted: Iterator[int]) -> Iterator[tuple[int, Counted]]:
        """Yield the batches whose numbers are `wanted`.

        The stream has a random state of its own, which is swapped in while a batch is read.
        """
        device, batches = self._connection.device, self._batches(epoch)
        state = None
        for number in wanted:
            with frameworks.keeping_random_state(device):
                if state:
                    frameworks.set_random_state(state, device)
                found = next((pair for pair in batches if pair[0] == number), None)
                state = frameworks.random_state(device)
            if found is None:
                return
            yield found

    def _batches(self, epoch: int) -> Iterator[tuple[int, Counted]]:
        frameworks.seed(seed := epoch_seed(self._connection, epoch))
        self._generator.manual_seed(seed)
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
        for number, counted in enumerate(self._loader):
            if number == epoch == 0 and self._dealing:
                self._connection.require_same(
                    "order of the training data", serialize.digest(counted)
                )
            yield number, counted


def _count(collate: Callable[[Any], Any], batched: bool, items: Any) -> Counted:
    return len(items) if batched else 1, collate(items)
