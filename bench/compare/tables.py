"""Results as Markdown."""

import statistics
from collections.abc import Iterable


def spread(values: Iterable[float], form: str) -> str:
    """The median, with the least and the most after it."""
    ordered = sorted(values)
    return f"{statistics.median(ordered):{form}} ({ordered[0]:{form}} to {ordered[-1]:{form}})"


def table(head: list[str], rows: Iterable[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [head, ["---"] * len(head), *rows])
