"""What the controller does for a DDP script: it reports, and passes the user's commands on."""

from typing import Any

import msgspec
from msgspec.structs import replace

from platoon_like.config import resolve
from platoon_like.config.settings import settings_at
from platoon_like.controller.ddp.record import Record
from platoon_like.controller.reporting.advice import frozen_center
from platoon_like.errors import Error, UsageError
from platoon_like.ipc import messages
from platoon_like.ipc.channel import Caller
from platoon_like.run.directory import RunDir
from platoon_like.run.summary import State
from platoon_like.system.process import Process

MAX_CHANGE_BYTES = 1000  # of one `set`, which must fit in the note that a rank sends the others


class Dispatcher:
    def __init__(self, run: RunDir, launcher: Process) -> None:
        self._run, self._launcher = run, launcher
        self._record = Record(run, config := run.read_config())
        self._sync = config.sync
        self._orders = messages.Orders()
        self._savers: list[tuple[int, Caller]] = []  # who waits, and for which save
        self.ended = False

    def handle(self, request: messages.Request, caller: Caller) -> None:
        try:
            if isinstance(request, messages.Save):
                self._orders = replace(self._orders, saves=self._orders.saves + 1)
                self._savers.append((self._orders.saves, caller))
            else:
                caller.reply(self._serve(request))
        except Error as error:
            caller.refuse(error)

    def tick(self) -> None:
        if not self.ended and not self._launcher.alive():
            self._end("interrupted", "the launcher was killed")
        elif not self.ended:
            self._record.write_what_is_due()

    def _serve(self, request: messages.Request) -> object:
        match request:
            case messages.RankStatus():
                return self._hear(request)
            case messages.JobEnded():
                self._end(request.state, request.reason)
                return None
            case messages.Status():
                return self._record.summary()
            case messages.Set():
                return self._change(request.changes)
            case messages.Valid():
                raise Error("a DDP script does its own evaluation; what it sees is the center")
            case messages.Stop():
                raise Error(
                    "a DDP script owns its loop, and cannot be asked to finish. "
                    f"`platoon-like save` writes its weights, and `kill {self._launcher.pid}` "
                    "sends the job SIGTERM"
                )
        raise Error("this run is a DDP script's, and takes no Worker and no command of yours")

    def _hear(self, status: messages.RankStatus) -> messages.Orders:
        """Only this machine's first rank is given the orders."""
        self._record.take(status)
        if status is not self._record.first:
            return messages.Orders()
        while self._savers and self._savers[0][0] <= status.saves:
            _, caller = self._savers.pop(0)
            if status.save_failure:
                caller.refuse(Error(status.save_failure))
            else:
                caller.reply(
                    messages.Written(str(self._run.center), self._record.summary().examples)
                )
        return self._orders

    def _change(self, changes: dict[str, Any]) -> messages.Changed:
        """The ranks adopt it together, at their next review."""
        if not self._sync.kind.elastic:
            raise UsageError(f"under {self._sync.rule} the ranks have no alpha and no tau to set")
        if {"eta", "sync.eta"} & changes.keys():
            raise UsageError("a DDP script's learning rate is the script's own")
        if len(msgspec.msgpack.encode(changes)) > MAX_CHANGE_BYTES:
            raise UsageError("that schedule is too long for `set`; give it in the config")
        first, now = self._record.first, self._record.summary()
        ranks, rate = (first.ranks, first.rate) if first else (1, None)
        self._sync = resolve.change(self._sync, changes, ranks, rate)
        self._orders = replace(self._orders, changes=[*self._orders.changes, changes])
        new = settings_at(self._sync, now.examples, ranks, rate, now.sync.tau)
        state = {k: getattr(now.sync, k) for k in ("warming_up", "staying", "switched_at", "bits")}
        self._record.note_change(changes, new := replace(new, **state))
        return messages.Changed(new, list(frozen_center(self._sync, now.examples, new.warming_up)))

    def _end(self, state: State, reason: str) -> None:
        self.ended = True
        self._record.end(state, reason)
        for _, caller in self._savers:
            caller.reply(None)
