"""A worker that exchanges whenever it is ready, and waits for nobody."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from typing import Any

from platoon_like.center import native
from platoon_like.config.schema import NEVER
from platoon_like.config.settings import is_stale
from platoon_like.ipc.messages import AwaitLockstep, HandOver, Proceed
from platoon_like.worker.phases.exchanger import Exchanger, Parts
from platoon_like.worker.phases.recent import RecentGradients


class Asynchronous(Exchanger):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._op = self._connection.rule.op
        self._counter = self._block.address_of("asynchronous_examples")
        self._alarm = 0  # the count of examples at which a step must call _attend
        self._epochs.stopped = None
        self._settings.decide_alone()

    def step(self, examples: int, metrics: Mapping[str, Any]) -> None:
        """Count a step, and exchange if that is due. This hot path sends no message."""
        slot = self._slot
        slot.steps += 1
        slot.unsynced_examples += examples
        self._unsynced += 1
        if metrics:
            self._reporter.metrics = metrics
        count = native.add(self._counter, examples)
        if count >= self._alarm or self._block.changes != self._changes_seen:
            self._attend(examples, count)
        elif self._unsynced >= self._settings.tau:
            self._exchange()

    @contextlib.contextmanager
    def pausing(self) -> Iterator[None]:
        """Surround a validation, during which the other workers keep moving the center."""
        # A signal may end the run during a long pause, and then what is unsent is lost.
        if self._connection.config.sync.kind.anchored:
            self.flush()
        syncs = self._block.all_syncs
        yield
        self._pull_if_stale(syncs)

    def _attend(self, examples: int, count: int) -> None:
        """Do the rare work of a step, when the control block has changed or something is due."""
        self._changes_seen = self._block.changes  # first, so that no later change is missed
        self._connection.check()
        self._replica.land()
        self._settings.refresh()
        validate_at = self._block.validate_at if self._validator.able else NEVER
        elsewhere = self._block.examples_elsewhere
        self._alarm = min(self._settings.changes_at, validate_at) - elsewhere
        if self._reporter.note_step(examples):
            self._pull_if_stale(self._syncs_seen)
        # What goes into a checkpoint is exchanged first, which also keeps a NaN out of it.
        saving = self._checkpointer.asked
        if saving or self._unsynced >= self._settings.tau:
            self._exchange()
        if saving:
            self._checkpointer.save()
        self._checkpointer.check_if_due()
        self._reporter.report_if_due()
        if self._block.recalled:
            self._return_to_lockstep()
        elif count + elsewhere >= validate_at:
            self._offer_to_validate()

    def _return_to_lockstep(self) -> None:
        """Send the last steps to the center, and wait until all workers have."""
        self.flush()
        if optimizers := self._replica.model.optimizers:
            optimizers.forget_own_steps()
        self._checkpointer.recent_gradients = RecentGradients()  # those of the warm-up are stale
        request, answers = AwaitLockstep(self._connection.rank), Proceed | HandOver | None
        while not isinstance(answer := self._wait(request, answers), Proceed):
            if answer:
                self._checkpointer.hand_over()
            else:
                self._checkpointer.save()
        self._proceed(answer)

    def _exchange(self) -> None:
        replica = self._replica
        self._own_moves.before_exchange()
        diverged = replica.start_exchange(self._op, self._settings.alpha)
        self._count_exchange()
        if diverged:
            raise diverged
        self._own_moves.after_exchange()
        if replica.in_flight:  # the next step waits for its end
            self._alarm = 0

    def _offer_to_validate(self) -> None:
        start, task = time.perf_counter(), self._validator.offer()
        self._slot.validation_seconds += time.perf_counter() - start
        if task:
            with self.pausing():
                self._validator.score(task, timed=True)

    def _pull_if_stale(self, syncs_before: int) -> None:
        if is_stale(self._block.all_syncs - syncs_before, self._block.training):
            self.pull()
