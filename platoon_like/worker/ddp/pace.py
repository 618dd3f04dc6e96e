"""How far each rank has come after the switch, and the waits for one another."""

import time
from collections.abc import Callable

from platoon_like.center import native
from platoon_like.config.schema import NEVER
from platoon_like.errors import Error
from platoon_like.worker.ddp.connection import RankConnection

LEAD = 4  # the passes by which a rank may be ahead of the slowest
LOOK_SECONDS, LOOK_STEPS = 10, 20  # together, how long a look waits for the others' work
LONGEST_SLEEP = 0.002


class Pace:
    def __init__(self, connection: RankConnection, timeout_seconds: float) -> None:
        """All ranks must have made theirs before any goes on."""
        self._block, self._slot = block, slot = connection.block, connection.slot
        self._slots, self._machines = list(block.slots[: connection.size]), connection.machines
        self.timeout_seconds, self._lead = timeout_seconds, LEAD
        slot.passes, slot.handed_in = 0, -1  # the step that follows the switch is yet to come
        slot.looks_at = slot.written_at = block.looked_at = -NEVER
        block.review_at = NEVER

    @property
    def passes(self) -> int:
        return int(self._slot.passes)

    @property
    def step_seconds(self) -> float:
        return float(self._slot.switched_step_seconds or self._slot.ddp_step_seconds)

    @property
    def _patience(self) -> float:
        """The seconds to wait for the others' work. A step under DDP has sent all of a model."""
        slot = self._slot
        return LOOK_SECONDS + LOOK_STEPS * float(max(self.step_seconds, slot.ddp_step_seconds))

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
        """Hand in no more, and ask for a review."""
        self._slot.handed_in = NEVER
        self._ask_for_a_review()

    def count_pass(self) -> None:
        """It waits where DDP would have, and for as long."""
        self._slot.passes += 1
        lead, self._lead = self._lead, LEAD
        if not self._wait(lambda: self._leads_by_at_most(lead), self.timeout_seconds):
            raise Error(
                f"{self._slowest()} has made no backward pass for {self.timeout_seconds:g} s, "
                "which is the process group's timeout"
            )

    def hand_in(self) -> None:
        """The center has all of this rank's work."""
        self._slot.handed_in = self.passes

    def await_all_work(self) -> bool:
        """Up to this rank's pass. Returns whether it has come.

        The center then stays as it is until the slowest has seen it too.
        """
        self._ask_for_all_work()
        self._lead = 0
        return self._wait(self._has_all_work, self._patience)

    def await_all_writes(self) -> None:
        """Until it has written too, or has gone on, another rank may be looking at the center."""
        self._slot.written_at = passes = self.passes
        self._wait(
            lambda: all(slot.written_at >= passes or slot.passes > passes for slot in self._slots),
            self._patience,
        )

    def leave(self) -> None:
        self._slot.passes = self._slot.handed_in = NEVER

    def _ask_for_a_review(self) -> None:
        """No rank can get that far without seeing this."""
        native.replace(self._block.address_of("review_at"), NEVER, self.passes + LEAD + 2)

    def _ask_for_all_work(self) -> None:
        self._block.looked_at = max(self._block.looked_at, self.passes)
        self._slot.looks_at = self.passes

    def _leads_by_at_most(self, lead: int) -> bool:
        least = self.passes - lead
        return all(slot.passes >= least for slot in self._slots)

    def _has_all_work(self) -> bool:
        return all(slot.handed_in >= self.passes for slot in self._slots)

    def _slowest(self) -> str:
        rank = min(range(len(self._slots)), key=lambda rank: self._slots[rank].passes)
        return f"rank {self._machines.rank(rank)}"

    def _wait(self, is_over: Callable[[], bool], seconds: float) -> bool:
        began, waited = time.perf_counter(), 0.0
        while not is_over() and waited < seconds:
            time.sleep(min(waited / 8, LONGEST_SLEEP))
            waited = time.perf_counter() - began
        self._slot.wait_seconds += waited
        return waited < seconds


class ClusterPace(Pace):
    """The other machines have one slot between them, in which `Joins` writes their news."""

    def __init__(self, connection: RankConnection, timeout_seconds: float) -> None:
        super().__init__(connection, timeout_seconds)
        self._others = self._block.slots[connection.size]
        self._others.passes, self._others.handed_in = 0, -NEVER
        self._block.pass_limit, self._block.parted = LEAD, False
        self.why_parted = "another machine is gone or silent, or its script has ended"

    def _ask_for_a_review(self) -> None:
        """The machines choose its pass, when they hear that a rank hands in no more."""

    def _leads_by_at_most(self, lead: int) -> bool:
        block = self._block
        if block.parted and self.passes > block.pass_limit:
            raise Error(self.why_parted)
        in_limit = self.passes <= block.pass_limit and (lead or self._others.passes >= self.passes)
        return bool(in_limit) and super()._leads_by_at_most(lead)

    def _has_all_work(self) -> bool:
        return super()._has_all_work() and bool(self._others.handed_in >= self.passes)

    def _slowest(self) -> str:
        is_here = min(slot.passes for slot in self._slots) <= self._others.passes
        return super()._slowest() if is_here else "a rank of another machine"
