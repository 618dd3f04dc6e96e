"""Runs side by side: their order, their table, and what makes them hard to compare."""

from collections.abc import Iterator, Sequence
from typing import Any

from platoon_like.cli.report.history import History
from platoon_like.config.resolve import as_tables
from platoon_like.config.schema import Config
from platoon_like.text import setting

SAME_BUDGET = 0.95  # workers finish the steps they are in, so equal budgets end a little apart

_FIXED_COLUMNS = {f"sync.{key}" for key in ("rule", "alpha", "beta", "tau", "eta", "rho")}


class Comparison:
    """Ranks runs by their best score, and times each to the score `target`.

    `target` defaults to the runs' own `stop.target`, or else the best score of the middle run.
    """

    def __init__(self, runs: Sequence[History], target: float | None = None) -> None:
        self.alike = len({(run.metric, run.config.validation.goal) for run in runs}) == 1
        self.runs = sorted(runs, key=_rank_key) if self.alike else list(runs)
        self._not_failed = [run for run in self.runs if run.summary.state != "failed"] or self.runs
        self.target = self._default_target() if target is None else target
        self.varied = _varied([run.config for run in runs])

    def rows(self) -> list[dict[str, Any]]:
        """One row for each run, the best first, with the settings in force at the run's end."""
        return [self._row(run) for run in self.runs]

    def warnings(self) -> Iterator[str]:
        budgets = {(s.examples, s.epochs, s.steps) for s in (run.config.stop for run in self.runs)}
        one_budget = len(budgets) == 1 and budgets != {(None, None, None)}
        runs = self._not_failed if one_budget else self.runs  # a failed run stops short of it
        least = min(runs, key=lambda run: run.summary.examples)
        most = max(runs, key=lambda run: run.summary.examples)
        if least.summary.examples < SAME_BUDGET * most.summary.examples:
            yield (
                f"the budgets differ: {least.name} saw {least.summary.examples:,} examples and "
                f"{most.name} {most.summary.examples:,}, so their best scores do not compare; "
                "read the curves at equal examples, or give every run the same stop.examples"
            )
        if not self.alike:
            yield "the runs differ in validation.metric or validation.goal, so they are not ranked"

    def _default_target(self) -> float | None:
        if not self.alike:
            return None
        targets = {run.config.stop.target for run in self.runs} - {None}
        if len(targets) == 1:
            return targets.pop()
        scored = [run for run in self._not_failed if run.score is not None]
        return scored[len(scored) // 2].score if len(scored) > 1 else None

    def _row(self, run: History) -> dict[str, Any]:
        summary, sync, keys = run.summary, run.summary.sync, flatten(run.config)
        reached = None if self.target is None else run.reached(self.target)
        return {
            "run": run.name,
            "state": summary.state,
            "rule": sync.rule,
            "alpha": sync.alpha,
            "beta": sync.beta,
            "tau": sync.tau,
            "workers": len(run.config.run.devices),
            "eta": sync.rate,
            "rho": sync.rho,
            **{key: keys.get(key) for key in self.varied},
            "examples": summary.examples,
            "seconds": summary.seconds,
            "metric": run.metric,
            "best": run.score,
            "target": self.target,
            "seconds_to_target": reached and reached.seconds,
            "examples_to_target": reached and reached.examples,
        }


def flatten(config: Config) -> dict[str, Any]:
    """The config's keys that are set, with names like "sync.tau"."""
    tables = as_tables(config)
    return {f"{name}.{key}": value for name in tables for key, value in tables[name].items()}


def _rank_key(run: History) -> tuple[bool, bool, float]:
    sign = 1 if run.config.validation.goal == "min" else -1
    return run.score is None, run.summary.state == "failed", sign * (run.score or 0)


def _varied(configs: Sequence[Config]) -> list[str]:
    """The keys that the runs differ in, unless the table's fixed columns show the difference."""
    flat = list(map(flatten, configs))
    varied = []
    for key in dict.fromkeys(key for keys in flat for key in keys):
        values = [keys.get(key) for keys in flat]
        scheduled = any(isinstance(value, list) for value in values)
        shown = key == "run.devices" or (key in _FIXED_COLUMNS and not scheduled)
        if not shown and len(set(map(setting, values))) > 1:
            varied.append(key)
    return varied
