"""Finding, and ending, a worker that holds up the run.

A worker is frozen if it is stuck inside an exchange, or suspended while others need it. It is hung
if its own code makes no progress while the run waits for it to start, save, end or give gradients.
"""

import math
import os
import time
from collections.abc import Hashable, Iterable, Iterator, Sequence

from platoon_like.controller.lifecycle import Lifecycle
from platoon_like.controller.members.failures import Failures
from platoon_like.controller.members.policy import FailureKind
from platoon_like.controller.members.roster import Member, Status
from platoon_like.controller.parts import Coordinator, Parts
from platoon_like.controller.phases import Phases
from platoon_like.ipc.messages import Problem

LONGEST_TICK = 0.5  # seconds; a longer gap means that the controller was held up too
FIRST_VALIDATION = 10  # times the limit, since nothing says how long a validation should take
LONG_WORK = 10  # times the limit, for a worker that writes its state, or may evaluate in its loop

Place = tuple[Member, Hashable]  # a member, and a value that changes whenever it gets further


def blockers(locks: Sequence[tuple[int, int]]) -> Iterator[tuple[int, Hashable]]:
    """Yield each process that holds a stripe's lock and waits for no other, with its place.

    `locks` has each stripe's holder, and how often it was taken. A process that is merely stuck
    behind another holds a lock too, but the next stripe's lock is taken.
    """
    for stripe, (holder, takes) in enumerate(locks):
        if holder and not (stripe + 1 < len(locks) and locks[stripe + 1][0]):
            yield holder, (stripe, takes)


class Stopwatch:
    """How long each member has stayed in one place."""

    def __init__(self) -> None:
        self._looked = time.monotonic()
        self.seconds: dict[Place, float] = {}

    def update(self, places: Iterable[Place]) -> list[tuple[Member, float]]:
        now = time.monotonic()
        elapsed, self._looked = min(now - self._looked, LONGEST_TICK), now
        self.seconds = {place: self.seconds.get(place, -elapsed) + elapsed for place in places}
        return [(member, seconds) for (member, _), seconds in self.seconds.items()]


