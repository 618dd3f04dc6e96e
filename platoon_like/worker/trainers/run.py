"""What huggingface.py and lightning.py have in common.

Every worker runs the trainer's loop. Only the lead, which is rank 0, evaluates, logs and saves, as
under DDP, and it does so with the center in its model.
"""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from filelock import FileLock

from platoon_like.config.schema import NEVER
from platoon_like.errors import UsageError
from platoon_like.ipc import messages
from platoon_like.run import weights as files
from platoon_like.worker import serialize
from platoon_like.worker.adapters import frameworks
from platoon_like.worker.adapters.torch.loader import from_data_loader
from platoon_like.worker.api import Worker
from platoon_like.worker.attachments import Attachments
from platoon_like.worker.checkpoint import named_objects
from platoon_like.worker.schedules import ByMetric, Schedule
from platoon_like.worker.trainers.feed import Feed
from platoon_like.worker.trainers.pause import Pause


class TrainerRun:
    feed: Feed

    def __init__(self, worker: Worker, progress: Callable[[], Mapping[str, Any]]) -> None:
        """`progress` gives what the lead must not forget, such as its best score so far."""
        self._worker, self._participant = worker, worker._participant
        self._connection, self._progress = self._participant.connection, progress
        self._last_step, self._preparations = NEVER, 0
        self.leads, self.size = worker.rank == 0, worker.size
        self.returning = self._connection.returning  # after a restart, or in a resumed run
        self.global_step = 0  # as the trainer is told it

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
        given = Attachments(
            frameworks.adapt(model, optimizers, (), []),
            schedules,
            named_objects(state, optimizers, schedules),
            [schedule.catch_up for schedule in schedules],
            evaluates=self._evaluates,
        )
        self._participant.attach(given)
        self._pause = Pause(self._participant, self._remember)
        self.global_step = min(self.feed.step, self._last_step - 1)
        self.advance()

    def average_gradients(self, weight: Any = None) -> None:
        """`weight` is this worker's in the mean, if that is not its number of examples."""
        if (exchanger := self._participant.exchanger) and exchanger.averages:
            counts = weight is not None and self._participant.sampler.untrained()
            self._worker.average_gradients(examples=int(weight) if counts else None)

    def step(self, intervals: Iterable[Sequence[int]], **metrics: Any) -> None:
        self._worker.step(**metrics)
        self.advance(intervals)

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

    def hold_center(self, to_score: bool = False) -> None:
        """Put the center in the model until the next batch, unless a step is under way."""
        if self._participant.exchanger and not self.feed.in_step:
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

    def finish(self) -> None:
        """Afterwards the model holds the final center. If the lead is lost, another takes over."""
        self.stop()
        self._pause.end()
        self.leads = self._participant.await_the_end()

    def exit_unless_lead(self) -> None:
        """What follows the training happens once. Nothing could make workers wait for each other
        there, as DDP's barriers do.
        """
        if not self.leads:
            sys.exit(0)

    @contextlib.contextmanager
    def preparing_data(self) -> Iterator[bool]:
        """A machine's workers enter one at a time. Yields whether no other has been through."""
        self._preparations += 1
        folder = self._connection.run.path / ".prepared"
        done = folder / f"{self._connection.attempt}-{self._preparations}"
        with FileLock(folder / "lock"):
            yield not done.exists()
            done.touch()

    def recall(self) -> dict[str, Any] | None:
        """The lead's latest `progress`."""
        if not (path := self._connection.lead.trainer).exists():
            return None
        return dict(serialize.unpack(files.read(path), self._connection.device))

    def _stop_training(self) -> None:
        self._participant.stop_training()
        self._pause.hold_final()

    def _remember(self) -> None:
        if self.leads:
            files.write(self._connection.run.trainer, serialize.pack(self._progress()), {})


def next_global_step(previous: int, step: int, intervals: Iterable[Sequence[int]]) -> int:
    """A trainer acts when its step is a multiple of an interval, and the run's may jump over one.
    So it stops there first. The groups of `intervals` come in order of importance.
    """
    for group in intervals:
        multiples = (step - step % interval for interval in group if interval > 0)
        if passed := [multiple for multiple in multiples if multiple > previous]:
            return min(passed)
    return max(step, previous)
