"""Takes a worker from connecting, through loading the center, to its first step."""

from collections.abc import Callable

from msgspec.structs import replace

from platoon_like.controller import resume
from platoon_like.controller.lifecycle import Lifecycle
from platoon_like.controller.members.roster import Member, Mode, Status
from platoon_like.controller.parts import Coordinator, Parts
from platoon_like.controller.validation import require_function
from platoon_like.errors import Error
from platoon_like.ipc import messages
from platoon_like.ipc.channel import Caller


class Admission(Coordinator):
    def __init__(self, parts: Parts, lifecycle: Lifecycle) -> None:
        super().__init__(parts)
        self._lifecycle = lifecycle

    def connect(self, request: messages.Connect) -> messages.Connected:
        roster, center = self._roster, self._center
        if self._lifecycle.ended or (roster.mode is Mode.BY_HAND and roster.training_over()):
            raise Error("the run has ended")
        member = roster.admit(request.process, request.rank, request.device)
        self._reporter.connected(member)
        affinity = center.placement.affinity(member.rank, member.device)
        return messages.Connected(
            member.rank,
            member.is_validator,
            member.device,
            member.restarts,
            affinity,
            center.resumed,
        )

    def handle(self, member: Member, request: messages.Arrival, caller: Caller) -> None:
        match request:
            case messages.CheckPath():
                needs, device = self._center.needs(request.layout), request.weights_device
                caller.reply(self._center.placement.path_check(member.rank, needs, device))
            case messages.PathChecked():
                self._center.placement.confirm_path(member.rank, request.finding)
                caller.reply()
            case messages.Attach():
                if not request.validates:
                    require_function(self._config)
                self._settings.learn_rate(request.rate)
                if handle := self._center.admit(request.layout):
                    self._reporter.center(handle, request.layout)
                member.validates = request.validates
                self._roster.move(member, Status.ATTACHING, caller)
            case messages.Ready():
                self._roster.move(member, Status.READY, caller)
                self._center.filled = True

    def load(self) -> None:
        """Hand out the center, to one worker first if it is empty."""
        center, starting = self._center, self._lifecycle.state == "starting"
        for member in self._roster.at(Status.ATTACHING):
            if center.filled or self._may_provide(member):
                saved = None if member.is_validator else self._saved_state(member, starting)
                member.answer(messages.Attached(center.handle, not center.filled, saved))
                self._roster.move(member, Status.LOADING)

    def let_in(self, proceed: Callable[[Member], messages.Proceed]) -> None:
        """Let the workers that are ready train, unless they must wait for one that is not."""
        late = self._lifecycle.state != "starting"
        for member in [] if self._awaited() else self._roster.at(Status.READY):
            member.answer(replace(proceed(member), pull=late))
            self._roster.move(member, Status.TRAINING)
        if self._roster.training():
            self._lifecycle.start()

    def _saved_state(self, member: Member, resuming: bool) -> messages.SavedState | None:
        latest = self._checkpointer.latest
        return resume.inherit(latest, self._config, self._block, member.rank, resuming)

    def _awaited(self) -> list[Member]:
        """The members that the others must wait for before training begins.

        A run that is stopping waits for no worker to be started by hand, as none will be.
        """
        lifecycle, roster = self._lifecycle, self._roster
        in_vain = lifecycle.reason is not None and not roster.launched
        return roster.awaited_at_start() if lifecycle.state == "starting" and not in_vain else []

    def _may_provide(self, member: Member) -> bool:
        """Whether this member's weights may become the center.

        Those of the first worker to attach do, or rank 0's if all workers start together.
        """
        first = self._roster.members[0]
        in_turn = member is first or not (self._config.starts_together and first in self._awaited())
        return in_turn and self._machines.leads and not self._roster.at(Status.LOADING)
