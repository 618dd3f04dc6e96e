"""The pass: the only way to touch the center.

A pass walks the stripes front to back and takes each lock before dropping the one behind it.
No pass can overtake another, so the result is that of one global lock, although several
passes are inside at once.
"""

import ctypes
import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from platoon_like.center import native
from platoon_like.center.layout import ALIGNMENT
from platoon_like.center.native import Op
from platoon_like.center.rules import Rule

IN_FLIGHT = 2
CACHE_BYTES = 32 << 20

# An observer gets a pass's Stamps (see walk.h), and whether the pass ran in the background.
Observer = Callable[[Iterable[list[float]], bool], None]
# An update changes the trained tensors in the center's bytes [begin, end). Its arguments are
# `begin`, `end` and the address of byte `begin`.
Update = Callable[[int, int, int], None]


class Turn(msgspec.Struct, frozen=True):
    """A worker's place in a round: its ticket at the gate, and its position among `count`."""

    ticket: int
    position: int
    count: int


@dataclass(frozen=True)
class Stripes:
    """The center as one process sees it.

    `check` is called ten times a second while a pass waits for a lock, and raises to give it up.
    """

    shards: Sequence[int]  # their addresses
    size: int  # the center's bytes, in all shards together
    stripe_bytes: int
    locks: int  # the address of the first stripe's lock
    check: Callable[[], None]
    gate: int = 0
    planes: int = 1  # model-sized buffers, which lie one after another in each shard
    in_flight: int = IN_FLIGHT  # the stripes that are queued on a GPU at once

    @property
    def count(self) -> int:
        return -(-self.size // self.stripe_bytes)

    @property
    def plane_bytes(self) -> int:
        return plane_bytes(self.size, self.stripe_bytes, len(self.shards))


def plane_bytes(size: int, stripe_bytes: int, shards: int) -> int:
    """The bytes that one plane takes in each shard. Stripes are dealt to the shards in turn."""
    return size if shards == 1 else -(-size // (stripe_bytes * shards)) * stripe_bytes


class Pass:
    """Runs passes between the center and one set of weights, both in host memory."""

    def __init__(self, stripes: Stripes) -> None:
        self.stripes = stripes
        self.state = state = native.Walk(locks=stripes.locks, gate=stripes.gate, pid=os.getpid())
        state.size, state.plane_bytes = stripes.size, stripes.plane_bytes
        state.planes, state.in_flight = stripes.planes, 1
        self.locate(stripes.shards)
        state.stripe_bytes, state.exceeds_cache = stripes.stripe_bytes, stripes.size > CACHE_BYTES
        self.address = ctypes.addressof(state)
        self.measuring = False  # whether a GPU sums Σ(x − c)²; on the CPU that is free
        self._observer: Observer | None = None
        self._held: list[object] = []

    def locate(self, shards: Sequence[int]) -> None:
        """Say where the shards are, as the weights' device sees them."""
        self._shards = np.array(shards, np.int64)
        self.state.shards, self.state.shard_count = self._shards.ctypes.data, len(shards)

    def bind(self, rows: NDArray[np.int64]) -> None:
        """Say where the weights are, as `Layout.rows` gives it."""
        self._rows = rows
        self.state.rows, self.state.row_count = rows.ctypes.data, len(rows)

    def observe(self, observer: Observer) -> None:
        """Time the stripes of every pass from now on."""
        self._observer, self._stamps = observer, np.zeros((self.stripes.count, 3))
        self.state.stamps = self._stamps.ctypes.data

    def configure(self, rule: Rule, outer_lr: float, outer_momentum: float) -> None:
        """Get ready for a rule's own passes."""
        state = self.state
        state.outer_lr, state.outer_momentum = outer_lr, outer_momentum
        state.m_plane = rule.momentum_plane

    def allocate_anchors(self, sizes: Sequence[int]) -> list[int]:
        """Allocate anchors of the sizes from `Layout.anchor_bytes`, and return their addresses.

        A size of 0 gets the address 0. If all the sizes are 0, the list is empty.
        """
        if not any(sizes):
            return []
        starts = itertools.accumulate(sizes, initial=self.allocate(sum(sizes)))
        return [start if size else 0 for size, start in zip(sizes, starts, strict=False)]

    def run(
        self,
        op: Op,
        alpha: float = 0.0,
        key: int = 0,
        turn: Turn | None = None,
        plane: int = 0,
        update: Update | None = None,
    ) -> int | None:
        """Make one pass, with `plane` as the center.

        Returns the index of the first tensor that has diverged, if any.
        """
        self.arm(op, alpha, key, turn, plane)
        state, stripe_bytes = self.state, self.stripes.stripe_bytes
        state.by_caller = update is not None
        try:
            while not native.walk_stripes(self.address, None):
                if update and state.offered:
                    begin = (state.started - 1) * stripe_bytes
                    try:
                        update(begin, min(begin + stripe_bytes, state.size), state.offered)
                    finally:
                        self.settle()  # nothing may still be writing when the lock goes
                else:
                    self.stripes.check()
        except BaseException:
            native.abandon(self.address)
            raise
        return self.conclude()

    def arm(self, op: Op, alpha: float, key: int, turn: Turn | None = None, plane: int = 0) -> None:
        """Set up the state for a new pass, before its first stripe."""
        state = self.state
        state.op, state.alpha, state.key, state.c_plane = op, alpha, key, plane
        state.ticket, state.diverged = turn.ticket if turn else -1, -1
        if turn:
            state.first, state.share = turn.position == 0, 1 / turn.count
            state.share_so_far = 1 / (turn.position + 1)
        state.taken = state.started = state.done = state.waited = state.distance = 0
        if self._observer:
            self._stamps.fill(0)

    def conclude(self, background: bool = False) -> int | None:
        """Wind up a finished pass. Returns the index of the first tensor that diverged, if any."""
        if self._observer:
            self._observer(self._stamps.tolist(), background)
        return None if self.state.diverged < 0 else int(self.state.diverged)

    def settle(self, stream: int | None = None) -> None:
        """Wait for the work that is queued on the weights' device, or only on one `stream`."""

    def follow(self, stream: int) -> None:
        """Make the next pass wait for what is now queued on a CUDA stream, and return at once."""

    def copy(self, destination: int, source: int, size: int) -> None:
        """Copy bytes between host memory and the weights' device, either way."""
        ctypes.memmove(destination, source, size)

    def array(self, address: int, size: int, dtype: str) -> Any:
        """A flat array over `size` bytes at `address`, which the weights' device must reach."""
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address)).view(dtype)

    def allocate(self, size: int) -> int:
        """The address of new memory on the weights' device, which lasts as long as this object."""
        self._held.append(array := np.zeros(size + ALIGNMENT, np.uint8))
        return array.ctypes.data + -array.ctypes.data % ALIGNMENT

    def close(self) -> None:
        """Release what the pass holds, before the center is closed."""
