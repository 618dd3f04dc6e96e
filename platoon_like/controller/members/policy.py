"""What one worker's failure means for the run."""

import enum
from dataclasses import dataclass

from platoon_like.config.schema import Run
from platoon_like.controller.lifecycle import Stage
from platoon_like.controller.members.roster import Member, Roster, Status
from platoon_like.ipc.messages import Problem


class FailureKind(enum.Enum):
    RAISED = enum.auto()  # the script ended itself, by an exception or with an exit status
    KILLED = enum.auto()
    HUNG = enum.auto()


class Remedy(enum.Enum):
    RESTART = enum.auto()
    GO_ON = enum.auto()
    FAIL_RUN = enum.auto()


@dataclass(frozen=True)
class Failure:
    member: Member
    problem: Problem
    kind: FailureKind
    status: Status  # the member's status when it failed
    in_first_validation: bool = False


class FailurePolicy:
    def __init__(self, config: Run, roster: Roster) -> None:
        self._config, self._roster = config, roster

    def decide(self, failure: Failure, stage: Stage) -> Remedy:
        member, trains = failure.member, not failure.member.is_validator
        alone = trains and not self._others_remain(member)
        if stage is Stage.ENDED:  # code after finish(), such as an export, is part of the work
            after_finish = trains and failure.status >= Status.RELEASED
            return Remedy.FAIL_RUN if alone or after_finish else Remedy.GO_ON
        if self.would_recur(failure):
            return Remedy.FAIL_RUN
        if stage is Stage.INTERRUPTED:
            return Remedy.GO_ON
        needed_to_finish = (alone or not trains) and failure.kind is not FailureKind.HUNG
        wanted = stage is Stage.TRAINING or needed_to_finish
        allowed = self._roster.launched and member.relaunches < self._config.max_restarts
        if wanted and allowed and not member.done:
            return Remedy.RESTART
        # In a deterministic run, no other worker can take a rank's share of the data.
        has_share = trains and self._config.deterministic and not self._is_stranger(failure)
        share_lost = has_share and not member.done and stage is Stage.TRAINING
        return Remedy.FAIL_RUN if alone or share_lost else Remedy.GO_ON

    def would_recur(self, failure: Failure) -> bool:
        """Whether the script or the config is at fault, so that any worker would fail alike."""
        if failure.kind is not FailureKind.RAISED or self._is_stranger(failure):
            return False
        never_stepped = self._roster.launched and not failure.member.has_stepped
        return failure.problem.fatal or failure.in_first_validation or never_stepped

    def _is_stranger(self, failure: Failure) -> bool:
        """Whether a process that was started by hand failed before it was given the center.

        It may have been the wrong script, which must not end a run that is under way.
        """
        return not self._roster.launched and failure.status <= Status.ATTACHING

    def _others_remain(self, member: Member) -> bool:
        """Whether another worker is at work, on its way or, under the launcher, has ended well."""
        others = (other for other in self._roster.workers() if other is not member)
        return any(not other.lost and (self._roster.launched or other.present) for other in others)
