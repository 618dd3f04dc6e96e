"""A delay that no plain script could place."""

import time
from unittest import mock

from platoon_like.worker.ddp.connection import RankConnection


def late_at_the_switch():
    """For rank 0, which tells the controller while the others go on."""
    announce = RankConnection.announce

    def slowly(connection, news):
        time.sleep(0.1 * (connection.rank == 0))
        announce(connection, news)

    return mock.patch.object(RankConnection, "announce", slowly)
