"""Checkpoints on disk: numbered folders of JSON and safetensors files, with their checksums."""

import contextlib
import hashlib
import shutil
from collections.abc import Iterator
from pathlib import Path

import msgspec

from platoon_like.center.layout import Layout
from platoon_like.config import resolve
from platoon_like.config.schema import Config, Sync
from platoon_like.config.warmup import Timings
from platoon_like.errors import Error, UsageError
from platoon_like.ipc.block import Span
from platoon_like.ipc.messages import WorkerState
from platoon_like.ipc.scores import Result, Score
from platoon_like.run.summary import WorkerSummary
from platoon_like.system import disk

FORMAT = 1
KEPT = 2
MANIFEST, SEAL = "manifest.json", "seal.json"
CENTER, MOMENTUM = "center.safetensors", "momentum.safetensors"
OPTIMIZERS = "optimizers.safetensors"  # in an adopted checkpoint, another machine's worker file


class Position(msgspec.Struct, frozen=True):
    """How far the run has come in its data. The cursor and the spans are this machine's."""

    examples: int
    epoch_size: int | None
    cursor: int
    owed: list[Span]  # handed out, but not trained on
    steps: int | None = None  # of all workers; where it is missing, the sum of their own counts
    budget_in_steps: bool = False
    whole_permutation: bool = True  # whether even a huge epoch is shuffled in memory
    others: dict[int, "Place"] = {}  # the other machines, as far as this center has their work
    streams: list[int] = []  # each rank's position, as far as the center has its work


class Place(msgspec.Struct, frozen=True):
    """A machine's place in its data, with which it can go on from another machine's checkpoint."""

    epoch_size: int | None
    cursor: int
    owed: list[Span]
    behind: WorkerState  # the counters of the worker that is furthest behind
    workers: list[WorkerSummary]
    epochs: int = 0  # how many the worker that is furthest ahead has finished
    streams: list[int] = []


class ValidationState(msgspec.Struct, frozen=True):
    """The validations so far."""

    last: Score | None
    leader: Score | None  # the best score of a periodic validation
    misses: int  # the periodic validations since that one
    period: int | None
    validated_at: int  # the run's examples after the latest periodic validation
    syncs: int | None = 0  # the exchanges that the center had had by then
    results: list[Result] = []


class Manifest(msgspec.Struct, frozen=True):
    config: str  # as TOML, since [user] may hold what JSON cannot
    live: Sync
    layout: Layout
    seconds: float
    position: Position
    workers: list[WorkerSummary]
    states: dict[int, WorkerState]
    all_syncs: int
    validation: ValidationState = msgspec.field(name="standing")
    warmed_up: bool = False  # there was a warm-up, and it is over
    switched_at: int | None = None  # the run's step at the end of the warm-up
    returned_at: int | None = None  # the run's step when it went back to lockstep, if it is there
    timings: Timings | None = None
    adopted: WorkerState | None = None  # `Place.behind`, if the center is another machine's


class _Seal(msgspec.Struct, frozen=True):
    format: int
    sha256: dict[str, str] = {}


class Checkpoint(msgspec.Struct, frozen=True):
    folder: Path
    manifest: Manifest

    @property
    def config(self) -> Config:
        return resolve.load(self.manifest.config)

    @property
    def states(self) -> dict[int, WorkerState]:
        """The workers' states whose files still exist. A user may delete them during a run."""
        states = self.manifest.states.items()
        return {rank: state for rank, state in states if (self.folder / worker_file(rank)).exists()}


def worker_file(rank: int) -> str:
    return f"worker-{rank}.safetensors"


class Checkpoints:
    """A run's `checkpoints/`. A folder has its bare number for a name only once it is whole."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.inbox = folder / "inbox"  # workers' files, until a checkpoint takes them in
        self.handover = self.inbox / "handover"  # for workers that come into lockstep
        self.common_state = self.inbox / "common"  # for all workers, as they go back to lockstep

    def newest(self) -> Checkpoint | None:
        """The newest checkpoint. Its checksums are not verified, so call `examine` first."""
        return next(map(_open, self._whole()), None)

    def examine(self) -> tuple[Checkpoint | None, dict[Path, str]]:
        """The newest sound checkpoint, and what is wrong with each that is newer."""
        damaged: dict[Path, str] = {}
        for folder in self._whole():
            if (fault := _fault(folder)) is None:
                return _open(folder), damaged
            damaged[folder] = fault
        if damaged:
            faults = "; ".join(f"{folder.name}: {why}" for folder, why in damaged.items())
            raise Error(f"every checkpoint in {self._folder} is damaged ({faults})")
        return None, {}

    @contextlib.contextmanager
    def writing(self, manifest: Manifest) -> Iterator[tuple[Path, Path]]:
        """Yields a folder to fill, and the name that it gets when it is safely on disk."""
        partial = self._folder / "partial"
        numbers = [int(path.stem) for path in self._folder.glob("*") if path.stem.isdecimal()]
        final = self._folder / f"{max(numbers, default=0) + 1:06}"
        try:
            partial.mkdir(parents=True)
            yield partial, final
            disk.write_json(partial / MANIFEST, manifest)
            sums = {path.name: _digest(path) for path in partial.iterdir()}
            disk.write_json(partial / SEAL, _Seal(FORMAT, sums))
            for path in (*partial.iterdir(), partial):
                disk.flush(path)
            partial.rename(final)
            disk.flush(self._folder)
            disk.flush(self._folder.parent)
            for old in self._whole()[KEPT:]:
                shutil.rmtree(old.rename(partial))
        except OSError as error:
            raise Error(f"cannot write to {self._folder}: {error.strerror}") from None
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def tidy(self) -> None:
        """Remove what belongs to no checkpoint."""
        for folder in (self.inbox, self._folder / "partial"):
            shutil.rmtree(folder, ignore_errors=True)

    def _whole(self) -> list[Path]:
        """The folders of the checkpoints that were written to the end, newest first."""
        numbered = (path for path in self._folder.glob("*") if path.name.isdecimal())
        return sorted(numbered, key=lambda path: int(path.name), reverse=True)


def _open(folder: Path) -> Checkpoint:
    return Checkpoint(folder, msgspec.json.decode((folder / MANIFEST).read_bytes(), type=Manifest))


def _fault(folder: Path) -> str | None:
    try:
        seal = msgspec.json.decode((folder / SEAL).read_bytes(), type=_Seal)
        if seal.format > FORMAT:
            raise UsageError(f"{folder} has format {seal.format}; upgrade platoon_like to read it")
        for name in {MANIFEST, CENTER, *seal.sha256}:
            if _digest(folder / Path(name).name) != seal.sha256.get(name):
                return f"{name} does not match its checksum"
    except OSError as error:
        return f"{Path(error.filename or folder).name}: {error.strerror}"
    except ValueError as error:
        return f"{SEAL}: {error}"
    return None


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
