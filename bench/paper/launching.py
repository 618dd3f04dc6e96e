"""Launching the experiments, each of which is a deterministic run of four workers."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import platoon_like
from platoon_like.run.directory import RunDir

WORKERS = 4
PERIODS = (1, 4, 16, 64)
BETA = 0.9


@contextlib.contextmanager
def finished(script: str, seed: int = 0, **tables: dict[str, Any]) -> Iterator[RunDir | None]:
    """Run a script to its end, and yield the run's directory, or None if the run diverged."""
    tables["run"] = {"devices": ["cpu"] * WORKERS, "deterministic": True, "seed": seed}
    with tempfile.TemporaryDirectory() as folder:
        try:
            platoon_like.launch(Path(__file__).with_name(script), config=tables, run_dir=folder)
        except platoon_like.Error as error:
            if "NaN" not in str(error):
                raise
            yield None
        else:
            yield RunDir(folder)
