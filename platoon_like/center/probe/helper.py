"""Starting a probe's helper process, and talking to it in lines of JSON."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from typing import IO, TypeVar

import msgspec

from platoon_like.center.integrity import Finding
from platoon_like.center.probe.messages import Own, Visitor
from platoon_like.system.process import describe_exit

T = TypeVar("T")

POLL_SECONDS = 0.005


class Helper:
    """A running helper process. Its output goes to files, which cannot fill up as pipes do."""

    def __init__(self, job: Own | Visitor, who: str, leads_a_session: bool = False) -> None:
        self._who, self._answers = who, 0
        self._failure: Finding | None = None
        self._out, self._err = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
        self._popen = subprocess.Popen(
            [sys.executable, "-Pm", "platoon_like.center.probe", msgspec.json.encode(job)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=self._out,
            stderr=self._err,
            start_new_session=leads_a_session,
        )
        assert self._popen.stdin, "it was started with a pipe"
        self.pid, self._in = self._popen.pid, self._popen.stdin

    @property
    def has_ended(self) -> bool:
        return self._popen.poll() is not None

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    def tell(self, message: object) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._in.write(msgspec.json.encode(message) + b"\n")

    def answer(self, kind: type[T], deadline: float) -> T | Finding:
        """Wait for the helper's next answer. If it has ended or hung, a finding says so instead."""
        while not self._failure:
            has_ended, lines = self.has_ended, _lines(self._out)[:-1]
            if len(lines) > self._answers:
                self._answers += 1
                return msgspec.json.decode(lines[self._answers - 1], type=kind)
            if has_ended:
                words = "".join(f" ({line})" for line in [*filter(None, _lines(self._err))][-1:])
                ending = describe_exit(self._popen.returncode)
                self._failure = Finding(f"the test on {self._who} ended: {ending}{words}")
            elif time.monotonic() > deadline:
                self._failure = Finding(f"the test on {self._who} hung")
            time.sleep(POLL_SECONDS)
        return self._failure

    def close(self) -> None:
        self._popen.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # it may be stuck in the driver
            self._popen.wait(1)
        for file in (self._in, self._out, self._err):
            file.close()


def _lines(file: IO[bytes]) -> list[str]:
    data = os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0)
    return data.decode(errors="replace").split("\n")
