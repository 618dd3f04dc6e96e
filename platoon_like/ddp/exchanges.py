"""When the pieces of a model are exchanged, and in how many bits."""

import contextlib
import math
from collections.abc import Sequence
from statistics import fmean
from typing import Literal

import torch
from torch import Tensor, nn

from platoon_like.ddp import signals
from platoon_like.ddp.devices import Mark
from platoon_like.ddp.exchange import WHOLE, Exchange
from platoon_like.ddp.mean import Mean
from platoon_like.ddp.peers import Peers
from platoon_like.ddp.private import PrivateModel, pieces_of
from platoon_like.ddp.timer import Step, least_wait
from platoon_like.ddp.tuning import Tuning


class Exchanges:
    """One begins every τ steps, and is awaited at the end of its `lag`-th step."""

    def __init__(
        self, parameters: Sequence[nn.Parameter], peers: Peers, bits: int | Literal["auto"]
    ) -> None:
        self._pieces = [
            Exchange(piece, Mean(peers.own_group, peers.machines, peers.device, True), peers.size)
            for piece in pieces_of(parameters)
        ]
        self.tuning, self._ranks = Tuning(bits, peers.size), peers.size
        self._alpha, self.tau, self.lag = 1.0, 1, 1
        self._since_sent = self.count = 0
        self.spans: list[tuple[Mark, Mark]] = []  # of those that have ended, since it was cleared
        self.private = PrivateModel(piece.weights for piece in self._pieces)

    @property
    def steps_lacking(self) -> float:
        """About how many of the ranks' latest steps the center lacks."""
        beta = min(self._alpha * self._ranks, 1)
        return round(self.tau / beta) + self.lag - 1 if beta else math.inf

    def configure(self, alpha: float, tau: int) -> None:
        self._alpha, self.tau = alpha, tau
        self.lag = math.ceil(min(tau, self.tuning.steps_for_a_mean + 1))
        self._finish_if_due()

    def tune(self, each_rank: list[list[Step]], mean_seconds: list[float]) -> None:
        """A mean also waits for the other ranks. No period helps with one that is always last."""
        steps, bits = [step for own in each_rank for step in own], self.tuning.bits
        computing = fmean(step.whole - step.wait for step in steps)
        before_it = fmean(step.whole - step.backward for step in steps)
        self.tuning.take((before_it + min(mean_seconds)) / computing, least_wait(each_rank))
        if self.tuning.bits != bits:
            self.spans = []

    def follow_center(self) -> None:
        """Take up what the script has written to the parameters."""
        for piece in self._pieces if not self.private.is_in_use else ():
            piece.follow_center()

    def were_finite(self) -> Tensor:
        """Whether all of this rank's steps have been."""
        return torch.stack([piece.weights.offset_sums for piece in self._pieces]).isfinite().all()

    def start_if_due(self) -> None:
        """Call it as soon as all ranks are sure to end this step, so that more of it is hidden."""
        if self._since_sent >= self.tau:
            self._start(self.tuning.bits, self._alpha)

    def end_step(self) -> None:
        self.start_if_due()
        self._since_sent += 1
        self._finish_if_due()

    def close(self) -> None:
        """Put all that is still private into the center, exactly, and free the private weights."""
        with contextlib.ExitStack() as held:
            for piece in self._pieces:
                held.enter_context(piece.weights.brought_back())
            self.follow_center()
            self.start_if_due()  # as another rank may have, in a backward pass that then raised
            self._finish()
            self._start(WHOLE, alpha=1.0)
            self._finish()
        self._pieces.clear()
        self.private.pieces.clear()

    def _start(self, bits: int, alpha: float) -> None:
        self._since_sent, self.count = 0, self.count + 1
        for piece in self._pieces:
            piece.start(bits, alpha)

    def _finish_if_due(self) -> None:
        if self._since_sent >= self.lag:
            self._finish()

    def _finish(self) -> None:
        with signals.held_back():
            spans = [piece.finish() for piece in self._pieces]
        if spans[0] and spans[-1]:
            self.spans.append((spans[0][0], spans[-1][1]))
