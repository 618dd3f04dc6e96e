"""What training apart costs in examples, over what DDP needs for the same loss.

The figures are those of a long run, where it costs most. docs/comparison.md has the measurements.
"""

import enum
import math

LONGEST = 1000  # of periods


class Method(enum.Enum):
    """A way in which `auto` trains apart."""

    NESTEROV = "nesterov"  # `Worker`s whose optimizers all get Nesterov's momentum
    PLAIN = "plain"  # any other `Worker`s
    RANKS = "ranks"  # a DDP script


# Each row has the figures for 1, 2, 4 and 8 workers. Where `auto` needs fewer examples, it has 1.
AT_EVERY_STEP = {
    Method.NESTEROV: (1.0, 1.0, 1.0, 1.02),
    Method.PLAIN: (1.0, 1.01, 1.06, 1.15),
    Method.RANKS: (1.0, 1.04, 1.07, 1.11),  # the two in the middle are interpolated
}
OF_EACH_ADDED_STEP = 0.035, 0.035, 0.2, 0.22  # the first is taken from the second
FURTHER_DOUBLING = 0.09  # what each doubling beyond eight workers is taken to add to a figure


def examples(method: Method, workers: int, tau: int = 1) -> float:
    """The examples that `auto` needs with these workers and this period, over DDP's."""
    return _interpolated(AT_EVERY_STEP[method], workers) * (1 + period_cost(workers) * (tau - 1))


def period_cost(workers: int) -> float:
    """The share by which each step added to τ raises the examples that a run needs."""
    return _interpolated(OF_EACH_ADDED_STEP, workers)


def best_period(cost: float, workers: int) -> int:
    """The best τ if an exchange takes as long as `cost` steps.

    A longer period spends less time on exchanges, but needs more examples for the same loss.
    """
    k = period_cost(workers)
    near = min(int(math.sqrt(cost * max(1 - k, 0) / k)), LONGEST - 1)
    return min(max(near, 1), near + 1, key=lambda tau: (1 + cost / tau) * (1 + k * (tau - 1)))


def _interpolated(row: tuple[float, ...], workers: int) -> float:
    doublings = math.log2(workers)
    below = min(int(doublings), len(row) - 1)
    rise = row[below + 1] - row[below] if below + 1 < len(row) else FURTHER_DOUBLING
    return row[below] + (doublings - below) * rise
