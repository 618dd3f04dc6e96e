"""What `worker.loader` returns."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from platoon_like.errors import Error
from platoon_like.worker.adapters.torch.samplers import SamplerOrder
from platoon_like.worker.adapters.torch.stream import Stream
from platoon_like.worker.connection import Connection
from platoon_like.worker.data.batches import Batches, whole
from platoon_like.worker.data.epochs import Epochs
from platoon_like.worker.data.orders import Order, Unshuffled
from platoon_like.worker.data.sampler import Iteration, Sampler
from platoon_like.worker.signals import heed_only_the_parent


class Loader(Batches):
    """The run's batches through a DataLoader. Only the worker's own process draws the indices."""

    sampler: Any  # the script's own sampler, as on a DataLoader
    batch_sampler: Any

    def __init__(
        self, sampler: Sampler, order: Order, dataset: Any, batch_size: Any, options: dict[str, Any]
    ) -> None:
        super().__init__(sampler, order, batch_size, options.pop("drop_last", False))
        self.dataset = dataset
        self._indices = _Indices()
        # The script's generator would give every worker the same draws. The global one would be
        # drawn from at each epoch, and so at a resume in mid-epoch.
        given, self._generator = options.get("generator"), torch.Generator()
        self._seeds = [] if given is None else [given.initial_seed()]
        self._loads: list[int] = []  # the current epoch, once for each time it was loaded
        options["generator"] = self._generator
        self._loader = DataLoader(dataset, batch_sampler=self._indices, **options)

    def _load(self, iteration: Iteration) -> Iterable[Any]:
        self._indices.iteration = iteration
        again = [epoch for epoch in self._loads if epoch == iteration.epoch]
        self._loads = [*again, iteration.epoch]
        seeds = (self._sampler.seed, *self._loads, *self._seeds)
        self._generator.manual_seed(hash(seeds) % 2**32)
        return self._loader


def make_loader(
    connection: Connection,
    epochs: Epochs,
    sampler: Sampler,
    dataset: Any,
    batch_size: int | None,
    options: dict[str, Any],
) -> Loader | Stream:
    options.pop("in_order", None)  # batches stay in order, or we could not tell which were trained
    options["worker_init_fn"] = functools.partial(_prepare, options.get("worker_init_fn"))
    shuffle, own, batched = (options.pop(k, None) for k in ("shuffle", "sampler", "batch_sampler"))
    given = {"shuffle=True": shuffle or None, "sampler": own, "batch_sampler": batched}
    orders = [name for name, value in given.items() if value is not None]
    if isinstance(dataset, IterableDataset):
        if orders:
            raise Error(f"an iterable dataset has its own order, and takes no {orders[0]}")
        size = None if batch_size is None else whole(batch_size, "batch_size")
        return Stream(connection, epochs, sampler, dataset, size, options)
    if len(orders) > 1:
        raise Error(f"{' and '.join(orders)} each give an order; keep one of them")
    order: Order
    if batched is not None:
        if batch_size not in (1, None) or options.get("drop_last"):
            raise Error("a batch_sampler makes the batches, so leave out batch_size and drop_last")
        order, batch_size = SamplerOrder(connection, batched, batched=True), 1
    elif own is not None:
        order = SamplerOrder(connection, own, batched=False)
    elif hasattr(dataset, "__len__"):
        size = whole(len(dataset), "the number of examples")
        order = sampler.shuffled(size) if shuffle or shuffle is None else Unshuffled(size)
    else:
        raise Error("loader() needs a dataset with a length, an IterableDataset or a sampler")
    loader = Loader(sampler, order, dataset, batch_size, options)
    loader.sampler, loader.batch_sampler = own, batched
    return loader


class _Indices:
    iteration: Iteration

    def __iter__(self) -> Iterator[list[Any]]:
        return (part.tolist() if isinstance(part, np.ndarray) else part for part in self.iteration)


def _prepare(users_own: Callable[[int], None] | None, number: int) -> None:
    heed_only_the_parent()
    if users_own:
        users_own(number)
