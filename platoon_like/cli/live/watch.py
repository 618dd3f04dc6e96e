"""Shows a run's status again and again until the run ends."""

import contextlib
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from platoon_like.cli.live import view
from platoon_like.cli.live.pace import Pace
from platoon_like.cli.live.screen import Screen, is_terminal
from platoon_like.client import Client
from platoon_like.run.summary import Summary

REFRESH_SECONDS = 1
LINE_SECONDS = 10


def until_ended(directory: Path) -> None:
    """Show the live view on a terminal, or else a line now and then, until the run ends."""
    if is_terminal(sys.stdout.fileno()):
        with on_screen(sys.stdout.fileno()) as screen:
            keep_drawing(directory, screen)
    else:
        due = 0.0
        for summary, pace in _follow(directory):
            if time.monotonic() >= due:
                due = time.monotonic() + LINE_SECONDS
                print(view.line(summary, pace), flush=True)


@contextlib.contextmanager
def on_screen(fd: int) -> Iterator[Screen]:
    """A screen whose panel goes away at the end, and at Ctrl-Z."""

    def suspend(*_: object) -> None:
        screen.show(())
        signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTSTP)
        signal.signal(signal.SIGTSTP, suspend)

    with contextlib.closing(Screen(fd)) as screen:
        signal.signal(signal.SIGTSTP, suspend)
        yield screen


def keep_drawing(directory: Path, screen: Screen) -> None:
    encoding = sys.stdout.encoding
    for summary, pace in _follow(directory):
        lines = view.panel(summary, pace, *screen.size, encoding)
        screen.show([line.encode(encoding, "replace") for line in lines])
    screen.show(())


def _follow(directory: Path) -> Iterator[tuple[Summary, Pace]]:
    client, pace = Client(directory), Pace()
    while not (summary := msgspec.convert(client.status(), Summary)).ended:
        pace.observe(summary)
        yield summary, pace
        time.sleep(REFRESH_SECONDS)
