"""A rank under DDP, while the run finds out whether to leave that."""

import contextlib
import functools
import importlib.util
import math
import statistics
import time
from collections import deque
from collections.abc import Iterator

import msgspec
import torch
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import Optimizer

from platoon_like.config import warmup
from platoon_like.config.warmup import AGREEMENT_STEPS, Evidence
from platoon_like.hardware import devices
from platoon_like.worker.adapters.torch.miniature import weights_of
from platoon_like.worker.ddp import switch
from platoon_like.worker.ddp.collectives import Collectives
from platoon_like.worker.ddp.connection import RankConnection
from platoon_like.worker.ddp.cost import WaitTimer, avoidable_wait
from platoon_like.worker.ddp.meter import Meter, Sample, agreement
from platoon_like.worker.ddp.model import Wrapped
from platoon_like.worker.ddp.phase import Phase
from platoon_like.worker.ddp.tally import WINDOW, WINDOWS_BEFORE, Tally
from platoon_like.worker.ddp.weights import OWN_WRITES, describe
from platoon_like.worker.ddp.writes import Writes

FIRST_REVIEW = 3  # passes
FEWEST_STEPS = 2  # by when each of several optimizers has had its turn
NO_PASS = "no backward pass has gone through a tensor that the DDP module returns"
NO_OPTIMIZER = "no PyTorch optimizer has stepped the weights that DDP averages"


class Note(msgspec.Struct):
    """What a rank brings to a review."""

    obstacle: str | None
    steps: int  # in this warm-up
    examples: int  # since its process began
    passes_a_step: int
    trained: list[int]  # how many elements each optimizer has
    samples: list[Sample]  # since the review before
    waited: float  # seconds, in the latest window
    step_seconds: float
    gradient_bytes: int | None  # None if a hook of the script's sends them, at a cost of its own


def first_obstacle(connection: RankConnection) -> str | None:
    """What keeps a run with DDP, whatever the script goes on to do."""
    if connection.config.sync.rule == "allreduce":
        return "the rule is allreduce"
    if connection.machines.size == 1:
        return "one rank has nobody to wait for"
    if connection.device != "cpu" and importlib.util.find_spec("cupy") is None:
        return f"the center {devices.needs_cupy()}"
    return None


