"""The controller's ownership of the center: making it, checking models against it, saving it."""

import math
import threading
import time

import numpy as np
from numpy.typing import NDArray

from platoon_like.center.layout import Layout
from platoon_like.center.native import Op
from platoon_like.center.passes import Pass
from platoon_like.center.rules import Rule
from platoon_like.center.store import Center, Handle
from platoon_like.controller.context import Context, Part
from platoon_like.controller.placement import Placement
from platoon_like.errors import Error, UsageError
from platoon_like.hardware.room import Needs
from platoon_like.run import best, checkpoint
from platoon_like.run import weights as files
from platoon_like.run.checkpoint import Checkpoint
from platoon_like.run.weights import HostWeights

LOCK_SECONDS = 5
# Joins between machines keep the latest mean, a snapshot, and a slice of what is unsent.
JOIN_COPIES = 2 + 1 / 3  # in sizes of the model
JOIN_CHUNKS, CHUNK_BYTES = 4, 64 << 20  # what coding one chunk holds for a moment


class CenterOwner(Part):
    """Makes the center to fit the first worker's model. It holds weights once `filled` is true."""

    layout: Layout
    _center: Center

    def __init__(self, context: Context, placement: Placement, origin: Checkpoint | None) -> None:
        super().__init__(context)
        self.placement, self._origin, self.resumed = placement, origin, origin is not None
        rule, momentum = self.rule, self._config.sync.outer[1]
        self._kept = {checkpoint.CENTER: 0}  # the planes that a checkpoint holds, by file
        if momentum:
            self._kept[checkpoint.MOMENTUM] = rule.momentum_plane
        self._passing = threading.Lock()  # checkpoints and joins have threads of their own
        self._passes: dict[str, Pass] = {}  # by the device of the weights
        self._closed, self._deadline = False, math.inf
        self.location: str | None = None
        self.filled = False

    @property
    def handle(self) -> Handle:
        return self._center.handle

    @property
    def stripes(self) -> int:
        if self.location is None:
            return 0
        return -(-self.layout.size // self.handle.stripe_bytes)

    @property
    def rule(self) -> Rule:
        return self._machines.rule(self._config.sync)

    @property
    def _planes(self) -> int:
        return self.rule.planes(self._config.sync.outer[1])

    def needs(self, layout: Layout) -> Needs:
        size, anchors = layout.size, sum(layout.anchor_bytes(self.rule.anchored_roles))
        joins = math.ceil(size * JOIN_COPIES) + JOIN_CHUNKS * min(size, CHUNK_BYTES)
        return Needs(size, size * self._planes, joins * self._machines.several, anchors)

    def admit(self, layout: Layout) -> Handle | None:
        """Make the center and return its handle or, if there is one, check the model against it."""
        if self.location:
            if difference := layout.difference(self.layout):
                raise Error(f"its model differs from the first worker's: {difference}")
            return None
        if self._origin and (difference := layout.difference(self._origin.manifest.layout)):
            raise UsageError(f"its model differs from the checkpoint's: {difference}")
        if not (self._origin or best.fits(self._run.best, layout)):
            raise UsageError(f"its model differs from the one in {self._run.best}")
        self._center = self.placement.build(layout.size * self._planes, self._planes)
        self.layout, self.location = layout, self.handle.location
        self._restore()
        return self.handle

    def save(self) -> None:
        """Write a snapshot of the center to center.safetensors, in the model's own dtypes."""
        weights = HostWeights(self.layout)
        self._transfer(Op.PULL, weights, plane=0, patience=LOCK_SECONDS)
        # safetensors writes several keys of metadata in a random order, and runs must repeat.
        files.write(self._run.center, weights.blobs(), {})

    def snapshot(self) -> dict[str, HostWeights]:
        """Copy the planes that a checkpoint holds, by file name, at the center's own precision."""
        planes = {name: HostWeights(self.layout.widened()) for name in self._kept}
        for name, plane in self._kept.items():
            self._transfer(Op.PULL, planes[name], plane)
        return planes

    def run(
        self, op: Op, rows: NDArray[np.int64], plane: int, device: str, patience: float = 0
    ) -> None:
        """Make a pass over the center, waiting up to `patience` seconds for its locks.

        By default it waits long enough for the watchdog to end a frozen worker.
        """
        with self._passing:
            patience = patience or self._config.run.freeze_seconds + LOCK_SECONDS
            self._deadline = time.monotonic() + patience
            self._check()
            if not (walk := self._passes.get(device)):
                walk = self._passes[device] = self._center.make_pass(device, self._check)
                walk.configure(self.rule, *self._config.sync.outer)
            walk.bind(rows)
            walk.settle()
            walk.run(op, plane=plane)

    def close(self) -> None:
        self._closed = True
        self.placement.close()
        with self._passing:
            for walk in self._passes.values():
                walk.close()
            if self.location:
                self._center.close()

    def _restore(self) -> None:
        """Fill the center from the checkpoint. Later planes start at zero unless it has them."""
        for plane in range(self.rule.momentum_plane, self._planes):  # and its spare, if any
            self._load(checkpoint.MOMENTUM, plane)
        if self._origin:
            self._load(checkpoint.CENTER, 0)
        self.filled = self.resumed

    def _load(self, name: str, plane: int) -> None:
        path = self._origin and self._origin.folder / name
        saved = files.read(path) if path and (not plane or path.exists()) else None
        self._transfer(Op.PUSH, HostWeights(self.layout.widened(), saved), plane, LOCK_SECONDS)

    def _transfer(self, op: Op, weights: HostWeights, plane: int, patience: float = 0) -> None:
        self.run(op, weights.layout.rows(weights.addresses), plane, "cpu", patience)

    def _check(self) -> None:
        if self._closed or time.monotonic() > self._deadline:
            raise Error("the center cannot be saved: a worker is stuck inside an exchange")
