"""The rule `equal` where the mean may come late: when that is looked into, tried and taken."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import msgspec
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from platoon_like.config import warmup
from platoon_like.ddp import signals, timer
from platoon_like.ddp.agreement import Meter
from platoon_like.ddp.choice import LONGEST_REST, REST_AFTER_A_TRIAL, Waits
from platoon_like.ddp.devices import LAG
from platoon_like.ddp.equal import NCCL_BYTES, Equal
from platoon_like.ddp.late import choice, mean
from platoon_like.ddp.late.choice import TURN_STEPS, TURNS, LateChoice
from platoon_like.ddp.late.loop import PlainLoop
from platoon_like.ddp.late.stretch import Stretch
from platoon_like.ddp.peers import Steps, wait
from platoon_like.ddp.private import CUDA_GRAPHS
from platoon_like.ddp.readiness import WINDOW, Readiness, ReviewNote
from platoon_like.ddp.rule import Run, Scope
from platoon_like.ddp.timer import Step
from platoon_like.ddp.wrapped import Wrapped
from platoon_like.worker.adapters.torch.optimizer import untraced

FIRST_STRETCH = 1000  # steps, before all is measured again; each is twice the last
SEVERAL_MODULES = "the script trains several DDP modules"
INSIDE_FORWARD = "the script runs its backward pass inside its forward pass"
TURN_IS_OVER = "it is being measured again"


class StepsNote(msgspec.Struct, array_like=True):
    steps: list[Step]


class Interrupted(Exception):
    """A stretch has ended before it was meant to."""


class Late(Equal):
    """While the choice of bits rests, it reviews the loop and the gradients, and then is late.

    Which collectives follow depends only on notes and flags, which all ranks have.
    """

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._worth = 0.0 if run.config.sync.late is True else run.config.worth
        self._readiness = Readiness(run.peers.size, worth=0)
        self._first_step = self._next_review = run.status.steps
        self._pause, self._stretch_steps = 0, FIRST_STRETCH
        self._meter: Meter | None = None
        self._optimizer_hook: RemovableHandle | None = None
        self._has_had_room = False
        # From a review to the end of the stretch that follows it:
        self._module: Wrapped | None = None
        self._loop: PlainLoop | None = None
        self._stretch: Stretch | None = None
        self._freeing: weakref.finalize[..., Any] | None = None
        self._fault: str | None = None  # the first
        # Of the step under way:
        self._averaged: set[Wrapped] = set()
        self._has_forwarded = self._is_in_forward = self._is_in_backward = False

    @contextlib.contextmanager
    def forward(self, wrapped: Wrapped, trains: bool) -> Iterator[None]:
        scope: Scope = contextlib.nullcontext()
        if self._stretch:
            signals.wrap_handlers()
        if wrapped is self._module and (loop := self._loop):
            self._has_forwarded = trains
            if trains:
                scope = (
                    stretch.forward()
                    if (stretch := self._stretch)
                    else loop.forward_at_the_center()
                )
        self._is_in_forward = True
        try:
            with scope:
                yield
        finally:
            self._is_in_forward = False

    @contextlib.contextmanager
    def backward(self, accumulates: bool) -> Iterator[None]:
        loop, stretch = (self._loop, self._stretch) if self._has_forwarded else (None, None)
        if loop and accumulates:
            loop.before_backward()
        self._is_in_backward = True
        try:
            with stretch.backward() if stretch else contextlib.nullcontext():
                yield
        finally:
            self._is_in_backward = False

    def average(self, wrapped: Wrapped, bucket: dist.GradBucket) -> Future[Tensor]:
        if self._is_in_backward:  # else its step will not be ended, as in another thread
            self._averaged.add(wrapped)
            if self._stretch and wrapped is self._module:
                (own := Future[Tensor]()).set_result(bucket.buffer())
                return own
        if self._meter:
            self._meter.see_own(bucket)
        return super().average(wrapped, bucket)

    def await_mean(self) -> None:
        if self._meter:
            self._meter.see_means()
        if self._status.is_late and self._module not in self._averaged:
            self._fault = SEVERAL_MODULES
            self._drop_stretch()
        if not (loop := self._loop):
            return
        fault = loop.fault() if self._averaged == {self._module} else SEVERAL_MODULES
        self._fault = self._fault or (INSIDE_FORWARD if self._is_in_forward else fault)
        if stretch := self._stretch:
            self._status.late_steps += stretch.hand_over(self._fault)
            if stretch.is_over:
                self._fault = None if stretch.why_ending == TURN_IS_OVER else stretch.why_ending
                self._stretch, self._status.is_late = None, False
        loop.begin_step()

    def end_step(self) -> "Late":
        super().end_step()
        self._averaged, self._has_forwarded = set(), False
        return self

    def stop(self) -> None:
        super().stop()
        self._drop_stretch()
        self._stop_watching()
        if self._optimizer_hook:
            self._optimizer_hook.remove()

    def capture(self) -> None:
        """Nothing may be waited for during a capture, and the mean under way is not needed."""
        self._stretch = None

    def _rest(self, steps: int) -> Steps[None]:
        status, end = self._status, self._status.steps + steps
        if self._worth and not choice.could_pay(sum(self._choice.waits), self._worth):
            status.why_on_time = "the ranks wait too little now" if status.late_steps else None
            yield from wait(steps)
        while status.steps < end:
            if status.steps < self._next_review:
                yield
                continue
            status.why_on_time = yield from self._review()
            if status.why_on_time:
                rarity = warmup.rarity(status.steps - self._first_step)
                self._next_review = status.steps + WINDOW * (rarity - 1)
            else:
                status.why_on_time = yield from self._try_and_take()
            self._stop_watching()

    def _review(self) -> Steps[str | None]:
        """Watch some steps on time. It comes to why lateness would not be safe, if it would not."""
        run, device = self._run, self._run.peers.device
        if not self._averaged:
            run.hook_modules()
            yield
        self._watch(self._averaged)
        self._meter = Meter()
        yield from wait(WINDOW)
        read, self._meter = device.download(self._meter.figures(device.device)), None
        yield from wait(LAG)
        agreement, persistence = read().tolist()
        own = ReviewNote(self._obstacle(), agreement, persistence, run.timer.latest(WINDOW))
        notes = yield from run.peers.compare(own)
        is_noisy, why = self._readiness.decide(notes)
        return next((note.obstacle for note in notes if note.obstacle), None if is_noisy else why)

    def _try_and_take(self) -> Steps[str | None]:
        """Be late for a stretch, if that pays. It comes to why the mean is then on time."""
        status, began, self._has_had_room = self._status, self._status.steps, True
        status.announce("the mean may come one step late from here; the ranks stay equal")
        try:
            if why := (yield from self._try()) if self._worth else None:
                self._pause = max(self._pause, REST_AFTER_A_TRIAL // 2)
            else:
                yield from self._take()
            yield from self._send(late=False, steps=0)
        except Interrupted:
            why = self._fault
        was_short = status.steps - began < REST_AFTER_A_TRIAL
        self._pause = min(max(2 * self._pause, WINDOW), LONGEST_REST) if was_short else 0
        self._next_review = status.steps + self._pause
        return why

    def _try(self) -> Steps[str | None]:
        """It comes to why lateness has lost its trial, if it has."""
        late_choice, trial = LateChoice(self._worth), None
        self._status.why_on_time = "its trial is not over"
        while not trial:
            for late in TURNS:
                yield from self._send(late, TURN_STEPS)
            trial = late_choice.take((yield from self._compare_steps(len(TURNS) * TURN_STEPS)))
        why = late_choice.why_on_time(trial)
        self._status.late_speed_up = None if why else str(trial)
        return why

    def _take(self) -> Steps[None]:
        self._status.why_on_time = self._status.advice = None
        yield from self._send(late=True, steps=2 * WINDOW)
        waits = Waits.of(timer.pooled((yield from self._compare_steps(WINDOW))))
        self._status.advice = self._choice.advice("equal", waits)
        yield from self._send(late=True, steps=self._stretch_steps)
        self._stretch_steps = min(2 * self._stretch_steps, LONGEST_REST)

    def _compare_steps(self, count: int) -> Steps[list[list[Step]]]:
        """Each rank's latest steps. The stretch goes on meanwhile."""
        yield from wait(LAG)
        notes = yield from self._run.peers.compare(StepsNote(self._run.timer.latest(count)))
        if not self._status.is_late:
            raise Interrupted
        return [note.steps for note in notes]

    def _send(self, late: bool, steps: int) -> Steps[None]:
        status, end = self._status, self._status.steps + steps
        if late and not status.is_late:
            self._begin_stretch()
        elif self._stretch and not late:
            self._stretch.why_ending = self._stretch.why_ending or TURN_IS_OVER
        while status.steps < end or status.is_late != late:
            yield
            if late and not status.is_late:
                raise Interrupted

    def _begin_stretch(self) -> None:
        peers = self._run.peers
        self._status.is_late, _ = True, peers.own_group  # which all ranks must make together
        if loop := self._loop:
            self._stretch = Stretch(loop, peers, self._bits)

    def _drop_stretch(self) -> None:
        stretch, self._stretch, self._status.is_late = self._stretch, None, False
        if stretch:
            stretch.stop()

    def _watch(self, modules: set[Wrapped]) -> None:
        """What is kept for a module is freed with it, since the script may need that memory."""
        self._optimizer_hook = self._optimizer_hook or register_optimizer_step_post_hook(
            untraced(self._after_optimizer)
        )
        self._module = module = next(iter(modules)) if len(modules) == 1 else None
        if module and (ddp := module.ddp) is not None:
            self._loop = PlainLoop(
                module.parameters(), self._run.peers.device, module.frozen_parameters()
            )
            self._freeing = weakref.finalize(ddp, self._stop_watching)
            self._freeing.atexit = False

    def _stop_watching(self) -> None:
        self._module = self._loop = self._stretch = self._fault = None
        if self._freeing:
            self._freeing.detach()

    def _after_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        if loop := self._loop:
            loop.after_optimizer(optimizer)

    def _obstacle(self) -> str | None:
        """Once lateness has had its memory, PyTorch's allocator keeps that, and it is not free."""
        if self._status.has_cuda_graphs:
            return CUDA_GRAPHS
        if not (loop := self._loop) or self._fault:
            return self._fault or SEVERAL_MODULES
        needed = mean.room_for(loop.parameters, self._bits) + NCCL_BYTES
        if self._has_had_room or needed < self._run.peers.device.free_bytes():
            return None
        return f"a GPU has no room for the {needed / 1e6:,.0f} MB that lateness takes"
