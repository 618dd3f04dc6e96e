"""A rank's connection to the controller, which it never depends on for long."""

import contextlib
import os
from typing import Any

from platoon_like.config.machines import Machines
from platoon_like.errors import Error
from platoon_like.ipc import environment, messages
from platoon_like.run.directory import RunDir
from platoon_like.worker.connection import Connection


class RankConnection(Connection):
    ANSWER_SECONDS = 30

    def __init__(self, device: str, rank: int) -> None:
        """`rank` is on this machine."""
        self._silent = False  # the controller has failed to answer, and is asked no more
        run = RunDir(os.environ[environment.TORCHRUN])
        try:
            super().__init__(run, device, rank)
        except SystemExit:
            raise Error("it has ended") from None

    def locate(self, machines: Machines) -> None:
        """Only the ranks know them, and torchrun may change them at a restart."""
        self.machines = machines
        self.set_seeds()
        self.announce(messages.Located(self.rank, machines))

    def ask(self, request: messages.Request, reply_type: Any = None) -> Any:
        return self._channel.ask(request, reply_type, self.ANSWER_SECONDS)

    def announce(self, news: messages.News) -> None:
        """All ranks have the same, so only each machine's first passes it on."""
        if self.rank == 0:
            self.report(news)

    def report(self, news: messages.News) -> None:
        with contextlib.suppress(Error):
            if not self._silent:
                self._silent = True
                self.ask(news)
                self._silent = False

    def stay(self, reason: str | None, for_good: bool = True) -> None:
        """With no reason, there is no DDP module."""
        self.announce(messages.Stays(self.rank, reason, for_good))

    def close(self) -> None:
        self._channel.close()

    def _depend_on_the_controller(self) -> None:
        """The signals and the process are torchrun's."""
