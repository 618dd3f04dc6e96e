"""Tables as CSV, safe to open in a spreadsheet."""

import csv
import io
from collections.abc import Mapping, Sequence
from typing import Any

from platoon_like.text import printable, setting

_FORMULA_STARTS = ("=", "+", "-", "@")


def render(rows: Sequence[Mapping[str, Any]]) -> str:
    """Write rows as CSV. Every row has the same keys, which become the header."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_cell, rows[0]))
    writer.writerows(map(_cell, row.values()) for row in rows)
    return text.getvalue()


def _cell(value: Any) -> float | str | None:
    if value is None or (isinstance(value, int | float) and not isinstance(value, bool)):
        return value
    text = printable(setting(value))
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
