"""A run directory: the files that a run leaves, and the address of its controller."""

import contextlib
import fcntl
import os
import secrets
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Self

import msgspec
from msgspec.structs import replace

from platoon_like.config import resolve
from platoon_like.config.machines import Machines
from platoon_like.config.schema import Config
from platoon_like.config.settings import settings_at
from platoon_like.errors import Error, UsageError
from platoon_like.ipc.address import Address
from platoon_like.run.checkpoint import Checkpoints
from platoon_like.run.summary import State, StepSeconds, Summary
from platoon_like.system import disk

STARTUP_SECONDS = 60
LOCK_SECONDS = 5  # for a run that has just been killed to let go of its directory
LEASE_SECONDS = 100  # for NFS to drop the lock of a machine that has died, which takes it 90
RESERVE_BYTES = 1 << 18  # room for the last summary, should the disk fill up


class InUse(UsageError):
    """Another live run holds the lock on the run directory."""


class RunDir:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()
        self.best = self.path / "best.safetensors"
        self.center = self.path / "center.safetensors"
        self.events = self.path / "events.jsonl"
        self.trace = self.path / "trace.json"
        self.logs = self.path / "logs"
        self.controller_log = self.logs / "controller.log"
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self.config = self.path / "resolved.toml"
        self.command = self.path / "command.json"
        self.summary = self.path / "summary.json"
        self.machines_file = self.path / "machines.json"
        self.loaded = self.path / ".loaded"  # by a rank that has run launcher/ddp/bootstrap
        self._address = self.path / "controller.json"
        self._lock, self._reserve = self.path / ".lock", self.path / ".reserve"

    def __str__(self) -> str:
        return str(self.path)

    @classmethod
    def fresh(cls) -> Self:
        return cls(Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"))

    def of_machine(self, index: int) -> "RunDir":
        """A machine's directory: the run's own for machine 0, and one inside it for the others."""
        return RunDir(self.path / "machines" / str(index)) if index else self

    def lead(self, machines: Machines) -> "RunDir":
        """The run's own directory, which is machine 0's, found from any machine's directory."""
        return self if machines.leads else RunDir(self.path.parents[1])

    def machines(self, config: Config) -> Machines:
        return self.recorded_machines() or Machines.single(config)

    def recorded_machines(self) -> Machines | None:
        """The machines in machines.json, or None for a run on one machine, which has none."""
        try:
            return msgspec.json.decode(self.machines_file.read_bytes(), type=Machines)
        except FileNotFoundError:
            return None
        except (OSError, msgspec.DecodeError) as error:
            raise Error(f"cannot read {self.machines_file}: {error}") from None

    def log_of(self, rank: int, config: Config) -> Path:
        """The log file of the worker or validator that has `rank` on this machine."""
        if rank == len(config.run.devices):
            return self.logs / "validator.log"
        return self.logs / f"worker-{self.machines(config).rank(rank)}.log"

    def claim(
        self, config: Config, machines: Machines | None = None, under_torchrun: bool = False
    ) -> None:
        """Write the files that a run starts or resumes with. Call it while `locked`."""
        if machines:
            disk.write_json(self.machines_file, machines)
        self.write_config(config)
        self.withdraw()
        sync = settings_at(config.sync, 0, len(config.run.devices), None)
        times = StepSeconds() if under_torchrun else msgspec.UNSET
        self.write_summary(Summary(sync=sync, step_seconds=times))
        with contextlib.suppress(Error), disk.replacing(self._reserve) as partial:
            partial.write_bytes(os.urandom(RESERVE_BYTES))  # zeros might be compressed away

    @contextlib.contextmanager
    def locked(self, wait: bool = True) -> Iterator[int]:
        """Keep other runs out, for as long as the descriptor that it yields is open anywhere."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = self._lock.open("ab")
        except OSError as error:
            raise UsageError(f"cannot use {self} as a run directory: {error.strerror}") from None
        with lock:
            if not (self._take(lock) or (wait and self._await(lock))):
                raise InUse(f"the run in {self} is still live; stop it first")
            yield lock.fileno()

    def used(self) -> bool:
        """Whether any run has left something here that a new one would overwrite."""
        files = (self.config, self.summary, self.events, self.best, self.center)
        return any(map(disk.size, files))

    def claimed(self) -> bool:
        """Whether a run has got as far as writing its first summary here."""
        return self.summary.is_file()

    def read_config(self) -> Config:
        try:
            return resolve.load(self.config.read_text("utf-8"))
        except (OSError, ValueError) as error:
            raise Error(f"cannot read {self.config}: {error}") from None

    def write_config(self, config: Config) -> None:
        text = resolve.dump(config)
        with disk.replacing(self.config) as partial:
            self.logs.mkdir(parents=True, exist_ok=True)
            partial.write_text(text, "utf-8")

    def read_summary(self) -> Summary:
        try:
            return msgspec.json.decode(self.summary.read_bytes(), type=Summary)
        except (FileNotFoundError, NotADirectoryError):
            raise UsageError(f"there is no run in {self}") from None
        except (OSError, msgspec.DecodeError) as error:
            raise Error(f"cannot read {self.summary}: {error}") from None

    def write_summary(self, summary: Summary) -> None:
        if summary.ended:
            with contextlib.suppress(OSError):
                self._reserve.unlink()
        disk.write_json(self.summary, summary)

    def mark_ended(self, state: State, reason: str) -> None:
        """Record an ending in the summary, unless it has one already."""
        if not (summary := self.read_summary()).ended:
            self.write_summary(replace(summary, state=state, reason=reason))

    def publish(self, address: Address) -> None:
        disk.write_json(self._address, address)

    def withdraw(self) -> None:
        self._address.unlink(missing_ok=True)

    def address(self) -> Address | None:
        """The controller's address, from when it listens until it has ended in good order."""
        address = self._published()
        return address if address and address.belongs_to(self.path) else None

    def find_controller(self) -> Address | None:
        """The live controller, waiting for one that is starting. None if it has ended."""
        deadline = time.monotonic() + STARTUP_SECONDS
        while True:
            opening = self._is_locked()  # a resume holds the lock before it rewrites the summary
            summary, address = self.read_summary(), self.address()
            if address and address.live():
                return address
            if address and not address.local and not summary.ended:
                raise Error(f"the run in {self} is on {address.host}; do this there")
            starting = summary.state == "starting" and not self._published()
            if not (opening or starting) or time.monotonic() > deadline:
                return None
            time.sleep(0.01)

    def outcome(self) -> Summary:
        """The summary of a run whose controller is gone, with an ending even if none was saved."""
        if (summary := self.read_summary()).ended:
            return summary
        if self._published() and not self.address():
            return replace(summary, state="interrupted", reason="a copy of a run that was live")
        return replace(summary, state="failed", reason="the controller died")

    def _take(self, lock: IO[bytes]) -> bool:
        return _try_lock(lock, fcntl.LOCK_EX) and not ((found := self.address()) and found.live())

    def _await(self, lock: IO[bytes]) -> bool:
        """Wait for the lock, and for longer if its holder may have died with another machine."""
        if self._retry(lock, LOCK_SECONDS):
            return True
        if not (address := self.address()) or address.live():
            return False
        waiting = f"waiting up to {LEASE_SECONDS} s for {address.host} to let go of {self}"
        print(f"platoon-like: {waiting}", file=sys.stderr)
        return self._retry(lock, LEASE_SECONDS - LOCK_SECONDS)

    def _retry(self, lock: IO[bytes], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not (taken := self._take(lock)) and time.monotonic() < deadline:
            time.sleep(0.05)
        return taken

    def _published(self) -> Address | None:
        try:
            return msgspec.json.decode(self._address.read_bytes(), type=Address)
        except (FileNotFoundError, msgspec.DecodeError):  # a power cut may leave it empty
            return None

    def _is_locked(self) -> bool:
        with contextlib.suppress(OSError), self._lock.open("rb") as lock:
            return not _try_lock(lock, fcntl.LOCK_SH)
        return False


def _try_lock(file: IO[bytes], kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # a cluster file system without locks: the controller's address is all we have
    return True
