"""The results as Markdown tables. A figure is a median, with the least and the most after it."""

import math
import statistics
from collections.abc import Iterable, Sequence

from parity import Parity, final_loss
from race import Results
from trials import DDP, Outcome


def race_table(results: Results, slow: bool) -> str:
    rows = []
    for entrant in (entrant for entrant, slowed in results if slowed == slow):
        outcomes = results[entrant, slow]
        exchanging = [outcome.exchanging for outcome in outcomes if outcome.exchanging is not None]
        rows.append(
            [
                str(entrant),
                f"{outcomes[0].trial.eta:g}",
                spread((outcome.speed for outcome in outcomes), ",.0f"),
                spread((outcome.seconds_to_target for outcome in outcomes), ".2f"),
                spread((outcome.examples_to_target / 1000 for outcome in outcomes), ".1f"),
                spread(map(_final, outcomes), "#.4g"),
                spread(exchanging, ".1%") if exchanging else "",
            ]
        )
    figures = ["examples/s", "seconds to target", "thousand examples to target", "final score"]
    return table(["method", "η", *figures, "exchanging"], rows)


def learning_table(columns: Sequence[list[Outcome]]) -> str:
    rows = []
    for outcomes in zip(*columns, strict=True):
        trial = outcomes[0].trial
        setting = [trial.method, f"{trial.tau}", f"{trial.alpha or ''}", f"{trial.eta:g}"]
        rows.append(setting + [_figure(_final(outcome), ".2%") for outcome in outcomes])
    counts = [f"{column[0].trial.workers} workers" for column in columns]
    return table(["rule", "τ", "α", "η", *counts], rows)


def parity_table(results: dict[tuple[str, int], Parity]) -> str:
    rows = []
    for (name, workers), parity in results.items():
        losses = (f"{v:.3f}" if v else "" for v in (parity.theirs, parity.default, parity.ours))
        needs = "1 at most" if parity.stretch is None else _figure(parity.stretch, ".2f")
        rows.append([name, f"{workers}", f"{parity.eta:g}", *losses, needs])
    return table(["task", "workers", "η", "DDP", "easgd", "auto", "auto's examples"], rows)


def switch_table(results: dict[tuple[str, int], tuple[Parity, list[float]]]) -> str:
    rows = []
    for (name, workers), (parity, shares) in results.items():
        needs = "1 at most" if parity.stretch is None else _figure(parity.stretch, ".2f")
        losses = f"{parity.theirs:.3f}", f"{parity.ours:.3f}"
        rows.append([name, f"{workers}", f"{parity.eta:g}", *losses, needs, spread(shares, ".0%")])
    return table(["task", "workers", "η", "DDP", "auto", "auto's examples", "in lockstep"], rows)


def gpt_table(results: dict[tuple[str, bool], list[Outcome]], slow: bool) -> str:
    rows = []
    for method in (method for method, slowed in results if slowed == slow):
        outcomes = results[method, slow]
        pairs = zip(outcomes, results[DDP, slow], strict=True)
        rows.append(
            [
                method,
                f"{outcomes[0].trial.stretch:.2f}",
                f"{final_loss(outcomes):.3f}",
                spread((outcome.seconds for outcome in outcomes), ".1f"),
                spread((ours.seconds / theirs.seconds for ours, theirs in pairs), ".2f"),
            ]
        )
    return table(["method", "examples", "final loss", "seconds", "over DDP's"], rows)


def _final(outcome: Outcome) -> float:
    return outcome.final_badness * outcome.trial.task.sign


def spread(values: Iterable[float], form: str) -> str:
    ordered = sorted(values)
    picks = statistics.median(ordered), ordered[0], ordered[-1]
    return "{} ({} to {})".format(*(_figure(value, form) for value in picks))


def _figure(value: float, form: str) -> str:
    return format(value, form) if math.isfinite(value) else "miss"


def table(head: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [head, ["---"] * len(head), *rows])
