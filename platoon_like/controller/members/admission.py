"""A worker's way in: from connecting, through the center, to its first step."""

from collections.abc import Callable

from msgspec.structs import replace

from platoon_like.config.schema import Config
from platoon_like.controller.center import CenterOwner
from platoon_like.controller.lifecycle import Lifecycle
from platoon_like.controller.members.roster import Member, Mode, Roster, Status
from platoon_like.controller.reporting.reporter import Reporter
from platoon_like.controller.settings import LiveSettings
from platoon_like.controller.validation import require_function
from platoon_like.errors import Error
from platoon_like.ipc import messages
from platoon_like.ipc.channel import Caller


class Admission:
    def __init__(
        self,
        config: Config,
        roster: Roster,
        center: CenterOwner,
        settings: LiveSettings,
        lifecycle: Lifecycle,
        reporter: Reporter,
        saved_state: Callable[[int, bool], messages.SavedState | None],
    ) -> None:
        """`saved_state` takes a rank, and whether the run has yet to start."""
        self._config, self._roster, self._center, self._settings = config, roster, center, settings
        self._lifecycle, self._reporter, self._saved_state = lifecycle, reporter, saved_state

    def connect(self, request: messages.Connect) -> messages.Connected:
        roster, center = self._roster, self._center
        if self._lifecycle.ended or (roster.mode is Mode.BY_HAND and roster.training_over()):
            raise Error("the run has ended")
        member = roster.admit(request.process, request.rank, request.device)
        self._reporter.connected(member)
        affinity = center.placement.affinity(member.rank, member.device)
        return messages.Connected(
            member.rank, member.device, member.restarts, affinity, center.resumed
        )

    def handle(self, member: Member, request: messages.Arrival, caller: Caller) -> None:
        match request:
            case messages.CheckPath():
                size, device = self._center.size_for(request.layout), request.weights_device
                caller.reply(self._center.placement.path_check(member.rank, size, device))
            case messages.PathChecked():
                self._center.placement.confirm_path(member.rank, request.finding)
                caller.reply()
            case messages.Attach():
                if not request.validates:
                    require_function(self._config)
                self._settings.learn_rate(request.rate)
                if handle := self._center.admit(request.layout):
                    self._reporter.center(handle, request.layout)
                member.validates, member.paced = request.validates, request.paced
                self._roster.move(member, Status.ATTACHING, caller)
            case messages.Ready():
                self._roster.move(member, Status.READY, caller)
                self._center.filled = True

    def advance(self, proceed: messages.Proceed | None) -> None:
        """`proceed` is the answer to those who are ready, if they may come in now."""
        roster, lifecycle = self._roster, self._lifecycle
        late, stopping = lifecycle.state != "starting", lifecycle.reason is not None
        # Nobody will start a worker by hand for a run that is stopping.
        awaited = [] if late or (stopping and not roster.launched) else roster.awaited_at_start()
        for member in roster.at(Status.ATTACHING):
            if self._center.filled or self._may_provide(member, awaited):
                saved = (
                    self._saved_state(member.rank, not late) if member.rank < roster.size else None
                )
                member.answer(
                    messages.Attached(self._center.handle, not self._center.filled, saved)
                )
                roster.move(member, Status.LOADING)
        if proceed and not awaited:
            for member in roster.at(Status.READY):
                member.answer(replace(proceed, pull=late))
                roster.move(member, Status.TRAINING)
        if roster.training():
            lifecycle.start()

    def _may_provide(self, member: Member, awaited: list[Member]) -> bool:
        """The center is the weights of the first to attach or, in an ordered run, rank 0's."""
        first = self._roster.members[0]
        in_turn = member is first or not (self._config.starts_together and first in awaited)
        return in_turn and self._roster.machines.leads and not self._roster.at(Status.LOADING)
