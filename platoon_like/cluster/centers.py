"""Joining the machines' centers, and summing their gradients."""

import collections
import math
from collections.abc import Callable, Collection, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from platoon_like.center.layout import FLOATS, Layout
from platoon_like.center.native import Op, Role
from platoon_like.cluster.link import Link
from platoon_like.cluster.mean import Mean

SPARE = 1  # the plane in which workers sum their gradients
ALL = tuple(Role)
AVERAGED = (Role.TRAINED, Role.BUFFER)
BUFFERS_EVERY = 16  # with one bit, only every 16th join sends the buffers, which go whole

# Makes a pass, given its update, its rows, the center's plane and the device that the rows are on.
MakePass = Callable[[Op, NDArray[np.int64], int, str], None]


class Centers:
    """Joins this machine's center with the others'. Every machine must make the same calls.

    Tensors of one role and dtype share a `Mean`.
    """

    def __init__(self, layout: Layout, link: Link, run: MakePass, device: str) -> None:
        """The means are kept on `device`, which should be the device nearest to the center."""
        self._layout = layout = layout.widened()
        self._link, self._run = link, run
        self._device = device if device != "cpu" and torch.cuda.is_available() else "cpu"
        places, sizes = [], collections.Counter[tuple[Role, str]]()
        for t in layout.tensors:
            kind = (t.role, t.dtype) if t.dtype in FLOATS else (Role.LOCAL, "uint8")
            places.append((kind, sizes[kind]))
            sizes[kind] += math.prod(t.shape) if t.dtype in FLOATS else t.nbytes
        self._means = {
            kind: Mean(link, size, getattr(torch, kind[1]), self._device)
            for kind, size in sizes.items()
            if size
        }
        self._places, self._joins = places, 0
        self._rows: dict[object, NDArray[np.int64]] = {}

    def start(self) -> None:
        """Copy machine 0's center to every machine."""
        self._pass(Op.PULL, ALL, "value")
        self._take_leads(*ALL)
        self._pass(Op.PUSH, ALL, "value")

    def join(self, shares: Sequence[float], whole: bool) -> None:
        """Correct this center by the mean's distance from it, and keep the work done meanwhile.

        `shares` are the machines' weights in the mean. Only a `whole` join leaves nothing unsent.
        """
        self._joins += 1
        roles = AVERAGED if whole or self._joins % BUFFERS_EVERY == 0 else (Role.TRAINED,)
        self._average(roles, shares, whole)
        self._pass(Op.JOIN, roles, "value", anchors="own")

    def finish(self, shares: Sequence[float]) -> None:
        """Set every center to the mean, with machine 0's integers and local tensors."""
        self._average(AVERAGED, shares, whole=True)
        self._pass(Op.PULL, (Role.LOCAL,), "value")
        self._take_leads(Role.LOCAL)
        self._pass(Op.PUSH, ALL, "value")

    def sum_gradients(self, gives: bool, takes: bool) -> None:
        if gives:
            self._pass(Op.PULL, (Role.TRAINED,), "own", plane=SPARE)
        for mean in self._of(Role.TRAINED):
            self._link.sum(mean.own if gives else mean.own.zero_())
        if takes:
            self._pass(Op.PUSH, (Role.TRAINED,), "own", plane=SPARE)

    def _average(self, roles: Collection[Role], shares: Sequence[float], whole: bool) -> None:
        self._pass(Op.PULL, roles, "own")
        for mean in self._of(Role.TRAINED):
            if whole:
                mean.update(shares[self._link.index])
            else:
                mean.update_by_bits(shares)
        for mean in self._of(Role.BUFFER) if Role.BUFFER in roles else ():
            mean.update_buffer()

    def _take_leads(self, *roles: Role) -> None:
        for mean in self._of(*roles):
            self._link.take_leads(mean.value)

    def _of(self, *roles: Role) -> list[Mean]:
        return [mean for (role, _), mean in self._means.items() if role in roles]

    def _pass(
        self, op: Op, roles: Collection[Role], side: str, anchors: str = "", plane: int = 0
    ) -> None:
        """Make a pass between the center and the means.

        `side` and `anchors` each name a tensor of a `Mean`: "value" or "own".
        """
        if (key := (*roles, side, anchors)) not in self._rows:
            second = self._addresses(roles, anchors) if anchors else ()
            self._rows[key] = self._layout.rows(self._addresses(roles, side), second)
        self._run(op, self._rows[key], plane, self._device)

    def _addresses(self, roles: Collection[Role], side: str) -> list[int]:
        flat = {kind: getattr(mean, side) for kind, mean in self._means.items() if kind[0] in roles}
        return [flat[kind][at:].data_ptr() if kind in flat else 0 for kind, at in self._places]
