"""A worker that exchanges in rounds."""

from collections.abc import Mapping
from typing import Any

from platoon_like.center.rules import Rule
from platoon_like.config.warmup import Evidence
from platoon_like.ipc import messages
from platoon_like.ipc.messages import HandOver, Problem, Proceed, RoundStart, ValidationTask
from platoon_like.worker.phases.exchanger import Exchanger

Task = ValidationTask | HandOver


class Rounds(Exchanger):
    """Exchanges together with all others. Examples and new settings count from a round's end."""

    def proceed(self, proceed: Proceed) -> None:
        if proceed.pull:
            self.pull()
        self._settings.obey(proceed.settings)
        self._epochs.stopped = proceed.stop
        super().proceed(proceed)
        if proceed.stop:
            self._checkpointer.save_if_stale()

    def step(self, examples: int, metrics: Mapping[str, Any]) -> None:
        self._count_step(examples, metrics)
        # A checkpoint needs a round, and a signal cannot wait τ steps for it.
        hurried = self._block.interrupted and not self._connection.config.run.deterministic
        if hurried or self._unsynced >= self._settings.tau:
            self._exchange()

    def _count_step(self, examples: int, metrics: Mapping[str, Any]) -> None:
        slot = self._slot
        slot.steps += 1
        slot.unsynced_examples += examples
        self._unsynced += 1
        if metrics:
            self._reporter.metrics = metrics
        if self._block.changes != self._changes_seen:
            self._changes_seen = self._block.changes
            self._connection.check()
            self._reporter.note_step(examples)
            self._checkpointer.check_if_due()
            self._reporter.report_if_due()

    def _exchange(self) -> None:
        self._own_moves.before_exchange()
        self._proceed(self._round(self._connection.config.sync.kind, self._slot.unsynced_examples))
        self._own_moves.after_exchange()

    def _round(self, rule: Rule, uncounted: int, evidence: Evidence | None = None) -> Proceed:
        """Take part in one round, and in any validation or handover that follows it.

        `uncounted` is the number of examples that this worker adds to the run's count.
        """
        rank, answer = self._connection.rank, None
        while answer is None:
            arrive = messages.Arrive(rank, self._epochs.progress, evidence)
            start: RoundStart = self._wait(arrive, RoundStart)
            turn = start.turn
            self._settings.alpha = alpha = self._settings.strength(start.alpha, turn.count)
            last = turn.position == turn.count - 1
            op = rule.closing if last and rule.closing else rule.op
            diverged = self._replica.exchange(op, alpha, turn)
            done = messages.Done(rank, Problem.of(diverged) if diverged else None, uncounted)
            answer = self._wait(done, Proceed | Task | None)
        if rule.after is not None:
            self._replica.exchange(rule.after, alpha, plane=rule.after_plane)
        self._count_exchange()
        while not isinstance(answer, Proceed):
            if isinstance(answer, HandOver):
                self._checkpointer.hand_over()
            else:
                self._validator.score(answer, timed=True)
            answer = self._wait(messages.Done(rank), Proceed | Task)
        return answer
