"""Takes a worker out of the run. However it has failed, the policy is given one Failure."""

from platoon_like.controller.lifecycle import Lifecycle
from platoon_like.controller.members.policy import Failure, FailureKind, FailurePolicy, Remedy
from platoon_like.controller.members.roster import Member, Status
from platoon_like.controller.parts import Coordinator, Parts
from platoon_like.controller.phases import Phases
from platoon_like.ipc import messages
from platoon_like.ipc.messages import Problem
from platoon_like.system.process import describe_exit


class Failures(Coordinator):
    """Notices that workers have left or failed, and carries out what the policy decides.

    Under the launcher, a failure is settled only once the worker's process has ended.
    """

    def __init__(self, parts: Parts, lifecycle: Lifecycle, phases: Phases) -> None:
        super().__init__(parts)
        self._lifecycle, self._phases = lifecycle, phases
        self._policy = FailurePolicy(self._config.run, self._roster)
        self._losses: dict[Member, tuple[int, int]] = {}  # steps lost, and batches given back
        self.pending: dict[Member, Failure] = {}  # known before the process has ended

    def expect(self, member: Member, problem: Problem, kind: FailureKind) -> None:
        """Note why the member's process is about to end. The first cause is the one that counts."""
        first_validation = self._validations.began(member) > 0 and not self._validations.last
        failure = Failure(member, problem, kind, member.status, first_validation)
        self.pending.setdefault(member, failure)

    def leave(self, member: Member, request: messages.Leave) -> None:
        if not member.present:
            return
        member.done |= request.done
        if request.problem:
            self.expect(member, request.problem, FailureKind.RAISED)
        if not self._roster.launched:
            self._settle(member)
            return
        self._vacate(member, Status.LEFT)
        if (failure := self.pending.get(member)) and self._policy.would_recur(failure):
            self._act(failure)  # at once, before the other workers fail alike

    def exited(self, member: Member, request: messages.Exited) -> bool:
        """Settle an exit that the launcher reports. Returns whether to start the worker again."""
        if member.status is Status.GONE or not self._roster.launched:
            return False
        if code := request.returncode:
            detail = f" ({request.last_words})" if code > 0 and request.last_words else ""
            kind = FailureKind.RAISED if code > 0 else FailureKind.KILLED
            self.expect(member, Problem(describe_exit(code) + detail), kind)
        else:
            member.done |= member.began and member not in self.pending
        return self._settle(member) is Remedy.RESTART

    def notice_deaths(self) -> None:
        """Look for workers whose process has died, unless a launcher will report how it ended."""
        if self._roster.launched and not self._lifecycle.aborted:
            return
        for member in self._roster.present():
            if not member.process.alive():
                if member.status is not Status.RELEASED:
                    died = Problem(f"its process ({member.process.pid}) died")
                    self.expect(member, died, FailureKind.KILLED)
                self._settle(member)

    def _vacate(self, member: Member, status: Status) -> None:
        if member.present:
            self._validations.abandon(member)
            losses, failure = self._phases.current.take_back(member), self.pending.get(member)
            if member.status is Status.TRAINING and not member.is_validator:
                self._losses[member] = losses
            self._reporter.leave(member, failure.problem if failure else None)
        self._roster.move(member, status)

    def _settle(self, member: Member) -> Remedy | None:
        self._vacate(member, Status.GONE)
        failure = self.pending.pop(member, None)
        return self._act(failure) if failure else None

    def _act(self, failure: Failure) -> Remedy:
        member, lifecycle, problem = failure.member, self._lifecycle, failure.problem
        remedy, member.lost = self._policy.decide(failure, lifecycle.stage), True
        member.lost_early |= not lifecycle.ended
        recurs = self._policy.would_recur(failure)
        if not (lifecycle.ended or recurs):
            self._reporter.worker_lost(member, problem, remedy is Remedy.RESTART)
        if remedy is Remedy.FAIL_RUN:
            tries = f", after {member.relaunches} restarts" * (member.relaunches > 0 and not recurs)
            message = f"{self._roster.name(member)}: {problem.message}{tries}"
            lifecycle.fail(Problem(message, problem.exit_status))
        elif not lifecycle.ended:
            successor = self._roster.replace(member) if remedy is Remedy.RESTART else None
            self._reporter.recovery(member, problem, self._losses.pop(member, None), successor)
        return remedy
