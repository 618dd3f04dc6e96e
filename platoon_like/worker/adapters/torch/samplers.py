"""A script's own sampler, as the order of the whole run."""

import functools
import itertools
import warnings
from typing import Any

import numpy as np
import torch

from platoon_like.errors import Error
from platoon_like.worker import serialize
from platoon_like.worker.adapters import frameworks
from platoon_like.worker.connection import Connection

LONGEST = 10**8  # an epoch's order is held in memory
COMPARED = 1000  # how many of the first positions are compared between the workers


class SamplerOrder:
    """The order that a sampler gives when every worker runs it under the same seeds.

    A `batched` sampler gives whole batches.
    """

    def __init__(self, connection: Connection, sampler: Any, batched: bool) -> None:
        if not hasattr(sampler, "__len__") or not 0 < len(sampler) <= LONGEST:
            raise Error(
                f"loader() needs a sampler with a length from 1 to {LONGEST:,}; an epoch is one "
                "iteration of it, and iterating the loader again gives the next"
            )
        self._connection, self._sampler, self._batched = connection, sampler, batched
        self._epoch = functools.lru_cache(maxsize=2)(self._draw)
        first = self._draw(0)  # not kept: the script may yet change the sampler
        self.size, self.examples = len(first), sum(map(len, first)) if batched else len(first)
        connection.require_same("order of the training data", serialize.digest(first[:COMPARED]))

    def indices(self, epoch: int, begin: int, end: int) -> list[Any]:
        if len(drawn := self._epoch(epoch)) != self.size:
            warnings.warn(
                f"the sampler's length varies, and each epoch is cut or padded to {self.size:,}",
                stacklevel=1,
            )
        chosen = [drawn[position % len(drawn)] for position in range(begin, end)]
        return list(itertools.chain.from_iterable(chosen)) if self._batched else chosen

    def _draw(self, epoch: int) -> list[Any]:
        seed = epoch_seed(self._connection, epoch)
        with frameworks.keeping_random_state(self._connection.device):
            frameworks.seed(seed)
            for part in (self._sampler, getattr(self._sampler, "sampler", None)):
                if hasattr(part, "set_epoch"):
                    part.set_epoch(epoch)  # type: ignore[union-attr]
                if isinstance(generator := getattr(part, "generator", None), torch.Generator):
                    generator.manual_seed(seed)
            drawn = itertools.islice(self._sampler, len(self._sampler))
            if items := [list(item) if self._batched else item for item in drawn]:
                return items
        raise Error(f"the sampler gives nothing for epoch {epoch}")


def epoch_seed(connection: Connection, epoch: int) -> int:
    """An epoch's seed, which is the same in every worker and unlike any worker's own."""
    sequence = np.random.SeedSequence(connection.data_seed, spawn_key=[epoch])
    return int(sequence.generate_state(1)[0])
