"""The next point of a search, by Optuna's sampler, from nothing but the trials so far."""

import warnings
from collections.abc import Sequence

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from platoon_like.cli.sweep.space import Choices, Point, Range, Space

RANDOM_TRIALS = 5  # the first trials are random, until the sampler has enough to go by
ATTEMPTS = 30  # how often to draw in search of a point that has not been tried


def propose(space: Space, past: Sequence[tuple[Point, float]], seed: int) -> Point | None:
    """Choose the next point to try, or None if no untried one is found.

    `past` has each earlier point with its cost, which is infinite if its trial failed.
    """
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    distributions = {key: _distribution(axis) for key, axis in space.items()}
    study = optuna.create_study()
    for point, cost in past:
        if (params := _params(space, point)) is not None:
            trial = optuna.create_trial(params=params, distributions=distributions, value=cost)
            study.add_trial(trial)
    tried = [point for point, _ in past]
    for attempt in range(ATTEMPTS):
        study.sampler = _sampler((seed + len(past) * ATTEMPTS + attempt) % 2**32, attempt > 0)
        params = study.ask(distributions).params
        if (point := {key: _value(axis, params[key]) for key, axis in space.items()}) not in tried:
            return point
    return None


def _sampler(seed: int, at_random: bool) -> optuna.samplers.BaseSampler:
    if at_random:  # the likeliest point has been tried
        return optuna.samplers.RandomSampler(seed)
    with warnings.catch_warnings(action="ignore"):  # Optuna 4 calls `multivariate` experimental
        return optuna.samplers.TPESampler(
            n_startup_trials=RANDOM_TRIALS, multivariate=True, seed=seed
        )


def _distribution(axis: Choices | Range) -> BaseDistribution:
    if isinstance(axis, Choices):  # by index, as a choice may be a list
        return CategoricalDistribution(range(len(axis.values)))
    if axis.whole:
        return IntDistribution(int(axis.low), int(axis.high), log=axis.log)
    return FloatDistribution(axis.low, axis.high, log=axis.log)


def _value(axis: Choices | Range, param: float) -> object:
    if isinstance(axis, Choices):
        return axis.values[int(param)]
    if axis.whole:
        return param
    short = float(f"{param:.3g}")  # for a config that people read
    return short if axis.low <= short <= axis.high else param


def _params(space: Space, point: Point) -> Point | None:
    """A point as Optuna's parameters, or None if it is outside the space, as the first may be."""
    params = {}
    for key, axis in space.items():
        value = point.get(key)
        if isinstance(axis, Choices) and value in axis.values:
            params[key] = axis.values.index(value)
        elif isinstance(axis, Range) and value is not None and axis.low <= value <= axis.high:
            params[key] = value
        else:
            return None
    return params
