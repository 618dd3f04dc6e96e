"""The script's learning-rate schedulers, kept where they would be under DDP."""

import abc
import inspect
import math
import warnings
from typing import Any

from platoon_like.config.schema import NEVER
from platoon_like.errors import Error
from platoon_like.worker.connection import Connection
from platoon_like.worker.data.epochs import Epochs
from platoon_like.worker.results import results_from


class Schedule(abc.ABC):
    """One of the script's schedulers, which `worker.step()` advances."""

    def __init__(self, scheduler: Any) -> None:
        self.scheduler, self.name = scheduler, type(scheduler).__name__
        self._position = 0  # how many steps or results the scheduler has been given
        self._left_at = _count(scheduler)

    def catch_up(self) -> None:
        if _count(self.scheduler) != self._left_at:
            raise Error(
                f"worker.step() advances the {self.name} in scheduler=, and the script steps it "
                "too; remove that call or, if it is stepped once an epoch, move it to state="
            )
        self._advance()
        self._left_at = _count(self.scheduler)

    def can_load(self, state: dict[str, Any]) -> bool:
        """Whether a saved state fits this run. If not, the scheduler starts over and catches up."""
        return True

    def state_dict(self) -> dict[str, Any]:
        return {"position": self._position, "scheduler": self.scheduler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scheduler.load_state_dict(state["scheduler"])
        self._position, self._left_at = state["position"], _count(self.scheduler)

    @abc.abstractmethod
    def _advance(self) -> None: ...


class BySteps(Schedule):
    """Keeps a scheduler at the run's step, and never takes it past its own end."""

    def __init__(self, scheduler: Any, workers: int, epochs: Epochs) -> None:
        super().__init__(scheduler)
        self._workers, self._steps = workers, epochs.steps
        self._last = _last_step(scheduler) - self._left_at

    def can_load(self, state: dict[str, Any]) -> bool:
        """A state does not fit if the number of workers, and so an epoch's steps, has changed."""
        return state["workers"] in (None, self._workers)

    def state_dict(self) -> dict[str, Any]:
        workers = None if self._steps.are_the_budget else self._workers
        return super().state_dict() | {"workers": workers}

    def _advance(self) -> None:
        target = min(self._steps.current, self._steps.planned, self._last)
        if self._position == 0 < target:  # PyTorch warns if this optimizer has not stepped yet
            with warnings.catch_warnings(action="ignore"):
                self._step()
        while self._position < target:
            self._step()

    def _step(self) -> None:
        self.scheduler.step()
        self._position += 1


class ByScores(Schedule):
    """Steps a scheduler with `validation.metric` from each periodic validation."""

    def __init__(self, scheduler: Any, connection: Connection, epochs: Epochs) -> None:
        super().__init__(scheduler)
        self._connection, self._epochs = connection, epochs
        self._rules, self._first_step = connection.config.validation, connection.slot.steps + 1
        mode = getattr(scheduler, "mode", self._rules.goal)
        if mode != self._rules.goal:
            connection.misconfigured(
                f"the {self.name} has mode={mode!r}, and it gets validation.metric, which is "
                f"{self._rules.metric!r} with validation.goal = {self._rules.goal!r}"
            )
        self._fits = mode == self._rules.goal  # a lone script has no config to name a metric

    def _advance(self) -> None:
        if self._connection.slot.steps == self._first_step:
            self._warn_if_idle()
        for result in results_from(self._connection, self._position):
            self._position += 1
            if result.periodic and self._fits and self._rules.metric in result.score.metrics:
                value = result.score.metrics[self._rules.metric]
                self.scheduler.step(math.nan if value is None else value)

    def _warn_if_idle(self) -> None:
        if not (self._fits and (self._rules.every or self._epochs.used)):
            warnings.warn(
                f"the {self.name} gets no scores; under `platoon-like run`, set validation.every, "
                "and validation.metric and validation.goal unless it follows the loss",
                stacklevel=1,
            )


def schedule_for(
    given: Any, optimizers: list[Any], validates: bool, connection: Connection, epochs: Epochs
) -> Schedule:
    scheduler = getattr(given, "scheduler", given)  # within Accelerate's wrapper
    name = type(scheduler).__name__
    if not all(hasattr(scheduler, key) for key in ("step", "state_dict", "optimizer")):
        raise Error(f"scheduler= takes PyTorch's learning-rate schedulers, not a {name}")
    if not any(scheduler.optimizer.param_groups is other.param_groups for other in optimizers):
        raise Error(f"the {name} belongs to an optimizer that attach() was not given")
    if not (needs := _required_arguments_of_step(scheduler)):
        return BySteps(scheduler, connection.machines.size, epochs)
    if needs not in (["metrics"], ["metric"]):
        raise Error(
            f"the step() of a {name} needs {needs[0]!r}; step it in the script, with the number "
            "from worker.iterations() or worker.epochs(), and give it to state="
        )
    if not validates:
        raise Error(f"the {name} needs scores; pass attach(..., validate=function)")
    return ByScores(scheduler, connection, epochs)


def _required_arguments_of_step(scheduler: Any) -> list[str]:
    given = inspect.signature(scheduler.step).parameters.values()
    return [p.name for p in given if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]


def _count(scheduler: Any) -> int:
    """How often the scheduler has stepped. A ChainedScheduler leaves the counting to its parts."""
    if hasattr(scheduler, "last_epoch"):
        return int(scheduler.last_epoch)
    return max(map(_count, getattr(scheduler, "_schedulers", [])), default=0)


def _last_step(scheduler: Any) -> int:
    """The last step that the scheduler may take. A OneCycleLR, even a nested one, has an end."""
    if isinstance(total := getattr(scheduler, "total_steps", None), int):
        return total - 1
    ends = [_last_step(part) for part in getattr(scheduler, "_schedulers", [])]
    if milestones := getattr(scheduler, "_milestones", None):
        return int(milestones[-1]) + ends[-1]
    return min(ends, default=NEVER)
