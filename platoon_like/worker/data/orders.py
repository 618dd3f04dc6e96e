"""The order of an epoch. Every worker works it out for itself, and all come to the same."""

import functools
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from platoon_like.config.machines import Machines

Indices = NDArray[np.int64]

LARGEST_IN_MEMORY = 2**24  # examples; their permutation takes 128 MB
BLOCK = 2**14  # the positions of a larger permutation that are computed at once
FEISTEL_ROUNDS = 8


class Order(Protocol):
    size: int  # an epoch's positions: its examples, or its batches if a sampler makes them
    examples: int

    def indices(self, epoch: int, begin: int, end: int) -> Any:
        """The examples' indices at the positions from `begin` to `end`, as an array or a list."""


class Unshuffled:
    def __init__(self, size: int) -> None:
        self.size = self.examples = size

    def indices(self, epoch: int, begin: int, end: int) -> Indices:
        return np.arange(begin, end)


class Shuffled:
    def __init__(self, size: int, seed: int, in_memory: bool = False) -> None:
        self.size = self.examples = size
        self._seed, self._in_memory = seed, in_memory or size <= LARGEST_IN_MEMORY

    def indices(self, epoch: int, begin: int, end: int) -> Indices:
        key = self._seed, epoch, self.size
        if self._in_memory:
            return _permutation(*key)[begin:end]
        starts = range(begin - begin % BLOCK, end, BLOCK)
        return np.concatenate([_block(*key, at)[max(begin - at, 0) : end - at] for at in starts])


class MachineShare:
    """One machine's part of an order, whose positions are dealt to all workers in turn."""

    def __init__(self, whole: Order, machines: Machines) -> None:
        self._whole, self._first = whole, machines.rank(0)
        self._own, self._all = machines.own, machines.size
        self.size, self.examples = machines.shares(whole.size)[machines.index], whole.examples

    def indices(self, epoch: int, begin: int, end: int) -> Any:
        turns, seats = np.divmod(np.arange(begin, end), self._own)
        positions = turns * self._all + self._first + seats
        low, high = int(positions[0]), int(positions[-1]) + 1
        stretch = self._whole.indices(epoch, low, high)
        if high - low == len(positions):  # as when a position is a whole batch
            return stretch
        if isinstance(stretch, list):
            return [stretch[offset] for offset in positions - low]
        return stretch[positions - low]


@functools.lru_cache(maxsize=2)
def _permutation(seed: int, epoch: int, size: int) -> Indices:
    return np.random.default_rng([seed, epoch]).permutation(size)


@functools.lru_cache(maxsize=2)
def _block(seed: int, epoch: int, size: int, begin: int) -> Indices:
    """A stretch of a permutation that is never stored. A Feistel network permutes the numbers
    below a power of four, and is applied again to each result that is too large.
    """
    keys = np.random.SeedSequence([seed, epoch]).generate_state(FEISTEL_ROUNDS, np.uint64)
    half = -(-(size - 1).bit_length() // 2)
    values = np.arange(begin, min(begin + BLOCK, size), dtype=np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        left, right = np.divmod(values[pending], 2**half)
        for key in keys:
            mixed = (right ^ key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ mixed >> 32) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ mixed >> (64 - half)
        values[pending] = left << half | right
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)
