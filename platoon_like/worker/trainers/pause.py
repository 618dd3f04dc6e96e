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
        self._at_end, self._replica = at_end, participant.parts.replica
        self._validator = participant.parts.validator
        self._held: contextlib.ExitStack | None = None
        self._task: messages.ValidationTask | None = None
        self._result: messages.Validated | None = None

    def hold(self) -> None:
        if self._held or not (exchanger := self._participant.exchanger):
            return
        with contextlib.ExitStack() as held:
            held.callback(self._validator.charge, time.monotonic(), timed=True)
            held.enter_context(frameworks.keeping_random_state(self._connection.device))
            held.enter_context(exchanger.holding_center())
            self._held = held.pop_all()
        self._note_position()

    def hold_final(self) -> None:
        """Once this worker trains no more. It waits for the others."""
        self._task, self._held = self._validator.await_task(), contextlib.ExitStack()
        self._connection.check()
        self._replica.transfer(Op.PULL)
        self._note_position()

    def claim(self) -> None:
        """Make it one of the run's validations."""
        self._task = self._task or self._validator.offer(insist=True)

    def score(self, metrics: Mapping[str, Any]) -> None:
        if self._task and not self._result:
            score = Score(self._examples, as_metrics(metrics))
            if best := self._validator.beats(score, self._task):
                self._validator.save_best(score, self._replica.copy_out())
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
        self._examples = self._connection.block.examples
        self._step = self._participant.epochs.steps.current
