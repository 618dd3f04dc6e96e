"""What torchrun's machines do next. Each works it out from the same talk, and so all agree."""

import enum
from collections.abc import Sequence

import msgspec

from platoon_like.config.schema import NEVER
from platoon_like.worker.ddp.pace import LEAD


class Contribution(msgspec.Struct, frozen=True, array_like=True):
    """One machine's part in a talk. It counts in passes, as its ranks' slots do."""

    passes: int  # of its slowest rank
    handed_in: int  # by all of them
    looks: list[int] = []  # each one's latest
    written_at: int = -NEVER
    has_failed: bool = False  # a rank wants a review
    leaves_at: int = NEVER  # once the others have its work up to there
    wants_one_bit: bool = False


class Action(enum.Enum):
    NOTHING = enum.auto()
    JOIN_BY_BITS = enum.auto()
    JOIN_WHOLE = enum.auto()
    PART = enum.auto()


class Plan:
    def __init__(self, every: int) -> None:
        self._every, self._slowest, self._joined = every, 0, -1
        self.limit = LEAD  # the last pass that a rank may finish
        self.review_at = NEVER
        self.looked_at = -NEVER
        self.settled = -NEVER  # the pass up to which every center has all the work
        self.is_awaited = False  # whether a rank waits for the join
        self.sends_one_bit = False

    def next(self, talk: Sequence[Contribution]) -> Action:
        if (end := min(said.leaves_at for said in talk)) <= self.settled and end < NEVER:
            self.limit = end
            return Action.PART
        self._move_the_limit(talk)
        handed_in = min(said.handed_in for said in talk)
        looks = [at for said in talk for at in (*said.looks, said.leaves_at) if at < NEVER]
        self.looked_at = max(looks, default=-NEVER)
        self.is_awaited = any(self.settled < at <= handed_in for at in looks)
        if not self.is_awaited and handed_in < self._joined + self._every:
            return Action.NOTHING
        self._joined = handed_in
        # Weights that a script has loaded are a large change. The first join is whole too.
        is_written = any(said.written_at >= self.settled for said in talk)
        if self.is_awaited or is_written or not any(said.wants_one_bit for said in talk):
            self.settled = handed_in
            return Action.JOIN_WHOLE
        self.sends_one_bit = True
        return Action.JOIN_BY_BITS

    def _move_the_limit(self, talk: Sequence[Contribution]) -> None:
        """News is up to two talks old when the next comes, so the lead allows for that."""
        if any(said.has_failed for said in talk):
            self.review_at = min(self.review_at, self.limit + 1)
        slowest = min(said.passes for said in talk)
        lately, self._slowest = slowest - self._slowest, slowest
        self.limit = min(max(self.limit, slowest + LEAD + 2 * lately), NEVER - 1)
