"""The thread, in each machine's first rank, that joins its center with the other machines'."""

import contextlib
import threading
import time

import numpy as np
import torch.distributed as dist
from numpy.typing import NDArray

from platoon_like.center.layout import Layout
from platoon_like.center.native import Op
from platoon_like.center.passes import Pass
from platoon_like.center.store import Center
from platoon_like.cluster.centers import Centers
from platoon_like.cluster.link import Link
from platoon_like.cluster.timer import JoinTimer
from platoon_like.config.schema import NEVER
from platoon_like.errors import Error
from platoon_like.ipc.messages import Problem
from platoon_like.worker.ddp.connection import RankConnection
from platoon_like.worker.ddp.pace import ClusterPace
from platoon_like.worker.ddp.plan import Action, Contribution, Plan

TALK_SECONDS = 0.05  # at most, between two talks
POLL_SECONDS = 0.002
INTERFACE = "GLOO_SOCKET_IFNAME names the interface"


class Joins:
    """Ranks write their counts in their slots, and read what follows from them in the block."""

    def __init__(
        self,
        connection: RankConnection,
        pace: ClusterPace,
        center: Center,
        layout: Layout,
        store: dist.Store,
    ) -> None:
        """All machines make theirs together, from centers that hold the same weights."""
        self._connection, self._pace, self._center = connection, pace, center
        self._block, self._machines = block, machines = connection.block, connection.machines
        *self._slots, self._others = block.slots[: machines.own + 1]
        config = connection.config.cluster
        self._plan, self._timer = Plan(config.every), JoinTimer(config, self._passes)
        self._leaves_at = NEVER
        self._walk: Pass | None = None
        self._thread = threading.Thread(target=self._serve, name="platoon-like-joins", daemon=True)
        try:
            self._link = Link(store, machines, min(config.timeout_seconds, pace.timeout_seconds))
        except Error as error:
            raise Error(f"gloo cannot connect the machines: {error}, and {INTERFACE}") from None
        with contextlib.ExitStack() as undo:
            undo.callback(self._release)
            device = "cpu" if center.handle.on_host else connection.device
            self._centers = Centers(layout, self._link, self._run, device)
            self._centers.start_from_equal_weights()
            undo.pop_all()

    @property
    def sends_one_bit(self) -> bool:
        return self._plan.sends_one_bit

    def start(self) -> None:
        self._thread.start()

    def close(self, passes: int) -> None:
        """Once all have this machine's work up to there, since another's script may yet save."""
        if self._thread.is_alive():
            self._leaves_at = passes
            self._thread.join(self._pace.timeout_seconds)  # as DDP's last step would have waited
            self._leaves_at = -NEVER
            self._thread.join()
        self._release()

    def _serve(self) -> None:
        try:
            while self._talk(said := self._contribution()):
                self._pause(said)
        except Exception as error:
            self._pace.why_parted, self._block.pass_limit = Problem.of(error).message, 0
        self._others.passes, self._block.parted = NEVER, True
        self._link.close()

    def _pause(self, said: Contribution) -> None:
        """Usually until the next exchange, so that a step has one talk."""
        deadline = time.monotonic() + TALK_SECONDS
        while time.monotonic() < deadline:
            now = self._contribution()
            follows_a_look = said.passes <= self._plan.looked_at
            if now.passes > said.passes + (not follows_a_look):
                return
            if (now.handed_in, now.looks) != (said.handed_in, said.looks):
                return
            time.sleep(POLL_SECONDS)

    def _contribution(self) -> Contribution:
        slots = self._slots
        return Contribution(
            passes=self._passes(),
            handed_in=min(slot.handed_in for slot in slots),
            looks=[slot.looks_at for slot in slots],
            written_at=max(slot.written_at for slot in slots),
            has_failed=any(slot.handed_in == NEVER != slot.passes for slot in slots),
            leaves_at=self._leaves_at,
            wants_one_bit=self._timer.wants_one_bit,
        )

    def _talk(self, own: Contribution) -> bool:
        """Returns whether there will be another."""
        plan, block, machines = self._plan, self._block, self._machines
        action = plan.next(talk := self._link.talk(own))
        block.review_at = plan.review_at  # before any rank may get there
        block.pass_limit, block.looked_at = plan.limit, max(block.looked_at, plan.looked_at)
        self._others.passes = min(said.passes for j, said in enumerate(talk) if j != machines.index)
        if action in (Action.JOIN_BY_BITS, Action.JOIN_WHOLE):
            shares = [workers / machines.size for workers in machines.workers]
            with contextlib.nullcontext() if plan.is_awaited else self._timer.timing():
                self._centers.join(shares, whole=action is Action.JOIN_WHOLE)
            self._others.handed_in = plan.settled
        return action is not Action.PART

    def _passes(self) -> int:
        return int(min(slot.passes for slot in self._slots))

    def _run(self, op: Op, rows: NDArray[np.int64], plane: int, device: str) -> None:
        if not self._walk:
            self._walk = self._center.make_pass(device, self._check)
            self._walk.configure(self._connection.rule, *self._connection.config.sync.outer)
        self._walk.bind(rows)
        self._walk.settle()
        self._walk.run(op, plane=plane)

    def _check(self) -> None:
        if self._leaves_at == -NEVER:
            raise Error("a rank is stuck inside an exchange")

    def _release(self) -> None:
        self._link.close()
        if self._walk:
            self._walk.close()
