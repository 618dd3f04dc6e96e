"""A rule that the script brings as a function, applied in the pass in place of easgd's."""

import functools
import inspect
import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from platoon_like.center.layout import NARROW, Layout
from platoon_like.center.native import Op, Role
from platoon_like.center.passes import Turn
from platoon_like.center.widened import Widened
from platoon_like.errors import UsageError
from platoon_like.run.weights import Blob, Bytes, HostWeights
from platoon_like.worker.connection import Connection
from platoon_like.worker.exchange.replica import Replica

# A CPU's cache holds a stretch and the function's temporaries, and from 256 KiB NumPy walks the
# call stack for each of those. A GPU wants few and large launches.
CPU_STRETCH_BYTES, GPU_STRETCH_BYTES = 128 << 10, 64 << 20
IDLE_EXCHANGES = 10
MEMORY = "memory."


class Exchange:
    """What a rule is told beside x and c."""

    __slots__ = (
        "_memory",
        "_memory_was_used",
        "alpha",
        "eta",
        "examples",
        "name",
        "tau",
        "workers",
    )

    name: str
    """The name of the tensor that x is a stretch of."""

    def __init__(
        self, alpha: float, tau: int, eta: float | None, workers: int, examples: int
    ) -> None:
        self.alpha, self.tau, self.eta = alpha, tau, eta
        self.workers, self.examples = workers, examples
        self._memory: Any = None
        self._memory_was_used = False

    @property
    def memory(self) -> Any:
        """An array like x, which this worker keeps between exchanges."""
        self._memory_was_used = True
        return self._memory

    @memory.setter
    def memory(self, values: Any) -> None:
        self.memory[...] = values


UserRule = Callable[[Any, Any, Exchange], None]


class Stretch(NamedTuple):
    """A part of one tensor, small enough for one call of the rule."""

    row: int
    name: str
    x: Any
    c: Any  # room for a copy, which all stretches share
    memory: Any
    center: Any


def name_of(rule: UserRule) -> str:
    return str(getattr(getattr(rule, "func", rule), "__name__", type(rule).__name__))


def require_served(rule: UserRule, connection: Connection) -> None:
    try:
        inspect.signature(rule).bind("x", "c", "exchange")
    except TypeError:
        raise UsageError(f"the rule {name_of(rule)} must take (x, c, exchange)") from None
    sync = connection.config.sync
    if sync.kind.op is not Op.EXCHANGE:
        raise UsageError(
            f"attach(rule=) takes the place of easgd's arithmetic, and the run uses {sync.rule}; "
            "set sync.rule to easgd or auto"
        )
    if sync.overlap is True:
        raise UsageError("attach(rule=) needs Python for each exchange; leave sync.overlap out")
    if connection.machines.several:
        raise UsageError("attach(rule=) works on one machine only")


