"""The phase between training apart and lockstep.

Each worker sends its last steps to the center, and waits. Once all do, one of them writes its
optimizer's state. Lockstep then begins with that state and with the center.
"""

import contextlib
from typing import Any

from platoon_like.controller.members.roster import Member
from platoon_like.controller.phases.asynchronous import Asynchronous
from platoon_like.ipc import messages
from platoon_like.ipc.channel import Caller


class Returning(Asynchronous):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._waiting: set[Member] = set()
        self._donor: Member | None = None  # the member asked for its optimizer's state
        self.is_gathered = False  # from then on, no worker of this machine moves the center
        self.has_state = False  # whether the donor's state is in `checkpoints.common_state`

    @property
    def is_still(self) -> bool:
        """Whether every worker that trains waits for lockstep to begin."""
        return self._waiting.issuperset(self._roster.training())

    def advance(self) -> None:
        super().advance()
        for member in [member for member in self._waiting if self._checkpointer.awaits(member)]:
            self._answer(member, None)
        if self.is_gathered or not self.is_still or self._lifecycle.interruption:
            return
        training = self._roster.training()
        if training and self._donor not in training:
            # A restarted worker's optimizer is a checkpoint's, or is new.
            self._donor = min(training, key=lambda member: (member.relaunches, member.since))
            self._answer(self._donor, messages.HandOver())
            return
        self.is_gathered, files = True, self._run.checkpoints
        if training:
            with contextlib.suppress(OSError):  # the donor has warned that it could not write
                files.handover.replace(files.common_state)  # which no later handover touches
                self.has_state = True

    def handle(self, member: Member, request: messages.Round, caller: Caller) -> None:
        if not isinstance(request, messages.AwaitLockstep):
            super().handle(member, request, caller)
        member.reply = caller
        self._waiting.add(member)

    def awaits_gradients(self, member: Member) -> bool:
        return member in self._roster.training()

    def _let_in(self) -> None:
        if not self._donor and not self.is_gathered:
            super()._let_in()

    def _answer(self, member: Member, task: messages.HandOver | None) -> None:
        self._waiting.remove(member)
        member.answer(task)
