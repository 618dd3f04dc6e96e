"""A run's state, its clock, and how it ends. Nothing else ends a run."""

import enum
import math
import signal
import time

import msgspec

from platoon_like.controller.members.roster import Mode, Status
from platoon_like.controller.parts import Coordinator, Parts
from platoon_like.errors import Error
from platoon_like.ipc.block import Halt
from platoon_like.ipc.messages import Problem
from platoon_like.run.summary import State

GRACE_SECONDS = 3  # for workers to leave a run that has failed or was interrupted


class Stage(enum.Enum):
    TRAINING = enum.auto()
    STOPPING = enum.auto()  # there is a reason to finish
    INTERRUPTED = enum.auto()  # the last checkpoint is being taken
    ENDED = enum.auto()


class Ending(msgspec.Struct, frozen=True, tag=True):
    state: State
    reason: str
    exit_status: int

    @classmethod
    def by(cls, number: signal.Signals) -> "Ending":
        return cls("interrupted", number.name, 128 + number)


class Lifecycle(Coordinator):
    """Starts and ends the run. It records each change of state before a worker can notice it."""

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        latest = self._checkpointer.latest
        self._earlier_seconds = latest.manifest.seconds if latest else 0.0
        self._ended_at = self._deadline = math.inf  # after the deadline, nobody is waited for
        self._finishing = self._out_of_time = False
        self._has_chosen = not self._machines.leads
        self._saves_center = self._machines.leads
        self.stopped_at = math.inf
        self.asked_at = -math.inf  # when the user, the clock or a signal last asked for the end
        self.state: State = "starting"
        self.reason: str | None = None
        self.exit_status = 0
        self.interruption: Ending | None = None

    @property
    def ended(self) -> bool:
        return self.state not in ("starting", "running")

    @property
    def aborted(self) -> bool:
        return self._deadline < math.inf

    @property
    def stage(self) -> Stage:
        if self.ended:
            return Stage.ENDED
        if self.interruption:
            return Stage.INTERRUPTED
        return Stage.STOPPING if self.reason else Stage.TRAINING

    @property
    def seconds(self) -> float:
        started: float = self._block.started
        return min(time.monotonic(), self._ended_at) - started if started else self._earlier_seconds

    def start(self) -> None:
        if self.state == "starting":
            self.state, self._block.started = "running", time.monotonic() - self._earlier_seconds
            self._reporter.record()

    def stop(self, reason: str, asked: bool = False) -> None:
        """Tell the workers to finish. The first reason is the one that counts."""
        if asked:
            self.asked_at = time.monotonic()
        if self.reason is None:
            self.reason, self.stopped_at = reason, time.monotonic()
            self._halt(Halt.STOP)

    def interrupt(self, number: signal.Signals) -> None:
        """Save and end the run because of a signal. A second Ctrl-C ends it at once.

        No other signal counts twice, since a scheduler may send one by several ways.
        """
        if not (self.interruption or self.aborted):
            self.save_and_end(Ending.by(number))
        elif number is signal.SIGINT:
            self.abort(Ending.by(number))
            self._deadline, self._saves_center = 0, False

    def save_and_end(self, ending: Ending) -> None:
        """End the run after a last checkpoint or, if it has not begun to train, at once."""
        if self.state == "running":
            self.interruption, self.asked_at = ending, time.monotonic()
            self._block.interrupted = True
            self._block.notify()
            self._checkpointer.request(last=True)
            self._reporter.say(f"{ending.reason}: writing a checkpoint; Ctrl-C ends it now")
        else:
            self.abort(ending)

    def fail(self, problem: Problem) -> None:
        if self.state == "finished":  # the others are past finish(), and may be exporting the model
            self._end("failed", problem.message, problem.exit_status)
        elif not self.ended:
            self.abort(Ending("failed", problem.message, problem.exit_status))

    def abort(self, ending: Ending) -> None:
        """End the run now."""
        if not self.aborted:
            self._deadline = time.monotonic() + GRACE_SECONDS
            self._end(ending.state, ending.reason, ending.exit_status)
            self._halt(Halt.ABORT)

    def look_for_a_reason(self) -> None:
        stop = self._config.stop
        if reason := self._validations.reason_to_stop:
            self.stop(reason)
        if self._block.examples >= (stop.examples or math.inf):
            self.stop("examples")
        if stop.steps and self._block.steps() >= stop.steps * self._roster.size:
            self.stop("steps")
        if not self._out_of_time and self.seconds >= (stop.seconds or math.inf):
            self._out_of_time = True
            self.stop("seconds", asked=self.state == "running")
        if self._roster.all_over():
            self.stop("epochs" if self._data.epochs >= (stop.epochs or math.inf) else "script")

    def advance(self) -> None:
        roster = self._roster
        if not self.ended:
            self._advance_checkpoints()
        if self.stage is Stage.INTERRUPTED:
            if self.interruption and self._checkpointer.settled:
                self.abort(self.interruption)
        elif self.stage is Stage.STOPPING:
            if roster.mode is Mode.BY_HAND and not any(
                member.connections for member in roster.members
            ):
                self._end("finished", self.reason, 0)
            elif roster.all_over() and self._validations.settled():
                self._finish()
        if self.ended:
            self._validations.dismiss()
            self._checkpointer.dismiss()
            self._release()

    def over(self) -> bool:
        """Whether the controller may exit."""
        if not self.ended:
            return False
        members = [member for member in self._roster.members if member.status is not Status.GONE]
        if self.aborted and self._roster.launched:
            members = [m for m in members if m.status > Status.STARTING and m.process.alive()]
        return not members or time.monotonic() > self._deadline

    def close(self) -> None:
        """Kill the workers that remain, save the center of a run cut short, and report the end."""
        for member in self._roster.members if self._roster.launched else []:
            member.process.signal_group(signal.SIGKILL)
        try:
            if any(member.has_stepped for member in self._roster.workers()):
                self._save_center()
        except Error as error:
            self._reporter.warn(str(error))
        self._center.close()
        self._checkpointer.close()
        if self.ended:
            self._reporter.end()

    def _advance_checkpoints(self) -> None:
        if self.state == "running":
            self._checkpointer.request_if_due()
        self._checkpointer.advance()

    def _begin_the_last_checkpoint(self) -> None:
        if self._machines.leads:
            self._reporter.closing_advice()
        self._checkpointer.request()
        self._checkpointer.advance()

    def _finish(self) -> None:
        """Save, check that the data was trained on, and end the run.

        The last checkpoint comes before the check, so that a resume can do what is left undone.
        """
        try:
            if not self._center.filled and self.reason == "script":
                raise Error("the script ended without calling Worker().attach()")
            if self._center.filled and not self._finishing:
                self._finishing = True
                self._begin_the_last_checkpoint()
            if self._checkpointer.settled or not self._finishing:
                self._save_center()
                if self.reason in ("epochs", "script"):
                    for remark in self._data.require_all_trained(self.reason == "epochs"):
                        self._reporter.warn(remark)
                self._end("finished", self.reason, 0)
        except Error as error:
            self.fail(Problem.of(error))

    def _release(self) -> None:
        """Answer the waiting workers. finish() returns True in the lead, or the first alive."""
        for member in sorted(self._roster.members, key=lambda m: m.rank != self._roster.lead):
            too_late = member.status < Status.TRAINING  # as a validator may be
            if too_late and self._roster.launched and not self.aborted:
                member.process.kill()
            elif member.reply and (too_late or self.aborted):
                member.reply.refuse(Error("the run has ended"))
                member.reply = None
            elif member.status is Status.IDLE and member.process.alive() and not self.aborted:
                chosen = not self._has_chosen and not member.is_validator
                if member.reply:
                    self._has_chosen |= chosen
                    member.answer(chosen)
                    self._roster.move(member, Status.RELEASED)
                elif chosen:
                    return  # it has just validated, and has yet to ask again

    def _save_center(self) -> None:
        if self._center.filled and self._saves_center:
            self._saves_center = False
            self._center.save()

    def _end(self, state: State, reason: str | None, exit_status: int) -> None:
        self.state, self.reason, self.exit_status = state, reason, exit_status
        self._ended_at = min(self._ended_at, time.monotonic())
        self._reporter.record()

    def _halt(self, how: Halt) -> None:
        self._block.halt = how
        self._block.notify()
