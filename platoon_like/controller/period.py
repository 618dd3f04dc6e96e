"""`tau = "auto"`: the period that takes the least time to a loss."""

import math
import statistics
from collections.abc import Iterable

from platoon_like.run.summary import WorkerSummary

EXAMPLES_COST = 0.011  # of a step of the period, for each other worker; see docs/comparison.md
LONGEST = 1000
EXCHANGES = 4  # that each worker makes between two choices
MEMORY = 0.75  # the weight of the earlier measurements


class AutoTau:
    def __init__(self, in_rounds: bool) -> None:
        # In a round the quick wait for the slow, whatever τ is. Only the slowest has no such wait.
        self._combine = min if in_rounds else statistics.mean
        self._before: dict[int, WorkerSummary] = {}
        self._cost: float | None = None  # of an exchange, in steps

    def update(self, workers: Iterable[WorkerSummary], elsewhere: int = 0) -> int | None:
        """Takes those who are training, and how many other machines have. Returns τ, if they have
        exchanged enough since the last.
        """
        now = {worker.pid: worker for worker in workers}
        self._before = before = {pid: self._before.get(pid, worker) for pid, worker in now.items()}
        if not now or any(now[pid].syncs - before[pid].syncs < EXCHANGES for pid in now):
            return None
        self._before = now
        if not (costs := [cost for pid in now if (cost := _cost(before[pid], now[pid]))]):
            return None
        cost = self._combine(costs)
        self._cost = cost if self._cost is None else MEMORY * self._cost + (1 - MEMORY) * cost
        return best_period(self._cost, len(now) + elsewhere)


def best_period(cost: float, workers: int) -> int:
    """Where an exchange takes `cost` steps. A longer period saves time, and needs more examples."""
    k = EXAMPLES_COST * max(workers - 1, 1)
    near = min(int(math.sqrt(cost * max(1 - k, 0) / k)), LONGEST - 1)
    return min(max(near, 1), near + 1, key=lambda tau: (1 + cost / tau) * (1 + k * (tau - 1)))


def _cost(before: WorkerSummary, now: WorkerSummary) -> float | None:
    steps, training = now.steps - before.steps, now.train_seconds - before.train_seconds
    exchanging = now.sync_seconds + now.wait_seconds - before.sync_seconds - before.wait_seconds
    if steps <= 0 or training <= 0:
        return None
    return exchanging / (now.syncs - before.syncs) / (training / steps)
