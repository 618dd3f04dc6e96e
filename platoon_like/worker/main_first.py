"""Work that one worker does before the others, such as filling a cache."""

import contextlib
import time
from collections.abc import Iterator

from platoon_like.worker.connection import Connection

POLL_SECONDS = 0.02


class MainFirst:
    """The workers are taken to come to the same blocks in the same order, as under DDP."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._blocks = connection, 0
        self._closed = False

    def close(self) -> None:
        """Once they train, they no longer do."""
        self._closed = True

    @contextlib.contextmanager
    def block(self, local: bool = True) -> Iterator[bool]:
        """The others wait until the lead has been through: this machine's if `local`, or else the
        run's. Yields whether this worker is the first in it.
        """
        if self._closed:
            yield True
            return
        connection, store = self._connection, self._connection.machines.store
        self._blocks += 1
        run, attempt = connection.run, connection.attempt
        if store and not local:
            run, attempt = connection.main_run, store.prefix.rpartition("/")[2]
        done = run.path / ".prepared" / f"{attempt}-{self._blocks}"
        done.parent.mkdir(exist_ok=True)
        # A listing, since NFS remembers a file's absence.
        while (first := done not in done.parent.iterdir()) and not self._goes_first(local):
            connection.check()
            time.sleep(POLL_SECONDS)
        yield first
        done.touch()

    def wait(self) -> None:
        """Until the run's lead has come here too."""
        with self.block(local=False):
            pass

    def _goes_first(self, local: bool) -> bool:
        connection = self._connection
        return connection.rank == connection.block.lead if local else connection.leads
