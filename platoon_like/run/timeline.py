"""What each worker did when. Workers write records, and the controller makes trace.json of them."""

import contextlib
import enum
import os
import shutil
import struct
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, ParamSpec

import msgspec

from platoon_like.config.schema import Config
from platoon_like.errors import Error
from platoon_like.run.directory import RunDir
from platoon_like.system import disk

MAX_EVENTS = 100_000  # of all workers together
RECORD = struct.Struct("<BBhdd")  # kind, lane, stripe or -1, begin, end

P = ParamSpec("P")


class Kind(enum.IntEnum):
    TRAIN = 0
    WAIT = 1
    STRIPE = 2
    VALIDATE = 3


class Lane(enum.IntEnum):
    SCRIPT = 0
    BACKGROUND = 1


class Timeline:
    """One rank's records, unbuffered so that they outlive a worker that is killed.

    Times are from time.monotonic(), which is one clock for all of a machine's processes.
    """

    def __init__(self, run: RunDir, config: Config, rank: int) -> None:
        self._file = os.open(_parts(run) / str(rank), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        self._room = _share(config) - os.fstat(self._file).st_size

    def add(self, kind: Kind, begin: float) -> None:
        """Note what the script's thread has done from `begin` until now."""
        self._write(RECORD.pack(kind, Lane.SCRIPT, -1, begin, time.monotonic()))

    def add_pass(self, stamps: Iterable[list[float]], background: bool) -> None:
        """Note a pass, given when each stripe's lock was asked for, taken and done with."""
        if self._room <= 0:
            return
        lane, records, previous = Lane(background), [], 0.0
        for stripe, (asked, taken, done) in enumerate(stamps):
            if asked:
                records.append(RECORD.pack(Kind.WAIT, lane, stripe, asked, taken))
            # A GPU's stripe is locked and queued while the one before it is still at work.
            records.append(RECORD.pack(Kind.STRIPE, lane, stripe, max(taken, previous), done))
            previous = done
        self._write(b"".join(records))

    def between(self, step: Callable[P, None]) -> Callable[P, None]:
        """Wrap `step`, so that the time between two of its calls is noted as training."""
        returned = 0.0

        def traced(*arguments: P.args, **keywords: P.kwargs) -> None:
            nonlocal returned
            if returned:
                self.add(Kind.TRAIN, returned)
            step(*arguments, **keywords)
            returned = time.monotonic()

        return traced

    def close(self) -> None:
        self._room = 0
        os.close(self._file)

    def _write(self, records: bytes) -> None:
        if self._room > 0:
            try:
                os.write(self._file, records[: self._room])
                self._room -= len(records)
            except OSError:  # a full disk ends the timeline, and not the run
                self._room = 0


@contextlib.contextmanager
def collecting(run: RunDir, config: Config, warn: Callable[[str], None]) -> Iterator[None]:
    """Let workers keep timelines if the run is traced, and write trace.json afterwards."""
    if not config.run.trace:
        yield
        return
    parts, origin = _parts(run), time.monotonic()
    shutil.rmtree(parts, ignore_errors=True)  # an earlier controller's, perhaps on another clock
    parts.mkdir()
    try:
        yield
    finally:
        try:
            with disk.replacing(run.trace) as partial:
                events = list(_events(parts, config, origin, warn))
                partial.write_bytes(msgspec.json.encode({"traceEvents": events}))
        except Error as error:
            warn(str(error))
        shutil.rmtree(parts, ignore_errors=True)


def _events(
    parts: Path, config: Config, origin: float, warn: Callable[[str], None]
) -> Iterator[dict[str, Any]]:
    """Yield all ranks' records in the Chrome trace format, whose times are microseconds."""
    for rank, device in enumerate(config.devices):
        if not (path := parts / str(rank)).exists():
            continue
        data = path.read_bytes()
        if len(data) >= _share(config):
            warn(f"trace.json holds {MAX_EVENTS:,} events at most, and ends before the run does")
        records = list(RECORD.iter_unpack(data[: len(data) - len(data) % RECORD.size]))
        name = "validator" if rank == len(config.run.devices) else f"worker {rank}"
        yield _label("process_name", f"{name} ({device})", rank, Lane.SCRIPT)
        for lane in sorted({Lane(record[1]) for record in records}):
            yield _label("thread_name", lane.name.lower(), rank, lane)
        for kind, lane, stripe, *times in records:
            begin, end = (round((moment - origin) * 1e6) for moment in times)
            event = {"name": Kind(kind).name.lower(), "ph": "X", "ts": begin, "dur": end - begin}
            yield event | _row(rank, lane) | ({"args": {"stripe": stripe}} if stripe >= 0 else {})


def _label(what: str, name: str, rank: int, lane: int) -> dict[str, Any]:
    return {"name": what, "ph": "M", "args": {"name": name}} | _row(rank, lane)


def _row(rank: int, lane: int) -> dict[str, Any]:
    # Viewers take 0 for the kernel's idle task, and expect no two processes to share a thread.
    return {"pid": rank + 1, "tid": 1000 * lane + rank + 1}


def _share(config: Config) -> int:
    """The bytes that one rank may write."""
    return MAX_EVENTS // len(config.devices) * RECORD.size


def _parts(run: RunDir) -> Path:
    return run.path / ".trace"
