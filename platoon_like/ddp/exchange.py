"""The elastic exchange between ranks, each of which holds the center c itself.

A rank with the private weights x sends q = α (x − c). When the mean q̄ has come:

    x += q̄ − q;   c += min(p, 1/α) q̄

So α is the share of its gap that a rank closes, and the center moves at the rate β = pα, or the
whole way. The ranks' mean of x never changes, and any α up to 1 is stable. Whatever the code has
rounded off stays in the offset, and goes with a later exchange.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.futures import Future

from platoon_like.ddp import codes, mean
from platoon_like.ddp.devices import Mark
from platoon_like.ddp.mean import Mean
from platoon_like.ddp.private import OffsetWeights, pieces_of

WHOLE = 32  # bits


class Exchange:
    """For one piece of the model. `average` must have feedback."""

    def __init__(self, parameters: Sequence[nn.Parameter], average: Mean, ranks: int) -> None:
        self.weights, self.mean, self._ranks = OffsetWeights(parameters), average, ranks
        self._offset = torch.empty_like(self.weights.own, dtype=torch.float32)
        self._views = self.weights.views(self._offset)
        self._arrival: Future[Tensor] | None = None
        self._center_factor = 1.0
        self._kept: Tensor | None = None  # where the script has not written since the latest start

    def follow_center(self) -> None:
        """What the script has overwritten is not moved by the steps that are under way either."""
        kept = self.weights.follow_center()
        self._kept = kept if self._kept is None else self._kept & kept

    def start(self, bits: int, alpha: float) -> None:
        """What is not finite is not sent, so that the center is never spoilt."""
        self._offset.copy_(self.weights.own).sub_(self.weights.center).nan_to_num_(0, 0, 0)
        if alpha != 1:
            self._offset *= alpha
        self._center_factor = self._ranks / max(self._ranks * alpha, 1)
        if self._kept is not None:
            self.mean.keep_feedback(self._kept)
        self._kept, self._arrival = None, self.mean.start(self._offset, bits)

    def finish(self) -> tuple[Mark, Mark] | None:
        """Wait for the mean, if one is under way, and move the weights and the center.

        Returns when that mean began and ended.
        """
        if not self._arrival:
            return None
        offset, self._arrival, sent = self._arrival.wait(), None, self.mean.sent
        assert sent is not None, "a mean with feedback keeps it"
        kept = self._kept
        self.weights.own += offset if kept is None else offset.mul_(kept)
        if self._center_factor != 1:
            offset *= self._center_factor
        self.weights.move_center(offset, self._views)
        codes.decode(sent[None], offset)
        self.weights.own -= offset if kept is None else offset.mul_(kept)
        return self.mean.span


def room_for(parameters: Sequence[nn.Parameter]) -> int:
    """The most bytes that exchanging these takes.

    Those are two copies of them, an offset, its code, what was rounded off, and one mean.
    """
    sizes = [sum(map(torch.numel, piece)) for piece in pieces_of(parameters)]
    copies = 2 * sum(each.nbytes for each in parameters)
    return copies + 3 * 4 * sum(sizes) + mean.room_for(max(sizes, default=0), WHOLE)
