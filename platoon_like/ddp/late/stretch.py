"""A stretch of steps in which the mean comes late, from the step that begins it to its end."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from platoon_like.ddp.late.loop import NOT_FINITE, WRITTEN, PlainLoop
from platoon_like.ddp.late.mean import Flags, LateMean
from platoon_like.ddp.late.provisional import ProvisionalWeights
from platoon_like.ddp.optimizers import equalize
from platoon_like.ddp.peers import Peers
from platoon_like.ddp.private import gradients_of
from platoon_like.ddp.rule import Scope

DISAGREED = "only some ranks had a plain step, so all took rank 0's weights and optimizer state"
WRITTEN_IN_FORWARD = "a forward pass wrote to the weights"


class Stretch:
    """Its first step is on time, and its second gets that mean again. Its last is on time too, and
    drops the mean that was under way: the script may have meant to throw that one away.

    Each rank decides by itself when to be on time, since none may wait for another. Their flags
    tell afterwards whether they agreed.
    """

    def __init__(self, loop: PlainLoop, peers: Peers, bits: int) -> None:
        self._loop, self._peers = loop, peers
        self._mean = LateMean(loop.parameters, peers, bits)
        self._weights: ProvisionalWeights | None = None  # from the end of the first step
        self._written: list[Tensor] | None = None  # private weights, until all ranks know of them
        self._has_begun = self._is_private = False
        self.why_ending: str | None = None
        self.is_over = False  # which all ranks find in the same step

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        """What lasts for a forward pass in training mode."""
        loop, weights = self._loop, self._weights
        is_written = loop.look_for_writes()
        self._is_private = bool(weights and loop.has_stepped and not self.why_ending)
        if not (weights and self._is_private):
            yield
            return
        weights.before_forward(is_written)
        with weights.in_use():
            yield
        weights.after_forward()

    def backward(self) -> Scope:
        """What lasts for the backward pass of such a forward pass."""
        weights = self._weights
        return weights.in_use() if weights and self._is_private else contextlib.nullcontext()

    def hand_over(self, fault: str | None) -> bool:
        """Put a mean in place of the rank's own gradients. Returns whether that mean is late."""
        self.why_ending, self._is_private = self.why_ending or fault, False
        if fault == WRITTEN:
            self._written = None  # a load has replaced what the forward pass before wrote
        if self._has_begun:
            self._take_arrival()
        if self._weights and self.why_ending not in (WRITTEN, WRITTEN_IN_FORWARD):
            self._written = self._weights.copy_if_written()
        if self._weights and not self.why_ending:
            self._swap(self._weights)
            return True
        if not self.why_ending:
            loop = self._loop
            self._weights = ProvisionalWeights(loop.trained, loop.optimizers, self._peers.device)
            self._weights.advance(loop.scaling.factor)
        self._average_now()
        return False

    def stop(self) -> None:
        """Drop the mean that is under way. All ranks call it together."""
        self._written = None
        if self._has_begun:
            self._take_arrival()

    def _swap(self, weights: ProvisionalWeights) -> None:
        weights.advance(self._loop.scaling.factor)
        for piece in weights.pieces:
            gradients, means = gradients_of(piece.parameters), self._mean.views(piece.parameters)
            arrived = torch._foreach_mul(means, 1)
            torch._foreach_copy_(means, gradients)
            torch._foreach_copy_(gradients, arrived)
        self._mean.start(Flags(late=True, on_time=False, written=bool(self._written)))

    def _average_now(self) -> None:
        parameters = [each for each in self._loop.parameters if each.grad is not None]
        gradients, means = gradients_of(parameters), self._mean.views(parameters)
        self._mean.clear()
        if parameters:
            torch._foreach_copy_(means, gradients)
        self._mean.start(Flags(not self.why_ending, bool(self.why_ending), bool(self._written)))
        self._has_begun, (flags, _) = True, self._mean.wait()
        if parameters:
            torch._foreach_copy_(gradients, means)
        if not flags.late:  # else some rank will not have these flags until its next step
            self._take_arrival()
            self.is_over = True

    def _take_arrival(self) -> None:
        """Wait for the latest mean, and act on its flags. All ranks do so in the same step."""
        flags, is_finite = self._mean.wait()
        if flags.late and flags.on_time:
            self.why_ending = DISAGREED
            for parameter in self._loop.trained:
                self._peers.take_rank_0s(parameter)
            equalize(self._loop.all_optimizers(), self._peers)
        if flags.written:
            self.why_ending = WRITTEN_IN_FORWARD
            self._keep_write()
        if not is_finite:
            self.why_ending = self.why_ending or NOT_FINITE

    def _keep_write(self) -> None:
        """The private weights of the first rank that has written to them become the center."""
        written, self._written = self._written, None
        notes = self._peers.compare_now([bool(written), bool(self._weights)])
        writers, have_weights = zip(*notes, strict=True)
        if not (self._weights and any(writers) and all(have_weights)):
            return
        for at, piece in enumerate(self._weights.pieces):
            if written and self._peers.group.rank() == writers.index(True):
                piece.own.copy_(written[at])
            else:
                piece.own.zero_()
            self._peers.sum(piece.own)
            torch._foreach_copy_([each.data for each in piece.parameters], piece.own_views)
