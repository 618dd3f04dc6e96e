"""The settings that a sweep may try, as users type them."""

import math
from collections.abc import Iterable
from typing import Any

import msgspec

from platoon_like.config import entries
from platoon_like.config.schema import Config
from platoon_like.errors import UsageError

Point = dict[str, Any]  # a value for each of some config keys

LOG_RANGE = 10  # a range that spans this factor is searched on a log scale
LONGEST_TAU = 64
ETA_BELOW, ETA_ABOVE = 4, 4  # factors around the rate that a run has without a sweep
SHARED_BY_TRIALS = ("stop.", "validation.metric", "validation.goal", "validation.patience")


class Choices(msgspec.Struct, frozen=True):
    values: list[Any]


class Range(msgspec.Struct, frozen=True):
    low: float
    high: float
    whole: bool = False

    @property
    def log(self) -> bool:
        return self.low > 0 and self.high >= LOG_RANGE * self.low


Space = dict[str, Choices | Range]


def parse(flag: str, texts: Iterable[str]) -> Space:
    """Parse a flag's values, like "sync.tau=1,4,16" or, for `--search`, "sync.eta=0.001..0.1"."""
    space: Space = {}
    for text in texts:
        key, _, values = (part.strip() for part in text.partition("="))
        if not values:
            raise UsageError(f"{flag} expects KEY=VALUES, as in sync.tau=1,4,16, not {text!r}")
        if not text.isprintable():
            raise UsageError(f"{flag} takes printable UTF-8 text, not {text!r}")
        if key in space:
            raise UsageError(f"{flag} names {key} twice; give all its values at once")
        if key.startswith(SHARED_BY_TRIALS):
            raise UsageError(f"{key} cannot be searched: all trials share one budget and one score")
        space[key] = _range(key, values) or _choices(key, values)
        if flag == "--grid" and isinstance(space[key], Range):
            raise UsageError(f"--grid takes a list of values; for the range {values}, use --search")
    return space


def default(config: Config, rate: float | None) -> Space:
    """The space that is searched by default: β, τ and η, except those that follow a schedule.

    `rate` is the learning rate that the script uses without a sweep.
    """
    sync, workers = config.sync, len(config.run.devices)
    space: Space = {}
    strengths = (sync.alpha, sync.beta, sync.rho)
    if sync.kind.elastic and not any(isinstance(strength, list) for strength in strengths):
        # Every elastic rule is stable while α < 2 / (p + 1).
        space["sync.beta"] = Range(0.09, round(1.8 * workers / (workers + 1), 2))
    if isinstance(sync.tau, int) and sync.rule != "allreduce":
        space["sync.tau"] = Range(1, max(LONGEST_TAU, sync.tau), whole=True)
    if rate and not isinstance(sync.eta, list):
        space["sync.eta"] = Range(rate / ETA_BELOW, rate * ETA_ABOVE)
    return space


def _range(key: str, text: str) -> Range | None:
    ends = [entries.parse_value(end.strip()) for end in text.split("..")]
    if len(ends) != 2 or not all(type(end) in (int, float) for end in ends):
        return None
    low, high = (entries.checked(key, end).value for end in ends)
    if not (math.isfinite(high - low) and low < high):
        raise UsageError(f"the range of {key} must rise from one number to another, not {text}")
    # The schema has made floats of what may be fractional; a [user] key is as it was typed.
    return Range(low, high, whole=isinstance(low, int) and isinstance(high, int))


def _choices(key: str, text: str) -> Choices:
    values = entries.parse_value(f"[{text}]")  # schedules and quoted strings hold commas
    if not isinstance(values, list):
        values = [entries.parse_value(value.strip()) for value in text.split(",")]
    if "" in values and '""' not in text:
        raise UsageError(f"a value of {key} is missing in {text!r}")
    checked = [entries.checked(key, value).value for value in values]
    return Choices(list({repr(value): value for value in checked}.values()))
