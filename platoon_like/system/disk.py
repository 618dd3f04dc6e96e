"""Writing files so that a crash or a full disk harms no earlier one."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import msgspec

from platoon_like.errors import Error


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, which replaces `path` if the block succeeds."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        yield partial
        partial.replace(path)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_json(path: Path, value: msgspec.Struct) -> None:
    with replacing(path) as partial:
        partial.write_bytes(msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def flush(path: Path) -> None:
    """Make a file's content, or a folder's entries, survive a power cut."""
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def size(path: Path) -> int:
    """A file's size in bytes, or 0 if it is not there."""
    try:
        return path.stat().st_size
    except OSError:
        return 0


def keep_content(path: Path, undo: contextlib.ExitStack, only_grows: bool = False) -> None:
    """Make closing `undo` put a file back as it is now, or remove it if there is none now."""
    if not path.exists():
        undo.callback(path.unlink, missing_ok=True)
        return
    status = path.stat()
    undo.callback(os.utime, path, ns=(status.st_atime_ns, status.st_mtime_ns))
    if only_grows:
        undo.callback(os.truncate, path, status.st_size)
    else:
        undo.callback(path.write_bytes, path.read_bytes())
