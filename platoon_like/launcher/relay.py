"""Showing the workers' output, prefixed by rank, and keeping it in their logs."""

import contextlib
import os
import select
import selectors
import subprocess
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from platoon_like.system.output import Output

LONGEST_LINE = 1 << 16
DRAIN_SECONDS = 1
STDOUT, STDERR = 1, 2
PROMPT_END = (b") ", b"> ", b": ", b"? ")
TRACEBACK = b"Traceback (most recent call last):\n"


@dataclass
class _Stream:
    """One worker's standard output or standard error."""

    rank: int
    pipe: IO[bytes]
    terminal: int
    log: Path
    partial: bytes = b""
    mid_line: bool = False  # a prompt has been shown, so what follows needs no prefix
    frames: list[bytes] = field(default_factory=list)  # the lines of an unfinished traceback


class Relay:
    """Copies the workers' output, byte for byte, to our own output and to their logs.

    A closed terminal or a full disk loses output, but does not fail the run. A reader that falls
    behind slows the run while `must_wait()` holds, and after that misses lines.
    """

    def __init__(self, must_wait: Callable[[], bool], shows_prompts: bool = False) -> None:
        self._shows_prompts = shows_prompts
        self._outputs = {terminal: Output(terminal, must_wait) for terminal in (STDOUT, STDERR)}
        self._selector = selectors.DefaultSelector()
        self._first_to_show: dict[int, int] = {}  # the rank, by the traceback's hash
        self._last_error: dict[int, bytes] = {}

    def add(self, rank: int, process: subprocess.Popen[bytes], log: Path) -> None:
        self._last_error.pop(rank, None)
        for pipe, terminal in ((process.stdout, STDOUT), (process.stderr, STDERR)):
            assert pipe, "the process was started with pipes"
            self._selector.register(pipe, selectors.EVENT_READ, _Stream(rank, pipe, terminal, log))

    def pump(self, seconds: float) -> bool:
        """Relay the output that comes within `seconds`. Return whether there was any."""
        ready = self._selector.select(seconds)
        for key, _ in ready:
            self._read(key.data)
        return bool(ready)

    def last_words(self, rank: int) -> str:
        """Return the last line that a worker wrote to standard error before it ended."""
        self._drain()
        return self._last_error.get(rank, b"").decode(errors="replace").strip()[:300]

    def close(self) -> None:
        self._drain()
        for key in self._selector.get_map().values():
            key.data.pipe.close()
        self._selector.close()

    def _drain(self) -> None:
        deadline = time.monotonic() + DRAIN_SECONDS
        while self.pump(0) and time.monotonic() < deadline:
            pass

    def _read(self, stream: _Stream) -> None:
        data = os.read(stream.pipe.fileno(), LONGEST_LINE)
        # Progress bars end their lines with a carriage return.
        lines = (stream.partial + data).splitlines(keepends=True)
        stream.partial = b""
        prompts = self._shows_prompts and data.endswith(PROMPT_END) and len(data) < select.PIPE_BUF
        if lines and not (prompts or lines[-1].endswith((b"\n", b"\r"))):
            if data and len(lines[-1]) < LONGEST_LINE:
                stream.partial = lines.pop()
            else:
                lines[-1] += b"\n"
        if not data:
            self._selector.unregister(stream.pipe)
            stream.pipe.close()
        if stream.terminal == STDERR and (worded := [line for line in lines if line.strip()]):
            self._last_error[stream.rank] = worded[-1]
        with contextlib.suppress(OSError), stream.log.open("ab") as log:
            log.write(b"".join(lines))
        lines = [*self._without_repeats(stream, lines), *([] if data else stream.frames)]
        shown = b"".join((prefix := b"[%d] " % stream.rank) + line for line in lines)
        if shown:
            shown, stream.mid_line = shown[len(prefix) * stream.mid_line :], prompts
        with contextlib.suppress(OSError):
            while shown and self._outputs[stream.terminal].has_room():
                shown = shown[os.write(stream.terminal, shown[: select.PIPE_BUF]) :]

    def _without_repeats(self, stream: _Stream, lines: list[bytes]) -> Iterator[bytes]:
        """Drop a traceback that another worker has shown, as when all run into the same bug."""
        for line in lines:
            if line == TRACEBACK or (stream.frames and line.startswith(b" ")):
                stream.frames.append(line)
            elif frames := stream.frames:
                stream.frames, trace = [], b"".join(frames)
                if self._first_to_show.setdefault(hash(trace), stream.rank) == stream.rank:
                    yield from frames
                if self._first_to_show.setdefault(hash(trace + line), stream.rank) == stream.rank:
                    yield line
            else:
                yield line
