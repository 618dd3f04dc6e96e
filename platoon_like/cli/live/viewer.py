"""The live view of a run that this process launches.

A process of its own draws it, so the launcher neither waits for rich to load nor runs threads,
and what the controller says after the launcher was killed is still shown.
"""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterator

from platoon_like.cli.live.screen import is_terminal
from platoon_like.run.directory import RunDir

OUTPUTS = (1, 2)
CLOSING_SECONDS = 10


@contextlib.contextmanager
def viewing(run: RunDir) -> Iterator[None]:
    """Show the live view, with what this process and its children write scrolling above it.

    There is no view if either output is redirected: `tee` or a pager would write over it.
    """
    if not all(map(is_terminal, OUTPUTS)):
        yield
        return
    viewer = subprocess.Popen(
        [sys.executable, "-Pm", "platoon_like.cli.live", str(run)],
        stdin=subprocess.PIPE,
        preexec_fn=_ignore_ending_signals,
    )
    assert viewer.stdin, "it was started with a pipe"
    try:
        with viewer.stdin, diverting(viewer.stdin.fileno()):
            yield
    finally:
        with contextlib.suppress(subprocess.TimeoutExpired):
            viewer.wait(CLOSING_SECONDS)


@contextlib.contextmanager
def diverting(destination: int) -> Iterator[None]:
    """Send standard output and standard error, ours and our children's, to a descriptor."""
    with contextlib.ExitStack() as restore:
        for fd in OUTPUTS:
            original = os.dup(fd)
            restore.callback(os.close, original)
            restore.callback(os.dup2, original, fd)
            os.dup2(destination, fd)
        yield


def _ignore_ending_signals() -> None:
    """The viewer ends when its input does, and not at the signals that end a run."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
