"""Accelerate's `main_process_first`, for work such as filling a cache before the training."""

import contextlib
import sys
import time
from collections.abc import Iterator

from platoon_like.worker.connection import Connection

POLL_SECONDS = 0.02


class MainFirst:
    """Lets the lead worker through a block first. All must reach the same blocks in one order."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._blocks = connection, 0
        self._closed = False

    def install(self) -> None:
        """Replace Accelerate's barriers, which wait for nobody, since it sees only one process."""
        if accelerate := sys.modules.get("accelerate"):
            accelerate.PartialState.main_process_first = lambda _: self.block(local=False)
            accelerate.PartialState.local_main_process_first = lambda _: self.block(local=True)
            accelerate.PartialState.wait_for_everyone = lambda _: self.wait()

    def close(self) -> None:
        """Make blocks stop waiting, since workers no longer reach the same ones once they train."""
        self._closed = True

    @contextlib.contextmanager
    def block(self, local: bool) -> Iterator[None]:
        """Make the other workers wait until the lead has been through the block.

        The lead is this machine's if `local`, and otherwise the first machine's.
        """
        if self._closed:
            yield
            return
        connection, store = self._connection, self._connection.machines.store
        self._blocks += 1
        run, attempt = connection.run, connection.attempt
        if store and not local:
            run, attempt = connection.main_run, store.prefix.rpartition("/")[2]
        done = run.path / ".prepared" / f"{attempt}-{self._blocks}"
        done.parent.mkdir(exist_ok=True)
        # A listing, since NFS remembers a file's absence.
        while done not in done.parent.iterdir() and not self._goes_first(local):
            connection.check()
            time.sleep(POLL_SECONDS)
        yield
        done.touch()

    def wait(self) -> None:
        """Wait until the first machine's lead has come here too."""
        with self.block(local=False):
            pass

    def _goes_first(self, local: bool) -> bool:
        connection = self._connection
        return connection.rank == connection.block.lead and (local or connection.machines.leads)
