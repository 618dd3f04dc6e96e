"""A rank's weights after the switch: its own while it trains, the center while the script looks,
and the script's wherever that has written to them.
"""

import contextlib
import threading
import time
from collections.abc import Iterator

import torch

from platoon_like.center import native
from platoon_like.center.native import Op
from platoon_like.center.store import Center
from platoon_like.errors import Error
from platoon_like.ipc import messages
from platoon_like.ipc.messages import Problem
from platoon_like.run.weights import HostWeights
from platoon_like.worker import attaching
from platoon_like.worker.ddp.connection import RankConnection
from platoon_like.worker.ddp.model import DDPModel
from platoon_like.worker.ddp.pace import Pace
from platoon_like.worker.ddp.writes import Writes, Written
from platoon_like.worker.exchange.replica import Replica
from platoon_like.worker.settings import LiveSettings

OWN_WRITES = "the script keeps changing its weights between steps"
WRITES_APART = 20  # passes, for two writes not to be a habit
POLL_SECONDS = 0.05
LATE = "a rank was too far behind, so the script has seen a center without its latest steps"


def describe(error: Exception) -> str:
    """As a reason to be with DDP. Advice on attach() does not apply here."""
    return Problem.of(error).message.partition("; ")[0].partition(". Convert")[0]


class SharedWeights:
    """After a failure it leaves the weights alone, and asks the ranks to review."""

    def __init__(self, connection: RankConnection, model: DDPModel, timeout_seconds: float) -> None:
        self._connection, self._slot, self.model = connection, connection.slot, model
        self.pace, self.settings = Pace(connection, timeout_seconds), LiveSettings(connection)
        self.settings.refresh()  # so that a later loss of the controller does no harm
        survey = model.survey()
        attaching.check_path(connection, survey)
        rate = model.optimizers.rate if model.optimizers else None
        request = messages.Attach(connection.rank, survey.layout, False, rate)
        handle = connection.ask(request, messages.Attached).handle
        center = Center.open(handle, connection.block.locks, connection.device)
        self._replica = Replica(connection, self.settings, model, survey, center)
        if connection.rank == 0:
            self._replica.transfer(Op.PUSH)
            if self._replica.exchange(Op.EXCHANGE, 0.5):
                raise Error("the model holds NaN or infinity")
        self._writes = Writes(model.tensors())
        self._aside: HostWeights | None = None  # its own, while the model holds the center
        self._written, self._written_at = Written(), -WRITES_APART
        self._unsent = self._syncs_seen = 0
        self._lock, self._closed = threading.RLock(), threading.Event()
        self._idle_since: float | None = None  # unless an optimizer is about to step
        self.failure: str | None = None

    def start(self) -> None:
        """Once rank 0 has filled the center."""
        with self._changing():
            self._replica.transfer(Op.PULL)
            self.settings.follow(self.model.optimizers)
        threading.Thread(target=self._serve, name="platoon-like-hand-in", daemon=True).start()

    def train(self, stepping: bool = False) -> None:
        with self._changing():
            self._idle_since = None if stepping else time.monotonic()
            written, self._written = self._written | self._writes.take(), Written()
            aside, self._aside = self._aside, None
            if aside and not self.failure:
                self._replica.prepare()
                self._replica.copy_in(aside, keep=written.names)
                torch.clear_autocast_cache()
            if written.new_weights and not self.failure:
                self._pass_on_writes()

    def end_step(self) -> None:
        diverged = None
        with self._changing():
            self._unsent += 1
            self.settings.refresh()
            if self._unsent >= self.settings.tau or self.pace.is_looked_at:
                diverged = self._hand_in()
            self._writes.mark()
            self._idle_since = time.monotonic()
        if diverged:
            raise diverged

    def look(self) -> None:
        with self._changing():
            if self.failure:
                self._remark(f"the script has seen one rank's own weights, because {self.failure}")
            if self._aside or self.failure:
                return
            self._hand_in_between_steps()
            written = self._writes.since_the_mark()
            if all(t.name in written.names for t in self._replica.layout.tensors if t.trained):
                return
            self._await_all_work()
            self._aside, self._written = self._replica.copy_out(), written
            self._replica.transfer(Op.PULL)
            if written.names:
                others = {tensor.name for tensor in self._replica.layout.tensors} - written.names
                self._replica.copy_in(self._aside, keep=others)
            self._writes.mark()
            torch.clear_autocast_cache()

    def fail(self, reason: str) -> None:
        self.failure = self.failure or reason
        self.pace.give_up()

    def close(self) -> None:
        """The model keeps what it holds."""
        with self._changing():
            self._hand_in_between_steps()
            self._closed.set()
            self.pace.leave()
            self.settings.end_gain()
            self._replica.close()

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except Exception as error:
                self.fail(describe(error))

    def _hand_in(self) -> Error | None:
        """Returns the error to raise, if the weights have diverged."""
        if self.failure:
            return None
        diverged, slot = None, self._slot
        if self._unsent:
            self._replica.measure()
            diverged = self._replica.exchange(Op.EXCHANGE, self.settings.alpha)
            total = native.add(self._connection.block.address_of("all_syncs"), 1)
            slot.syncs += 1
            slot.staleness = total - 1 - self._syncs_seen
            self._syncs_seen, self._unsent = total, 0
        self.pace.hand_in()
        return diverged

    def _hand_in_between_steps(self) -> None:
        """An exchange would spoil what the script has written."""
        if self._unsent and not (self._aside or self._writes.since_the_mark().names):
            self._hand_in()
            self._writes.renew()
        elif not self.failure:
            self.pace.hand_in()

    def _pass_on_writes(self) -> None:
        """Or the center would pull them back."""
        if self.pace.passes < self._written_at + WRITES_APART:
            self.fail(OWN_WRITES)
            return
        self._written_at, self._unsent = self.pace.passes, 0
        self.pace.hand_in()
        self._await_all_work()
        self._replica.transfer(Op.PUSH)

    def _await_all_work(self) -> None:
        if not self.pace.await_all_work():
            self._remark(LATE)

    def _remark(self, text: str) -> None:
        self._connection.report(messages.Remark(self._connection.rank, text))

    def _serve(self) -> None:
        """A rank that waits in a barrier, with steps unsent, cannot know that another looks."""
        while not self._closed.wait(POLL_SECONDS):
            if self.pace.is_awaited:
                with self._changing():
                    now, since = time.monotonic(), self._idle_since
                    waits = since is not None and now > since + 2 * self.pace.step_seconds
                    if waits and not self._closed.is_set():
                        self._hand_in_between_steps()
