"""The rule `equal`: ranks average their gradients as under DDP, in fewer bits where that pays."""

import msgspec
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from platoon_like.ddp import mean, timer
from platoon_like.ddp.choice import AS_DDP, Choice
from platoon_like.ddp.devices import LAG
from platoon_like.ddp.mean import Mean
from platoon_like.ddp.peers import Steps, wait
from platoon_like.ddp.rule import Rule, Run
from platoon_like.ddp.timer import Step
from platoon_like.ddp.wrapped import Wrapped

WAYS = (16, 8)
SETTLING_STEPS = 2  # in which DDP rebuilds its buckets, and a compiled model may compile again
NCCL_BYTES = 512 << 20  # allowed for the buffers that NCCL takes for new kinds of collectives
TOO_SOON = "too few steps have been measured"


class TimesNote(msgspec.Struct, array_like=True):
    steps: list[Step]
    free_bytes: float


class Equal(Rule):
    def __init__(self, run: Run) -> None:
        self._run, self._status, config = run, run.status, run.config
        self._ways = _ways(run)
        self._choice = Choice(0 if config.sync.fixed_bits else config.worth)
        self._bits = AS_DDP  # of the step under way
        self._mean: Mean | None = None
        self._course = self._choose()
        self._status.follow_ddp(TOO_SOON)

    def average(self, wrapped: Wrapped, bucket: dist.GradBucket) -> Future[Tensor]:
        gradients = bucket.buffer()
        if not self._mean or self._bits >= 8 * gradients.element_size():
            return wrapped.as_ddp(bucket)
        return self._mean.start(gradients, self._bits, [p.numel() for p in bucket.parameters()])

    def end_step(self) -> Rule:
        self._status.other_steps += self._bits != AS_DDP
        next(self._course)
        return self

    def stop(self) -> None:
        self._course.close()  # which refers to this rule, and would keep it from being freed

    def _choose(self) -> Steps[None]:
        run, choice = self._run, self._choice
        yield from wait(SETTLING_STEPS)
        while True:
            if not self._mean and set(choice.plan) != {AS_DDP}:
                yield from self._prepare()
            yield from self._send_in(choice.plan)
            yield from wait(LAG)
            own = TimesNote(run.timer.latest(len(choice.plan)), run.peers.device.free_bytes())
            notes = yield from run.peers.compare(own)
            if not self._mean:  # afterwards, what it takes is no longer free
                self._ways = _ways(run, min(note.free_bytes for note in notes))
            choice.take(timer.pooled([note.steps for note in notes]), self._ways)
            if choice.rest:
                if not self._mean and choice.bits != AS_DDP:
                    yield from self._prepare()
                if self._mean and choice.bits == AS_DDP:
                    run.peers.device.release_memory()
                self._report()
                self._bits = choice.bits
                yield from self._rest(choice.rest)

    def _rest(self, steps: int) -> Steps[None]:
        """Pass at least so many steps, in which the bits are not measured."""
        yield from wait(steps)

    def _prepare(self) -> Steps[None]:
        """Hook the modules, and use each way once, since that may set up connections."""
        peers = self._run.peers
        group = peers.own_group if peers.device.has_thread else peers.group
        self._mean = Mean(group, peers.machines, peers.device)
        self._run.hook_modules()
        self._status.announce("gradients may go in fewer bits from here; the ranks stay equal")
        yield from self._send_in([bits for bits in self._ways if bits in self._choice.plan])

    def _send_in(self, plan: list[int]) -> Steps[None]:
        for self._bits in plan:
            yield
        self._bits = self._choice.bits

    def _report(self) -> None:
        choice, sync = self._choice, self._run.config.sync
        why = choice.why_ddp()
        if not _ways(self._run):
            why = f"{why}, and {_why_no_ways(self._run)}"
        elif not self._ways:
            why = f"{why}, and a GPU has no room for sending fewer bits"
        trial = choice.trial if choice.speed_up() else None
        self._status.follow_ddp(why, choice.bits, choice.speed_up(), choice.advice(sync.rule))
        self._status.step_seconds = trial and (trial.ddp_seconds, trial.seconds)


def _ways(run: Run, free_bytes: float = float("inf")) -> list[int]:
    """The fewer bits that the config allows, and that every rank has room for."""
    if run.config.sync.rule == "allreduce":
        return []
    widest = max(wrapped.bits for wrapped in run.modules)
    elements = max(wrapped.bucket_elements for wrapped in run.modules)
    allowed = (
        bits for bits in WAYS if bits < widest and run.config.sync.fixed_bits in (None, bits)
    )
    return [bits for bits in allowed if mean.room_for(elements, bits) + NCCL_BYTES < free_bytes]


def _why_no_ways(run: Run) -> str:
    sync = run.config.sync
    return "the rule is allreduce" if sync.rule == "allreduce" else f"sync.bits is {sync.bits}"
