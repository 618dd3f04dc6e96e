"""A sweep's directory: its lock, the trials that it remembers, and the files of its results."""

import contextlib
import fcntl
import tomllib
from collections.abc import Iterator
from pathlib import Path

import msgspec
import tomli_w

from platoon_like.cli.report import spreadsheet
from platoon_like.cli.sweep import results
from platoon_like.cli.sweep.plan import SweepPlan
from platoon_like.cli.sweep.search import Search, Trial
from platoon_like.config import resolve
from platoon_like.errors import Error, UsageError
from platoon_like.run.directory import RunDir
from platoon_like.system import disk

TRIALS = "trials.toml"  # not JSON, which has no infinity for a [user] value


class _Saved(msgspec.Struct):
    plan: SweepPlan
    trials: list[Trial]


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make `folder`, and keep other sweeps out of it."""
    if RunDir(folder).claimed():
        raise UsageError(f"{folder} holds a run; choose another directory for the sweep")
    with contextlib.ExitStack() as held:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock = held.enter_context((folder / ".lock").open("w"))
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"a sweep is already running in {folder}") from None
        except OSError as error:
            raise UsageError(f"cannot use {folder} for a sweep: {error.strerror}") from None
        yield


def read_trials(folder: Path, plan: SweepPlan) -> list[Trial]:
    """Read the sweep's trials so far. Raises UsageError if they belong to another plan."""
    try:
        saved = msgspec.convert(tomllib.loads((folder / TRIALS).read_text("utf-8")), _Saved)
        difference = saved.plan.difference(plan)
    except FileNotFoundError:
        return []
    except (OSError, ValueError) as error:
        raise Error(f"cannot read {folder / TRIALS}: {error}") from None
    if difference:
        raise UsageError(
            f"{folder} holds a sweep with {difference}; repeat its command to continue it, "
            "or choose another directory"
        )
    return saved.trials


def save(folder: Path, search: Search) -> None:
    """Bring the trials, results.csv and best.toml up to date."""
    files = {TRIALS: tomli_w.dumps(msgspec.to_builtins(_Saved(search.plan, search.trials)))}
    if rows := results.rows(search):
        files["results.csv"] = spreadsheet.render(rows)
    if best := search.best:
        config = resolve.dump(search.plan.config(best.point))
        files["best.toml"] = f"# The best of a sweep: {best.name}.\n\n{config}"
    for name, text in files.items():
        with disk.replacing(folder / name) as partial:
            partial.write_text(text, "utf-8")
