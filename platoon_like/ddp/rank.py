"""What a script does with DDP, as events for the rank's rule."""

import contextlib
import dataclasses
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import Optimizer

from platoon_like.config.schema import Config
from platoon_like.ddp import gloo, internals, peers, saving
from platoon_like.ddp.devices import Mark, device_of
from platoon_like.ddp.equal import Equal
from platoon_like.ddp.late.rule import Late
from platoon_like.ddp.peers import Peers
from platoon_like.ddp.reporter import Reporter
from platoon_like.ddp.rule import Rule, Run, Scope
from platoon_like.ddp.status import Status
from platoon_like.ddp.timer import StepTimer
from platoon_like.ddp.warmup import Warmup
from platoon_like.ddp.wrapped import OWN_HOOK, Wrapped
from platoon_like.errors import Error
from platoon_like.run.directory import RunDir
from platoon_like.worker.adapters.torch.optimizer import untraced


class Rank:
    """Only this changes the rank's rule. Each new DDP module starts that afresh."""

    def __init__(self, config: Config, directory: RunDir | None) -> None:
        self._config, self._directory, self.status = config, directory, Status(config)
        self._rule, self._device = Rule(), device_of(torch.device("cpu"))
        self._timer = StepTimer(self._device)
        self._wrapped = weakref.WeakKeyDictionary[DDP, Wrapped]()
        self._modules: list[Wrapped] = []  # freed ones too, since each rank frees at its own time
        self._new: list[Wrapped] = []  # modules that have been made since the latest step
        self._made = self._buckets = 0  # modules, and buckets that our hook has had
        self._count: Callable[[], int] | None = None  # of the script's process group's collectives
        self._peers: Peers | None = None
        self._world: Any = None  # the default process group, which a script may make anew
        self._reporter: Reporter | None = None
        self._thread = threading.get_ident()  # which trains
        self._wait: tuple[int, Mark] = (0, None)  # how much had been sent when it began, and when
        self._syncing: Wrapped | None = None  # of the latest forward pass, unless under no_sync
        self._is_stepping = False

    def wrap(self, ddp: DDP) -> None:
        """Follow a DDP module that all ranks have just made."""
        if (size := ddp.process_group.size()) != dist.get_world_size():
            return
        if self._world is not dist.group.WORLD:  # the earlier ranks can no longer be reached
            self._world, self._rule, self._peers, self._made = dist.group.WORLD, Rule(), None, 0
            self._wrapped.clear()
            self._modules, self._new = [], []
        status = self.status
        status.rank, status.ranks, status.device = dist.get_rank(), size, str(ddp.device)
        self._stop_rule()  # whose verdict stands, unless the new module trains too
        self._reporter = self._reporter or Reporter(status, self._directory)
        self._made, self._count = self._made + 1, None
        if ddp.device.type not in ("cpu", "cuda"):
            self.leave_to_ddp(f"the model is on {ddp.device.type}, and not on a CPU or on CUDA")
        elif missing := internals.missing(ddp):
            self.leave_to_ddp(missing)
        else:
            if ddp.device != self._device.device:
                self._device, self._peers = device_of(ddp.device), None
            self._count = internals.collective_counter(ddp.process_group, ddp.device)
            self._wrapped[ddp] = wrapped = Wrapped(ddp)
            self._new.append(wrapped)
            self._modules.append(wrapped)
            self._timer = StepTimer(self._device)
            peers.introduce(self._made, self._config)

    def leave_to_ddp(self, reason: str) -> None:
        """Be plain DDP, until the script makes a new module. All ranks call it together."""
        self._stop_rule()
        self._new.clear()
        self.status.follow_ddp(reason)
        self.status.why_equal = None

    def takes_hook(self, ddp: DDP, hook: Callable[[dist.GradBucket], Future[Tensor]]) -> bool:
        """Whether our hook will call the script's, since DDP takes no second one."""
        wrapped = self._wrapped.get(ddp)
        if wrapped and wrapped.is_hooked and wrapped.scripts_hook:
            return False  # so that DDP refuses it
        if wrapped and wrapped not in self._new:
            self.leave_to_ddp(OWN_HOOK)
        if wrapped and wrapped.is_hooked:
            wrapped.scripts_hook = hook
        return bool(wrapped and wrapped.is_hooked)

    def forward(self, ddp: DDP, inputs: object) -> Scope:
        wrapped = self._wrapped.get(ddp)
        if not (wrapped and torch.is_grad_enabled()) or internals.is_in_backward():
            return contextlib.nullcontext()
        self._thread, wrapped.was_training = threading.get_ident(), ddp.module.training
        self._syncing = wrapped if ddp.require_backward_grad_sync else None
        if self._device.is_capturing():
            self._rule.capture()
            self.leave_to_ddp("the script captures its steps in a CUDA graph")
        if trains := ddp.module.training or wrapped.trains_in_eval_mode:
            self.status.examples += next((len(t) for t in _tensors(inputs) if t.dim()), 1)
            self._timer.begin_forward()
        return self._rule.forward(wrapped, trains)

    @contextlib.contextmanager
    def backward(self, roots: Sequence[Any], accumulates: bool) -> Iterator[None]:
        """It ends a step if gradients were sent during it, since then all ranks have sent them."""
        if not self._count or self._device.is_capturing():
            yield
        elif internals.is_in_backward():  # as for a reentrant checkpoint
            with _at_the_start(roots, lambda: internals.after_backward(self._note_wait)):
                yield
        elif threading.get_ident() != self._thread:
            yield
        else:
            before, buckets, began = self._sent(), self._buckets, self._device.mark()
            self._wait = before, None
            begin = self._begin_backward if accumulates else lambda: None
            with self._rule.backward(accumulates), _at_the_start(roots, begin):
                yield
            has_averaged = self._buckets != buckets or (self._syncing and self._sent() != before)
            if accumulates and has_averaged:
                self._end_step(began)

    @contextlib.contextmanager
    def optimizer_step(self, optimizer: Optimizer) -> Iterator[None]:
        """One optimizer may call another's step, or that of its base class."""
        if self._is_stepping:
            yield
            return
        self._is_stepping = True
        try:
            with self._rule.optimizer_step(optimizer):
                yield
        finally:
            self._is_stepping = False

    def close(self) -> None:
        """Call it as the process exits. After an exception, the other ranks may never answer."""
        self._count, self._rule = None, Rule()
        if self._reporter:
            self._reporter.close()
        if not hasattr(sys, "last_value"):
            self._device.close()
        gloo.await_idle_threads()

    def _stop_rule(self) -> None:
        rule, self._rule = self._rule, Rule()
        rule.stop()

    def _sent(self) -> int:
        return self._buckets + (self._count() if self._count else 0)

    @untraced
    def _begin_backward(self) -> None:
        internals.after_backward(self._note_wait)
        if self.status.switched_at is not None and self._syncing and self._syncing.is_in_backward():
            self._rule.begin_averaging()

    @untraced
    def _note_wait(self) -> None:
        """DDP waits for its means in a callback of the backward pass. This is queued before it."""
        if (sent := self._sent()) != self._wait[0]:
            self._wait = sent, self._device.mark()

    def _average(self, wrapped: Wrapped, bucket: dist.GradBucket) -> Future[Tensor]:
        self._buckets += 1
        wrapped.trains_in_eval_mode = not wrapped.was_training
        return self._rule.average(wrapped, bucket)

    def _end_step(self, began: Mark) -> None:
        status, waiting = self.status, self._wait[1] or self._device.mark()
        with torch.no_grad():
            self._rule.await_mean()
            status.wait_seconds += self._timer.add(began, waiting, self._device.mark())
            status.steps, self._syncing = status.steps + 1, None
            self._rule = self._start_rule() if self._new else self._rule.end_step()
        if status.is_save_due and self._directory:
            saving.save(list(self._wrapped), self._directory, status)
            status.is_save_due = False

    def _start_rule(self) -> Rule:
        new, self._new, self.status.why_equal = self._new, [], None
        self.status.why_on_time = self.status.late_speed_up = None
        self.status.is_late = False
        self._device.synchronize()  # after which all ranks are known to have introduced themselves
        try:
            machines = peers.meet(self._made)
        except Error as error:
            self.status.follow_ddp(str(error))
            return Rule()
        obstacles = [wrapped.obstacle() for wrapped in new]
        if all(obstacles) or len(machines) == 1:
            self.status.follow_ddp(obstacles[0] or "one rank has nobody to wait for")
            return Rule()
        if not (self._peers and self._peers.group is new[-1].group):
            self._peers = Peers(new[-1].group, self._device, machines)
        modules = [wrapped for wrapped in self._modules if not wrapped.obstacle()]
        run = Run(
            self._config, self._peers, self._timer, self.status, modules, untraced(self._average)
        )
        if (sync := self._config.sync).kind.elastic:
            return Warmup(run)
        return Late(run) if sync.rule == "equal" and sync.late is not False else Equal(run)


@contextlib.contextmanager
def _at_the_start(roots: Sequence[Any], callback: Callable[[], None]) -> Iterator[None]:
    """Have the backward pass from `roots` call it, from within."""
    node = getattr(roots[0], "grad_fn", None) if roots else None
    handle = node and node.register_prehook(lambda _: callback())
    try:
        yield
    finally:
        if handle:
            handle.remove()


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for part in value:
            yield from _tensors(part)
    elif isinstance(value, Mapping):
        yield from _tensors(list(value.values()))
    elif dataclasses.is_dataclass(value):
        yield from _tensors([getattr(value, f.name, None) for f in dataclasses.fields(value)])
