"""Float32 copies of a model's 16-bit weights, for rules that are written in Python."""

import ctypes
from collections.abc import Sequence

from platoon_like.center.layout import NARROW, Layout
from platoon_like.center.locks import Locks
from platoon_like.center.native import Op
from platoon_like.center.passes import Pass, Stripes


class Widened:
    """The float32 copies, held as a private center so that passes convert and round as usual."""

    def __init__(self, layout: Layout, device: str) -> None:
        self._places = [i for i, t in enumerate(layout.tensors) if t.trained and t.dtype in NARROW]
        self._layout = Layout(tuple(layout.tensors[place] for place in self._places))
        self._locks, size = Locks().initialise(), self._layout.size
        stripes = Stripes([0], size, size, ctypes.addressof(self._locks.stripes), lambda: None)
        if device == "cpu":
            self._pass = Pass(stripes)
        else:
            from platoon_like.center.cuda_passes import KernelPass

            self._pass = KernelPass(stripes, device)
        self._address = self._pass.allocate(size)
        self._pass.locate([self._address])

    def bind(self, addresses: Sequence[int]) -> list[int]:
        """Take all the model's tensors' addresses, and return them with the copies' swapped in."""
        rows, wide = self._layout.rows([addresses[place] for place in self._places]), [*addresses]
        self._pass.bind(rows)
        for place, begin in zip(self._places, rows[:, 1].tolist(), strict=True):
            wide[place] = self._address + begin
        return wide

    def fill(self) -> None:
        self._pass.run(Op.PUSH)

    def write_back(self, key: int) -> None:
        """Write the copies back to the weights, with stochastic rounding that `key` seeds."""
        self._pass.run(Op.EXCHANGE, 1.0, key)
