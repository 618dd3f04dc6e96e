"""The run, as a trainer takes part in it. This is what huggingface/ and lightning/ have in common.

Every worker runs the trainer's loop. Only the lead evaluates, logs and saves, as rank 0 does under
DDP, and it does so with the center in its model.
"""

import functools
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

from platoon_like.config.schema import NEVER
from platoon_like.errors import UsageError
from platoon_like.ipc import messages
from platoon_like.run import weights as files
from platoon_like.worker import serialize
from platoon_like.worker.adapters import frameworks
from platoon_like.worker.adapters.torch.gradients import unscaled
from platoon_like.worker.adapters.torch.loader import Loader, from_data_loader
from platoon_like.worker.api import Worker
from platoon_like.worker.attachments import Attachments, checked_local
from platoon_like.worker.checkpoint import named_objects
from platoon_like.worker.schedules import ByMetric, Schedule
from platoon_like.worker.trainers import same_data
from platoon_like.worker.trainers.collectives import Collectives
from platoon_like.worker.trainers.feed import Feed
from platoon_like.worker.trainers.pause import Pause


class Trainer(Protocol):
    def progress(self) -> Mapping[str, Any]:
        """What the lead must not forget, such as its best score so far."""

    def take_the_lead(self) -> None:
        """The worker that had it is gone for good."""

    def is_training(self) -> bool:
        """And not evaluating."""


