"""Removing the shared memory and the sockets of runs that were killed outright.

A controller holds a file lock on each of its segments and on its socket's folder. The lock tells a
live run from a dead one even across containers, where process ids mean nothing.
"""

import contextlib
import fcntl
import os
import re
import shutil
import time
from pathlib import Path

from platoon_like.system.process import Process

FOLDERS = (Path("/dev/shm"), Path("/tmp"))
NAME = re.compile(r"platoon-like-(?P<pid>\d+)-[0-9a-f]{16}(-.+)?")
YOUNG_SECONDS = 60


def remove() -> None:
    for path in (path for folder in FOLDERS for path in folder.glob("platoon-like-*")):
        with contextlib.suppress(OSError):  # locked, or gone meanwhile
            if name := NAME.fullmatch(path.name):
                _remove_if_dead(path, int(name["pid"]))


def _remove_if_dead(path: Path, pid: int) -> None:
    status = path.lstat()
    not_yet_locked = time.time() - status.st_ctime < YOUNG_SECONDS and Process.of(pid).alive()
    if status.st_uid != os.getuid() or not_yet_locked:
        return
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
    finally:
        os.close(descriptor)
