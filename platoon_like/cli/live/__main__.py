"""Copies standard input to the terminal, above the live view of the run in RUN_DIR."""

import contextlib
import os
import sys
import threading
import time
from pathlib import Path

from platoon_like.cli.live.watch import keep_drawing, on_screen
from platoon_like.errors import Error


def draw() -> None:
    """Keep the panel up to date, and try again after any error.

    The run may not have begun, or may be too busy to answer. Its launcher says if it fails.
    """
    while True:
        with contextlib.suppress(Error):
            keep_drawing(Path(sys.argv[1]), screen)
        time.sleep(0.25)


with on_screen(sys.stdout.fileno()) as screen:
    threading.Thread(target=draw, daemon=True).start()
    while output := os.read(sys.stdin.fileno(), 1 << 16):
        screen.scroll(output)
os._exit(0)  # without waiting for an answer that the other thread may never get
