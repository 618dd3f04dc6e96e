"""A worker that averages its gradients at every step."""

import contextlib
import time
import warnings
from collections.abc import Mapping
from typing import Any

from platoon_like.center.rules import RULES
from platoon_like.config.schema import NEVER
from platoon_like.errors import Error, UsageError
from platoon_like.ipc.block import Span
from platoon_like.ipc.messages import Proceed
from platoon_like.ipc.notes import LockstepNote
from platoon_like.worker.adapters.model import Gradients
from platoon_like.worker.data.cursor import Shares
from platoon_like.worker.phases.allreduce import Allreduce, divergence
from platoon_like.worker.phases.exchanger import Exchanger, Parts
from platoon_like.worker.phases.meter import Meter
from platoon_like.worker.phases.rounds import Rounds

ROUND_SECONDS = 1  # the center lags behind the weights for no longer than this,
ROUND_SHARE = 0.01  # unless rounds would then take more than this share of the time
POLL_SECONDS = 0.001
MOST_SKIPS = 100  # in a row; a GradScaler finds its scale in far fewer


class Lockstep(Rounds):
    """The workers take the same optimizer steps, so they hold the same weights."""

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._next: Exchanger = self  # the next phase, once a round has ended the warm-up
        self._allreduce = Allreduce(self._connection, self._replica)
        self._optimizers = self._replica.model.optimizers
        self._meter = Meter(parts)
        self._last_batch: int | None = None
        self._stepping = False  # some gradients have been averaged since the last step()
        self._latest: list[LockstepNote] | None = None  # the notes of this step's last averaging
        self._own: LockstepNote | None = None  # this worker's note among those
        self._skips, self._round_seconds = 0, 0.0
        self.pull()  # all workers must start from the same weights
        if self._optimizers:
            self._optimizers.before_each_step(self._before_optimizer)

    def proceed(self, proceed: Proceed) -> None:
        super().proceed(proceed)
        self._allreduce.regroup()
        self._meter.expect(proceed.settings)
        if self._optimizers:
            self._optimizers.own_steps = 0
        self._examples = self._block.examples  # the whole group keeps this count alike
        self._elsewhere = self._examples - self._block.lockstep_examples
        self._counted, self._round_due = 0, False
        self._lags_at = time.monotonic() + max(ROUND_SECONDS, self._round_seconds / ROUND_SHARE)

    def close(self) -> None:
        if self._optimizers:
            self._optimizers.before_each_step(None)

    def draw(self, epoch: int, shares: Shares) -> Span | None:
        return self._epochs.cursor.take_share(epoch, shares)

    def has_more(self, epoch: int, shares: Shares) -> bool:
        while self._epochs.cursor.is_open(epoch, shares) and self._others_are_drawing():
            self._connection.check()
            time.sleep(POLL_SECONDS)
        return super().has_more(epoch, shares)

    def await_batches(self, before: int) -> bool:
        """Wait for other workers' batches, but not in a step, which all must finish together."""
        return self._batch() is None and super().await_batches(before)

    def average_gradients(self, given: object, examples: int | None) -> None:
        batch = self._batch()
        self._average(
            self._replica.gradients(given), batch, batch if examples is None else examples
        )
        if self._optimizers:
            self._optimizers.averaged.update(range(len(self._optimizers)))

    def step(self, examples: int, metrics: Mapping[str, Any]) -> None:
        if not self._stepping:
            self._skip(examples)
        if self._next is not self:
            self._next.step(examples, metrics)
            return
        self._stepping, self._latest, self._last_batch = False, None, examples
        if self._optimizers:
            self._optimizers.averaged.clear()
        self._block.lockstep_examples = self._examples - self._elsewhere
        self._slot.commits_at = 0
        self._count_step(examples, metrics)
        self._meter.end_a_step()
        if self._round_due:
            self._exchange()

    def pull(self) -> None:
        self.flush()  # the center lags behind the weights
        super().pull()

    def _before_optimizer(self, index: int, overflowed: bool) -> bool:
        """Average that optimizer's gradients, and return whether it may step.

        If it may not step in one worker, then it may not in any.
        """
        model, optimizers = self._replica.model, self._optimizers
        assert optimizers
        if index not in optimizers.averaged:
            if stray := model.unoptimized:
                warnings.warn(
                    f"no attached optimizer trains {stray!r}; if another one does, give attach() "
                    "a list of them all",
                    stacklevel=1,
                )
            part, batch = index if len(optimizers) > 1 else None, self._batch()
            self._average(self._replica.gradients(None, part), batch, batch, part)
        optimizers.averaged.discard(index)
        notes, own = self._latest, self._own
        if self._next is not self or not (notes and own):
            return True
        if own.not_finite and model.optimizer_of(own.not_finite) == index and not overflowed:
            raise divergence(own.not_finite, self._slot.steps)
        # A schedule may stand at another place in each worker. Rates set since the notes stay.
        if optimizers.rates() == own.rates:
            optimizers.shared_rates = notes[0].rates
        return _usable(notes)

    def _skip(self, examples: int) -> None:
        """Tell the group that this worker's optimizer has not stepped, as after an overflow."""
        if not self._optimizers:
            raise UsageError(
                f"{self._connection.config.sync.rule} averages gradients, and step() has found "
                "none: give attach() the optimizer, or call worker.average_gradients() before "
                "each update"
            )
        self._average(None, examples, 0)

    def _average(
        self,
        gradients: Gradients | None,
        examples: int | None,
        weight: int | None,
        optimizer: int | None = None,
    ) -> None:
        while True:
            with self._meter.averaging():
                note = self._note(gradients, examples, 1 if weight is None else weight)
                note.optimizer = optimizer
                if notes := self._allreduce.average(gradients, note):
                    self._meter.after_the_mean(gradients, notes)
                    break
            with gradients.set_aside() if gradients else contextlib.nullcontext():
                self._exchange()  # the script may validate in this round
            if self._next is not self:
                if gradients and gradients.unused:
                    gradients.forget(gradients.unused)
                return
        self._stepping, self._latest, self._own = True, notes, note
        self._round_due |= self._meter.may_leave
        self._settings.use_eta(notes[0].eta)  # a `set` may reach machines at different steps
        self._counted += note.examples
        self._examples += sum(other.examples for other in notes)
        self._round_due |= self._examples >= min(other.round_at for other in notes)
        self._skips = 0 if _usable(notes) else self._skips + 1
        if self._skips >= MOST_SKIPS:
            raise Error(
                f"the last {MOST_SKIPS} steps were skipped, because in some worker a gradient was "
                "not finite or the optimizer did not step before step() was called"
            )

    def _note(self, gradients: Gradients | None, examples: int | None, weight: int) -> LockstepNote:
        """Build what this worker tells the group with its gradients.

        Its count of examples is a guess, since step() may yet give another. The next note corrects
        it.
        """
        expected = (self._last_batch or 0) if examples is None else examples
        return LockstepNote(
            weight=weight,
            examples=self._slot.unsynced_examples + expected - self._counted,
            batch=expected,
            round_at=0 if self._wants_a_round() else self._next_round(),
            rates=self._optimizers.rates() if self._optimizers else [],
            eta=self._settings.own_eta,
            skips=gradients is None,
            evidence=self._meter.evidence(),
            squares=self._meter.before_the_mean(gradients),
        )

    def _wants_a_round(self) -> bool:
        """Whether this worker asks for a round, which brings the center up to date.

        The timing of rounds shows in the weights' last bits, so a deterministic run has one at
        every step.
        """
        config = self._connection.config
        if self._last_batch is None or config.run.deterministic:
            return True
        return time.monotonic() > self._lags_at or self._epochs.progress >= config.sync.warmup_share

    def _next_round(self) -> int:
        validate_at = self._block.validate_at if self._validator.able else NEVER
        return int(min(self._block.round_at, validate_at))

    def _exchange(self) -> None:
        slot, before = self._slot, self._slot.sync_seconds
        slot.commits_at = 0  # the passes are counted anew
        self._block.lockstep_examples = self._examples - self._elsewhere
        uncounted = slot.unsynced_examples - self._counted
        proceed = self._round(RULES["allreduce"], uncounted, self._meter.pooled)
        self._meter.skip_a_step()
        self._round_seconds = slot.sync_seconds - before
        self._next = self._proceed(proceed)

    def _others_are_drawing(self) -> bool:
        """Whether other workers, which accumulate gradients, may yet draw for this step."""
        block, in_step = self._block, self._slot.taken > self._slot.trained
        whole = block.group_size == block.workers and not block.locks.cancelled
        return in_step and whole and not any(s.awaits_peers for s in block.slots[: block.workers])


def _usable(notes: list[LockstepNote]) -> bool:
    return any(n.weight for n in notes) and not any(n.skips or n.not_finite for n in notes)
