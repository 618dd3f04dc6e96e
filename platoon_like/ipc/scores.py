"""Metrics, and the score of a validation."""

import math

import msgspec

from platoon_like.text import printable

Metrics = dict[str, float | None]  # JSON has no NaN, so None stands for one


class Score(msgspec.Struct, frozen=True):
    """A validation of the center as it was after `examples` examples."""

    examples: int
    metrics: Metrics

    def __str__(self) -> str:
        return f"{describe(self.metrics)} at {self.examples:,} examples"


class Result(msgspec.Struct, frozen=True):
    """A validation, as scripts and their schedulers are told of it."""

    score: Score
    step: int
    best: bool
    periodic: bool  # it was due, and the center had moved since the last periodic validation


def describe(metrics: Metrics) -> str:
    pairs = (f"{k}={math.nan if v is None else v:.6g}" for k, v in metrics.items())
    return printable(" ".join(pairs))
