"""What a probe and its helpers tell each other."""

import msgspec

from platoon_like.center.integrity import Finding
from platoon_like.center.store import Handle
from platoon_like.hardware.machine import Gpu


class Visitor(msgspec.Struct, frozen=True, tag=True):
    """The job of a helper that stands in for a worker."""

    device: str
    cpus: tuple[int, ...] = ()
    trains: bool = True  # a validator's path is checked, and not timed


class Own(msgspec.Struct, frozen=True, tag=True):
    """The job of the helper that stands in for the controller."""

    locations: list[str]
    visitors: list[Visitor]
    nodes: list[int]
    gpus: dict[str, Gpu]
    prefix: str
    seconds: float  # the time limit of one visit

    @property
    def segments(self) -> list[str]:
        """The names of all the shared memory that the probe may make.

        There is one for each visitor's scratch center, then the timed center's, then its locks'.
        """
        return [f"{self.prefix}-{index}" for index in range(len(self.visitors) + 2)]


class Timing(msgspec.Struct, frozen=True):
    """Tells the owner the model's size once it is known, and how much of it to time."""

    model_bytes: int
    timed_bytes: int


class Check(msgspec.Struct, frozen=True, tag=True):
    """Asks a visitor to check its path to a scratch center. It answers with a `Finding`."""

    handle: Handle


class Race(msgspec.Struct, frozen=True, tag=True):
    """Asks the visitors to time their exchanges, all at once. Each answers with a `Finding`."""

    handle: Handle
    locks: str
    visitors: int


class Outcome(msgspec.Struct, frozen=True):
    location: str
    findings: list[Finding]  # one for each visitor or, once timed, for each visitor that trains
    contexts: dict[str, int] = {}  # the bytes that the helpers' CUDA contexts take on each GPU

    @property
    def problem(self) -> str | None:
        return next((finding.problem for finding in self.findings if finding.problem), None)

    @property
    def bytes_per_second(self) -> float:
        """Of all visitors together. It is 0 unless they were timed."""
        return sum(finding.bytes_per_second or 0 for finding in self.findings)
