"""One training loop, and each method's way to deal its batches and keep its workers together."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator

import numpy as np
import torch
import torch.distributed as dist
from learners import Indices, Learner
from torch import Tensor
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.algorithms.model_averaging.utils import average_parameters
from torch.nn.parallel import DistributedDataParallel
from trials import BIG_DDP, DDP, OURS, PERIODIC, Order, Score, Share

import platoon_like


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
        self._examples = 0

    def run(self) -> Share:
        if self._trial.method in OURS:
            # A divergence ends the run. Its summary tells that from any other failure.
            with contextlib.suppress(platoon_like.Error, SystemExit):
                self._as_worker()
        else:
            self._in_step()
        scores = [Score(at, n, self._learner.score(weights)) for at, n, weights in self._snapshots]
        return Share(self._began, self._ended, self._examples, scores)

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
        size = trial.workers if dist.is_initialized() else 1
        if trial.method in (DDP, BIG_DDP):
            self._forward = DistributedDataParallel(
                learner, gradient_as_bucket_view=True, static_graph=True
            )
        elif trial.method == PERIODIC:
            averager = PeriodicModelAverager(trial.tau, warmup_steps=trial.tau - 1)
        batches = list(self._batches())[: trial.budget and trial.budget // trial.batch_size]
        batches = batches[self._rank : len(batches) - len(batches) % size : size]
        examples_a_step = size * trial.batch_size
        torch.manual_seed(trial.seed * size + self._rank)
        if size > 1:
            dist.barrier()
        with self._clock():
            for step, indices in enumerate(batches, 1):
                self._step(indices, (step - 1) / len(batches))
                if averager:
                    averager.average_parameters(learner.parameters())
                number, since = divmod(step * examples_a_step, trial.period)
                if (
                    number and since < examples_a_step and number % size == self._rank
                ):  # they agree, so they take turns
                    self._snapshot(step * examples_a_step)
        if averager and averager.process_group:
            average_parameters(learner.parameters(), averager.process_group)
        if self._rank == 0:
            self._snapshot(trial.budget or trial.task.epochs * learner.size)

    def _batches(self) -> Iterator[Indices]:
        """All the processes' batches, in the order that a run of ours deals them."""
        trial, count = self._trial, self._learner.size
        for epoch in range(trial.task.epochs):
            order = np.random.default_rng([trial.seed, epoch]).permutation(count)
            yield from np.split(order, range(trial.batch_size, count, trial.batch_size))

    def _step(self, indices: Indices, progress: float) -> None:
        if self._pause:
            self._now()
            time.sleep(self._pause * len(indices))
        for optimizer in self._optimizers:
            optimizer.param_groups[0]["lr"] = self._trial.eta * self._learner.schedule(progress)
            optimizer.zero_grad()
        self._forward(indices).backward()  # type: ignore[no-untyped-call]
        self._average()
        self._learner.clip()
        for optimizer in self._optimizers:
            optimizer.step()
        self._examples += len(indices)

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
