"""The center in the model, for as long as a trainer evaluates it and saves it."""

import contextlib
import time
from collections.abc import Callable, Mapping
from typing import Any

from platoon_like.center.native import Op
from platoon_like.ipc import messages
from platoon_like.ipc.scores import Score
from platoon_like.worker.adapters import frameworks
from platoon_like.worker.participant import Participant
from platoon_like.worker.validation import as_metrics


class Pause:
    """It lasts from `hold` until the next batch. Before the run hears of it, `at_end` is called."""

    def __init__(self, participant: Participant, at_end: Callable[[], None]) -> None:
        self._participant, self._connection = participant, participant.connection
        self._at_end = at_end
        self._held: contextlib.ExitStack | None = None
        self._task: messages.ValidationTask | None = None
        self._result: messages.Validated | None = None

    def hold(self) -> None:
        participant, connection = self._participant, self._connection
        if self._held or not (participant.exchanger and participant.replica):
            return
        assert participant.validator
        with contextlib.ExitStack() as held:
            held.callback(participant.validator.charge, time.monotonic(), timed=True)
            held.enter_context(frameworks.keeping_random_state(connection.device))
            held.enter_context(participant.exchanger.holding_center())
            self._held = held.pop_all()
        self._note_position()

    def hold_final(self) -> None:
        """Once this worker trains no more. It waits for the others."""
        participant = self._participant
        assert participant.validator and participant.replica
        self._task, self._held = participant.validator.await_task(), contextlib.ExitStack()
        self._connection.check()
        participant.replica.transfer(Op.PULL)
        self._note_position()

    def claim(self) -> None:
        """Make it one of the run's validations."""
        if self._held and self._participant.exchanger and not self._task:
            offer = messages.OfferValidation(self._connection.rank, insist=True)
            self._task = self._connection.ask(offer, messages.ValidationTask | None)

    def score(self, metrics: Mapping[str, Any]) -> None:
        if self._result or not self._task:
            return
        participant, rules = self._participant, self._connection.config.validation
        assert participant.validator and participant.replica
        score = Score(self._examples, as_metrics(metrics))
        if rules.metric not in score.metrics:
            self._connection.misconfigured(
                f"validation.metric is {rules.metric!r}, which is not among the trainer's "
                f"({', '.join(score.metrics)}), so the run has no best center",
                fatal=False,
            )
        if best := rules.beats(score.metrics.get(rules.metric), self._task.to_beat):
            participant.validator.save_best(score, participant.replica.copy_out())
        self._result = messages.Validated(self._connection.rank, score, best, self._step)

    def end(self) -> None:
        if not self._held:
            return
        self._held.close()
        self._at_end()
        if self._task:
            self._connection.ask(self._result or messages.Validated(self._connection.rank, None))
        self._held = self._task = self._result = None
        self._participant.follow()

    def _note_position(self) -> None:
        self._examples: int = self._connection.block.examples
        self._step = self._participant.epochs.steps.current
