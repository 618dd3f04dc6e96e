"""What training apart costs in examples, over what DDP needs for the same loss.

docs/comparison.md has the measurements.
"""

import enum
import math

# Each step added to τ raises the examples that a run needs by this share, for each other worker.
EXAMPLES_COST = 0.011
LONGEST = 1000  # of periods


class Method(enum.Enum):
    """A way in which `auto` trains apart."""

    NESTEROV = "nesterov"  # `Worker`s whose optimizers all get Nesterov's momentum
    PLAIN = "plain"  # any other `Worker`s
    RANKS = "ranks"  # a DDP script


# The examples on a long run at τ = 1, with 1, 2, 4 and 8 workers. A gain is not counted on.
MEASURED = {
    Method.NESTEROV: (1.0, 1.0, 1.0, 1.02),
    Method.PLAIN: (1.0, 1.01, 1.06, 1.15),
    Method.RANKS: (1.0, 1.04, 1.07, 1.11),  # the two in the middle are interpolated
}
FURTHER_DOUBLING = 0.09  # what each one beyond eight is taken to add: the most that any has added


def examples(method: Method, workers: int, tau: int = 1) -> float:
    """The examples that `auto` needs with these workers and this period, over DDP's."""
    measured, doublings = MEASURED[method], math.log2(workers)
    below = min(int(doublings), len(measured) - 1)
    rise = measured[below + 1] - measured[below] if below + 1 < len(measured) else FURTHER_DOUBLING
    return (measured[below] + (doublings - below) * rise) * _of_the_period(workers, tau)


def best_period(cost: float, workers: int) -> int:
    """The best τ if an exchange takes as long as `cost` steps.

    A longer period spends less time on exchanges, but needs more examples for the same loss.
    """
    k = _of_a_longer_period(workers)
    near = min(int(math.sqrt(cost * max(1 - k, 0) / k)), LONGEST - 1)
    return min(
        max(near, 1), near + 1, key=lambda tau: (1 + cost / tau) * _of_the_period(workers, tau)
    )


def _of_the_period(workers: int, tau: int) -> float:
    return 1 + _of_a_longer_period(workers) * (tau - 1)


def _of_a_longer_period(workers: int) -> float:
    return EXAMPLES_COST * max(workers - 1, 1)
