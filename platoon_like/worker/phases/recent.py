"""How the workers' gradients have lately differed in lockstep, which a checkpoint keeps."""

import statistics
from dataclasses import dataclass, field

from platoon_like.config.warmup import AGREEMENT_STEPS
from platoon_like.worker.exchange.sample import Sample
from platoon_like.worker.phases.persistence import correlation


@dataclass
class RecentGradients:
    agreements: list[float] = field(default_factory=list)
    correlations: list[float] = field(default_factory=list)  # of each deviation with the one before
    deviation: Sample | None = None  # of this worker's latest measured gradients from the mean
    was_unlike: bool = False  # by all workers' latest evidence

    @property
    def agreement(self) -> float | None:
        full = len(self.agreements) == AGREEMENT_STEPS
        return statistics.fmean(self.agreements) if full else None

    @property
    def persistence(self) -> float | None:
        full = len(self.correlations) == AGREEMENT_STEPS
        return statistics.fmean(self.correlations) if full else None

    def add(self, agreement: float, deviation: Sample) -> None:
        before, self.deviation = self.deviation, deviation
        latest = 0.0 if before is None else correlation(deviation, before) or 0.0
        self.agreements = [*self.agreements, agreement][-AGREEMENT_STEPS:]
        self.correlations = [*self.correlations, latest][-AGREEMENT_STEPS:]
