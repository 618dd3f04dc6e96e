"""One training loop, and each method's way to deal its batches and keep its workers together."""

import contextlib
import itertools
import os
import time
from collections.abc import Callable, Iterator

import numpy as np
import torch
import torch.distributed as dist
from learners import Indices, Learner
from link import bytes_carried
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import (
    PostLocalSGDState,
    post_localSGD_hook,
)
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.algorithms.model_averaging.utils import average_parameters
from torch.nn.parallel import DistributedDataParallel
from trials import (
    APART,
    BF16_DDP,
    BIG_BATCH,
    OURS,
    POST_LOCAL,
    POWER_SGD,
    Mark,
    Order,
    Score,
    Share,
)

import platoon_like
from platoon_like.config import recipe
from platoon_like.worker.adapters.torch import scaling

MARK_STEPS = 10


class Loop:
    """One process's part in a trial. Snapshots are only copied on the clock, and scored after."""

    def __init__(self, order: Order, learner: Learner, rank: int, device: str) -> None:
        self._order, self._trial, self._learner = order, order.trial, learner
        self._rank, self._device = rank, device
        self._pause = order.pause if self._trial.slow and rank == self._trial.workers - 1 else 0
        self._optimizers = learner.optimizers(self._trial.eta, self._trial.task)
        self._forward: Callable[[Indices], Tensor] = learner
        self._average: Callable[[], None] = lambda: None  # the gradients, before they are clipped
        self._snapshots: list[tuple[float, int, dict[str, Tensor]]] = []
        self._began = self._ended = time.monotonic()
        self._examples = self._steps = 0
        self._marks: list[Mark] = []

    def run(self) -> Share:
        if self._trial.method in OURS:
            # A divergence ends the run. Its summary tells that from any other failure.
            with contextlib.suppress(platoon_like.Error, SystemExit):
                self._as_worker()
        else:
            self._in_step()
        self._mark(self._ended)
        scores = [Score(at, n, self._learner.score(weights)) for at, n, weights in self._snapshots]
        return Share(self._began, self._ended, self._examples, scores, self._marks)

    def _as_worker(self) -> None:
        def validate(_: object) -> dict[str, float]:
            self._snapshot(worker.examples)
            return {"loss": 0.0}

        if self._order.run_dir:  # else a launcher has named it
            os.environ["PLATOON_LIKE_RUN"] = self._order.run_dir
        task = self._trial.task
        with platoon_like.Worker() as worker:
            batches = worker.batches(self._learner.size, task.batch_size)
            worker.attach(self._learner, self._optimizers, validate=validate)
            self._average = worker.average_gradients
            with self._clock():
                for _ in worker.epochs(task.epochs):
                    for indices in batches:
                        self._step(indices, worker.progress)
                        worker.step()
            worker.finish()

    def _in_step(self) -> None:
        """PyTorch's own ways, in which every process takes the same number of steps."""
        trial, learner, averager = self._trial, self._learner, None
        size = 1 if trial.method == BIG_BATCH else trial.workers
        if trial.method not in (BIG_BATCH, APART):
            self._forward = self._under_ddp()
        if trial.method == POST_LOCAL:
            averager = PeriodicModelAverager(trial.tau, trial.local_from)
        batches = list(itertools.islice(self._batches(), self._rank, trial.steps * size, size))
        examples_a_step, period = size * trial.batch_size, trial.task.score_every
        torch.manual_seed(trial.seed * size + self._rank)
        if size > 1:
            dist.barrier()
        with self._clock():
            for step, indices in enumerate(batches, 1):
                factor = (
                    self._rate_factor(step)
                    if trial.with_rate_factor and step > trial.local_from
                    else 1.0
                )
                self._step(indices, (step - 1) / len(batches), factor)
                if averager:
                    averager.average_parameters(learner.parameters())
                if period and step * examples_a_step % period == 0 and self._rank == 0:
                    self._snapshot(step * examples_a_step)
        if averager and averager.process_group:
            average_parameters(learner.parameters(), averager.process_group)
        if self._rank == 0:
            self._snapshot(len(batches) * examples_a_step)

    def _rate_factor(self, step: int) -> float:
        """Without the part that makes up for a center, which post-local SGD does not have."""
        workers, group = self._trial.workers, self._optimizers[0].param_groups[0]
        share = scaling.own_share(group, step - self._trial.local_from, step)
        return recipe.rate_factor(workers, share) / recipe.rate_factor(workers, 0)

    def _under_ddp(self) -> DistributedDataParallel:
        trial = self._trial
        ddp = DistributedDataParallel(
            self._learner, gradient_as_bucket_view=True, static_graph=True
        )
        if trial.method == BF16_DDP:
            ddp.register_comm_hook(None, _in_bfloat16)
        elif trial.method == POWER_SGD:
            compression = PowerSGDState(None, trial.rank, trial.local_from)
            ddp.register_comm_hook(compression, powerSGD_hook)
        elif trial.method == POST_LOCAL:
            state = PostLocalSGDState(None, None, trial.local_from, False)  # type: ignore[no-untyped-call]
            ddp.register_comm_hook(state, post_localSGD_hook)
        return ddp

    def _batches(self) -> Iterator[Indices]:
        """All the processes' batches, in the order that a run of ours deals them."""
        trial, count = self._trial, self._learner.size
        for epoch in range(trial.task.epochs):
            order = np.random.default_rng([trial.seed, epoch]).permutation(count)
            yield from np.split(order, range(trial.batch_size, count, trial.batch_size))

    def _step(self, indices: Indices, progress: float, factor: float = 1.0) -> None:
        if self._pause:
            self._now()
            time.sleep(self._pause)
        rate = self._trial.eta * self._learner.schedule(progress) * factor
        for optimizer in self._optimizers:
            optimizer.param_groups[0] |= {
                "lr": rate,
                "weight_decay": optimizer.defaults["weight_decay"] / factor,
            }
            optimizer.zero_grad()
        began = time.thread_time()
        loss = self._forward(indices)
        if self._trial.sleeps:
            time.sleep(self._trial.sleeps * (time.thread_time() - began))
        loss.backward()  # type: ignore[no-untyped-call]
        self._average()
        self._learner.clip()
        for optimizer in self._optimizers:
            optimizer.step()
        self._examples, self._steps = self._examples + len(indices), self._steps + 1
        if self._steps % MARK_STEPS == 0:
            self._mark(time.monotonic())

    def _mark(self, now: float) -> None:
        if self._trial.machines > 1:
            self._marks.append(Mark(self._steps, now, bytes_carried()))

    def _snapshot(self, examples: int) -> None:
        weights = {name: tensor.clone() for name, tensor in self._learner.state_dict().items()}
        self._snapshots.append((self._now(), examples, weights))

    @contextlib.contextmanager
    def _clock(self) -> Iterator[None]:
        self._began = self._now()
        try:
            yield
        finally:
            self._ended = self._now()

    def _now(self) -> float:
        """The time, once the device has caught up."""
        if self._device != "cpu":
            torch.cuda.synchronize()
        return time.monotonic()


def _in_bfloat16(group: dist.ProcessGroup, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Under its own name DDP refuses the hook for gloo, which can sum bfloat16 all the same."""
    return bf16_compress_hook(group, bucket)
