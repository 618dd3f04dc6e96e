"""The address by which workers and commands find a live run's controller."""

import secrets
import shutil
import socket
from pathlib import Path
from typing import Self

import msgspec

from platoon_like.system import shared_memory
from platoon_like.system.process import Process


class Address(msgspec.Struct, frozen=True):
    """A live run's controller, and the names of all that it holds outside the run directory."""

    host: str
    process: Process
    token: str
    directory: tuple[int, int] | None = None  # the run directory's device and inode

    @classmethod
    def new(cls, directory: Path) -> Self:
        process = Process.current()
        token = f"{process.pid}-{secrets.token_hex(8)}"
        return cls(socket.gethostname(), process, token, _identity(directory))

    @property
    def local(self) -> bool:
        return self.host == socket.gethostname()

    @property
    def socket(self) -> Path:
        # Not in the run directory or TMPDIR: a socket's path is 107 bytes at most, and not on NFS.
        return Path("/tmp", f"platoon-like-{self.token}", "control")

    @property
    def block(self) -> str:
        return f"/platoon-like-{self.token}-block"

    @property
    def center(self) -> str:
        return f"/platoon-like-{self.token}-center"

    def belongs_to(self, directory: Path) -> bool:
        """Whether `directory` is this controller's run directory, and not a copy of it."""
        return not self.local or self.directory in (None, _identity(directory))

    def live(self) -> bool:
        return self.process.alive() and self.socket.exists()

    def clean_up(self) -> None:
        shared_memory.remove(self.block)
        shared_memory.remove(self.center)
        shutil.rmtree(self.socket.parent, ignore_errors=True)


def _identity(directory: Path) -> tuple[int, int]:
    status = directory.stat()
    return status.st_dev, status.st_ino
