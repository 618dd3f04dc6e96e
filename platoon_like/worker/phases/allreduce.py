"""One step's gradients, averaged among a group of workers through the center's memory.

    each adds its own to the spare center ─▶ all have: the commit ─▶ each takes the mean

No gradient changes before the commit. So when the controller cancels the passes, as it does at a
death, those who remain can begin again. Nothing here sends a message.

On several machines, the controller adds the others' sums between the commit and the mean.
"""

import time
from collections.abc import Callable

from platoon_like.center.locks import Locks
from platoon_like.center.native import Op
from platoon_like.errors import Error
from platoon_like.ipc.block import Slot
from platoon_like.ipc.notes import LockstepNote, as_bytes, unused_by_all
from platoon_like.run.timeline import Kind
from platoon_like.worker.adapters.model import Gradients
from platoon_like.worker.connection import Connection
from platoon_like.worker.exchange.replica import Replica


def divergence(name: str, steps: int) -> Error:
    return Error(
        f"the gradient of {name!r} holds NaN or infinity after {steps:,} steps, and no worker "
        "has taken it. Try a lower learning rate"
    )


class Allreduce:
    def __init__(self, connection: Connection, replica: Replica) -> None:
        self._connection, self._replica = connection, replica
        self._slot = connection.slot
        self._locks: Locks = connection.block.locks

    def regroup(self) -> None:
        """Begin with the group that the controller has just formed."""
        block, rank = self._connection.block, self._connection.rank
        ranks = block.group[: block.group_size]
        self._slots: list[Slot] = [block.slots[other] for other in ranks]
        self._passes = 0  # the group's finished passes, once all have taken the latest mean
        # A sum's rounding depends on its order, so a deterministic run adds by rank.
        self._ahead = sorted(ranks).index(rank) if self._connection.config.run.deterministic else 0

    def average(self, gradients: Gradients | None, note: LockstepNote) -> list[LockstepNote] | None:
        """Replace the gradients by the group's mean, and return every worker's note.

        If the controller cancels the passes, this returns None and leaves the gradients as they
        were.
        """
        replica, size = self._replica, len(self._slots)
        if not self._await(self._passes + self._ahead):
            return None
        if gradients:
            note.not_finite = replica.pass_gradients(Op.ADD_GRADIENT, gradients, note.weight)
            if note.not_finite and not gradients.may_overflow:
                raise divergence(note.not_finite, self._slot.steps)
            note.unused = as_bytes(gradients.unused)
        self._slot.note.write(note)
        summing = self._connection.block.summing.current
        self._slot.commits_at = self._passes + size
        self._locks.count_pass()
        if not self._await(self._passes + size):
            return None
        notes = [slot.note.read() for slot in self._slots]
        self._locks.gate.summing = False
        if self._connection.machines.several:
            notes.insert(0, self._await_other_machines(summing))
        if len({other.optimizer for other in notes if not other.skips}) > 1:
            raise Error(
                "the workers are stepping different optimizers. If a GradScaler may skip one, "
                "unscale them all and call worker.average_gradients() before the first one steps"
            )
        givers = [other for other in notes if other.gives]
        if gradients and givers:
            replica.pass_gradients(Op.TAKE_GRADIENT, gradients, 1 / sum(n.weight for n in givers))
            if unused := unused_by_all(givers):
                gradients.forget(unused)
        self._locks.count_pass()
        self._passes += 2 * size
        self._slot.syncs += 1
        return notes

    def _await_other_machines(self, summing: int) -> LockstepNote:
        block = self._connection.block
        block.summing.advance(summing)
        self._wait(lambda: block.summing.wait_for(summing + 2) or None)
        note: LockstepNote = block.others_note.read()
        return note

    def _await(self, passes: int) -> bool:
        return self._wait(lambda: self._locks.await_passes(passes))

    def _wait(self, attempt: Callable[[], bool | None]) -> bool:
        start, slot = time.monotonic(), self._slot
        while (outcome := attempt()) is None:
            slot.awaits_peers = True
            self._connection.check()
        slot.awaits_peers = False
        slot.wait_seconds += time.monotonic() - start
        if self._connection.timeline:
            self._connection.timeline.add(Kind.WAIT, start)
        return outcome
