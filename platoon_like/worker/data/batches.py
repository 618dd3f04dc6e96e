"""What `worker.batches` returns."""

import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

from platoon_like.errors import Error
from platoon_like.worker.data.cursor import Shares
from platoon_like.worker.data.orders import MachineShare, Order
from platoon_like.worker.data.sampler import Iteration, Sampler


class SizedIterable(Protocol):
    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Any]: ...


class Batches:
    """Batches of indices. Each iteration gives this worker's share of one epoch.

    Before `attach` and after `finish`, an iteration gives the whole first epoch, and uses up no
    batch of the run's.
    """

    def __init__(
        self, sampler: Sampler, order: Order, batch_size: int, drop_last: bool = False
    ) -> None:
        self._sampler, self._whole, machines = sampler, order, sampler.machines
        self._order = MachineShare(order, machines) if machines.several else order
        self.batch_size = batch_size = whole(batch_size, "batch_size")
        sizes = machines.shares(order.size)
        counts = [size // batch_size if drop_last else -(-size // batch_size) for size in sizes]
        if machines.several and not all(counts):
            raise Error(f"an epoch of {order.size} has too few batches to give each machine one")
        if not all(counts):
            raise Error(f"drop_last leaves no batch of {batch_size} in {order.size} examples")
        steps = max(-(-count // n) for count, n in zip(counts, machines.workers, strict=True))
        self._shares = Shares(self._order.size, batch_size, drop_last, machines.own, steps)
        self.examples = order.examples - sum(size % batch_size for size in sizes) * drop_last
        sampler.announce(self._order.size, order.examples)

    def __len__(self) -> int:
        """An epoch's batches for each worker. A fast worker gets more, and a slow one fewer."""
        return self._shares.steps

    def __iter__(self) -> Iterator[Any]:
        sampler, shares = self._sampler, self._shares
        if sampler.exchanger is None:
            yield from self._load(sampler.preview(self._whole, shares))
            return
        if sampler.needs_a_peek():
            yield from itertools.islice(self._load(sampler.preview(self._whole, shares)), 1)
        yield from sampler.iterate(sampler.begin(self._order, shares), self._load)

    def _load(self, iteration: Iteration) -> Iterable[Any]:
        return iteration


def whole(value: Any, name: str, least: int = 1) -> int:
    try:
        if least <= (number := operator.index(value)) < 2**48:
            return number
    except TypeError:
        pass
    raise Error(f"{name} must be a whole number, at least {least}, not {value!r:.80}")
