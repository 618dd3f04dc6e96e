"""The environment variables that tell a worker script where it runs."""

import os
from collections.abc import Iterable

from platoon_like.system import process
from platoon_like.system.process import Process

RUN = "PLATOON_LIKE_RUN"
DEVICE = "PLATOON_LIKE_DEVICE"
LAUNCHED_RANK = "_PLATOON_LIKE_RANK"  # set by the launcher alone
TORCHRUN = "_PLATOON_LIKE_TORCHRUN"  # the run directory, in the ranks of `platoon-like torchrun`


def kill_launched(run: str, ranks: Iterable[int]) -> None:
    """Kill the launched workers of these ranks, and every process that they have started.

    A child that has left its worker's process group is still known by the variables it inherited.
    """
    marks = {f"{LAUNCHED_RANK}={rank}".encode() for rank in ranks}
    for found, entries in process.environments():
        if os.fsencode(f"{RUN}={run}") in entries and marks.intersection(entries):
            found.kill()


def kill_ranks(run: str, but_those_with: Process | None = None) -> None:
    """The same for the ranks of `platoon-like torchrun`, or for those before a rank's restart."""
    mark, attempt = os.fsencode(f"{TORCHRUN}={run}"), b"TORCHELASTIC_RESTART_COUNT="
    attempts = {
        found: [entry for entry in entries if entry.startswith(attempt)]
        for found, entries in process.environments()
        if mark in entries
    }
    for found, own in attempts.items():
        if not but_those_with or own != attempts.get(but_those_with, own):
            found.kill()
