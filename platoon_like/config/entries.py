"""Settings as users type them, in a file or on the command line, checked one by one."""

import copy
import difflib
import json
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, get_args

import msgspec

from platoon_like.config.schema import SCHEDULED, Config
from platoon_like.errors import UsageError

MAX_FILE_BYTES = 1 << 20

SECTIONS = Config.__struct_fields__
_TYPES = {
    f"{section.name}.{key.name}": key.type
    for section in msgspec.structs.fields(Config)
    if section.name != "user"
    for key in msgspec.structs.fields(section.type)
}


@dataclass(frozen=True)
class Entry:
    """One setting. `key` is like "sync.tau"; `typed` is what the user wrote, such as "--tau"."""

    key: str
    value: Any
    typed: str


def checked(key: str, value: Any, typed: str | None = None) -> Entry:
    typed = typed or key
    if key.startswith("user."):
        return Entry(key, value, typed)
    if key not in _TYPES:
        raise UsageError(f"unknown key {typed}; the nearest is {_nearest(key)}")
    try:
        clean = msgspec.convert(_tidy(value, fold_case=key != "validation.metric"), _TYPES[key])
    except msgspec.ValidationError:
        wanted = get_args(_TYPES[key])[-1].description
        shown = json.dumps(value, default=str, ensure_ascii=False)
        raise UsageError(f"{typed} must be {wanted}, not {shown:.80}") from None
    if key in SCHEDULED and isinstance(clean, list):
        starts = [start for start, _ in clean]
        if starts[:1] != [0] or any(a >= b for a, b in pairwise(starts)):
            raise UsageError(
                f"{typed} is a schedule, so its examples must start at 0 and rise, "
                "as in [[0, 64], [1_000_000, 4]]"
            )
    return Entry(key, clean, typed)


def from_file(path: Path) -> list[Entry]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise UsageError("a config may be 1 MiB at most")
        text = data.decode("utf-8-sig")
        return list(from_tables(tomllib.loads(text)))
    except OSError as error:
        raise UsageError(f"cannot read the config {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}: line {line} is not UTF-8; save the file as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        last_line = f"line {len(text.splitlines())}, the end of the file"
        detail = str(error).replace("(at end of document", f"(at {last_line}")
        raise UsageError(f"{path} is not valid TOML: {detail}") from None
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def from_tables(tables: Mapping[str, Any]) -> Iterator[Entry]:
    for section, table in tables.items():
        if not isinstance(table, Mapping):
            if section in SECTIONS:
                raise UsageError(f"{section} must be a section, written [{section}]")
            yield checked(section, table)
        elif section not in SECTIONS:
            nearest = difflib.get_close_matches(section.lower(), SECTIONS, n=1, cutoff=0)[0]
            raise UsageError(f"unknown section [{section}]; the nearest is [{nearest}]")
        elif section == "user":
            yield Entry("user", copy.deepcopy(dict(table)), "user")  # its keys may hold dots
        else:
            yield from (checked(f"{section}.{key}", value) for key, value in table.items())


def from_arguments(
    config: str | os.PathLike[str] | Mapping[str, Any] | None, workers: int | None
) -> tuple[list[Entry] | None, list[Entry]]:
    """Turn the Python API's arguments into a config file's entries, if any, and flags' entries."""
    flags = [] if workers is None else [checked("run.workers", workers, "workers")]
    if isinstance(config, Mapping):
        return list(from_tables(config)), flags
    return None if config is None else from_file(Path(config)), flags


def parse_value(text: str) -> Any:
    """Read a value from the command line as TOML, a number like `.5`, or else a bare string."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return float(text) if re.fullmatch(r"-?\.\d+(e-?\d+)?", text) else text


def parse_assignment(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise UsageError(f"expected KEY=VALUE, not {text!r}")
    return key.strip(), parse_value(value)


def _tidy(value: Any, fold_case: bool) -> Any:
    """Normalize a value before it is checked.

    `1e6` becomes an int, "EASGD" becomes "easgd", and NumPy's values become Python's.
    """
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_tidy(item, fold_case) for item in value]
    if isinstance(value, float):
        return int(value) if value.is_integer() else float(value)
    if isinstance(value, str) and fold_case:
        return value.strip().lower()
    return value


def _nearest(key: str) -> str:
    """The known key that the user most likely meant, which may be in another section."""
    section, _, name = key.lower().rpartition(".")
    name = {"lr": "eta", "learning_rate": "eta"}.get(name, name)

    def likeness(known: str) -> float:
        its_section, its_name = known.split(".")
        ratio = difflib.SequenceMatcher(None, name, its_name).ratio()
        return ratio + 0.2 * (its_section == section)

    return max(_TYPES, key=likeness)
