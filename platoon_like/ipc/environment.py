"""The environment variables that tell a worker script where it runs."""

import os
from collections.abc import Iterable

from platoon_like.system import process

RUN = "PLATOON_LIKE_RUN"
DEVICE = "PLATOON_LIKE_DEVICE"
LAUNCHED_RANK = "_PLATOON_LIKE_RANK"  # set by the launcher alone

# For the ranks of a DDP script. launcher/ddp/bootstrap reads them too, by these names.
DDP_CONFIG = "_PLATOON_LIKE_DDP_CONFIG"  # as TOML
DDP_RUN = "_PLATOON_LIKE_DDP_RUN"  # the run directory, or nothing
DDP_LAUNCHER = "_PLATOON_LIKE_DDP_LAUNCHER"  # the launcher's process id


def kill_launched(run: str, ranks: Iterable[int]) -> None:
    """Kill the launched workers of these ranks, and every process that they have started.

    A child that has left its worker's process group is still known by the variables it inherited.
    """
    marks = {f"{LAUNCHED_RANK}={rank}".encode() for rank in ranks}
    for found, entries in process.environments():
        if os.fsencode(f"{RUN}={run}") in entries and marks.intersection(entries):
            found.kill()
