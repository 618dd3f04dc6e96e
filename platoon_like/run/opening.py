"""Taking a run directory for a new run, or for one that goes on."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from platoon_like.config import entries
from platoon_like.config.entries import Entry
from platoon_like.config.machines import Machines
from platoon_like.config.resolve import as_tables, resolve
from platoon_like.config.schema import Config
from platoon_like.errors import UsageError
from platoon_like.run import events
from platoon_like.run.directory import RunDir
from platoon_like.run.log import Log
from platoon_like.system import disk


@dataclass(frozen=True)
class Keys:
    """The config keys that the user has given as flags. They override an earlier live `set`."""

    flagged: list[str]


@dataclass(frozen=True)
class Opened:
    run: RunDir
    config: Config
    keys: Keys
    lock: int  # the file descriptor that holds the directory's lock


@contextlib.contextmanager
def opening(
    run: RunDir,
    file: Sequence[Entry] | None,
    flags: Sequence[Entry],
    resume: bool,
    machines: Machines | None = None,
) -> Iterator[Opened]:
    """Lock the run directory, and write the config that the run starts or resumes with.

    `file` is the config file's entries, if one was given, and `machines` are given if there are
    several. A refusal changes nothing in the directory.
    """
    require_available(run, resume, machines)
    if not (resume and run.used()):
        resolve(file or [], flags)
    with run.locked() as lock:
        begin = _resuming if resume and run.used() else _starting
        with begin(run, file, flags, machines) as config:
            yield Opened(run, config, Keys([flag.key for flag in flags]), lock)


def require_available(run: RunDir, resume: bool, machines: Machines | None) -> None:
    """Refuse a directory that is in use, unless the run in it is resumed on the same machines.

    Each machine has its own part of the data, so a resume cannot change the machines.
    """
    if not (resume and run.used()):
        _require_unused(run)
        return
    before, now = map(_describe, (run.recorded_machines(), machines))
    if before != now:
        raise UsageError(f"the run in {run} was on {before}, and cannot be resumed on {now}")


def _describe(machines: Machines | None) -> str:
    if machines is None:
        return "one machine"
    return f"{len(machines.workers)} machines of {' + '.join(map(str, machines.workers))} workers"


def _require_unused(run: RunDir) -> None:
    if run.used():
        raise UsageError(
            f"{run} already holds a run; continue it with --resume (resume=True in Python), "
            "or choose another directory"
        )


@contextlib.contextmanager
def _starting(
    run: RunDir, file: Sequence[Entry] | None, flags: Sequence[Entry], machines: Machines | None
) -> Iterator[Config]:
    _require_unused(run)
    with contextlib.ExitStack() as undo:
        disk.keep_content(run.config, undo)
        run.claim(config := resolve(file or [], flags), machines)
        undo.pop_all()
    yield config


@contextlib.contextmanager
def _resuming(
    run: RunDir, file: Sequence[Entry] | None, flags: Sequence[Entry], machines: Machines | None
) -> Iterator[Config]:
    """Prepare the directory for a resume, and undo that if the attempt fails before its first step.

    Some refusals, such as that of another model, come only once the workers have started.
    """
    latest, damaged = run.checkpoints.examine()
    if latest is None:
        _require_no_result(run)
    if file is None:
        file = list(entries.from_tables(as_tables(latest.config if latest else run.read_config())))
    seed = [entries.checked("run.seed", latest.config.run.seed)] if latest else []
    config = resolve(seed, file, flags, earlier=latest.config if latest else None)
    log, offset = Log(run), disk.size(run.events)
    with contextlib.ExitStack() as undo:
        _keep_records(run, config, undo)
        run.claim(config, machines)
        for folder, fault in damaged.items():
            log.warn(f"the checkpoint {folder} is damaged ({fault}); going on from the one before")
            undo.callback(folder.rename(folder.with_suffix(".damaged")).rename, folder)
        if latest is None:
            log.say(f"the run in {run} has no checkpoint, and starts from the beginning")
            for path in (run.center, run.best):
                _move_aside(path, log, undo)
        elif config.run.seed != latest.config.run.seed:
            log.warn("run.seed has changed, so this epoch repeats some examples and misses others")
        try:
            yield config
        finally:
            progress = events.FirstStep | events.Checkpoint
            trained = any(isinstance(event, progress) for event in events.read(run.events, offset))
            if trained or not run.claimed() or run.outcome().state != "failed":
                undo.pop_all()


def _require_no_result(run: RunDir) -> None:
    """Refuse to start again over a saved center, which may hold weeks of training."""
    saved = any(isinstance(event, events.Checkpoint) for event in events.read(run.events))
    finished = run.claimed() and run.read_summary().state == "finished"
    if run.center.exists() and (saved or finished):
        raise UsageError(
            f"the run in {run} has no checkpoint left to go on from, and starting again would "
            f"replace its {run.center.name}; choose another directory"
        )


def _keep_records(run: RunDir, config: Config, undo: contextlib.ExitStack) -> None:
    for path in (run.config, run.command, run.summary, run.trace):
        disk.keep_content(path, undo)
    logs = (run.log_of(rank, config) for rank in range(len(config.devices)))
    for path in (run.events, run.controller_log, *logs):
        disk.keep_content(path, undo, only_grows=True)


def _move_aside(path: Path, log: Log, undo: contextlib.ExitStack) -> None:
    if path.exists():
        names = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(1))
        aside = path.rename(next(name for name in names if not name.exists()))
        undo.callback(aside.rename, path)
        log.say(f"the earlier attempt's {path.name} is now {aside.name}")
