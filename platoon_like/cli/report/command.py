"""Reads run directories, and writes the report's files."""

import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from platoon_like.cli.report import spreadsheet
from platoon_like.cli.report.comparison import Comparison
from platoon_like.cli.report.history import History
from platoon_like.errors import Error, UsageError
from platoon_like.run.directory import RunDir
from platoon_like.system import extras
from platoon_like.text import printable

PAGE = "report.html"


def report(
    directories: Sequence[Path], page: Path | None, csv: Path | None, target: float | None
) -> Path:
    """Write the page, and the table if asked. Returns the page's path."""
    extras.require("report", "a report")
    from platoon_like.cli.report.page import render  # needs the extra

    if target is not None and not math.isfinite(target):
        raise UsageError(f"--target must be a number, not {target}")
    paths = dict.fromkeys(path for directory in directories for path in _runs_in(directory))
    shared = os.path.commonpath([path.parent for path in paths])  # which the runs' names leave out
    runs = [History.read(RunDir(path), str(path.relative_to(shared))) for path in paths]
    comparison = Comparison(runs, target)
    page = page or (directories[0] / PAGE if len(directories) == 1 else Path(PAGE))
    if csv and csv.resolve() == page.resolve():
        raise UsageError(f"the page and --csv are both {csv}")
    _write(page, render(comparison))
    if csv:
        _write(csv, spreadsheet.render(comparison.rows()))
    for warning in comparison.warnings():
        print(f"platoon-like: warning: {printable(warning)}", file=sys.stderr)
    return page


def _write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8", newline="")
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None


def _runs_in(directory: Path) -> list[Path]:
    """The directory if it is a run, or else the runs right under it, such as a sweep's trials."""
    directory = Path(os.path.normpath(directory.absolute()))
    try:
        if RunDir(directory).claimed():
            return [directory]
        return sorted(path for path in directory.glob("*") if RunDir(path).claimed()) or [directory]
    except OSError as error:
        raise Error(f"cannot read {directory}: {error.strerror}") from None
