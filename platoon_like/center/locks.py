"""The stripes' locks, and the gate that admits a round's passes in order."""

import ctypes

from platoon_like.center import native
from platoon_like.errors import Error

MAX_STRIPES = 256
CANCELLED = 1 << 31  # as in barrier.h


class Locks(ctypes.Structure):
    """The stripes' locks and the gate, laid out in memory that all users of the center share."""

    _fields_ = (
        ("stripes", native.Lock * MAX_STRIPES),
        ("gate", native.Gate),
        ("_padding", ctypes.c_char * 48),
    )

    def initialise(self) -> "Locks":
        if native.init_locks(ctypes.addressof(self.stripes), MAX_STRIPES):
            raise Error("this system has no robust process-shared mutexes")
        return self

    def skip_turn(self, ticket: int) -> None:
        """Let the next pass in, if the gate waits for this ticket."""
        native.pass_turn(ctypes.addressof(self.gate), ticket)

    def count_pass(self) -> None:
        """Count one finished pass of gradients, unless the count has been cancelled."""
        native.count_pass(ctypes.addressof(self.gate))

    def await_passes(self, count: int) -> bool | None:
        """Wait for `count` passes of gradients to finish.

        Returns True if they have, False if a cancellation came first, and None after a tenth of a
        second with neither.
        """
        passes = native.await_passes(ctypes.addressof(self.gate), count)
        if passes & ~CANCELLED >= count:
            return True
        return False if passes & CANCELLED else None

    @property
    def cancelled(self) -> bool:
        return bool(self.gate.passes & CANCELLED)

    def cancel_passes(self) -> int:
        """Freeze the count of finished passes, wake whoever waits for it, and return it."""
        native.cancel_passes(ctypes.addressof(self.gate))
        return int(self.gate.passes & ~CANCELLED)

    def reset_passes(self) -> None:
        """Start the count of passes afresh. Nobody may be averaging gradients meanwhile."""
        self.gate.passes = self.gate.summing = 0


class Counter(ctypes.Structure):
    """A number in shared memory that processes can wait for."""

    _fields_ = (("_gate", native.Gate),)

    @property
    def current(self) -> int:
        return int(self._gate.turn)

    def advance(self, current: int) -> None:
        """Add one to the counter if it is still `current`, which another process may have done."""
        native.pass_turn(ctypes.addressof(self), current % 2**32)

    def wait_for(self, value: int) -> bool:
        """Wait for the counter to equal `value`. Returns False after a tenth of a second."""
        return bool(native.wait_for_turn(ctypes.addressof(self), value % 2**32))
