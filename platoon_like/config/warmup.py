"""`sync.warmup = "auto"`: whether to leave lockstep, from what the workers have measured."""

import math
import statistics
from collections.abc import Sequence

import msgspec

WORTH = 0.1
# The agreement is a mean over this many steps. With ten, a brief dip ends the warm-up too soon.
AGREEMENT_STEPS = 30
TENSORS = 256  # the agreement is measured on this many of the largest tensors
EVERY_STEP_UNTIL, RAREST = 200, 20


class Evidence(msgspec.Struct, frozen=True, array_like=True):
    """What one worker has measured in the warm-up, or what several have once it is pooled."""

    workers: int
    step: int  # the run's step
    agreement: float | None  # of their gradients: 1 if they are the same, and 1/p for pure noise
    cost: float | None  # the share of a step that averaging and waiting take
    obstacle: str | None = None  # why its optimizer must not step on one worker's gradients


def rarity(step: int) -> int:
    """The n for which one step in n is measured. It grows as a warm-up goes on."""
    return min(1 + step // EVERY_STEP_UNTIL, RAREST)


def pays(cost: float, worth: float) -> bool:
    """Whether leaving lockstep pays, if averaging and waiting take the share `cost` of a step."""
    return not worth or cost > worth


def pooled(each: Sequence[Evidence]) -> Evidence:
    """Combine several workers' evidence. A figure stays unknown while any of them lacks it."""
    workers = [evidence.workers for evidence in each]

    def mean(values: list[float | None]) -> float | None:
        known = [value for value in values if value is not None]
        return statistics.fmean(known, workers) if known == values else None

    agreement, cost = mean([e.agreement for e in each]), mean([e.cost for e in each])
    obstacle = next((evidence.obstacle for evidence in each if evidence.obstacle), None)
    return Evidence(sum(workers), min(e.step for e in each), agreement, cost, obstacle)


def decide(evidence: Evidence, worth: float) -> tuple[bool, str]:
    """Whether to leave lockstep, and why or why not. With a `worth` of 0, time plays no part."""
    if evidence.workers == 1:
        return False, "one worker has nobody to wait for"
    if evidence.obstacle:
        return False, evidence.obstacle
    if evidence.agreement is None or (worth and evidence.cost is None):
        return False, "too few steps have been measured"
    bound = 1 / math.sqrt(evidence.workers)
    if evidence.agreement >= bound:
        return False, f"the gradients agree by {evidence.agreement:.2f}, not under {bound:.2f}"
    noise = f"noise dominates the gradients (they agree by {evidence.agreement:.2f})"
    if not worth:
        return True, noise
    cost = f"averaging and waiting take {evidence.cost:.0%} of a step"
    if not pays(evidence.cost or 0, worth):
        return False, f"{cost}, and sync.worth is {worth:g}"
    return True, f"{noise}, and {cost}"
