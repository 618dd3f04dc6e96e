"""`sync.warmup = "auto"`: whether to leave lockstep, from what the workers have measured."""

import math
import statistics
from collections.abc import Sequence

import msgspec

from platoon_like.config import price

WORTH = 0.1
# The agreement is a mean over this many steps. With ten, a brief dip ends the warm-up too soon.
AGREEMENT_STEPS = 30
TENSORS = 256  # the agreement is measured on this many of the largest tensors
EVERY_STEP_UNTIL, RAREST = 200, 20
UNLIKE = 0.25  # the persistence from which the workers' data counts as unlike
# It then does so down to this one, since noise hides more of the difference as a model learns.
ALIKE = 0.05
MARGIN = 1.05  # a phase that has been timed is left only for one that was quicker by this factor


class Evidence(msgspec.Struct, frozen=True, array_like=True):
    """What one worker has measured in the warm-up, or what several have once it is pooled."""

    workers: int
    step: int  # the run's step
    agreement: float | None  # of their gradients: 1 if they are the same, and 1/p for pure noise
    cost: float | None  # the share of a step that averaging and waiting take
    obstacle: str | None = None  # why its optimizer must not step on one worker's gradients
    # How far a worker differs from the mean in the same way at each step: 0 for noise, at most 1.
    persistence: float | None = 0.0
    was_unlike: bool = False  # whether the data counted as unlike at the measurement before
    exchange: float = 0.0  # the share of a step in lockstep that one exchange would take
    tau: int | None = None  # the period after the switch, unless the run will choose it
    step_seconds: float = 0.0
    apart_seconds: float = 0.0  # `Timings.apart_seconds`, if the run has been back in lockstep
    method: price.Method | None = None  # None under a rule whose price in examples is not known


class Timings(msgspec.Struct, frozen=True):
    """What a step has taken on each side of the switch, in a run of this many workers."""

    workers: int
    lockstep_seconds: float
    apart_seconds: float = 0.0  # multiplied by the price in examples; 0 until the first return
    returns: int = 0  # how often the run has gone back to lockstep
    method: price.Method = price.Method.PLAIN


def rarity(step: int) -> int:
    """The n for which one step in n is measured. It grows as a warm-up goes on."""
    return min(1 + step // EVERY_STEP_UNTIL, RAREST)


def unlike_data(persistence: float | None, was_unlike: bool = False) -> str | None:
    """Say that the workers' data is unlike, if the persistence shows that."""
    if persistence is None or persistence <= (ALIKE if was_unlike else UNLIKE):
        return None
    return (
        "each worker has data of its own kind: it differs from the others in the same way at "
        f"every step (a correlation of {persistence:.2f})"
    )


def pooled(each: Sequence[Evidence]) -> Evidence:
    """Combine several workers' evidence. A figure stays unknown while any of them lacks it."""
    workers = [evidence.workers for evidence in each]

    def mean(values: list[float | None]) -> float | None:
        known = [value for value in values if value is not None]
        return statistics.fmean(known, workers) if known == values else None

    return Evidence(
        workers=sum(workers),
        step=min(e.step for e in each),
        agreement=mean([e.agreement for e in each]),
        cost=mean([e.cost for e in each]),
        obstacle=next((e.obstacle for e in each if e.obstacle), None),
        persistence=mean([e.persistence for e in each]),
        was_unlike=any(e.was_unlike for e in each),
        exchange=statistics.fmean([e.exchange for e in each], workers),
        tau=max(e.tau or 0 for e in each) or None,
        step_seconds=max(e.step_seconds for e in each),
        apart_seconds=max(e.apart_seconds for e in each),
        method=each[0].method,
    )


def decide(evidence: Evidence, worth: float) -> tuple[bool, str]:
    """Whether to leave lockstep, and why or why not. With a `worth` of 0, time plays no part."""
    if evidence.workers == 1:
        return False, "one worker has nobody to wait for"
    if reason := evidence.obstacle or unlike_data(evidence.persistence, evidence.was_unlike):
        return False, reason
    agreement, cost = evidence.agreement, evidence.cost if worth else 0.0
    if agreement is None or cost is None or evidence.persistence is None:
        return False, "too few steps have been measured"
    if agreement >= (bound := 1 / math.sqrt(evidence.workers)):
        return False, f"the gradients agree by {agreement:.2f}, not under {bound:.2f}"
    noise = f"noise dominates the gradients (they agree by {agreement:.2f})"
    if not worth:
        return True, noise
    pays, why = _pays(evidence, cost, worth)
    return pays, f"{noise}, and {why}" if pays else why


def _pays(evidence: Evidence, cost: float, worth: float) -> tuple[bool, str]:
    """Whether leaving lockstep saves more time than it costs in examples, and why or why not."""
    lost = f"averaging and waiting take {cost:.0%} of a step"
    if evidence.apart_seconds * MARGIN > evidence.step_seconds:
        return False, timed(evidence.step_seconds, evidence.apart_seconds)
    if cost <= worth:
        return False, f"{lost}, and sync.worth is {worth:g}"
    if not evidence.method:
        return True, lost
    computing = max(1 - cost, 1e-6)
    exchange, workers = evidence.exchange / computing, evidence.workers
    tau = evidence.tau or price.best_period(exchange, workers)
    examples = price.examples(evidence.method, workers, tau)
    time = computing * (1 + exchange / tau) * examples
    return time < 1, (
        f"{lost}; training apart should need {examples:.2f} times the examples, and at best "
        f"{time:.2f} times the time"
    )


def timed(lockstep_seconds: float, apart_seconds: float) -> str:
    """Compare a step in lockstep with the time in which workers that are apart learn as much."""
    return (
        f"a step has taken {1000 * lockstep_seconds:,.1f} ms in lockstep, and "
        f"{1000 * apart_seconds:,.1f} ms apart, counting the added examples"
    )
