"""One worker's copy of the model, and the passes between it and the center."""

import contextlib
import math
import time
from collections.abc import Callable, Container, Iterator

import numpy as np

from platoon_like.center.layout import Layout
from platoon_like.center.native import Op, Role
from platoon_like.center.passes import Turn
from platoon_like.center.store import Center
from platoon_like.errors import Error
from platoon_like.run.weights import Blob, Bytes, HostWeights
from platoon_like.worker.adapters.model import Gradients, Model, Survey
from platoon_like.worker.connection import Connection
from platoon_like.worker.exchange.sample import Places, Sample
from platoon_like.worker.settings import LiveSettings

SWAP_BYTES = 4 << 20
SURVEY_SHARE = 0.01  # the share of time spent looking for writes to frozen tensors' `.data`

Saving = Callable[[HostWeights], None]


class Replica:
    """Makes every pass between one worker's model and the center.

    An anchor is a tensor's value at the last exchange. Buffers and some rules need one, to tell
    what the worker has changed since.
    """

    in_flight = False  # whether an exchange goes on in the background
    rule_name: str | None = None  # set only if the rule is the script's own

    def __init__(
        self,
        connection: Connection,
        settings: LiveSettings,
        model: Model,
        survey: Survey,
        center: Center,
    ) -> None:
        self._connection, self._slot, self._settings = connection, connection.slot, settings
        self.model, self._center = model, center
        self._survey, self._refused = survey, False
        self._trains = not connection.is_validator
        self._measuring, self._survey_due = True, 0.0
        self._sampled = Places(survey.layout)
        self._bound_gradients: list[int] = []  # their addresses, while the pass is bound to them
        self._make_pass(survey.device)
        self._bind_weights()

    @property
    def layout(self) -> Layout:
        return self._survey.layout

    def exchange(
        self,
        op: Op,
        alpha: float,
        turn: Turn | None = None,
        plane: int = 0,
        steps: int | None = None,
    ) -> Error | None:
        """Make a pass and time it. Returns the error to raise if the weights have diverged.

        `steps` is as in `Model.moved`. A round gives none, since its passes must see one model.
        """
        start = time.perf_counter()
        self._follow_the_weights(steps)  # while a GPU is still at work
        followed = time.perf_counter()
        self._settle()
        start += time.perf_counter() - followed  # the rest of the training step is no exchange
        self._pass.measuring, self._measuring = self._measuring, False
        diverged = self._outcome(self._update(op, alpha, turn, plane))
        self._charge(start)
        return diverged

    def start_exchange(self, op: Op, alpha: float) -> Error | None:
        """Exchange asynchronously. A subclass may return before the exchange has ended."""
        return self.exchange(op, alpha, steps=self._settings.tau)

    def gradients(self, given: object, optimizer: int | None = None) -> Gradients:
        """Wait for the backward pass, and return the model's gradients or one optimizer's."""
        if self._refused or self.model.moved():
            self.resurvey()
        gradients = self.model.gradients(given, optimizer)
        self._settle()
        return gradients

    def pass_gradients(self, op: Op, gradients: Gradients, factor: float) -> str | None:
        """Make a pass with the gradients in place of the weights.

        Returns the name of the first tensor whose gradient is not finite, if there is one.
        """
        start = time.perf_counter()
        if gradients.addresses != self._bound_gradients:
            self._bound_gradients = gradients.addresses
            self._pass.bind(self.layout.rows(gradients.addresses))
        row = self._pass.run(op, factor)
        self._charge(start)
        return None if row is None else self.layout.tensors[row].name

    def land(self) -> None:
        """Wait for the exchange in flight, if there is one."""

    def measure(self) -> None:
        """Have the next exchange note the distance from the center."""
        self._measuring = True

    def sample(self, gradients: Gradients | None = None) -> Sample:
        """Read a sample of the weights, or of these gradients."""
        if gradients:
            return self._sampled.read(gradients.addresses, self._pass.copy)
        self.prepare()
        return self._sampled.read(self._survey.addresses, self._pass.copy)

    def transfer(self, op: Op) -> None:
        """Pull the center, or push the weights to it."""
        self.prepare()
        self._pass.run(op)
        self._anchor(to_center=True)

    def copy_out(self) -> HostWeights:
        self.prepare()
        weights = HostWeights(self.layout)
        for view, address in zip(self._survey.views, weights.addresses, strict=True):
            self._pass.copy(address, view.address, view.tensor.nbytes)
        return weights

    def copy_in(self, weights: HostWeights, only_local: bool = False) -> None:
        shared = {tensor.name for tensor in self.layout.tensors if not tensor.local}
        self.put_back(weights, keep=shared if only_local else ())
        if not only_local:
            self._anchor(to_center=False)

    def show_center(self) -> None:
        """Put the center in the model for a while. The anchors stay those of the own weights."""
        self._pass.run(Op.PULL)

    def put_back(self, weights: HostWeights, keep: Container[str]) -> None:
        """Write weights from `copy_out` into the model, except the tensors that `keep` names."""
        for view, address in zip(self._survey.views, weights.addresses, strict=True):
            if view.tensor.name not in keep:
                self._pass.copy(view.address, address, view.tensor.nbytes)

    def memory(self) -> dict[str, Blob]:
        """The rule's own state, for a checkpoint. A built-in rule has none."""
        return {}

    def load_memory(self, saved: dict[str, Bytes]) -> None:
        """Restore the rule's own state, after the weights of the same checkpoint."""

    @contextlib.contextmanager
    def holding_center(self) -> Iterator[Callable[[Saving], None]]:
        """Put a snapshot of the center in the model, and the worker's own weights back after.

        Yields a function that takes a way to save the snapshot. Only one copy is ever made:
        the worker's weights wait in it, then trade places with the snapshot.
        """
        if self.layout.frozen:
            self.resurvey()
        aside, savings = self.copy_out(), list[Saving]()
        try:
            self.show_center()
            yield savings.append
        finally:
            if self.layout.frozen:  # eval() may merge adapters, and undoing that rounds
                self.resurvey(adopt_frozen=True)
            self.prepare()
            move = self._swap if savings else self._pass.copy
            for view, address in zip(self._survey.views, aside.addresses, strict=True):
                move(view.address, address, view.tensor.nbytes)
        for save in savings:
            save(aside)

    def prepare(self) -> None:
        """Wait for the script's writes to the weights, and find out where those are."""
        self.land()
        self._pass.settle()
        self._follow_the_weights()

    def resurvey(self, adopt_frozen: bool = False) -> None:
        """Follow tensors that have moved. Any other change to the model is refused."""
        self.land()
        self._refused = True  # until a survey succeeds, even if the script catches the error
        start, survey = time.perf_counter(), self.model.survey()
        if self.layout.frozen:
            self._survey_due = start + (time.perf_counter() - start) / SURVEY_SHARE
        expected = Layout(self.layout.tensors, (survey if adopt_frozen else self).layout.frozen)
        if difference := survey.layout.difference(expected):
            raise Error(
                f"the model changed after attach(): {difference}. Convert, load and resize it "
                "before training begins. Frozen parameters must stay as they are, unless they "
                "are named in local=[...] of attach()"
            )
        if survey.device != self._survey.device:
            require_device(survey, self._connection.device)
            if self._trains and self._connection.config.sync.kind.anchored:
                raise Error("under asgd, move the model to its device before attach()")
            self._relocate(survey.device)
        self._survey, self._refused = survey, False
        self._bind_weights()
        self._pass.settle()

    def close(self) -> None:
        self._pass.close()
        self._center.close()

    def _update(self, op: Op, alpha: float, turn: Turn | None, plane: int) -> int | None:
        """Make an exchange's pass. Return the first row of the layout that has diverged, if any."""
        return self._pass.run(op, alpha, self._key(), turn, plane)

    def _anchored_roles(self) -> set[Role]:
        return self._connection.rule.anchored_roles if self._trains else set()

    def _advice(self) -> str:
        return "Try a lower learning rate"

    def _settle(self) -> None:
        self._pass.settle(self.model.stream(self._survey.device))

    def _follow_the_weights(self, steps: int | None = None) -> None:
        due = self.layout.frozen and time.perf_counter() > self._survey_due
        if due or self._refused or self.model.moved(steps):
            self.resurvey()
        elif self._bound_gradients:
            self._bind_weights()

    def _bind_weights(self) -> None:
        self._bound_gradients = []
        self._pass.bind(self.layout.rows(self._survey.addresses, self._anchors))

    def _charge(self, start: float) -> None:
        """Note the time of the pass that has just ended."""
        slot, waited = self._slot, self._pass.state.waited
        slot.wait_seconds += waited
        slot.sync_seconds += time.perf_counter() - start - waited

    def _make_pass(self, device: str) -> None:
        sync, rule = self._connection.config.sync, self._connection.rule
        walk = self._center.make_pass(device, self._connection.check, sync.stripes_in_flight)
        walk.configure(rule, *sync.outer)
        if timeline := self._connection.timeline:
            walk.observe(timeline.add_pass)
        sizes = self.layout.anchor_bytes(self._anchored_roles())
        self._pass, self._anchors = walk, walk.allocate_anchors(sizes)

    def _relocate(self, device: str) -> None:
        """Follow the weights to another device, with a new pass and a copy of the anchors."""
        before, anchors = self._pass, self._anchors
        self._make_pass(device)
        for old, new, tensor in zip(anchors, self._anchors, self.layout.tensors, strict=False):
            if size := tensor.center_bytes * bool(old):
                before.copy((host := np.empty(size, np.uint8)).ctypes.data, old, size)
                self._pass.copy(new, host.ctypes.data, size)
        before.close()

    def _key(self) -> int:
        """The seed of the coming exchange's stochastic rounding."""
        return int(self._connection.seed + self._slot.syncs * 0x2C9277B5) & 0xFFFFFFFF

    def _outcome(self, diverged: int | None) -> Error | None:
        if self._pass.measuring:
            self._slot.distance, self._pass.measuring = math.sqrt(self._pass.state.distance), False
        if diverged is None:
            return None
        tensor, advice = self.layout.tensors[diverged], self._advice()
        if tensor.buffer:
            advice += " or, if this buffer starts at infinity, a forward pass before attach()"
        return Error(
            f"{tensor.name!r} holds NaN or infinity after {self._slot.steps:,} steps, with "
            f"{self._settings.describe()}; the center did not take it. {advice}"
        )

    def _anchor(self, to_center: bool) -> None:
        """Reset the anchors after the weights were replaced, or that would count as training."""
        if self._anchors:
            self._pass.run(self._connection.rule.anchoring(to_center))

    def _swap(self, weights: int, host: int, size: int) -> None:
        spare = np.empty(min(size, SWAP_BYTES), np.uint8)
        for offset in range(0, size, SWAP_BYTES):
            length = min(SWAP_BYTES, size - offset)
            self._pass.copy(spare.ctypes.data, weights + offset, length)
            self._pass.copy(weights + offset, host + offset, length)
            self._pass.copy(host + offset, spare.ctypes.data, length)


def require_device(survey: Survey, device: str) -> None:
    """Refuse a model on another worker's GPU, where it would train, but slowly."""
    if survey.device not in ("cpu", device):
        raise Error(
            f"the model is on {survey.device} and this worker's device is {device}; "
            "move it to worker.device"
        )
