"""A panel that stays under the output that scrolls by in a terminal.

Between writes the cursor rests at the start of the line above the panel, so erasing from there
down removes the panel whatever its height, even after the window was resized. No mode of the
terminal stays changed, so a process that is killed leaves nothing to repair.
"""

import contextlib
import os
import threading
from collections.abc import Sequence

from platoon_like.launcher.relay import PROMPT_END

_ERASE_BELOW = b"\r\x1b[J"
_NO_WRAP, _WRAP = b"\x1b[?7l", b"\x1b[?7h"
_PLAIN = b"\x1b[m"


def is_terminal(fd: int) -> bool:
    return os.isatty(fd) and os.environ.get("TERM", "dumb") not in ("dumb", "unknown")


class Screen:
    """A terminal with output above and a panel below, which several threads may write to.

    If the terminal has closed, what is written is lost, and nothing is raised.
    """

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._lock = threading.RLock()
        self._panel: Sequence[bytes] = ()
        self._unfinished = b""  # a line with no newline yet, such as a progress bar
        self._drawn = False
        self._prompting = False  # the user may be typing, so the panel stays away

    @property
    def size(self) -> tuple[int, int]:
        """The columns and rows that a panel may take: half of the window's height."""
        columns = rows = 0
        with contextlib.suppress(OSError):
            columns, rows = os.get_terminal_size(self._fd)
        return columns or 80, max(1, (rows or 24) // 2)

    def show(self, panel: Sequence[bytes]) -> None:
        with self._lock:
            self._panel = panel
            self._draw(b"")

    def scroll(self, output: bytes) -> None:
        with self._lock:
            lines, newline, rest = (self._unfinished + output).rpartition(b"\n")
            self._prompting = rest.endswith(PROMPT_END)
            if self._prompting:
                newline, rest = newline + rest, b""
            # Of a line that rewrites itself, only the last version can be seen.
            self._unfinished = rest[rest.rstrip(b"\r").rfind(b"\r") + 1 :]
            self._draw(lines + newline)

    def close(self) -> None:
        with self._lock:
            self._panel = ()
            self.scroll(b"\n" if self._unfinished else b"")

    def _draw(self, lines: bytes) -> None:
        foreground = self._in_foreground()
        data = (_ERASE_BELOW if self._drawn and foreground else b"") + lines
        self._drawn = foreground and not self._prompting and bool(self._panel or self._unfinished)
        if self._drawn:
            panel = self._panel[: self.size[1]]
            back = b"\x1b[%dA" % len(panel) if panel else b""
            data += _NO_WRAP + b"\r\n".join([self._unfinished + _PLAIN, *panel])
            data += _WRAP + back + b"\r"
        with contextlib.suppress(OSError):
            while data:
                data = data[os.write(self._fd, data) :]

    def _in_foreground(self) -> bool:
        """Whether this job has the terminal. One that does not must not draw over the prompt."""
        try:
            return os.tcgetpgrp(self._fd) == os.getpgrp()
        except OSError:  # not our controlling terminal, so there are no jobs to respect
            return True
