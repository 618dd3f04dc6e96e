"""How far each rank has come after the switch, and the waits for one another."""

import time
from collections.abc import Callable

from platoon_like.center import native
from platoon_like.config.schema import NEVER
from platoon_like.errors import Error
from platoon_like.ipc.block import Slot
from platoon_like.worker.ddp.connection import RankConnection

LEAD = 4  # the passes by which a rank may be ahead of the slowest
LOOK_SECONDS, LOOK_STEPS = 10, 20  # together, how long a look waits for the others' work
LONGEST_SLEEP = 0.002


class Pace:
    def __init__(self, connection: RankConnection, timeout_seconds: float) -> None:
        """All ranks must have made theirs before any goes on."""
        self._block, self._slot = block, slot = connection.block, connection.slot
        self._slots = list(block.slots[: connection.size])
        self._timeout_seconds, self._lead = timeout_seconds, LEAD
        slot.passes, slot.handed_in = 0, -1  # the step that follows the switch is yet to come
        slot.written_at, block.looked_at, block.review_at = -NEVER, -NEVER, NEVER

    @property
    def passes(self) -> int:
        return int(self._slot.passes)

    @property
    def step_seconds(self) -> float:
        return float(self._slot.switched_step_seconds or self._slot.ddp_step_seconds)

    @property
    def is_looked_at(self) -> bool:
        """Whether a rank waits for this one's work, or did so a moment ago."""
        return bool(self._block.looked_at >= self._slot.handed_in)

    @property
    def is_awaited(self) -> bool:
        return bool(self._slot.handed_in < self._block.looked_at <= self._slot.passes)

    @property
    def review_at(self) -> int:
        return int(self._block.review_at)

    def give_up(self) -> None:
        """Hand in no more, and ask for a review. No rank can get that far without seeing this."""
        self._slot.handed_in = NEVER
        native.replace(self._block.address_of("review_at"), NEVER, self.passes + LEAD + 2)

    def count_pass(self) -> None:
        """It waits where DDP would have, and for as long."""
        self._slot.passes += 1
        least, self._lead = self.passes - self._lead, LEAD
        if not self._wait(lambda slot: slot.passes >= least, self._timeout_seconds):
            slowest = min(range(len(self._slots)), key=lambda rank: self._slots[rank].passes)
            raise Error(
                f"rank {slowest} has made no backward pass for {self._timeout_seconds:g} s, "
                "which is the process group's timeout"
            )

    def hand_in(self) -> None:
        """The center has all of this rank's work."""
        self._slot.handed_in = self.passes

    def await_all_work(self) -> bool:
        """Up to this rank's pass. Returns whether it has come.

        The center then stays as it is until the slowest has seen it too.
        """
        self._block.looked_at, self._lead = max(self._block.looked_at, passes := self.passes), 0
        return self._wait(lambda slot: slot.handed_in >= passes, self._patience)

    def await_all_writes(self) -> None:
        """Until it has written too, or has gone on, another rank may be looking at the center."""
        self._slot.written_at = passes = self.passes
        self._wait(lambda slot: slot.written_at >= passes or slot.passes > passes, self._patience)

    def leave(self) -> None:
        self._slot.passes = self._slot.handed_in = NEVER

    @property
    def _patience(self) -> float:
        return LOOK_SECONDS + LOOK_STEPS * self.step_seconds

    def _wait(self, is_there: Callable[[Slot], bool], seconds: float) -> bool:
        began, waited = time.perf_counter(), 0.0
        while not all(map(is_there, self._slots)) and waited < seconds:
            time.sleep(min(waited / 8, LONGEST_SLEEP))
            waited = time.perf_counter() - began
        self._slot.wait_seconds += waited
        return waited < seconds
