"""The lines of events.jsonl. Each has its kind as `event`, then `time`, then its fields."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from platoon_like.config.placement import Row
from platoon_like.config.settings import Settings
from platoon_like.ipc.scores import Metrics
from platoon_like.run.summary import State, WorkerSummary


class Event(msgspec.Struct, tag_field="event", tag=str.lower, gc=False):
    pass


class Start(Event):
    pid: int
    devices: list[str]
    sync: Settings
    resumed: bool
    examples: int


class Connected(Event, tag="join"):
    rank: int
    pid: int
    device: str


class PathChecked(Event, tag="proof"):
    rank: int
    center: str | None
    problem: str | None


class Placement(Event):
    workers: list[Row]
    center: str
    nodes: tuple[int, ...]


class Center(Event):
    location: str
    bytes: int


class FirstStep(Event, tag="settings"):
    sync: Settings
    batch: int


class Progress(Event):
    examples: int
    seconds: float
    workers: list[WorkerSummary]


class Validation(Event):
    examples: int
    seconds: float
    metrics: Metrics
    best: bool


class Set(Event):
    examples: int
    changes: dict[str, Any]
    sync: Settings


class WarmedUp(Event, tag="warmed-up"):
    examples: int
    seconds: float
    sync: Settings


class Returned(Event):
    examples: int
    step: int
    reason: str


class Checkpoint(Event):
    path: str
    examples: int


class Leave(Event):
    rank: int
    failure: str | None


class WorkerLost(Event, tag="loss"):
    rank: int
    cause: str
    restarted: bool
    examples: int
    seconds: float


class Warned(Event, tag="warning"):
    text: str


class End(Event):
    state: State
    reason: str | None


# The kinds that `read` yields.
_Incident = Start | Connected | Set | WarmedUp | Returned | WorkerLost | Warned
_Read = _Incident | Placement | FirstStep | Progress | Validation | Checkpoint


def append(path: Path, event: Event) -> None:
    """Add an event to the file. A full disk loses the line, and does not end the run."""
    head = {"event": event.__struct_config__.tag, "time": time.time()}
    with contextlib.suppress(OSError), path.open("ab") as file:
        file.write(msgspec.json.encode(head | msgspec.structs.asdict(event)) + b"\n")


def read(path: Path, offset: int = 0) -> Iterator[Event]:
    """Yield the events from byte `offset` on, skipping torn lines and kinds that nobody reads."""
    decoder = msgspec.json.Decoder(_Read)
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(offset)
        for line in file:
            with contextlib.suppress(msgspec.DecodeError, UnicodeError):
                yield decoder.decode(line)
