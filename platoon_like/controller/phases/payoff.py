"""Whether training apart has paid, from the time that steps take on each side of the switch."""

from collections.abc import Iterable

from msgspec.structs import replace

from platoon_like.config import price
from platoon_like.config.warmup import MARGIN, Timings
from platoon_like.controller.period import EXCHANGES
from platoon_like.run.summary import WorkerSummary

# A stretch lasts at least this long. Each return doubles both, so that returns grow ever rarer.
STEPS, SECONDS = 50, 2.0
STRETCHES = 4  # in a row must be slow, so that a checkpoint or a passing load decides nothing


class Payoff:
    """Times stretches of steps apart, and compares them with the steps in lockstep."""

    def __init__(self, timings: Timings) -> None:
        self._timings = timings
        self._before: dict[tuple[int, int], WorkerSummary] = {}
        self._slow: list[float] = []  # the latest stretches' seconds for a step, with their price

    def update(self, workers: Iterable[WorkerSummary], tau: int) -> Timings | None:
        """Return the timings with which to go back to lockstep, or None to stay apart.

        `workers` are those of all machines. If one comes or goes, the timing begins again.
        A script that steps irregularly never goes back, since its workers' counters have drifted.
        """
        timings, now = self._timings, {(w.rank, w.pid): w for w in workers if not w.absent}
        may_return = len(now) > 1 and not any(worker.steps_irregularly for worker in now.values())
        if now.keys() != self._before.keys() or not may_return:
            self._before, self._slow = now, []
            return None
        pairs = [(self._before[key], worker) for key, worker in now.items()]
        if (seconds := _step_seconds(pairs, patience=2**timings.returns)) is None:
            return None
        self._before, seconds = now, seconds * price.examples(timings.method, len(now), tau)
        self._slow = [*self._slow, seconds] if seconds > MARGIN * timings.lockstep_seconds else []
        if len(self._slow) < STRETCHES:
            return None
        return replace(timings, apart_seconds=min(self._slow), returns=timings.returns + 1)


def _step_seconds(pairs: list[tuple[WorkerSummary, WorkerSummary]], patience: int) -> float | None:
    """The time in which the workers took one step each on average, once a stretch is over."""
    steps = [now.steps - before.steps for before, now in pairs]
    seconds = [_busy(now) - _busy(before) for before, now in pairs]
    exchanged = all(now.syncs - before.syncs >= EXCHANGES for before, now in pairs)
    if not exchanged or sum(steps) < patience * STEPS * len(pairs):
        return None
    if min(seconds) < patience * SECONDS:
        return None
    return len(pairs) / sum(count / time for count, time in zip(steps, seconds, strict=True))


def _busy(worker: WorkerSummary) -> float:
    return worker.seconds - worker.validation_seconds
