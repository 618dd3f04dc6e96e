"""The phase in which a group of workers average their gradients, and the end of the warm-up.

The group averages through shared memory, with no message. Only now and then does it come to an
ordinary round, which brings the center up to date: all together after a step, or at once if its
passes are cancelled. The group changes only at the end of such a round, or when it is empty.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from platoon_like.config import warmup
from platoon_like.config.schema import NEVER
from platoon_like.controller.members.roster import Member, Status
from platoon_like.controller.phases.rounds import Rounds, RoundState
from platoon_like.ipc.block import Phase, Span
from platoon_like.ipc.messages import HandOver, Problem, Proceed, Saved

DESERTED = (
    "no worker that averages gradients is left on this machine to hand a restarted one its state; "
    "--resume goes on"
)
LAGGING = (
    "the last worker that averaged gradients on this machine is gone, and its center lacks the "
    "latest steps; --resume goes on"
)

EndWarmup = Callable[[str | None, warmup.Evidence | None], None]  # it is told why, and on what


class Lockstep(Rounds):
    PHASE = Phase.LOCKSTEP

    def __init__(self, *arguments: Any, end_warmup: EndWarmup) -> None:
        super().__init__(*arguments)
        self._end_warmup, self._synchronous = end_warmup, True
        self._group: list[Member] = []  # longest-serving first
        self._left_at: dict[Member, int] = {}  # the run's examples at the end of its last round
        self._donor: Member | None = (
            None  # the member asked in this round for its optimizer's state
        )
        # The batches and data position of each member that has gone since the last round.
        self._at_stake: dict[Member, tuple[list[Span], int]] = {}
        self._committed_examples = self._block.lockstep_examples

    def advance(self) -> None:
        super().advance()
        self._block.round_at = self._next_round()
        someone_waits = self._state is RoundState.GATHERING and any(
            m.present for m in self._arrived
        )
        if someone_waits or len(self._members()) < len(self._group):
            self._block.locks.cancel_passes()  # nobody may wait for a member that will not come

    def take_in(self, state: Path | None) -> None:
        """Form the group from workers that have trained apart, and that all wait for this.

        They take the center, and the optimizer's state from the file `state`.
        """
        block, training = self._block, self._roster.training()
        block.round_steps, block.round_workers = block.steps_taken, len(training)
        self._checkpointer.note_commit()
        settings, stop = self._settings.dictate(), self._lifecycle.reason is not None
        path = str(state) if state else None
        for member in training:
            member.answer(Proceed(self.PHASE, settings, stop, take_over=path))
        self._regroup()

    def take_back(self, member: Member) -> tuple[int, int]:
        """Take back the batches of a worker that is gone. Returns (steps lost, batches).

        The rest of the group hold its steps, and may have its latest gradients. If they all go
        before the next round, the center has none of that work, so their batches are dealt again.
        """
        if member not in self._members():
            return super().take_back(member)
        slot, passes = self._block.slots[member.rank], self._block.locks.cancel_passes()
        if 0 < slot.commits_at <= passes:
            slot.mark_trained()
            slot.steps += 1
            slot.unsynced_examples += slot.note.read().batch
        spans = sorted({*slot.unsynced()} - {*slot.untrained()})
        self._at_stake[member] = spans, slot.synced_position
        steps, batches = super().take_back(member)
        if self._members() != [member]:
            return 0, batches
        if self._machines.several:  # the other machines' steps are missing too, so none come again
            self._checkpointer.center_lags = steps > 0
            return 0, batches
        while self._at_stake:
            gone, (spans, position) = self._at_stake.popitem()
            self._data.rewind(gone, spans, position)
            batches += len(spans)
        self._block.lockstep_examples, self._done = self._committed_examples, {}
        return steps, batches

    def awaits_gradients(self, member: Member) -> bool:
        members, slots = self._members(), self._block.slots
        waiting = any(other.reply or slots[other.rank].awaits_peers for other in members)
        return member in members and (waiting or self._roster.others.await_gradients)

    def label(self, member: Member, saved: Saved) -> Saved:
        state = replace(saved.state, lockstep_examples=self._left_at.get(member))
        return replace(saved, state=state)

    def _between_rounds(self) -> None:
        if self._members():
            return
        returning = any(m.relaunches and m.status < Status.TRAINING for m in self._roster.workers())
        running = self._lifecycle.state == "running" and not self._lifecycle.interruption
        if self._machines.several and running and returning and not self._roster.at(Status.WAITING):
            self._lifecycle.fail(Problem(DESERTED))
        elif self._checkpointer.center_lags:
            if running and not self._outside(Status.LEFT):  # first, its own failure is shown
                self._lifecycle.fail(Problem(LAGGING))
        else:
            self._let_in()
            self._regroup()

    def _commit(self) -> None:
        super()._commit()
        self._at_stake, self._committed_examples = {}, self._block.lockstep_examples

    def _free_to_validate(self) -> list[Member]:
        center_lags = self._members() and self._state is not RoundState.COMMITTED
        return [] if center_lags else super()._free_to_validate()

    def _tasks_are_done(self) -> bool:
        """Whether the round may conclude.

        First a member must write its optimizer's state, if a worker that waits to come in lacks it.
        """
        if not super()._tasks_are_done():
            return False
        outside = self._outside(Status.READY, Status.WAITING)
        behind = any(self._left_at.get(member) != self._block.examples for member in outside)
        handed_over = self._donor and self._donor.present
        if handed_over or not (behind and self._members()) or self._lifecycle.interruption:
            return True
        self._donor = self._members()[0]
        self._donor.answer(HandOver())
        return False

    def _conclude(self) -> None:
        self._review_the_warmup()
        super()._conclude()
        self._regroup()

    def _review_the_warmup(self) -> None:
        config, arrivals, why = self._config, self._arrived.values(), None
        over = any(arrival.progress >= config.sync.warmup_share for arrival in arrivals)
        if evidence := next((arrival.evidence for arrival in arrivals if arrival.evidence), None):
            over, why = warmup.decide(evidence, config.worth)
            if why == evidence.obstacle != self._settings.staying:
                self._log.inform(f"the run will keep DDP's arithmetic throughout, because {why}")
            self._settings.staying = why
        if over or self._block.examples >= config.warmup_examples:
            self._end_warmup(why, evidence)
        elif self._roster.others.warmed_up:
            self._end_warmup(None, evidence)

    def _let_newcomers_in(self) -> None:
        """Let new workers in, but not before the others have handed over their optimizer state.

        Workers that have just been woken hold a newer state than any checkpoint does.
        """
        if self._donor or not self._roster.training() or not self._outside(Status.READY):
            super()._let_newcomers_in()

    def _welcome(self, member: Member) -> Proceed:
        handed_over = self._donor and self._donor.present
        path = self._run.checkpoints.handover if handed_over else self._newest_state(member)
        return replace(super()._welcome(member), take_over=str(path) if path else None)

    def _newest_state(self, member: Member) -> Path | None:
        """The file from which `member` takes its optimizer state, if the group is empty.

        All members need the same state, and in an empty group nobody can hand it over.
        """
        found = [
            (at := state.lockstep_examples or 0, at and rank == member.rank, path)
            for rank, state, path in self._checkpointer.states()
            if path.exists()
        ]
        examples, _, path = max(found, default=(0, False, None))
        return path if examples > self._left_at.get(member, -1) and not self._members() else None

    def _regroup(self) -> None:
        """Publish the group. Call it once newcomers are in, and before any reply is sent."""
        block, staying = self._block, self._members()
        self._group = group = staying + [m for m in self._roster.training() if m not in staying]
        self._left_at = {m: at for m, at in self._left_at.items() if m.present}
        self._left_at |= dict.fromkeys(group, block.examples)
        self._donor = None
        block.group[: len(group)], block.group_size = [m.rank for m in group], len(group)
        block.locks.reset_passes()

    def _next_round(self) -> int:
        """The examples at which the group must next come to a round, validations aside."""
        config, wanted = self._config, self._lifecycle.reason or self._checkpointer.wanted
        if wanted or self._roster.others.warmed_up or self._outside(Status.READY):
            return 0
        budget = config.stop.examples or NEVER
        return min(self._settings.holds_until, budget, config.warmup_examples)

    def _members(self) -> list[Member]:
        return [member for member in self._group if member.status is Status.TRAINING]

    def _outside(self, *statuses: Status) -> list[Member]:
        return [member for member in self._roster.workers() if member.status in statuses]
