"""When to validate the center, who does it, and when the scores end the run."""

import time
from dataclasses import dataclass

from platoon_like.config.schema import NEVER, Config
from platoon_like.controller.context import Context, Part
from platoon_like.controller.members.roster import Member
from platoon_like.errors import Error, UsageError
from platoon_like.ipc.block import Halt
from platoon_like.ipc.channel import Caller
from platoon_like.ipc.messages import Validated, ValidationTask
from platoon_like.ipc.scores import Result, Score
from platoon_like.run import best
from platoon_like.run.checkpoint import ValidationState

NO_FUNCTION = "the script has no validate function; pass one as attach(..., validate=function)"


def require_function(config: Config) -> None:
    """Refuse a script with no validate function, if the config depends on one."""
    for key, value in (
        ("validation.device", config.validation.device),
        ("validation.patience", config.validation.patience),
        ("stop.target", config.stop.target),
    ):
        if value is not None:
            raise UsageError(f"{key} is set, but {NO_FUNCTION}")


class EarlyStopping:
    """Decides when the scores end a run: at `stop.target`, or when patience runs out.

    Only periodic validations count towards patience, so that a `valid` cannot use it up.
    """

    def __init__(self, config: Config) -> None:
        self._rules, self._target = config.validation, config.stop.target
        self.leader: Score | None = None  # the best periodic validation
        self.misses = 0  # the periodic validations since then

    def record(self, score: Score) -> None:
        if self._rules.beats(self._value(score), self._value(self.leader)):
            self.leader, self.misses = score, 0
        else:
            self.misses += 1

    def reason(self, score: Score | None) -> str | None:
        if self._target is not None and not self._rules.beats(self._target, self._value(score)):
            return "target"
        return "patience" if self.misses >= (self._rules.patience or NEVER) else None

    def _value(self, score: Score | None) -> float | None:
        return score.metrics.get(self._rules.metric) if score else None


@dataclass(frozen=True)
class _Running:
    member: Member
    began: float
    periodic: bool
    final: bool
    askers: list[Caller]


class Validations(Part):
    """Hands out validations one at a time. The worker that validates also saves the best center."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        # In a deterministic run, timing may decide neither which validations there are nor its end.
        self._deterministic = self._config.run.deterministic
        self._stopping = EarlyStopping(self._config)
        self._period, self._validated_at = self._config.validation.every, 0
        self._askers: list[Caller] = []  # they wait for a snapshot taken after they asked
        self._running: _Running | None = None
        self._final_done = False
        self._syncs: int | None = 0  # all workers' exchanges at the latest periodic validation
        self.results: list[Result] = []
        self.last: Score | None = None
        self.reason_to_stop: str | None = None
        self._metric = self._config.validation.metric
        self.best = best.score(self._run.best, self._metric)  # perhaps newer than any checkpoint

    @property
    def under_way(self) -> bool:
        return self._running is not None

    @property
    def state(self) -> ValidationState:
        leader, misses = self._stopping.leader, self._stopping.misses
        period, at, results = self._period, self._validated_at, list(self.results)
        return ValidationState(self.last, leader, misses, period, at, self._syncs, results)

    def restore(self, state: ValidationState) -> None:
        self.follow(state)
        for slot in self._block.slots:
            slot.results_seen = len(state.results)
        self.reason_to_stop = self._stopping.reason(state.leader)

    def follow(self, state: ValidationState) -> None:
        """Take over the best score and the validations of a checkpoint, or of machine 0."""
        self._stopping.leader, self._stopping.misses = state.leader, state.misses
        self.last, self._validated_at = state.last, state.validated_at
        self._period, self._syncs = self._period or state.period, state.syncs
        self.results += state.results
        self._block.results = len(self.results)

    def learn_epoch(self, examples: int) -> None:
        """Validate once an epoch, unless there is a period already."""
        self._period = self._period or examples

    def request(self, caller: Caller) -> None:
        self._askers.append(caller)

    def assign(self, member: Member) -> ValidationTask | None:
        """Give `member` the validation that is due, if there is one and it may do it."""
        if self._running or not self._is_due() or member not in self._roster.validators():
            return None
        final = self._roster.all_over()
        periodic = not final and self._block.examples >= self._next_period()
        self._running = _Running(member, time.monotonic(), periodic, final, self._askers)
        self._askers = []
        return ValidationTask(self.best.metrics[self._metric] if self.best else None)

    def complete(self, member: Member, result: Validated) -> None:
        if not (done := self._running) or done.member is not member:
            raise Error("no validation was asked of this worker")
        self._running, self._final_done = None, done.final
        self.last = result.score
        if result.best:
            self.best = result.score
        moved = result.syncs is None or result.syncs != self._syncs
        if done.periodic:
            self._validated_at, self._syncs = self._block.examples, result.syncs
        if done.periodic and moved:
            self._stopping.record(result.score)
        self.results.append(Result(result.score, result.step, result.best, done.periodic and moved))
        self._block.results = len(self.results)
        if done.periodic or not self._deterministic:
            self.reason_to_stop = self.reason_to_stop or self._stopping.reason(result.score)
        for asker in done.askers:
            asker.reply(result.score)

    def began(self, member: Member) -> float:
        """The time at which `member` began its validation, or 0 if it is not validating."""
        return self._running.began if self._running and self._running.member is member else 0.0

    def abandon(self, member: Member) -> None:
        """Free the validation of a worker that is gone. It may already have saved a best center."""
        if self._running and self._running.member is member:
            self._askers, self._running = self._askers + self._running.askers, None
            self.best = best.score(self._run.best, self._metric) or self.best

    def hold_the_round(self) -> bool:
        """Whether the workers of an ordered run must wait for a validation."""
        able = self._roster.validators()
        if not able or (able[0].is_validator and not self._deterministic):
            return False
        return self.under_way or self._is_due()

    def advance(self, free: list[Member]) -> None:
        """Give a validation that is due to a `free` member, and publish when the next is due."""
        training = self._roster.training()
        if training and not any(m.validates for m in training + self._roster.validators()):
            while self._askers:
                self._askers.pop().refuse(Error(NO_FUNCTION))
        for member in free:
            if member.reply and (task := self.assign(member)):
                member.answer(task)
        # An offer from a worker that may not validate still wakes the controller on time.
        validate_at = NEVER if self._running else self._due_at()
        if validate_at != self._block.validate_at:
            self._block.validate_at = validate_at
            self._block.notify()

    def settled(self) -> bool:
        """Whether the final validation is done, or nobody is left or on the way to do it."""
        coming = any(member.may_work for member in self._roster.members)
        return self._final_done or not (self._roster.validators() or coming)

    def dismiss(self) -> None:
        """Tell the users who still wait for a score that the run has ended."""
        for asker in self._askers + (self._running.askers if self._running else []):
            asker.reply(None)
        self._askers, self._running = [], None

    def _is_due(self) -> bool:
        return bool(self._block.examples >= self._due_at())

    def _due_at(self) -> int:
        if not self._machines.leads:
            return NEVER
        if self._roster.all_over():
            return NEVER if self._final_done else 0
        if self._askers:
            return 0
        ending = self._block.halt != Halt.NO or self._block.interrupted
        return NEVER if ending and not self._deterministic else self._next_period()

    def _next_period(self) -> int:
        """The examples at which the next periodic validation is due.

        Periods that went by during a validation are skipped, so validations never queue up.
        """
        period = self._period
        return (self._validated_at // period + 1) * period if period else NEVER
