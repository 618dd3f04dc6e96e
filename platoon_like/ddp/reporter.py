"""A thread that tells the controller how this rank is doing, and brings back the user's commands.

Training never waits for it. So a controller that is slow, dead or absent costs the job nothing.
"""

import contextlib
import threading
import time

from platoon_like.ddp.status import Status, say
from platoon_like.errors import Error
from platoon_like.ipc import messages
from platoon_like.ipc.channel import Channel
from platoon_like.run.directory import RunDir
from platoon_like.system.process import Process

PERIOD_SECONDS, CLOSING_SECONDS = 0.5, 2


class Reporter:
    def __init__(self, status: Status, run: RunDir | None) -> None:
        self._status, self._run = status, run
        self._process, self._began = Process.current(), time.monotonic()
        self._orders = messages.Orders()
        self._saves_done = 0
        self._was_heard = False
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="platoon-like-status", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Send the last status. If no controller has ever listened, print the last lines here."""
        self._closing.set()
        self._thread.join(CLOSING_SECONDS)
        if self._status.rank == 0 and not self._was_heard:
            say("\nplatoon-like: ".join(self._status.verdict()))

    def _serve(self) -> None:
        with contextlib.suppress(Error, OSError):
            while self._run and not (address := self._run.address()):
                if self._closing.wait(PERIOD_SECONDS):
                    return
            if self._run and address and address.live():
                with contextlib.closing(Channel(address)) as channel:
                    self._report(channel)
                    while not self._closing.wait(PERIOD_SECONDS):
                        self._report(channel)
                    self._report(channel)

    def _report(self, channel: Channel) -> None:
        status, before = self._status, self._orders
        if not status.is_save_due:
            self._saves_done = before.saves
        report = messages.RankStatus(
            rank=status.rank,
            ranks=status.ranks,
            process=self._process,
            device=status.device,
            steps=status.steps,
            examples=status.examples,
            exchanges=status.exchanges,
            seconds=time.monotonic() - self._began,
            wait_seconds=status.wait_seconds,
            sync=status.settings(),
            rate=status.rate,
            step_seconds=status.step_seconds,
            verdict=status.verdict(),
            incidents=list(status.incidents),
            saves=self._saves_done,
            save_failure=status.save_failure,
        )
        self._orders, self._was_heard = channel.ask(report, messages.Orders), True
        status.changes += self._orders.changes[len(before.changes) :]
        if self._orders.saves > before.saves:
            status.is_save_due = True