class UserRuleReplica(Replica):
    """A replica that exchanges by the script's function.

    The function gets a copy of c, so that the center stays usable whatever it does.
    """

    def __init__(self, rule: UserRule, *arguments: Any) -> None:
        self._rule, self.rule_name = rule, name_of(rule)
        self._unchanged, self._idle_exchanges = {"x", "c"}, 0  # what the rule has not changed yet
        self._not_finite: int | None = None  # the first row that diverged in this exchange
        super().__init__(*arguments)

    def memory(self) -> dict[str, Blob]:
        host = HostWeights(self._memory_layout())
        for address, anchor, size in self._memory_places(host):
            self._pass.copy(address, anchor, size)
        return host.blobs(MEMORY)

    def load_memory(self, saved: dict[str, Bytes]) -> None:
        if any(name.startswith(MEMORY) for name in saved):  # else it was written under another rule
            host = HostWeights(self._memory_layout(), saved, MEMORY)
            for address, anchor, size in self._memory_places(host):
                self._pass.copy(anchor, address, size)

    def _update(self, op: Op, alpha: float, turn: Turn | None, plane: int) -> int | None:
        block, settings = self._connection.block, self._settings
        exchange = Exchange(
            alpha, settings.tau, settings.known_eta, max(block.training, 1), block.examples
        )
        self._distance, self._not_finite = 0.0, None
        update = functools.partial(self._update_stripe, exchange)
        if self._widened:
            self._widened.fill()
        try:
            if not self._is_compiled:
                self._compile(exchange)
            diverged = self._pass.run(op, alpha, self._key(), turn, plane, update)
        finally:
            if self._widened:
                self._widened.write_back(self._key())
        self._pass.state.distance = self._distance
        self._warn_if_idle()
        return diverged if self._not_finite is None else self._not_finite

    def _update_stripe(self, exchange: Exchange, begin: int, end: int, address: int) -> None:
        if (begin, address) not in self._stripes:
            self._stripes[begin, address] = list(self._cut(begin, end, address))
        self._update_stretches(exchange, self._stripes[begin, address])

    def _compile(self, exchange: Exchange) -> None:
        """Run the rule on copies first, under no lock, since CuPy takes seconds to compile it."""
        unchanged, self._is_compiled = set(self._unchanged), True
        for s in self._cut(0, self.layout.size, None):
            copies = s._replace(x=s.x.copy(), memory=s.memory.copy(), center=s.x + 1)
            self._update_stretches(exchange, [copies])
            self._unchanged = set(unchanged)
        self._distance, self._not_finite = 0.0, None
        self._pass.settle()

    def _update_stretches(self, exchange: Exchange, stretches: list[Stretch]) -> None:
        for row, name, x, c, memory, center in stretches:
            if self._pass.measuring or self._unchanged:
                self._distance += float(np.square(x - center).sum())
            exchange.name, exchange._memory, exchange._memory_was_used = name, memory, False
            c[...], before = center, x.copy() if self._unchanged else None
            if self._rule(x, c, exchange) is not None:
                raise UsageError(
                    f"the rule {self.rule_name} returns a value, which would be dropped; change "
                    "x and c in place, as in `x -= d`"
                )
            if not _finite(x, c) or (exchange._memory_was_used and not _finite(memory, c)):
                self._not_finite = row if self._not_finite is None else self._not_finite
                continue
            if self._unchanged:
                pairs = {"x": (x, before), "c": (c, center)}
                self._unchanged -= {
                    name for name, (new, old) in pairs.items() if (new != old).any()
                }
            center[...] = c

    def _warn_if_idle(self) -> None:
        self._idle_exchanges += self._distance > 0 and self._settings.alpha > 0
        while self._unchanged and self._idle_exchanges == IDLE_EXCHANGES:
            name = self._unchanged.pop()
            warnings.warn(
                f"the rule {self.rule_name} has not changed {name} so far; it must do that in "
                f"place, as in `{name} += d` and not `{name} = {name} + d`",
                stacklevel=1,
            )

    def _advice(self) -> str:
        return f"Check the rule {self.rule_name}, or try a lower learning rate"

    def _anchored_roles(self) -> set[Role]:
        return {Role.BUFFER, Role.TRAINED}

    def _make_pass(self, device: str) -> None:
        super()._make_pass(device)
        has_narrow = any(t.trained and t.dtype in NARROW for t in self.layout.tensors)
        self._widened = Widened(self.layout, device) if has_narrow else None
        self._stretch_bytes = CPU_STRETCH_BYTES if device == "cpu" else GPU_STRETCH_BYTES
        self._is_compiled = device == "cpu"
        self._room_for_c = self._pass.allocate(min(self._stretch_bytes, self.layout.size))
        self._addresses: list[int] = []

    def _bind_weights(self) -> None:
        super()._bind_weights()
        if self._addresses != (addresses := self._survey.addresses):
            wide = self._widened.bind(addresses) if self._widened else addresses
            self._addresses, self._rows = addresses, self.layout.rows(wide, self._anchors).tolist()
            # The key is a stripe's offset and its address, which a round's commit changes.
            self._stripes: dict[tuple[int, int], list[Stretch]] = {}

    def _cut(self, begin: int, end: int, address: int | None) -> Iterator[Stretch]:
        """Cut the center's bytes [begin, end), which lie at `address`, into stretches.

        With no `address`, the weights stand in for the center.
        """
        for row, (weights, first, last, *_, anchor) in enumerate(self._rows):
            tensor, stop = self.layout.tensors[row], min(last, end)
            for at in range(max(first, begin), stop if tensor.trained else 0, self._stretch_bytes):
                size, dtype = min(self._stretch_bytes, stop - at), tensor.widened().dtype
                x, memory = weights + at - first, anchor + at - first
                center = x if address is None else address + at - begin
                arrays = (
                    self._pass.array(a, size, dtype) for a in (x, self._room_for_c, memory, center)
                )
                yield Stretch(row, tensor.name, *arrays)

    def _memory_layout(self) -> Layout:
        return Layout(tuple(t.widened() for t in self.layout.tensors if t.trained))

    def _memory_places(self, host: HostWeights) -> Iterable[tuple[int, int, int]]:
        """For each tensor's memory: its addresses in `host` and on the device, and its size."""
        anchors = itertools.compress(self._anchors, (t.trained for t in self.layout.tensors))
        return zip(host.addresses, anchors, (t.nbytes for t in host.layout.tensors), strict=True)


def _finite(a: Any, b: Any) -> bool:
    """Whether both arrays are finite. Their dot product tells fastest, unless it overflows."""
    return math.isfinite(np.vdot(a, b)) or bool(np.isfinite(a).all() and np.isfinite(b).all())