class TrainerRun:
    feed: Feed

    def __init__(self, worker: Worker, trainer: Trainer, local: Sequence[str]) -> None:
        self._worker, self._participant, self._trainer = worker, worker._participant, trainer
        self._connection, self._local = self._participant.connection, checked_local(local)
        self._last_step = NEVER
        self.collectives = Collectives(trainer.is_training)
        self.leads, self.size = self._connection.leads, worker.size
        self.returning = self._connection.returning  # after a restart, or in a resumed run
        self.main_first = self._participant.main_first
        self.require_same = functools.partial(same_data.require_same, self._participant)
        self.global_step = 0  # as the trainer is told it

    @property
    def averages(self) -> bool:
        """Whether gradients now are."""
        return bool(self._participant.exchanger and self._participant.exchanger.averages)

    @property
    def always_averages(self) -> bool:
        return self.size == 1 or self._connection.config.sync.rule == "allreduce"

    def configure(self, metric: str, goal: str, seed: int, evaluates: bool) -> None:
        """Make the trainer's settings the run's, unless the user has set those."""
        connection, self._evaluates = self._connection, evaluates
        if self._participant.replica:
            raise UsageError("a run trains once, and this worker has been attached already")
        rules = connection.config.validation
        for key in ("every", "device"):
            if getattr(rules, key) is not None:
                raise UsageError(
                    f"validation.{key} has no use here, since the trainer says when to evaluate "
                    "and does it in worker 0; leave it out"
                )
        defaults = {"sync.rule": "auto", "validation.metric": metric, "validation.goal": goal}
        self._participant.configure(defaults)
        connection.set_seeds(offset=seed)
        self._worker.seed = connection.seed
        if connection.config.stops_on_scores and not evaluates:
            raise UsageError("the config stops on a score, but the trainer never evaluates")

    def make_feed(self, loader: Any, always_shuffle: bool = False) -> Feed:
        dealt = from_data_loader(loader, self._worker.loader, always_shuffle)
        if isinstance(dealt, Loader):  # a stream compares its first batch
            self.require_same("training data", dealt.dataset, loader)
        self.feed = Feed(self._participant, dealt, lambda: self._pause.end())
        return self.feed

    def plan(self, steps_per_epoch: int, epochs: int | None, steps: int | None) -> None:
        """The budget, in DDP's terms. `steps_per_epoch` is 0 if that is not known."""
        self._last_step = min(steps or NEVER, (epochs or 0) * steps_per_epoch or NEVER)
        self.feed.plan(steps_per_epoch, epochs, steps)

    def by_metric(self, scheduler: Any, metric: str, step: Callable[[float], Any]) -> Schedule:
        if not self._evaluates:
            name = type(scheduler).__name__
            raise UsageError(f"the {name} needs scores, but the trainer never evaluates")
        return ByMetric(scheduler, self._connection, metric, step)

    def attach(
        self, model: Any, optimizers: list[Any], schedules: list[Schedule], state: dict[str, Any]
    ) -> None:
        if self.leads and not self.returning:
            self._connection.run.trainer.unlink(missing_ok=True)
        self._model = frameworks.adapt(model, optimizers, (), self._local)
        if self._model.optimizers:
            self._model.optimizers.averages_early = True
        if self.size > 1:
            self.collectives.watch(model)
        given = Attachments(
            self._model,
            schedules,
            named_objects(state, optimizers, schedules),
            [schedule.catch_up for schedule in schedules],
            evaluates=self._evaluates,
        )
        self._participant.attach(given)
        self._pause = Pause(self._participant, self._remember)
        self.global_step = min(self.feed.step, self._last_step - 1)
        self.advance()

    def average_gradients(self, scaler: Any, weight: Any = None) -> None:
        """After a backward pass, as DDP does. `weight` is this worker's in the mean, if that is
        not its number of examples.
        """
        optimizers = self._model.optimizers
        if self.averages and optimizers and len(optimizers.averaged) < len(optimizers):
            counts = weight is not None and self._participant.sampler.untrained()
            with unscaled(self._model.user_model, scaler):
                self._worker.average_gradients(examples=int(weight) if counts else None)

    def step(self, intervals: Iterable[Sequence[int]], **metrics: Any) -> None:
        """Call `end_step` once the script's callbacks have seen it too."""
        with self._participant.parts.checkpointer.deferring():
            self._worker.step(**metrics)
        self.advance(intervals)

    def end_step(self) -> None:
        self._participant.parts.checkpointer.save_if_deferred()

    def advance(self, intervals: Iterable[Sequence[int]] = ()) -> None:
        """Draw the next batch. If there is none, wait for the others and take the final center."""
        self.feed.advance()
        if self.feed.over:
            self._stop_training()
            self.global_step = min(max(self.feed.step, self.global_step + 1), self._last_step)
        else:
            self._participant.follow()
            step = min(self.feed.step, self._last_step - 1)
            self.global_step = next_global_step(self.global_step, step, intervals)
        self._follow_the_lead(self._connection.leads)

    def hold_center(self, to_score: bool = False) -> None:
        """Put the center in the model until the next batch, unless a step is under way."""
        if self._participant.exchanger and not self.feed.in_step:
            self.end_step()
            self._pause.hold()
            if to_score and self.leads:
                self._pause.claim()

    def score(self, metrics: Mapping[str, Any]) -> None:
        if self._participant.replica:
            self._pause.score(metrics)

    def stop(self) -> None:
        """The trainer has ended its loop. If that is early, the others end theirs too."""
        if not self.feed.over:
            self._pause.end()
            self._connection.ask(messages.Stop(), Any)
            self.feed.close()
            self._stop_training()
            self._follow_the_lead(self._connection.leads)

    def finish(self) -> None:
        """Afterwards the model holds the final center."""
        self.stop()
        self._pause.end()
        self._follow_the_lead(chosen := self._participant.await_the_end())
        self.leads = chosen

    def exit_unless_lead(self) -> None:
        """What follows the training happens once. Nothing could make workers wait for each other
        there, as DDP's barriers do.
        """
        if not self.leads:
            sys.exit(0)

    def recall(self) -> dict[str, Any] | None:
        """The lead's latest `progress`."""
        if not (path := self._connection.main_run.trainer).exists():
            return None
        return dict(serialize.unpack(files.read(path), self._connection.device))

    def _stop_training(self) -> None:
        self.end_step()
        self.collectives.close()
        self._participant.stop_training()
        self._pause.hold_final()

    def _follow_the_lead(self, leads: bool) -> None:
        if leads and not self.leads:
            self.leads = True
            self._trainer.take_the_lead()

    def _remember(self) -> None:
        if self.leads:
            files.write(self._connection.run.trainer, serialize.pack(self._trainer.progress()), {})


def next_global_step(previous: int, step: int, intervals: Iterable[Sequence[int]]) -> int:
    """A trainer acts when its step is a multiple of an interval, and the run's may jump over one.
    So it stops there first. The groups of `intervals` come in order of importance.
    """
    for group in intervals:
        multiples = (step - step % interval for interval in group if interval > 0)
        if passed := [multiple for multiple in multiples if multiple > previous]:
            return min(passed)
    return max(step, previous)
