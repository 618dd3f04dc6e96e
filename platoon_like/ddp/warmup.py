"""`auto` and `easgd` before the switch: the rule is `equal`, until the ranks may train apart."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.futures import Future
from torch.optim import Optimizer

from platoon_like.config import warmup
from platoon_like.ddp import exchange
from platoon_like.ddp.agreement import Meter
from platoon_like.ddp.devices import LAG
from platoon_like.ddp.elastic import Elastic
from platoon_like.ddp.equal import NCCL_BYTES, TOO_SOON, Equal
from platoon_like.ddp.optimizers import Optimizers
from platoon_like.ddp.peers import Steps, wait
from platoon_like.ddp.private import CUDA_GRAPHS
from platoon_like.ddp.readiness import WINDOW, Readiness, ReviewNote
from platoon_like.ddp.rule import Rule, Run, Scope
from platoon_like.ddp.wrapped import Wrapped
from platoon_like.ddp.writes import WRITES, Writes


class WarmupNote(ReviewNote):
    examples: int
    rate: float | None
    scales_loss: bool
    change: dict[str, Any] | None


class Warmup(Equal):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._optimizers = Optimizers(run.peers, needs_rate_factor=run.config.sync.rule == "auto")
        self._trained: dict[Wrapped, list[nn.Parameter]] = {}  # in the latest window
        self._meter: Meter | None = None
        self._writes = Writes([], run.peers.device.device)
        self._reviews = self._review()
        self._status.warming_up, self._status.why_equal = True, TOO_SOON
        run.hook_modules()

    def forward(self, wrapped: Wrapped, trains: bool) -> Scope:
        if trains:
            self._writes.check(before_forward=True)
        return super().forward(wrapped, trains)

    @contextlib.contextmanager
    def optimizer_step(self, optimizer: Optimizer) -> Iterator[None]:
        if not self._optimizers.trains(optimizer):
            yield
            return
        self._writes.check()
        with self._optimizers.watching_step(optimizer):
            yield
        self._writes.mark(after_optimizer=True)

    def average(self, wrapped: Wrapped, bucket: dist.GradBucket) -> Future[Tensor]:
        if wrapped not in self._trained:
            self._trained[wrapped] = wrapped.parameters()
            self._optimizers.follow(self._parameters())
        if self._meter:
            self._meter.see_own(bucket)
        return super().average(wrapped, bucket)

    def end_step(self) -> Rule:
        if self._meter:
            self._meter.see_means()
        try:
            next(self._reviews)
        except StopIteration as ready:
            self.stop()
            (reason, scales_loss), trained = ready.value, (list(self._trained), self._parameters())
            return Elastic(self._run, *trained, self._optimizers, reason, scales_loss, Warmup)
        self._writes.mark()
        return super().end_step()

    def stop(self) -> None:
        super().stop()
        self._reviews.close()
        self._status.warming_up, self._status.why_equal = False, None

    def _parameters(self) -> list[nn.Parameter]:
        return list({id(p): p for each in self._trained.values() for p in each}.values())

    def _review(self) -> Steps[tuple[str, bool]]:
        """It comes to why the ranks may part, and whether the script scales its loss."""
        run, status, sync = self._run, self._status, self._run.config.sync
        readiness, first_step = Readiness(run.peers.size, run.config.worth), status.steps
        yield  # after which the weights that DDP averages are known
        while True:
            notes = yield from self._measure(WINDOW if sync.measures_warmup else 2)
            run.adopt(note.change for note in notes)
            status.all_examples, status.rate = sum(n.examples for n in notes), notes[0].rate
            if sync.measures_warmup:
                is_ready, why = readiness.decide(notes)
            else:
                is_ready = status.all_examples >= sync.fixed_warmup
                why = "the warm-up is over" if is_ready else "the warm-up is not over"
            obstacle = next((note.obstacle for note in notes if note.obstacle), None)
            if is_ready and not obstacle:
                return why, any(note.scales_loss for note in notes)
            status.why_equal = obstacle or why
            if sync.measures_warmup or obstacle:
                yield from wait(WINDOW * (warmup.rarity(status.steps - first_step) - 1))

    def _measure(self, steps: int) -> Steps[list[WarmupNote]]:
        run, status, device = self._run, self._status, self._run.peers.device
        self._writes = Writes(self._parameters(), device.device)
        self._trained, self._optimizers.recent, meter = {}, {}, Meter()
        self._meter = meter if run.config.sync.measures_warmup else None
        yield from wait(steps)
        figures = torch.cat([meter.figures(device.device), self._writes.found[None]])
        read, self._meter = device.download(figures), None
        del meter
        yield from wait(LAG)
        agreement, persistence, is_written = read().tolist()
        note = WarmupNote(
            obstacle=WRITES if is_written else self._obstacle(),
            agreement=agreement,
            persistence=persistence,
            steps=run.timer.latest(steps),
            examples=status.examples,
            rate=self._optimizers.rate,
            scales_loss=status.scales_loss,
            change=status.changes.popleft() if status.changes else None,
        )
        return (yield from run.peers.compare(note))

    def _obstacle(self) -> str | None:
        if self._status.has_cuda_graphs:
            return CUDA_GRAPHS
        if obstacle := self._optimizers.obstacle():
            return obstacle
        if self._run.config.sync.rho is not None and not self._optimizers.rate:
            return "sync.rho needs an optimizer with a default learning rate"
        needed = exchange.room_for(self._parameters()) + NCCL_BYTES
        if needed > self._run.peers.device.free_bytes():
            return f"a GPU has no room for the {needed / 1e6:,.0f} MB that training apart takes"
        return None
