"""Ordered runs: workers exchange in numbered rounds, each round in rank order.

    Arrive ─▶ RoundStart ─▶ the pass ─▶ Done ─▶ commit ─▶ any task ─▶ Proceed

Between Done and Proceed every worker is still, so whatever is decided there takes effect for all
of them at the same point.
"""

from collections.abc import Callable

from platoon_like.center.passes import Turn
from platoon_like.controller.members.roster import Member, Roster
from platoon_like.errors import Error
from platoon_like.ipc import messages
from platoon_like.ipc.block import Block
from platoon_like.ipc.channel import Caller
from platoon_like.ipc.messages import Problem


class Rounds:
    def __init__(self, roster: Roster, block: Block, synchronous: bool) -> None:
        self._roster, self._block, self._synchronous = roster, block, synchronous
        self._arrived: set[Member] = set()
        self._tickets: dict[Member, int] = {}  # of the round under way
        self._done: dict[Member, int] = {}  # with the examples that each has brought
        self._problems: dict[Member, Problem] = {}
        self.committed = False
        self.progress = 0.0  # the most that a worker has come to a round with

    @property
    def awaited(self) -> bool:
        """Whether some worker waits for the next round."""
        return any(member.present for member in self._arrived)

    @property
    def under_way(self) -> bool:
        return bool(self._tickets)

    @property
    def members(self) -> list[Member]:
        return [member for member in self._tickets if member.present]

    @property
    def divergence(self) -> Problem | None:
        """That of the first worker whose weights the center has refused, once all are done."""
        if self._problems and self._all_done():
            member = min(self._problems, key=lambda member: member.rank)
            return Problem(f"{self._roster.name(member)}: {self._problems[member].message}")
        return None

    def handle(self, member: Member, request: messages.Round, caller: Caller) -> None:
        if isinstance(request, messages.Arrive):
            self._arrived.add(member)
            self.progress = max(self.progress, request.progress)
        elif member not in self._tickets:
            raise Error("it is in no round")
        elif not self.committed:  # else it is back from a task
            self._done[member] = request.examples
            self._problems |= {member: request.problem} if request.problem else {}
        member.reply = caller

    def open(self, alpha: Callable[[int], float | None]) -> None:
        """Start a round, if everyone has arrived. `alpha` takes the number of workers in it."""
        members = self._roster.training()
        if self.under_way or not self._arrived.issuperset(members):
            return
        for position, member in enumerate(members):
            self._tickets[member] = (self._block.locks.gate.turn + position) % 2**32
        for position, member in enumerate(members):
            turn = Turn(self._tickets[member], position, len(members))
            member.answer(messages.RoundStart(turn, alpha(len(members))))
        self._arrived.clear()

    def skip_the_absent(self) -> None:
        for member, ticket in self._tickets.items():
            if not (member.present or self.committed):
                self._block.locks.skip_turn(ticket)

    def commit(self) -> bool:
        """Commit the round, if every pass is over. Returns whether this call did."""
        if self.committed or self._problems or not (self.under_way and self._all_done()):
            return False
        synchronous = self._synchronous or bool(self._block.lockstep)
        if synchronous and len(self._done) < len(self._tickets):
            self.conclude(None)  # a death cut the sum short: the others make it again
            return False
        self._block.locks.gate.side ^= synchronous
        self._block.examples += sum(self._done.values())
        self._block.round_steps = self._block.all_steps(self._roster.size)
        self._block.round_workers = len(self._done)
        self.committed = True
        return True

    def conclude(self, proceed: messages.Proceed | None) -> None:
        for member in self.members:
            member.answer(proceed)
        self._tickets, self._done, self.committed = {}, {}, False

    def _all_done(self) -> bool:
        return all(member in self._done for member in self.members)