class Warmup(Phase):
    """At a **review**, each rank gets the others' notes, and so all come to the same decision."""

    follows_passes = True

    def __init__(self, tally: Tally, collectives: Collectives) -> None:
        self._tally, self._connection, self._collectives = tally, tally.connection, collectives
        self._config = tally.connection.config
        self._modules: dict[DDP, Wrapped] = {}  # those that have had a pass
        self._meters: dict[DDP, Meter] = {}
        self._writes: list[Writes] = []
        self._optimizers: dict[Optimizer, list[DDP]] = {}  # and what they train
        self._first_step, self._passes, self._review_at = tally.steps, 0, FIRST_REVIEW
        self._measure_from = 0  # passes
        self._samples: list[Sample] = []
        self._agreements: list[float] = []
        self._waits = WaitTimer(collectives.device)
        self._waited = deque[list[float]](maxlen=WINDOWS_BEFORE)  # by each rank
        self._all_reduce_seconds = functools.cache(collectives.time_all_reduce)
        self._times_written = 0
        self._obstacle: str | None = None
        tally.time_ddp()
        self._connection.stay("too few steps have been measured", for_good=False)

    def begin_forward(self) -> None:
        with self._measuring():
            self._times_written += sum(writes.take().new_weights for writes in self._writes) > 0

    def end_forward(self) -> None:
        with self._measuring():
            self._mark()

    def begin_backward(self, ddp: DDP, wrapped: Wrapped) -> None:
        with self._measuring():
            if wrapped.syncs and ddp not in self._modules:
                self._add(ddp, wrapped)
            if wrapped.syncs and self._is_due and self._config.sync.measures_warmup:
                self._meters[ddp].begin_pass()

    def begin_wait(self) -> None:
        with self._measuring():
            if self._is_due:
                self._waits.begin()

    def end_wait(self) -> None:
        with self._measuring():
            self._waits.end()

    def end_pass(self, ddp: DDP) -> Phase:
        self._passes += 1
        with self._measuring():
            self._meters[ddp].end_pass()
        if self._passes < self._review_at:
            return self
        began, following = time.perf_counter(), self._review()
        if following is self:
            self._tally.leave_out(time.perf_counter() - began)
        return following

    def end_step(self, optimizer: Optimizer) -> None:
        with self._measuring():
            if optimizer not in self._optimizers:
                own = set(map(id, weights_of(optimizer)))
                if trained := [ddp for ddp, w in self._modules.items() if w.averaged & own]:
                    self._optimizers[optimizer] = trained
            meters = (self._meters[ddp] for ddp in self._optimizers.get(optimizer, ()))
            self._samples += filter(None, (meter.take() for meter in meters))
            self._mark()
        if not self._passes and self._tally.steps == self._first_step + AGREEMENT_STEPS:
            self._connection.stay(NO_PASS, for_good=False)

    def give_way(self, reason: str, collectives: Collectives | None = None) -> Phase:
        self._pause()
        self._connection.stay(reason, for_good=collectives is None)
        return Phase()

    def capture(self) -> Phase:
        return self.give_way("the script captures its steps in a CUDA graph")

    @property
    def _is_due(self) -> bool:
        return self._passes >= self._measure_from

    @contextlib.contextmanager
    def _measuring(self) -> Iterator[None]:
        """A fault of ours must not end the script, nor keep this rank from the next review."""
        began = time.perf_counter()
        try:
            yield
        except Exception as error:
            self._obstacle = self._obstacle or describe(error)
        self._tally.leave_out(time.perf_counter() - began)

    def _add(self, ddp: DDP, wrapped: Wrapped) -> None:
        named = ddp.module.named_parameters()
        parameters = {name: tensor for name, tensor in named if id(tensor) in wrapped.averaged}
        self._modules[ddp], self._meters[ddp] = (
            wrapped,
            Meter(list(parameters.values()), self._tally.leave_out),
        )
        self._writes.append(Writes(parameters))

    def _mark(self) -> None:
        for writes in self._writes:
            if self._is_due:
                writes.mark()
            else:
                writes.forget()

    def _pause(self) -> None:
        for meter in self._meters.values():
            meter.pause()

    def _review(self) -> Phase:
        notes = self._collectives.gather(self._note(), Note)
        if obstacle := _obstacle(notes):
            return self.give_way(obstacle)
        if not self._optimizers or notes[0].steps < FEWEST_STEPS:
            if self._passes > AGREEMENT_STEPS:
                self._connection.stay(NO_OPTIMIZER, for_good=False)
            self._review_at = self._measure_from = 2 * self._passes
            self._pause()
            return self
        try:
            ready, reason = self._decide(notes)
        except Exception as error:  # in every rank, since all have the same notes
            return self.give_way(describe(error))
        if ready:
            self._pause()
            plan = switch.Plan(self._modules, list(self._optimizers), notes[0].passes_a_step)
            return switch.attempt(self._tally, self._collectives, plan, reason)
        self._connection.stay(reason, for_good=False)
        window = WINDOW * notes[0].passes_a_step
        rarity = warmup.rarity(self._passes // notes[0].passes_a_step)
        self._review_at = self._passes + window * (1 if self._config.sync.fixed_warmup else rarity)
        self._measure_from = self._review_at - window
        if rarity > 1:
            self._pause()
        return self

    def _note(self) -> Note:
        tally, (samples, self._samples) = self._tally, (self._samples, [])
        steps = tally.steps - self._first_step
        obstacle = self._obstacle or (OWN_WRITES if self._times_written > 1 else None)
        trained = [sum(map(torch.numel, weights_of(each))) for each in self._optimizers]
        return Note(
            obstacle=obstacle,
            steps=steps,
            examples=tally.examples,
            passes_a_step=max(round(self._passes / (steps + 1)), 1),
            trained=trained,
            samples=samples,
            waited=self._waits.take(),
            step_seconds=self._connection.slot.ddp_step_seconds,
            gradient_bytes=self._gradient_bytes(),
        )

    def _gradient_bytes(self) -> int | None:
        if any(ddp._comm_hooks for ddp in self._modules):
            return None
        return sum(wrapped.gradient_bytes for wrapped in self._modules.values())

    def _decide(self, notes: list[Note]) -> tuple[bool, str]:
        """Whether to try leaving. What that pays is only known afterwards."""
        if not self._config.sync.measures_warmup:
            left = self._config.sync.fixed_warmup - sum(note.examples for note in notes)
            return left <= 0, "" if left <= 0 else "the warm-up is not over"
        each_step = zip(*(note.samples for note in notes), strict=False)
        self._agreements += filter(None, map(agreement, each_step))
        del self._agreements[:-AGREEMENT_STEPS]
        enough = len(self._agreements) == AGREEMENT_STEPS
        mean = statistics.fmean(self._agreements) if enough else None
        self._waited.append([note.waited for note in notes])
        is_safe, reason = warmup.decide(Evidence(len(notes), notes[0].steps, mean, None), worth=0)
        if is_safe and (futile := self._cannot_pay(notes)):
            return False, futile
        return is_safe, reason

    def _cannot_pay(self, notes: list[Note]) -> str | None:
        worth, size = self._config.worth, notes[0].gradient_bytes
        if size is None or not (step := max(note.step_seconds for note in notes)):
            return None
        cost = avoidable_wait(self._waited) / step
        if not warmup.pays(cost, worth):  # so a slow link never has to carry the timing
            cost += self._all_reduce_seconds(size) * notes[0].passes_a_step / step
        if warmup.pays(cost, worth):
            return None
        return f"DDP's all-reduce costs at most {math.ceil(100 * cost)}% of a step here"


def _obstacle(notes: list[Note]) -> str | None:
    if any(note.trained != notes[0].trained for note in notes):
        return switch.SHARDED
    return next((note.obstacle for note in notes if note.obstacle), None)
