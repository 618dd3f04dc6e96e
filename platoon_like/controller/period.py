"""Chooses τ when it is "auto": the period that should reach a given loss in the least time."""

import statistics
from collections.abc import Iterable

from platoon_like.config.price import best_period
from platoon_like.run.summary import WorkerSummary

EXCHANGES = 4  # each worker makes at least this many between two choices of τ
MEMORY = 0.75  # the weight of the earlier measurements


class AutoTau:
    def __init__(self, in_rounds: bool) -> None:
        # In a round the quick wait for the slow, whatever τ is. Only the slowest has no such wait.
        self._combine = min if in_rounds else statistics.mean
        self._before: dict[int, WorkerSummary] = {}
        self._cost: float | None = None  # how many steps' time an exchange takes

    def update(self, workers: Iterable[WorkerSummary], elsewhere: int = 0) -> int | None:
        """Return a new τ, or None if the workers have exchanged too little since the last choice.

        `workers` are those training here, and `elsewhere` counts the workers of other machines.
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


def _cost(before: WorkerSummary, now: WorkerSummary) -> float | None:
    steps, training = now.steps - before.steps, now.train_seconds - before.train_seconds
    exchanging = now.sync_seconds + now.wait_seconds - before.sync_seconds - before.wait_seconds
    if steps <= 0 or training <= 0:
        return None
    return exchanging / (now.syncs - before.syncs) / (training / steps)