class Watchdog(Coordinator):
    def __init__(
        self, parts: Parts, lifecycle: Lifecycle, phases: Phases, failures: Failures
    ) -> None:
        super().__init__(parts)
        self._lifecycle, self._phases, self._failures = lifecycle, phases, failures
        self._frozen, self._quiet, self._overdue = Stopwatch(), Stopwatch(), Stopwatch()
        self._awaited = Stopwatch()
        self._longest_pause = self._longest_start = 0.0  # of those that did come to an end
        self._was_starting: set[Member] = set()
        self._validation_hung = False  # once one validation has hung, the next is timed too

    def look(self) -> None:
        limit = self._config.run.freeze_seconds
        for member, seconds in self._frozen.update(self._freeze_suspects()):
            if seconds > limit:
                problem = Problem(f"frozen for {limit:g} s while others depended on it")
                self._failures.expect(member, problem, FailureKind.KILLED)
                member.process.kill()
        if not self._lifecycle.ended:
            self._look_for_hangs()

    def _freeze_suspects(self) -> Iterator[Place]:
        live = [member for member in self._roster.members if member.status < Status.LEFT]
        stopped = [member for member in live if member.process.stopped()]
        if len(stopped) == len(live) > 1:
            return  # the whole run is suspended, so no worker holds up another
        by_pid = {member.process.pid: member for member in live}
        holders = [
            (lock.holder if lock.holder in by_pid or lock.holder == os.getpid() else 0, lock.takes)
            for lock in self._block.locks.stripes[: self._center.stripes]
        ]
        yield from ((by_pid[pid], place) for pid, place in blockers(holders) if pid in by_pid)
        needed = self._block.in_rounds or any(worker.reply for worker in self._roster.workers())
        for member in stopped if len(live) > 1 else []:
            if needed or self._validations.began(member):
                yield member, "stopped"
        for member in self._failures.pending:  # as when a thread keeps a failed script from exiting
            yield member, "failed"

    def _look_for_hangs(self) -> None:
        busy = [(m, self._progress(m)) for m in self._roster.members if self._runs_its_script(m)]
        before, quiet = self._quiet.seconds, self._quiet.update(busy)
        for place in before.keys() - self._quiet.seconds.keys():
            self._learn(place[0], before[place])
        self._was_starting = {member for member, _ in busy if member.status < Status.TRAINING}
        for member, seconds in quiet:
            if seconds > self._limit(member) / 3 and self._should_step(member):
                self._warn(member, self._limit(member) / 3)
            elif seconds > self._limit(member) and member.status is Status.STARTING:
                self._warn(member, self._limit(member))
        for member, seconds in self._overdue.update(p for p in busy if self._is_overdue(p[0])):
            self._end_if_hung(member, seconds, self._limit(member))
        for member, seconds in self._awaited.update(p for p in busy if self._is_awaited(p[0])):
            self._end_if_hung(member, seconds, LONG_WORK * self._limit(member))

    def _end_if_hung(self, member: Member, seconds: float, limit: float) -> None:
        if seconds > limit:
            problem = Problem(f"hung for {limit:.3g} s while the run waited for it")
            self._failures.expect(member, problem, FailureKind.HUNG)
            self._validation_hung |= self._validations.began(member) > 0
            member.process.abort()

    def _is_awaited(self, member: Member) -> bool:
        slot = self._block.slots[member.rank]
        in_loop = not (slot.loop_ended or self._validations.began(member))
        return slot.saving or (in_loop and self._phases.current.awaits_gradients(member))

    def _runs_its_script(self, member: Member) -> bool:
        waits = member.reply or self._block.slots[member.rank].awaits_peers
        return member.status < Status.RELEASED and not (waits or member in self._failures.pending)

    def _progress(self, member: Member) -> Hashable:
        slot, began = self._block.slots[member.rank], self._validations.began(member)
        return member.status, slot.steps, slot.syncs, slot.taken, slot.epoch, began

    def _learn(self, member: Member, pause: float) -> None:
        if member.status >= Status.LEFT or member in self._failures.pending:
            return
        if member in self._was_starting:
            self._longest_start = max(self._longest_start, pause)
        else:
            self._longest_pause = max(self._longest_pause, pause)

    def _limit(self, member: Member) -> float:
        """The seconds after which a member counts as hung. A script seen to be slow gets longer."""
        longest = self._longest_start if member.status < Status.TRAINING else self._longest_pause
        known = self._validations.last or self._validation_hung
        patience = FIRST_VALIDATION if self._validations.began(member) and not known else 1
        return max(patience * self._config.run.hang_seconds, 2 * longest)

    def _is_overdue(self, member: Member) -> bool:
        """Whether the run waits for this member to start or to end, so that its time is limited.

        What a script does after its loop has ended may take as long as it likes.
        """
        lifecycle, slot = self._lifecycle, self._block.slots[member.rank]
        validation_began = self._validations.began(member)
        if max(slot.loop_ended, validation_began) < lifecycle.asked_at:
            return True
        if validation_began:
            return self._validation_hung
        if lifecycle.state == "starting":
            return member.status is Status.STARTING and self._others_wait()
        if lifecycle.reason and member.status is Status.TRAINING and not slot.loop_ended:
            return True
        unfinished = member.status < Status.TRAINING or slot.iterating_until == math.inf
        return unfinished and self._others_wait()

    def _others_wait(self) -> bool:
        """Whether any worker or machine waits for the rest, at the run's start or at its end."""
        if self._roster.others.wait:
            return True
        if self._lifecycle.state == "starting":
            return any(member.reply for member in self._roster.members)
        return any(m.done or m.status is Status.WAITING for m in self._roster.workers())

    def _should_step(self, member: Member) -> bool:
        if member.status < Status.TRAINING:
            return self._others_wait() or self._is_overdue(member)
        in_loop = not (self._block.slots[member.rank].loop_ended or self._validations.began(member))
        return in_loop or self._is_overdue(member)

    def _warn(self, member: Member, seconds: float) -> None:
        what = (
            "has made no step" if member.status >= Status.TRAINING else "has kept the run waiting"
        )
        self._log.warn(
            f"{self._roster.name(member)} {what} for {seconds:.3g} s; "
            "if it hangs, `platoon-like stop` shows where and ends it"
        )
