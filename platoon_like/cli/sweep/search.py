"""A sweep's trials so far: how they rank, and which settings come next."""

import itertools
import math
from typing import Literal

import msgspec

from platoon_like.cli.sweep import space
from platoon_like.cli.sweep.plan import SweepPlan
from platoon_like.cli.sweep.space import Point, Space
from platoon_like.config import settings
from platoon_like.errors import UsageError

DEFAULT_TRIALS = 20


class Trial(msgspec.Struct, omit_defaults=True):
    """One run of a sweep, with its settings and its result.

    It is "begun" until it has a result, and "refused" if its values do not go together.
    """

    name: str
    point: Point
    state: Literal["begun", "finished", "failed", "refused"] = "begun"
    reason: str | None = None
    score: float | None = None  # its best validation
    examples: int | None = None
    seconds: float | None = None
    rate: float | None = None  # the learning rate that it turned out to have

    @property
    def eligible(self) -> bool:
        """Whether the trial used its whole budget and has a score, and so may be the best."""
        return self.state == "finished" and self.score is not None and self.reason != "stop"


class Search:
    def __init__(self, plan: SweepPlan, count: int | None) -> None:
        if plan.grid and count:
            raise UsageError("a grid tries every combination, so it takes no --trials")
        self.plan, self.base = plan, plan.config({})
        self.count = math.prod(map(len, plan.grid_values)) if plan.grid else count or DEFAULT_TRIALS
        self.trials: list[Trial] = []

    @property
    def space(self) -> Space:
        """The space to search. The default has η only once the first trial has shown the rate."""
        rate = self.trials[0].rate if self.trials else None
        return self.plan.space or space.default(self.base, rate)

    @property
    def ranked(self) -> list[Trial]:
        """The trials with a result, the best first. Failed ones come after all that finished."""
        ended = [trial for trial in self.trials if trial.state != "begun"]
        return sorted(ended, key=lambda trial: (not trial.eligible, self._cost(trial)))

    @property
    def best(self) -> Trial | None:
        return next((trial for trial in self.ranked if trial.eligible), None)

    def next_point(self) -> Point | None:
        if len(self.trials) >= self.count:
            return None
        if self.plan.grid:
            rest = itertools.islice(
                itertools.product(*self.plan.grid_values), len(self.trials), None
            )
            return dict(zip(self.space, next(rest), strict=True))
        if not self.trials and not self.plan.search:
            return {}
        from platoon_like.cli.sweep.sampler import propose  # a grid does without Optuna

        past = [(self.values(t), self._cost(t) if t.eligible else math.inf) for t in self.trials]
        return propose(self.space, past, self.base.run.seed)

    def values(self, trial: Trial) -> Point:
        """A trial's point or, for the trial of the config as it is, the config's β, τ and η."""
        if trial.point:
            return trial.point
        own = settings.settings_at(self.base.sync, 0, len(self.base.run.devices), trial.rate)
        values = {"sync.beta": own.beta, "sync.tau": own.tau, "sync.eta": trial.rate}
        return {key: values[key] for key in self.space}

    def _cost(self, trial: Trial) -> float:
        if trial.score is None:
            return math.inf
        return trial.score if self.base.validation.goal == "min" else -trial.score
