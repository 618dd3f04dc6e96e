"""What a worker tells the controller about its training."""

import math
import time
import warnings
from collections.abc import Mapping
from typing import Any

from platoon_like.errors import Error
from platoon_like.ipc import messages
from platoon_like.worker.adapters import frameworks
from platoon_like.worker.connection import Connection
from platoon_like.worker.data.epochs import Epochs
from platoon_like.worker.exchange.replica import Replica
from platoon_like.worker.settings import LiveSettings
from platoon_like.worker.validation import as_number

REPORT_SECONDS = 0.15


class Reporter:
    def __init__(
        self, connection: Connection, epochs: Epochs, settings: LiveSettings, replica: Replica
    ) -> None:
        self._connection, self._epochs = connection, epochs
        self._settings, self._replica = settings, replica
        self._reported, self._has_stepped = -math.inf, False
        self._first_step = connection.slot.steps
        self.metrics: Mapping[str, Any] = {}  # from the latest step; perhaps still on a device

    def note_step(self, examples: int) -> bool:
        """At this process's first step, describe the script to the controller, and return True."""
        if self._has_stepped:
            return False
        self._has_stepped = True
        self._replica.resurvey()  # a model changed since attach() is refused before it trains
        model, epochs, settings = self._replica.model, self._epochs, self._settings
        optimizers = model.optimizers
        script = messages.FirstStep(
            self._connection.rank,
            generators=frameworks.generator_digests(),
            counts_epochs=epochs.used,
            follows_eta=settings.rate is not None or settings.eta_was_read,
            uses_rate=optimizers.uses_rate() if optimizers else settings.eta_was_read,
            batch=examples,
            has_budget=epochs.has_budget,
            budget_in_steps=epochs.steps.are_the_budget,
            optimizer=optimizers.kind() if optimizers else None,
            queues=model.after_first_step(),
            rule=self._replica.rule_name,
        )
        self._connection.ask(script)
        return True

    def report_if_due(self) -> None:
        if time.monotonic() - self._reported > REPORT_SECONDS:
            self.report()

    def report(self) -> None:
        self._reported = time.monotonic()
        self._replica.measure()
        if optimizers := self._replica.model.optimizers:
            slot = self._connection.slot
            slot.steps_irregularly = not optimizers.are_regular(slot.steps - self._first_step)
        metrics = {}
        for name, value in self.metrics.items():
            try:
                metrics[name] = as_number(value, f"step()'s metric {name!r}")
            except Error as error:
                warnings.warn(f"{error}; it is not reported", stacklevel=1)
        self._connection.tell(
            messages.Report(self._connection.rank, metrics, self._epochs.progress)
        )
