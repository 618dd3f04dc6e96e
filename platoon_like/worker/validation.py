"""Scoring the center with the script's own function."""

import functools
import math
import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from platoon_like.errors import Error
from platoon_like.ipc import messages
from platoon_like.ipc.messages import ValidationTask
from platoon_like.ipc.scores import Metrics, Score
from platoon_like.run import best
from platoon_like.run import weights as files
from platoon_like.run.timeline import Kind
from platoon_like.run.weights import Bytes, HostWeights
from platoon_like.worker.adapters import frameworks
from platoon_like.worker.connection import Connection
from platoon_like.worker.data.epochs import Epochs
from platoon_like.worker.exchange.replica import Replica

Validate = Callable[[Any], Mapping[str, Any]]


class Validator:
    def __init__(
        self, connection: Connection, epochs: Epochs, replica: Replica, validate: Validate | None
    ) -> None:
        self._connection, self._epochs = connection, epochs
        self._replica, self._validate = replica, validate
        self.able = validate is not None

    def serve(self) -> bool:
        """Validate on request until the run ends. Return what `finish()` returns in this worker."""
        idle = messages.Idle(self._connection.rank)
        while not isinstance(answer := self._connection.ask(idle, ValidationTask | bool), bool):
            self.score(answer, timed=False)
        return answer

    def score(self, task: ValidationTask, timed: bool) -> None:
        """Score a snapshot of the center, save it if it is the best, and restore the weights.

        `timed` says that the validation interrupts this worker's training, and counts as lost time.
        """
        assert self._validate, "only those who can validate are asked to"
        connection, model = self._connection, self._replica.model
        start, examples = time.monotonic(), connection.block.examples
        step, syncs = self._epochs.steps.current, self._syncs()
        # The mode goes innermost: eval() may rewrite weights, as when it merges adapters.
        with (
            frameworks.keeping_random_state(connection.device),
            self._replica.holding_center() as keep,
            model.evaluating(),
        ):
            self._epochs.validating = True
            try:
                score = Score(examples, _as_metrics(self._validate(model.user_model)))
            finally:
                self._epochs.validating = False
            if is_best := self._beats(score, task):
                keep(functools.partial(self._save_best, score))
        connection.slot.validation_seconds += (time.monotonic() - start) * timed
        if connection.timeline:
            connection.timeline.add(Kind.VALIDATE, start)
        connection.ask(messages.Validated(connection.rank, score, is_best, step, syncs))

    def offer(self) -> ValidationTask | None:
        """Offer to do the validation that is due. Return None if another worker has taken it."""
        offer = messages.OfferValidation(self._connection.rank)
        task: ValidationTask | None = self._connection.ask(offer, ValidationTask | None)
        return task

    def _beats(self, score: Score, task: ValidationTask) -> bool:
        rules = self._connection.config.validation
        if rules.metric not in score.metrics:
            given = ", ".join(map(repr, score.metrics)) or "nothing"
            self._connection.misconfigured(
                f"validation.metric is {rules.metric!r}, but the validate function returns {given}"
            )
        return rules.beats(score.metrics.get(rules.metric), task.to_beat)

    def load_best(self) -> None:
        if not (saved := self._read_best()):
            warnings.warn(
                f"no validation has given a finite {self._connection.config.validation.metric}, "
                "so there is no best to load, and the model holds the final center",
                stacklevel=3,
            )
            return
        self._replica.copy_in(HostWeights(self._replica.layout, saved))

    def _save_best(self, score: Score, weights: HostWeights) -> None:
        best.write(self._connection.run.best, score, weights)

    def _read_best(self) -> Mapping[str, Bytes]:
        return files.read(path) if (path := self._connection.main_run.best).exists() else {}

    def _syncs(self) -> int | None:
        """The number of exchanges by all workers, or None if the center also moves without one."""
        return int(self._connection.block.all_syncs)


def as_number(value: Any, name: str) -> float | None:
    """A Python, NumPy or device scalar as a float, or None if it is not finite."""
    try:
        number = float((value.item() if hasattr(value, "item") else value) + 0)
    except (TypeError, ValueError, RuntimeError):
        raise Error(f"{name} must be one number, not a {type(value).__name__}") from None
    return number if math.isfinite(number) else None


def _as_metrics(result: Any) -> Metrics:
    if not isinstance(result, Mapping):
        raise Error(
            f'the validate function must return a dict like {{"loss": 0.3}}, not {result!r:.80}'
        )
    return {str(k): as_number(v, f"the validation metric {k!r}") for k, v in result.items()}
