"""Taking PyTorch schedulers that count epochs back, when their worker repeats an epoch."""

import copy
import warnings
from collections.abc import Iterable
from typing import Any


class EpochSchedulers:
    """A scheduler cannot step backwards. This keeps their beginnings, so make it before a load."""

    def __init__(self, things: Iterable[Any]) -> None:
        self._beginnings = [
            (
                thing,
                copy.deepcopy(thing.state_dict()),
                [g["lr"] for g in thing.optimizer.param_groups],
            )
            for thing in things
            if hasattr(thing, "optimizer") and hasattr(thing, "last_epoch")
            if not hasattr(thing, "patience")  # ReduceLROnPlateau follows scores, not epochs
        ]

    def go_back(self, done: int, to: int) -> None:
        """Bring those that have stepped once for each of `done` epochs back `to` an earlier one."""
        ahead = [each for each in self._beginnings if each[0].last_epoch == done > to]
        for scheduler, state, rates in ahead:
            scheduler.load_state_dict(copy.deepcopy(state))
            for group, rate in zip(scheduler.optimizer.param_groups, rates, strict=False):
                group["lr"] = rate
        with warnings.catch_warnings(action="ignore"):  # that the optimizer has not stepped yet
            for scheduler, *_ in ahead * to:
                scheduler.step()
