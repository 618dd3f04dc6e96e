"""Gloo's threads free a collective's tensors after the script has gone on, and take the GIL for it.

A thread that is still doing so when Python exits aborts the process. PyTorch has no call that waits
for them, so they are found by name.
"""

import time

from platoon_like.system.process import is_a_thread_running

THREAD_NAME = "pt_gloo_runloop"
POLL_SECONDS, PATIENCE_SECONDS = 0.01, 5


def await_idle_threads() -> None:
    """A thread that waits for another rank counts as idle. One that stays busy is given up on."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)  # first, since one that waits for the GIL is not running
        if not is_a_thread_running(THREAD_NAME):
            return
