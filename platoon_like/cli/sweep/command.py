"""Running a sweep's trials, one after another, each on all the devices."""

import errno
import os
import shutil
import signal
import sys
from pathlib import Path

from platoon_like.cli.live import viewer
from platoon_like.cli.report.command import report
from platoon_like.cli.report.history import History
from platoon_like.cli.sweep import directory, results
from platoon_like.cli.sweep.plan import SweepPlan
from platoon_like.cli.sweep.search import Search, Trial
from platoon_like.config import entries
from platoon_like.config.resolve import as_tables
from platoon_like.config.schema import Config
from platoon_like.errors import Error, UsageError
from platoon_like.launcher.script import Script
from platoon_like.launcher.supervisor import supervise
from platoon_like.run.directory import RunDir
from platoon_like.run.opening import opening
from platoon_like.system import extras
from platoon_like.system.process import noting_signals
from platoon_like.text import printable

SIGNALLED = 128  # a run that a signal ended exits with this plus the signal's number
DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
MAKE_ROOM = "make room on the disk, and the same command continues the sweep"


def sweep(folder: Path, plan: SweepPlan, count: int | None) -> int:
    """Run the trials that `folder` lacks, and return the exit status."""
    if not (plan.module or Path(plan.script).is_file()):
        raise UsageError(f"there is no script {plan.script}")
    search = Search(plan, count)
    extras.require(*(("report", "a sweep") if plan.grid else ("sweep", "a search")))
    try:
        with directory.locked(folder):
            search.trials = directory.read_trials(folder, plan)
            _introduce(folder, search)
            if number := _run_trials(folder, search):
                _say(f"interrupted by {number.name}; the same command continues the sweep")
                return SIGNALLED + number
            _conclude(folder, search)
    except (Error, OSError) as error:
        if _blames_the_disk(error):
            raise Error(f"{printable(str(error))}; {MAKE_ROOM}") from None
        raise
    return 0


def _introduce(folder: Path, search: Search) -> None:
    limits = {unit: getattr(search.base.stop, unit) for unit in ("examples", "epochs", "steps")}
    budget = " or ".join(f"{limit:,} {unit}" for unit, limit in limits.items() if limit)
    so_far = f", {len(search.ranked)} of them done" if search.ranked else ""
    _say(f"sweep in {folder}: {search.count} trials of {budget}{so_far}")
    if search.plan.trial_config({}) != search.base:
        _say("trials ignore validation.patience, stop.target and stop.seconds")


def _conclude(folder: Path, search: Search) -> None:
    directory.save(folder, search)
    print(*results.lines(search), sep="\n", flush=True)
    if runs := [folder / t.name for t in search.trials if RunDir(folder / t.name).claimed()]:
        report(runs, folder / "report.html", None, search.base.stop.target)
    if not search.best:
        raise Error(f"no trial finished with a score; their logs are in {folder}")
    _say(f"results.csv, report.html and best.toml are in {folder}")


def _run_trials(folder: Path, search: Search) -> signal.Signals | None:
    """Run the remaining trials. Returns the signal that cut them short, if one did."""
    warned: set[str] = set()
    with noting_signals() as signals:
        while trial := _next_trial(folder, search):
            directory.save(folder, search)
            if signals:
                return signals[0]
            _say(f"{trial.name} of {search.count}: {results.describe(trial.point)}")
            if number := _run(run := RunDir(folder / trial.name), search.plan, trial):
                return number
            directory.save(folder, search)
            outcome = results.outcome(trial, search.base.validation.metric)
            _say(f"  {outcome}" + (" (best)" if trial is search.best else ""))
            for text in sorted(_warnings(run) - warned):
                warned.add(text)
                _say(f"  warning: {text}")
            if not trial.point and trial.rate is None:
                _say("the script's learning rate is unknown; to search eta too, set sync.eta")
    return None


def _warnings(run: RunDir) -> set[str]:
    if not run.claimed():
        return set()
    history = History.read(run, run.path.name)
    losses = (f"{history.name} lost a worker: {loss.cause}" for loss in history.lost_workers[:1])
    return {*history.warnings, *losses}


def _next_trial(folder: Path, search: Search) -> Trial | None:
    if not search.trials or search.trials[-1].state != "begun":
        if (point := search.next_point()) is None:
            return None
        if (path := folder / f"trial-{len(search.trials) + 1:03}").exists():
            raise UsageError(f"{path.absolute()} is in the way; choose another directory")
        search.trials.append(Trial(path.name, point))
    return search.trials[-1]


def _run(run: RunDir, plan: SweepPlan, trial: Trial) -> signal.Signals | None:
    """Run `trial` and fill in its result. After a signal or an error it stays "begun"."""
    try:
        config = plan.trial_config(trial.point)
    except UsageError as error:
        trial.state, trial.reason = "refused", str(error)
        return None
    script = plan.trial_script(trial.point, run)
    if not _has_result(run) and (status := _launch(run, config, script)) > SIGNALLED:
        return signal.Signals(status - SIGNALLED)
    if not (run.claimed() and (summary := run.read_summary()).ended):
        raise Error(f"{trial.name} could not write its summary, as on a full disk; {MAKE_ROOM}")
    if _blames_the_disk(summary.reason):
        raise Error(f"{trial.name} failed: {summary.reason}")
    if summary.state == "finished" and not summary.last:
        shutil.rmtree(run.path)  # so that the same command tries it again
        raise UsageError(
            "a sweep ranks trials by validation, and the script has no validate function; "
            "pass one as attach(..., validate=function)"
        )
    trial.state = "finished" if summary.state == "finished" else "failed"
    trial.reason, trial.rate = summary.reason, summary.sync.rate
    trial.examples, trial.seconds = summary.examples, summary.seconds
    trial.score = summary.best.metrics[config.validation.metric] if summary.best else None
    return None


def _launch(run: RunDir, config: Config, script: Script) -> int:
    """Launch a trial's run. Its output goes to a log, and a terminal shows only the live view."""
    try:
        run.logs.mkdir(parents=True, exist_ok=True)
        log = (run.logs / "output.log").open("ab")
    except OSError as error:
        raise Error(f"cannot write in {run}: {error.strerror}") from None
    file = list(entries.from_tables(as_tables(config)))
    with log, viewer.viewing(run), viewer.diverting(log.fileno()):
        try:
            return supervise(opening(run, file, [], resume=True), script)
        except Error as error:
            if _blames_the_disk(error) or not _has_result(run):
                raise
            return error.exit_status  # the controller died


def _has_result(run: RunDir) -> bool:
    """Whether a run has finished or failed, other than by a full disk, which tells us nothing."""
    if not run.claimed():
        return False
    summary = run.read_summary()
    return summary.state in ("finished", "failed") and not _blames_the_disk(summary.reason)


def _blames_the_disk(reason: object) -> bool:
    return any(os.strerror(code) in str(reason) for code in DISK_FULL)


def _say(text: str) -> None:
    print(f"platoon-like: {printable(text)}", file=sys.stderr)
