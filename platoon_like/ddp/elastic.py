"""`auto` and `easgd` after the switch: each rank steps its own optimizer on private weights.

Those stand in the model only within a forward pass, a backward pass and an optimizer's step.
At all other times the script has the center, which is equal in all ranks.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from statistics import fmean
from typing import Any

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.futures import Future
from torch.optim import Optimizer

from platoon_like.config.settings import settings_at
from platoon_like.ddp import saving, signals
from platoon_like.ddp.devices import LAG
from platoon_like.ddp.equal import Equal
from platoon_like.ddp.exchanges import Exchanges
from platoon_like.ddp.optimizers import Optimizers, equalize, raised_rate
from platoon_like.ddp.peers import Steps, wait
from platoon_like.ddp.rule import Rule, Run, Scope
from platoon_like.ddp.timer import Step
from platoon_like.ddp.wrapped import Wrapped
from platoon_like.ddp.writes import WRITES, Writes, checksums
from platoon_like.errors import Error

FIRST_REVIEW, LONGEST_REVIEW = 4, 32  # steps between two reviews, which double
LONGEST_NOTE = 8  # steps that a note may take to arrive, before a rank waits for it
NOT_FINITE = "a rank's step has made NaN or infinity"
UNEQUAL = "the script has written different weights in different ranks"
NEW_OPTIMIZER = "the script has begun to use another optimizer"
SKIPPED = (
    "the ranks have skipped different steps; a schedule that counts steps would now give them "
    "different rates, and so different weights"
)


class ElasticNote(msgspec.Struct, array_like=True):
    """What a rank brings to a review."""

    obstacle: str | None
    checksum: int  # of the center
    steps: list[Step]
    mean_seconds: float | None  # that an exchange has lately taken in the background
    examples: int
    change: dict[str, Any] | None


class Elastic(Rule):
    """Under `auto`, gradients are divided by √p, which gives them and Adam's state DDP's size.
    The learning rate is then multiplied by √p, the **rate factor**.
    """

    def __init__(
        self,
        run: Run,
        modules: list[Wrapped],
        parameters: list[nn.Parameter],
        optimizers: Optimizers,
        reason: str,
        scales_loss: bool,
        warm_up_again: Callable[[Run], Rule],
    ) -> None:
        self._run, self._status, peers = run, run.status, run.peers
        self._modules, self._parameters, self._optimizers = modules, parameters, optimizers
        self._scales_loss, self._warm_up_again = scales_loss, warm_up_again
        self._exchanges = Exchanges(parameters, peers, run.config.cluster.bits)
        self._rate_factor = math.sqrt(peers.size) if run.config.sync.rule == "auto" else 1.0
        self._writes = Writes([], peers.device.device)
        self._forwarded: set[Wrapped] = set()  # whose private forward pass awaits its backward pass
        self._stepped: set[Optimizer] = set()  # since the latest averaged backward pass
        self._was_averaged = True  # the latest backward pass
        self._are_gradients_scaled = False
        self._reviews = self._review()
        self._status.switched_at = self._status.steps
        self._apply_settings()
        self._status.announce(f"leaving DDP, because {reason}{self._raised()}", "switch")
        self._scale_gradients(True)
        optimizers.scale_momentum(1 / self._rate_factor)
        signals.wrap_handlers()
        saving.save_checkpoints_from_one_rank()

    def forward(self, wrapped: Wrapped, trains: bool) -> Scope:
        if not trains:
            self._forwarded.clear()
            return super().forward(wrapped, trains)
        signals.wrap_handlers()
        self._writes.check(before_forward=True)
        self._forwarded |= {wrapped} & {*self._modules}
        self._exchanges.follow_center()
        return self._exchanges.private.in_use()

    @contextlib.contextmanager
    def backward(self, accumulates: bool) -> Iterator[None]:
        """A backward pass has the weights of its forward pass, and adds to unscaled gradients."""
        awaits_a_step = self._are_gradients_scaled and not self._stepped
        self._was_averaged = False
        if accumulates:
            self._scale_gradients(False)
        with self._exchanges.private.in_use() if self._forwarded else contextlib.nullcontext():
            yield
        if awaits_a_step:
            self._scale_gradients(True)

    @contextlib.contextmanager
    def optimizer_step(self, optimizer: Optimizer) -> Iterator[None]:
        """A step on gradients that DDP would not have averaged is as under DDP: the rank's own."""
        is_due = self._optimizers.knows(optimizer) and optimizer not in self._stepped
        if not (self._optimizers.trains(optimizer) and (self._was_averaged or is_due)):
            yield
            return
        self._stepped.add(optimizer)
        self._scale_gradients(True)
        self._writes.check()
        watching = self._optimizers.watching_step(optimizer)
        with watching, self._exchanges.private.in_use(), raised_rate(optimizer, self._rate_factor):
            yield
        self._writes.mark(after_optimizer=True)

    def average(self, wrapped: Wrapped, bucket: dist.GradBucket) -> Future[Tensor]:
        """Gradients stay the rank's own. Only an overflow is shared, so that all skip that step."""
        if wrapped not in self._modules:
            return super().average(wrapped, bucket)
        self._forwarded.discard(wrapped)
        gradients, own = bucket.buffer(), Future[Tensor]()
        if not self._scales_loss:
            own.set_result(gradients)
            return own
        overflow = gradients.sum(dtype=torch.float32).mul_(0)[None]  # 0, or NaN
        work: Any = dist.all_reduce(overflow, group=wrapped.group, async_op=True)
        shared: Future[list[Tensor]] = work.get_future()
        return shared.then(lambda done: gradients.add_(done.value()[0]))

    def begin_averaging(self) -> None:
        self._exchanges.start_if_due()

    def await_mean(self) -> None:
        self._exchanges.end_step()

    def end_step(self) -> Rule:
        self._status.other_steps += 1
        self._status.exchanges = self._exchanges.count
        self._was_averaged, self._stepped = True, set()
        self._scale_gradients(True)
        try:
            next(self._reviews)
        except StopIteration as ended:
            self.stop()
            self._status.announce(f"going back to equal ranks, because {ended.value}", "return")
            if ended.value in (NEW_OPTIMIZER, WRITES):  # which may be over
                return self._warm_up_again(self._run)
            self._status.why_equal = f"{ended.value} at step {self._status.steps:,}"
            return Equal(self._run)
        self._writes.mark()
        return self

    def stop(self) -> None:
        """The center takes all that is still private. All ranks then get the mean of their
        gradients, and rank 0's weights and optimizer state.
        """
        peers, steps = self._run.peers, self._optimizers.recent
        self._reviews.close()
        self._scale_gradients(False)
        with signals.held_back():
            self._exchanges.close()
            for parameter in self._parameters:
                peers.take_rank_0s(parameter)
                gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                if not self._scales_loss:  # else its scaler must see the overflow
                    gradient.data.nan_to_num_(0, 0, 0)
                peers.sum(gradient.data.div_(peers.size))
            equalize(list(steps), peers)
        if len(set(peers.compare_now(sum(steps.values())))) > 1:
            self._status.announce(SKIPPED, "warning")

    def capture(self) -> None:
        raise Error(
            "a step that is captured in a CUDA graph after the switch would never be averaged; "
            "capture it in the first steps, or run with --rule equal"
        )

    def _scale_gradients(self, down: bool) -> None:
        """Have them divided by the rate factor, or at their full size."""
        changes = down != self._are_gradients_scaled and self._rate_factor != 1
        if changes and (given := [p.grad.data for p in self._parameters if p.grad is not None]):
            torch._foreach_mul_(given, self._rate_factor ** (-1 if down else 1))
        self._are_gradients_scaled = down

    def _review(self) -> Steps[str]:
        """Tune the exchanges now and then. It comes to a reason for going back to `equal`."""
        run, steps = self._run, FIRST_REVIEW
        while True:
            self._writes = Writes(self._parameters, run.peers.device.device)
            yield from wait(steps)
            notes = yield from self._compare_notes(steps)
            if obstacle := next((note.obstacle for note in notes if note.obstacle), None):
                return obstacle
            if any(note.checksum != notes[0].checksum for note in notes):
                return UNEQUAL
            run.adopt(note.change for note in notes)
            self._status.all_examples = sum(note.examples for note in notes)
            if means := [note.mean_seconds for note in notes if note.mean_seconds]:
                self._exchanges.tune([note.steps for note in notes], means)
            is_trying = self._exchanges.tuning.is_trying
            steps = FIRST_REVIEW if is_trying else min(2 * steps, LONGEST_REVIEW)
            self._apply_settings()

    def _compare_notes(self, steps: int) -> Steps[list[ElasticNote]]:
        run, status, device = self._run, self._status, self._run.peers.device
        checksum = checksums(self._parameters, device.device).sum()
        figures = checksum, self._exchanges.were_finite(), self._writes.found
        read = device.download(torch.stack([figure.long() for figure in figures]))
        spans, self._exchanges.spans = self._exchanges.spans, []
        yield from wait(LAG)
        center, is_finite, is_written = read().tolist()
        note = ElasticNote(
            obstacle=WRITES if is_written else self._obstacle() if is_finite else NOT_FINITE,
            checksum=center,
            steps=run.timer.latest(steps),
            mean_seconds=fmean(device.seconds(*span) for span in spans) if spans else None,
            examples=status.examples,
            change=status.changes.popleft() if status.changes else None,
        )
        return (
            yield from run.peers.compare(note, min(max(LAG, self._exchanges.lag), LONGEST_NOTE))
        )

    def _obstacle(self) -> str | None:
        is_known = all(map(self._optimizers.knows, self._optimizers.recent))
        return self._optimizers.obstacle() if is_known else NEW_OPTIMIZER

    def _apply_settings(self) -> None:
        run, status, exchanges = self._run, self._status, self._exchanges
        status.measured_tau = exchanges.tuning.tau
        now = settings_at(
            run.config.sync, status.all_examples, run.peers.size, status.rate, status.measured_tau
        )
        every = run.config.cluster.every if len(set(run.peers.machines)) > 1 else 1
        exchanges.configure(now.alpha or 0.0, max(now.tau, every))
        bits, steps = exchanges.tuning.bits, exchanges.steps_lacking
        lacking = {1: "the last step", math.inf: "all steps since"}.get(
            steps, f"about {steps} steps"
        )
        status.elastic_lines = [
            f"the ranks left DDP at step {status.switched_at:,}{self._raised()}; they exchanged "
            f"{bits} bit{'s' * (bits > 1)} a weight at tau={exchanges.tau}, "
            f"so the weights lack {lacking}"
        ]

    def _raised(self) -> str:
        factor = self._rate_factor
        return f", with the learning rate raised {factor:.2f} times" if factor != 1 else ""
