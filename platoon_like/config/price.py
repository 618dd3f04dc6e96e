"""What training apart costs in examples, over what DDP needs for the same loss.

docs/comparison.md has the measurements.
"""

import math

# Each step added to τ raises the examples that a run needs by this share, for each other worker.
EXAMPLES_COST = 0.011
LONGEST = 1000  # of periods


def of_workers(workers: int) -> float:
    """The examples that `auto` needs on a long run at τ = 1, over DDP's.

    Beyond eight workers, each doubling is taken to add as much as the last measured one.
    """
    measured = 1.0, 1.01, 1.01, 1.06  # with 1, 2, 4 and 8 workers
    doublings = math.log2(workers)
    below = min(int(doublings), len(measured) - 2)
    return measured[below] + (doublings - below) * (measured[below + 1] - measured[below])


def extra_of_ranks(ranks: int) -> float:
    """The examples that a DDP script's `auto` needs, over those of as many workers.

    Its ranks have no Nesterov momentum. Eight need 1.11 of DDP's examples on a long run.
    """
    return float((1.11 / of_workers(8)) ** (math.log2(ranks) / 3))


def examples(workers: int, tau: int) -> float:
    """The examples that `auto` needs with these workers and this period, over DDP's."""
    return of_workers(workers) * (1 + _of_a_longer_period(workers) * (tau - 1))


def time_to_a_loss(cost: float, workers: int, tau: int) -> float:
    """The time to DDP's loss over DDP's computing, if an exchange takes as long as `cost` steps."""
    return (1 + cost / tau) * examples(workers, tau)


def best_period(cost: float, workers: int) -> int:
    """The best τ if an exchange takes as long as `cost` steps.

    A longer period spends less time on exchanges, but needs more examples for the same loss.
    """
    k = _of_a_longer_period(workers)
    near = min(int(math.sqrt(cost * max(1 - k, 0) / k)), LONGEST - 1)
    return min(max(near, 1), near + 1, key=lambda tau: time_to_a_loss(cost, workers, tau))


def _of_a_longer_period(workers: int) -> float:
    return EXAMPLES_COST * max(workers - 1, 1)
