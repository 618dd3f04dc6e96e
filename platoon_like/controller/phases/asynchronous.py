"""The phase in which workers exchange whenever they are ready. The other phases extend it."""

from platoon_like.controller.lifecycle import Lifecycle
from platoon_like.controller.members.admission import Admission
from platoon_like.controller.members.roster import Member, Status
from platoon_like.controller.parts import Coordinator, Parts
from platoon_like.errors import Error
from platoon_like.ipc import messages
from platoon_like.ipc.block import Phase
from platoon_like.ipc.channel import Caller


class Asynchronous(Coordinator):
    PHASE = Phase.ASYNCHRONOUS

    def __init__(self, parts: Parts, lifecycle: Lifecycle, admission: Admission) -> None:
        super().__init__(parts)
        self._lifecycle, self._admission = lifecycle, admission

    def advance(self) -> None:
        """Answer the waiting requests that can now be answered."""
        self._lifecycle.look_for_a_reason()
        self._validations.advance(self._roster.at(Status.IDLE))
        self._let_in()
        self._checkpointer.begin()

    def handle(self, member: Member, request: messages.Round, caller: Caller) -> None:
        raise Error("it is in no round")

    def take_back(self, member: Member) -> tuple[int, int]:
        """Take back the batches of a worker that is gone. Returns (steps lost, batches)."""
        return self._data.take_back(member)

    def awaits_gradients(self, member: Member) -> bool:
        return False

    def label(self, member: Member, saved: messages.Saved) -> messages.Saved:
        """Add what this phase knows of the state that a worker has written."""
        return saved

    def _let_in(self) -> None:
        """Wake the workers that wait for batches, and let new workers begin."""
        if self._lifecycle.interruption or not self._roster.others.started:
            return
        for member in self._roster.at(Status.WAITING):
            if member.reply and not self._checkpointer.awaits(member):
                self._data.wake(member, self._welcome(member))
        self._let_newcomers_in()

    def _let_newcomers_in(self) -> None:
        self._admission.let_in(self._welcome)

    def _welcome(self, member: Member) -> messages.Proceed:
        phase, stop = Phase(self._block.phase), self._lifecycle.reason is not None
        return messages.Proceed(phase, self._settings.now(), stop, pull=True)
