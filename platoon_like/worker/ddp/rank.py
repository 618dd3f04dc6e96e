"""What a script does with DDP and its optimizers, as events for the rank's phase."""

import contextlib
import dataclasses
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import Optimizer

from platoon_like.config import resolve
from platoon_like.config.machines import difference
from platoon_like.errors import Error
from platoon_like.worker.adapters.torch.optimizer import untraced
from platoon_like.worker.ddp import gloo
from platoon_like.worker.ddp.collectives import Collectives
from platoon_like.worker.ddp.connection import RankConnection
from platoon_like.worker.ddp.model import Wrapped
from platoon_like.worker.ddp.phase import Phase
from platoon_like.worker.ddp.tally import Tally
from platoon_like.worker.ddp.warmup import Warmup, first_obstacle
from platoon_like.worker.ddp.weights import HAND_IN

STEPS_WITHOUT_DDP = 10  # before the run says that there is none

_after_backward = torch.autograd.Variable._execution_engine.queue_callback


class Rank:
    """Only this changes the rank's phase."""

    def __init__(self) -> None:
        self._phase = Phase()
        self._wrapped = weakref.WeakKeyDictionary[DDP, Wrapped]()
        self._inherited: list[Phase] = []  # through forks
        self._tally: Tally | None = None
        self._steps_without_ddp = 0
        self._thread = threading.get_ident()  # which trains
        # While any of these is under way, the weights must stay as they are.
        self._in_call = self._in_backward = self._in_step = False

    def wrap(self, construct: Callable[..., None], ddp: DDP, /, *args: Any, **kwargs: Any) -> None:
        """A new DDP module begins a new warm-up."""
        with self.looking():
            construct(ddp, *args, **kwargs)
            if dist.get_world_size(ddp.process_group) != int(os.environ.get("WORLD_SIZE", 0)):
                return
            collectives = Collectives(ddp)
            self._phase = self._phase.give_way("the script wraps another model", collectives)
            self._wrapped[ddp] = Wrapped(ddp)
            problem = self._prepare(str(ddp.device), collectives)
            if self._tally and problem:
                self._tally.connection.stay(problem)
            elif self._tally:
                self._phase = Warmup(self._tally, collectives)

    def join(self, enter: Callable[[Join], None], join: Join) -> None:
        if join._enable:
            with self.looking():
                self._phase = self._phase.give_way("the script uses Join, for uneven inputs")
        enter(join)

    def forward(self, ddp: DDP, inputs: object) -> "Forward":
        under_way = Forward()
        if (wrapped := self._wrapped.get(ddp)) is None or self._in_call:
            return under_way
        self._thread, self._in_backward = threading.get_ident(), False
        if torch.is_grad_enabled() and (ddp.module.training or wrapped.trains_in_eval_mode):
            self._begin_training(ddp, inputs)
        elif not ddp.module.training and self.shows_center_in(ddp):
            with self._calling():
                self._phase.look()
        if torch.is_grad_enabled():
            wrapped.syncs = ddp.require_backward_grad_sync
            under_way.then = lambda output: self._await_backward(ddp, wrapped, output)
        if self._phase.holds(ddp):
            under_way.enter_context(ddp.no_sync())
        under_way.enter_context(self._calling())
        return under_way

    def sync_buffers(self, broadcast: Callable[[DDP], None], ddp: DDP) -> None:
        self._phase.begin_wait()
        broadcast(ddp)
        self._phase.end_wait()

    def begin_step(self, optimizer: Optimizer) -> None:
        if not self._in_call:
            self._in_step, self._in_backward = True, False
            with self._calling():
                self._phase.begin_step(optimizer)

    def end_step(self, optimizer: Optimizer) -> None:
        if self._in_call:  # one of the small copies on which we try an optimizer
            return
        self._in_step = False
        if not self._wrapped and not self._tally:
            self._count_a_step_without_ddp()
        if self._tally:
            self._tally.count_step(optimizer)
        with self._calling():
            self._phase.end_step(optimizer)

    def shows_center_in(self, module: torch.nn.Module) -> bool:
        if not self._phase.shares(module):
            return False
        is_own_thread = self._thread == threading.get_ident()
        if not (is_own_thread or self._in_call or threading.current_thread().name == HAND_IN):
            warnings.warn(
                "another thread sees this rank's own weights, not the center", stacklevel=1
            )
        return is_own_thread and not (self._in_call or self._in_backward or self._in_step)

    @contextlib.contextmanager
    def looking(self) -> Iterator[None]:
        with self._calling():
            self._phase.look()
            yield

    def close(self) -> None:
        with self._calling():
            self._phase.close()
        if self._tally:
            self._tally.connection.close()
        gloo.await_idle_threads()
        # The phase may hold the last reference to DDP. If DDP's reducer then freed the group, it
        # would keep the GIL while it waits for a collective under way, which needs the GIL to end.
        groups = [ddp.process_group for ddp in self._wrapped]
        self._stop_following()
        groups.clear()

    def disown(self) -> None:
        """As a forked child must. To free the group there, without its threads, would crash."""
        self._inherited.append(self._phase)
        self._stop_following()

    def _stop_following(self) -> None:
        self._phase, self._tally = Phase(), None
        self._wrapped.clear()
        self._steps_without_ddp = STEPS_WITHOUT_DDP

    def _prepare(self, device: str, collectives: Collectives) -> str | None:
        """For a warm-up. Returns what keeps the run with DDP, which is the same in all ranks."""
        machines, config = collectives.machines(), ""
        problem = self._connect(device, collectives.rank - machines.rank(0))
        if self._tally:
            self._tally.connection.locate(machines)
            problem = first_obstacle(self._tally.connection)
            config = resolve.dump(self._tally.connection.config)
        if (problem := collectives.first(problem)) or not machines.several:
            return problem
        configs = collectives.gather(config, str)
        return difference([configs[machines.rank(0, j)] for j in range(len(machines.workers))])

    def _connect(self, device: str, rank: int) -> str | None:
        """Returns why it could not."""
        try:
            self._tally = self._tally or Tally(RankConnection(device, rank))
        except Error as error:
            return f"a rank cannot reach the controller ({error})"
        return None

    def _count_a_step_without_ddp(self) -> None:
        self._steps_without_ddp += 1
        if self._steps_without_ddp == STEPS_WITHOUT_DDP:
            rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            self._connect("cpu", rank % size)  # --virtual-local-rank makes every LOCAL_RANK 0
            if self._tally:
                self._tally.connection.stay(None)

    def _begin_training(self, ddp: DDP, inputs: object) -> None:
        with self._calling():
            if ddp.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                self._phase = self._phase.capture()
            self._phase.begin_forward()
        if self._tally:
            batch = next((tensor for tensor in _tensors(inputs) if tensor.dim()), None)
            self._tally.count_examples(1 if batch is None else len(batch))

    def _await_backward(self, ddp: DDP, wrapped: Wrapped, output: object) -> None:
        if self._phase.follows_passes:
            with self._calling():
                self._phase.end_forward()
            wrapped.awaited = True
            for tensor in _tensors(output):
                if tensor.grad_fn:
                    tensor.grad_fn.register_prehook(lambda _: self._begin_backward(ddp, wrapped))

    @untraced
    def _begin_backward(self, ddp: DDP, wrapped: Wrapped) -> None:
        if not wrapped.awaited or self._in_call or not wrapped.is_being_trained(ddp):
            return
        wrapped.awaited, wrapped.trains_in_eval_mode = False, not ddp.module.training
        self._in_backward = True
        with self._calling():
            self._phase.begin_backward(ddp, wrapped)
        _after_backward(lambda: self._await_the_means(ddp, wrapped.syncs))

    @untraced
    def _await_the_means(self, ddp: DDP, syncs: bool) -> None:
        """DDP's own callback, which waits for them and copies them, comes between our two."""
        self._phase.begin_wait()
        _after_backward(lambda: self._end_backward(ddp, syncs))

    @untraced
    def _end_backward(self, ddp: DDP, syncs: bool) -> None:
        self._in_backward = False
        self._phase.end_wait()
        if syncs:
            with self._calling():
                self._phase = self._phase.end_pass(ddp)

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        before, self._in_call = self._in_call, True
        try:
            yield
        finally:
            self._in_call = before


class Forward(contextlib.ExitStack):
    """What lasts for one forward pass, and what is then done with its `output`."""

    output: object = None
    then: Callable[[object], None] | None = None

    @untraced
    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        if self.then:
            self.then(self.output)


def _tensors(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for part in value:
            yield from _tensors(part)
    elif isinstance(value, Mapping):
        yield from _tensors(list(value.values()))
    elif dataclasses.is_dataclass(value):
        yield from _tensors([getattr(value, f.name, None) for f in dataclasses.fields(value)])
