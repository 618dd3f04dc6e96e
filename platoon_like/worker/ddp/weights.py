"""A rank's weights after the switch: its own while it trains, the center while the script looks,
and the script's wherever that has written to them.
"""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist

from platoon_like.center import native
from platoon_like.center.native import Op
from platoon_like.center.store import Center
from platoon_like.errors import Error
from platoon_like.ipc import messages
from platoon_like.ipc.messages import Problem
from platoon_like.run.weights import HostWeights
from platoon_like.worker import attaching
from platoon_like.worker.ddp.connection import RankConnection
from platoon_like.worker.ddp.joins import Joins
from platoon_like.worker.ddp.model import DDPModel
from platoon_like.worker.ddp.pace import ClusterPace, Pace
from platoon_like.worker.ddp.writes import Writes, Written
from platoon_like.worker.exchange.replica import Replica
from platoon_like.worker.settings import LiveSettings

OWN_WRITES = "the script keeps changing its weights between steps"
WRITES_APART = 20  # passes, for two writes not to be a habit
HAND_IN, POLL_SECONDS = "platoon-like-hand-in", 0.05  # a thread
GRACE_SECONDS = 1  # after a backward pass, until a rank is taken to have no step to come
LATE = "a rank was too far behind, so the script has seen a center without its latest steps"


def describe(error: Exception) -> str:
    """As a reason to be with DDP. Advice on attach() does not apply here."""
    return Problem.of(error).message.partition("; ")[0].partition(". Convert")[0]


class Look(NamedTuple):
    """It lasts until the rank trains again."""

    own: HostWeights
    written: Written  # by the script before it, and so still in the model


class SharedWeights:
    """After a failure it leaves the weights alone, and asks the ranks to review."""

    def __init__(self, connection: RankConnection, model: DDPModel, timeout_seconds: float) -> None:
        self._connection, self._slot, self.model = connection, connection.slot, model
        self.pace = (ClusterPace if connection.machines.several else Pace)(
            connection, timeout_seconds
        )
        self.settings = LiveSettings(connection)
        self.settings.refresh()  # so that a later loss of the controller does no harm
        survey = model.survey()
        attaching.check_path(connection, survey)
        rate = model.optimizers.rate if model.optimizers else None
        request = messages.Attach(connection.rank, survey.layout, False, rate)
        handle = connection.ask(request, messages.Attached).handle
        self._center = center = Center.open(handle, connection.block.locks, connection.device)
        self._replica = Replica(connection, self.settings, model, survey, center)
        if connection.rank == 0:
            self._replica.transfer(Op.PUSH)
            if self._replica.exchange(Op.EXCHANGE, 0.5):  # of equal values, which it checks
                raise Error("the model holds NaN or infinity")
        self._writes = Writes(model.tensors())
        self._look: Look | None = None
        self._written_at = -WRITES_APART  # the pass
        self._unsent = self._syncs_seen = 0
        self._lock, self._closed = threading.RLock(), threading.Event()
        self._thread: threading.Thread | None = None
        self._is_stepping, self._busy_until = False, time.monotonic()
        self.joins: Joins | None = None
        self.failure: str | None = None

    def connect(self, store: dist.Store | None) -> None:
        """Pull the center, once each machine has filled its own. A `store` leads to the others.

        No rank may train until all have, or one would count the others' work twice.
        """
        self._replica.transfer(Op.PULL)
        if store and self._connection.rank == 0 and isinstance(self.pace, ClusterPace):
            layout = self._replica.layout
            self.joins = Joins(self._connection, self.pace, self._center, layout, store)

    def start(self) -> None:
        """Once all have connected."""
        with self._changing():
            self.settings.follow(self.model.optimizers)
        self._thread = threading.Thread(target=self._serve, name=HAND_IN, daemon=True)
        self._thread.start()
        if self.joins:
            self.joins.start()

    def begin_forward(self) -> None:
        with self._changing():
            self._resume()

    def end_forward(self) -> None:
        """No step may follow, as after the last batches of an accumulation."""
        with self._changing():
            if not self._look:
                self._writes.mark()

    def go_on(self, stepping: bool = False) -> None:
        """With a backward pass or an optimizer's step, which need its own weights."""
        with self._changing():
            self._is_stepping |= stepping
            if self._look:
                self._resume()
                self._writes.mark()
            self._busy_until = time.monotonic() + GRACE_SECONDS

    def end_step(self) -> None:
        with self._changing():
            self._is_stepping, self._busy_until = False, time.monotonic()
            self._unsent += 1
            self.settings.refresh()
            if self._unsent >= self.settings.tau or self.pace.is_looked_at:
                self._hand_in()
            self._writes.mark()

    def look(self) -> None:
        with self._changing():
            if self.failure:
                self._remark(f"the script has seen one rank's own weights, because {self.failure}")
            if self._look or self.failure:
                return
            self._hand_in_between_steps()
            written, tensors = self._writes.since_the_mark(), self._replica.layout.tensors
            if all(tensor.name in written.names for tensor in tensors if tensor.trained):
                return
            self._await_all_work()
            self._look = Look(self._replica.copy_out(), written)
            self._replica.show_center()
            if written.names:
                self._replica.put_back(self._look.own, {t.name for t in tensors} - written.names)
            self._writes.mark(exactly=True)
            torch.clear_autocast_cache()

    def fail(self, reason: str) -> None:
        self.failure = self.failure or reason
        self.pace.give_up()

    def close(self) -> None:
        """The model keeps what it holds."""
        with self._changing():
            self._hand_in_between_steps()
        with self._changing():
            self._closed.set()
            passes = self.pace.passes
            self.pace.leave()
            if self.joins:
                self.joins.close(passes)
            self.settings.end_rate_factor()
            self._replica.close()
        if self._thread:
            self._thread.join()  # or it might be the one to free DDP

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except Exception as error:
                self.fail(describe(error))

    def _resume(self) -> None:
        look, self._look, self._busy_until = self._look, None, time.monotonic()
        if self.failure:
            return
        written = self._writes.take()
        if look:
            written |= look.written
            self._replica.prepare()
            self._replica.put_back(look.own, keep=written.names)
            torch.clear_autocast_cache()
        if written.new_weights:
            self._pass_on_writes()

    def _hand_in(self) -> None:
        if self.failure:
            return
        if self._unsent:
            self._exchange()
        self.pace.hand_in()

    def _exchange(self) -> None:
        self._replica.measure()
        if self._replica.exchange(self._connection.rule.op, self.settings.alpha):
            rank = self._connection.machines.rank(self._connection.rank)
            raise Error(f"the weights of rank {rank} hold NaN or infinity")
        total = native.add(self._connection.block.address_of("all_syncs"), 1)
        self._slot.syncs += 1
        self._slot.staleness = total - 1 - self._syncs_seen
        self._syncs_seen, self._unsent = total, 0

    def _hand_in_between_steps(self) -> None:
        """An exchange would spoil what the script has written."""
        if self._unsent and not (self._look or self._writes.since_the_mark().names):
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
        self.pace.await_all_writes()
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
                    idle = time.monotonic() - self._busy_until
                    waits = not self._is_stepping and idle > 2 * self.pace.step_seconds
                    if waits and not self._closed.is_set():
                        self._hand_in_between_steps()
