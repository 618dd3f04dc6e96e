"""The phase in which workers exchange in rounds, each round in rank order.

    GATHERING ── all Arrive ─▶ PASSING ── all are Done ─▶ COMMITTED ── no task is left ─▶ GATHERING
                  RoundStart                               any tasks                       Proceed

While a round is committed every worker is still, so whatever is decided there takes effect for all
of them at the same point.
"""

import enum
from typing import Any

from platoon_like.center.passes import Turn
from platoon_like.controller.members.roster import Member, Status
from platoon_like.controller.phases.asynchronous import Asynchronous
from platoon_like.ipc import messages
from platoon_like.ipc.block import Phase
from platoon_like.ipc.channel import Caller
from platoon_like.ipc.messages import Problem, Proceed


class RoundState(enum.Enum):
    GATHERING = enum.auto()
    PASSING = enum.auto()
    COMMITTED = enum.auto()


class Rounds(Asynchronous):
    PHASE = Phase.ROUNDS

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._state, self._synchronous = RoundState.GATHERING, self._config.sync.kind.synchronous
        self._arrived: dict[Member, messages.Arrive] = {}  # for the round to come, or under way
        self._tickets: dict[Member, int] = {}
        self._done: dict[Member, messages.Done] = {}

    def advance(self) -> None:
        if self._state is RoundState.PASSING:
            self._await_passes()
        if self._lifecycle.ended:
            return
        self._lifecycle.look_for_a_reason()
        self._validations.advance(self._free_to_validate())
        if self._state is RoundState.GATHERING:
            self._gather()
        elif self._state is RoundState.COMMITTED and self._tasks_are_done():
            self._conclude()
        self._checkpointer.await_round(validating=self._validations.under_way)

    def handle(self, member: Member, request: messages.Round, caller: Caller) -> None:
        if isinstance(request, messages.Arrive):
            self._arrived[member] = request
        elif member not in self._tickets or not isinstance(request, messages.Done):
            super().handle(member, request, caller)
        elif self._state is RoundState.PASSING:  # else it is back from a task
            self._done[member] = request
        member.reply = caller

    def _gather(self) -> None:
        self._between_rounds()
        members, first = self._roster.training(), self._block.locks.gate.turn
        all_are_here = members and set(members) <= self._arrived.keys()
        if all_are_here and not self._checkpointer.holds_the_round:
            self._state, alpha = RoundState.PASSING, self._settings.among(len(members)).alpha
            for position, member in enumerate(members):
                self._tickets[member] = ticket = (first + position) % 2**32
                member.answer(messages.RoundStart(Turn(ticket, position, len(members)), alpha))

    def _await_passes(self) -> None:
        block, done = self._block, self._done
        for member, ticket in self._tickets.items():
            if not member.present:
                block.locks.skip_turn(ticket)
        if not set(self._in_the_round()) <= done.keys() or self._checkpointer.holds_the_round:
            return
        for member in sorted(done, key=lambda member: member.rank):
            if problem := done[member].problem:  # the center has refused its weights
                self._lifecycle.fail(Problem(f"{self._roster.name(member)}: {problem.message}"))
                return
        if self._synchronous and len(done) < len(self._tickets):
            self._release(None)  # a death cut the sum short: the others make it again
        else:
            self._commit()

    def _commit(self) -> None:
        self._state, block = RoundState.COMMITTED, self._block
        block.locks.gate.side ^= self._synchronous
        block.round_examples += sum(done.examples for done in self._done.values())
        block.round_steps, block.round_workers = block.steps_taken, len(self._done)
        for member in self._in_the_round():  # it may die before it hears of this
            block.slots[member.rank].mark_synced()
        self._checkpointer.note_commit()

    def _tasks_are_done(self) -> bool:
        return all(m.reply for m in self._in_the_round()) and not self._validations.hold_the_round()

    def _conclude(self) -> None:
        phase, stop = Phase(self._block.phase), self._lifecycle.reason is not None
        save = self._checkpointer.begin(all_are_still=True)
        self._release(Proceed(phase, self._settings.dictate(), stop, save))
        self._let_in()

    def _release(self, proceed: Proceed | None) -> None:
        for member in self._in_the_round():
            member.answer(proceed)
        self._state, self._arrived, self._tickets, self._done = RoundState.GATHERING, {}, {}, {}

    def _between_rounds(self) -> None:
        self._let_in()

    def _free_to_validate(self) -> list[Member]:
        still = self._in_the_round() if self._state is RoundState.COMMITTED else []
        return still + self._roster.at(Status.IDLE)

    def _in_the_round(self) -> list[Member]:
        return [member for member in self._tickets if member.present]
