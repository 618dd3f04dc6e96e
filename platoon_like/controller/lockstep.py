"""Workers that average their gradients: who is among them, and when the warm-up ends.

They average through shared memory, with no message. They come to an ordinary round, which brings
the center up to date, only now and then: all together after a step, or at once if their passes
are cancelled. Their group changes only at the end of such a round.
"""

from platoon_like.config.schema import Config
from platoon_like.controller.members.roster import Member, Roster, Status
from platoon_like.ipc.block import Block
from platoon_like.ipc.messages import HandOver
from platoon_like.run.checkpoint import Checkpoint


class Lockstep:
    def __init__(
        self, config: Config, block: Block, roster: Roster, origin: Checkpoint | None
    ) -> None:
        self._config, self._block, self._roster = config, block, roster
        self._group: list[Member] = []  # longest-serving first
        self._left_at: dict[Member, int] = {}  # the run's examples at the end of its last round
        self._donor: Member | None = None  # who was asked to hand over, in this round
        self._origin = origin
        self.cut_short = False  # the warm-up has ended on another machine
        self.follow_config()

    def follow_config(self) -> None:
        config, origin = self._config, self._origin
        self.warmed_up = bool(
            origin
            and origin.manifest.warmed_up
            and origin.config.sync.warmup == config.sync.warmup
            and config.sync.rule != "allreduce"
        )
        self._block.lockstep = config.sync.has_lockstep and not self.warmed_up

    @property
    def active(self) -> bool:
        return bool(self._block.lockstep)

    @property
    def under_way(self) -> bool:
        """Whether some workers hold weights that may be newer than the center's."""
        return self.active and bool(self._members())

    def end_warmup(self, progress: float) -> bool:
        """At the end of a round. Returns whether this call has ended it."""
        config, examples = self._config, self._block.examples
        over = examples >= config.warmup_examples or progress >= config.sync.warmup_share
        if ends := self.active and (over or self.cut_short):
            self._block.lockstep, self.warmed_up = False, True
        return ends

    def hand_over(self) -> bool:
        """At the end of a round: have a member write its optimizer's state, if any worker that
        waits to come in lacks that. Returns whether the round must wait for it.
        """
        outside = self._roster.at(Status.READY, Status.WAITING)
        behind = any(self._left_at.get(m) != self._block.examples for m in self._trains(outside))
        if not (self.under_way and behind) or self.handed_over:
            return False
        self._donor = self._members()[0]
        self._donor.answer(HandOver())
        return True

    @property
    def handed_over(self) -> bool:
        return self.active and self._donor is not None and self._donor.present

    def regroup(self) -> None:
        """Once newcomers are in, and before any member has heard that it may go on."""
        if not self.active:
            return
        block, staying = self._block, self._members()
        self._group = group = staying + [m for m in self._roster.training() if m not in staying]
        self._left_at = {m: at for m, at in self._left_at.items() if m.present}
        self._left_at |= dict.fromkeys(group, block.examples)
        self._donor = None
        block.group[: len(group)], block.group_size = [m.rank for m in group], len(group)
        block.locks.reset_passes()

    def steer(self, round_at: int, someone_waits: bool) -> None:
        """Say when the next round is wanted. Nobody may wait for a member that will not come."""
        if not self.active:
            return
        at_once = self.cut_short or self._trains(self._roster.at(Status.READY))
        self._block.round_at = 0 if at_once else min(round_at, self._config.warmup_examples)
        if someone_waits or len(self._members()) < len(self._group):
            self._block.locks.cancel_passes()

    def _members(self) -> list[Member]:
        return [member for member in self._group if member.status is Status.TRAINING]

    def _trains(self, members: list[Member]) -> list[Member]:
        return [member for member in members if member.rank < self._roster.size]
