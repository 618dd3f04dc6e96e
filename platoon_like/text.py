"""How numbers, tables and users' own words are written in messages, views and reports."""

import json
from collections.abc import Sequence
from typing import Any, Literal

_BYTES = {"MB": 10**6, "MiB": 2**20}


def printable(text: str) -> str:
    """`text` with its control characters spelled out, so that it cannot steer a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def number(value: float) -> str:
    """Write a number with four significant digits, and with no exponent at everyday sizes."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


def sizes(one: float, other: float, unit: Literal["MB", "MiB"] = "MB") -> tuple[str, str]:
    """Two counts of bytes for a message that compares them.

    They are given in `unit`, or in bytes where rounding would make them look alike or hide one.
    """
    first, second = (round(size / _BYTES[unit]) for size in (one, other))
    if (first == second and one != other) or (one and not first) or (other and not second):
        return f"{one:,.0f} bytes", f"{other:,.0f} bytes"
    return f"{first:,} {unit}", f"{second:,} {unit}"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.{1 if seconds >= 1 else 2}f} s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes:02} min" if hours else f"{minutes} min {rest:02} s"


def setting(value: Any) -> str:
    """A config's value, much as it is typed after `--set KEY=`."""
    return value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)


def table(lines: Sequence[Sequence[object]]) -> list[str]:
    """Align cells in columns. Importing rich for this would delay the start of every run."""
    cells = [[str(cell) for cell in line] for line in lines]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in cells]
