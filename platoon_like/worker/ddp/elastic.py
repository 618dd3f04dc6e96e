"""A rank after the switch: DDP is held, and the rank exchanges with the center."""

import msgspec
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import Optimizer

from platoon_like.config import warmup
from platoon_like.config.schema import NEVER
from platoon_like.errors import Error
from platoon_like.ipc import messages
from platoon_like.worker.adapters.torch.miniature import weights_of
from platoon_like.worker.ddp.collectives import Collectives
from platoon_like.worker.ddp.equalize import equalize
from platoon_like.worker.ddp.model import Wrapped
from platoon_like.worker.ddp.phase import Phase
from platoon_like.worker.ddp.tally import WINDOW, WINDOWS_BEFORE, Tally
from platoon_like.worker.ddp.weights import SharedWeights

TRIAL_STEPS = WINDOW * WINDOWS_BEFORE + 1  # as many as DDP was timed on
RETURN_STEPS = 2  # under DDP, so that no gradient is a rank's own when the weights are made equal
WAITING = (
    "the script's own collectives make the ranks wait for each other at every step, as DDP does; "
    "a loss that is gathered only for a log could be gathered more rarely"
)
SKIPPED = (
    "the ranks have skipped different steps, as a GradScaler does, so a schedule that counts "
    "steps may now differ between them"
)


class Note(msgspec.Struct):
    """What a rank brings to a review."""

    failure: str | None
    steps: int  # since the switch
    ddp_seconds: float  # for a step
    switched_seconds: float


class Elastic(Phase):
    follows_passes = True

    def __init__(
        self,
        tally: Tally,
        collectives: Collectives,
        weights: SharedWeights,
        optimizers: list[Optimizer],
        passes_a_step: int,
    ) -> None:
        self._tally, self._connection, self._collectives = tally, tally.connection, collectives
        self._weights, self._pace, self._model = weights, weights.pace, weights.model
        self._optimizers, self._passes_a_step = optimizers, passes_a_step
        self._review_at = TRIAL_STEPS * passes_a_step
        self._collectives_before, self._first_step = collectives.count, tally.steps
        self._returning: str | None = None  # why the run is going back to DDP
        weights.start()
        tally.time_switched()

    def holds(self, ddp: DDP) -> bool:
        return not self._returning and ddp in self._model.wrappers

    def shares(self, module: Module) -> bool:
        return self._model.is_in(module)

    def begin_forward(self) -> None:
        self._weights.begin_forward()

    def end_forward(self) -> None:
        self._weights.end_forward()

    def begin_backward(self, ddp: DDP, wrapped: Wrapped) -> None:
        self._weights.go_on()

    def end_pass(self, ddp: DDP) -> Phase:
        self._pace.count_pass()
        self._weights.go_on()
        if self._returning:
            is_due = self._pace.passes >= self._review_at
            return self.give_way(self._returning) if is_due else self
        if self._pace.passes >= min(self._review_at, self._pace.review_at):
            self._review()
        return self

    def begin_step(self, optimizer: Optimizer) -> None:
        if optimizer not in self._optimizers:
            if not self._model.averaged.intersection(map(id, weights_of(optimizer))):
                return
            self._optimizers.append(optimizer)
            self._weights.fail("the script has begun to use another optimizer")
        self._weights.go_on(stepping=True)

    def end_step(self, optimizer: Optimizer) -> None:
        if optimizer in self._optimizers:
            self._weights.end_step()

    def look(self) -> None:
        self._weights.look()

    def give_way(self, reason: str, collectives: Collectives | None = None) -> Phase:
        connection, own = self._connection, collectives or self._collectives
        if not self._weights.failure:
            self._weights.look()
        taken = self._tally.steps - self._first_step
        steps = own.gather(taken, int)  # after which all have seen the center
        self._weights.close()
        equalize(own, self._model.tensors(), self._optimizers)
        self._tally.keep_times()
        connection.announce(messages.Returned(connection.rank, self._tally.steps, reason))
        if len(set(steps)) > 1:
            connection.announce(messages.Remark(connection.rank, SKIPPED))
        return Phase()

    def capture(self) -> Phase:
        raise Error(
            "a step that is captured in a CUDA graph after the switch would never be averaged; "
            "capture it in the first steps, or run with --rule allreduce"
        )

    def close(self) -> None:
        self._weights.close()

    def _review(self) -> None:
        connection, slot = self._connection, self._connection.slot
        steps = self._tally.steps - self._first_step
        waits = self._collectives.count - self._collectives_before >= steps
        own = Note(self._weights.failure, steps, slot.ddp_step_seconds, slot.switched_step_seconds)
        notes = self._collectives.gather(own, Note)
        failure = next((note.failure for note in notes if note.failure), None)
        if waits and not failure:
            connection.announce(messages.Remark(connection.rank, WAITING))
        self._returning, self._review_at = failure or self._does_not_pay(notes), NEVER
        if self._returning:
            self._review_at = self._pace.passes + RETURN_STEPS * self._passes_a_step
            self._weights.settings.end_rate_factor()
            self._tally.keep_times()
        else:
            joins = self._weights.joins
            connection.announce(
                messages.Timed(connection.rank, bool(joins and joins.sends_one_bit))
            )

    def _does_not_pay(self, notes: list[Note]) -> str | None:
        """Ranks that have skipped different steps may have different rates, which DDP cannot."""
        config, before = self._connection.config, max(note.ddp_seconds for note in notes)
        alike = all(note.steps == notes[0].steps for note in notes)
        if not (config.sync.measures_warmup and before and alike):
            return None
        saved = max(1 - max(note.switched_seconds for note in notes) / before, 0)
        if warmup.pays(saved, config.worth):
            return None
        return f"a trial without DDP saved {saved:.0%} of a typical step"
