"""`platoon-like torchrun`: this process becomes torchrun."""

import argparse
import contextlib
import traceback
from collections.abc import Callable, Sequence

from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from platoon_like.config.entries import Entry
from platoon_like.config.schema import MAX_WORKERS
from platoon_like.errors import UsageError
from platoon_like.ipc.messages import JobEnded, Problem
from platoon_like.launcher.ddp.job import Job
from platoon_like.launcher.ddp.settings import config_for
from platoon_like.launcher.script import Script
from platoon_like.run.directory import RunDir
from platoon_like.system.process import describe_exit, noting_signals

Viewing = Callable[[RunDir], contextlib.AbstractContextManager[None]]


def launch(
    run: RunDir,
    arguments: list[str],
    file: Sequence[Entry],
    flags: Sequence[Entry],
    viewing: Viewing,
) -> int:
    """`arguments` are torchrun's, and so is the exit status that it returns."""
    parsed = torchrun.get_args_parser().parse_args(arguments)
    config = config_for(_ranks(parsed), file, flags)
    script = Script(parsed.training_script, parsed.training_script_args, parsed.module)
    with Job(run, config, script) as job:
        with viewing(job.run) if job.run else contextlib.nullcontext():
            ending = _torchrun(arguments)
        with noting_signals():  # torchrun's handlers would raise
            job.end(ending)
    return int(ending.state != "finished")


def _ranks(parsed: argparse.Namespace) -> int:
    try:
        ranks: int = torchrun.determine_local_world_size(parsed.nproc_per_node)
    except ValueError as error:
        raise UsageError(str(error)) from None
    if not 1 <= ranks <= MAX_WORKERS:
        raise UsageError(f"--nproc-per-node must be from 1 to {MAX_WORKERS}, not {ranks}")
    return ranks


def _torchrun(arguments: list[str]) -> JobEnded:
    try:
        torchrun.main(arguments)
    except (Exception, KeyboardInterrupt) as error:
        traceback.print_exception(error)
        return _ending(error)
    return JobEnded("finished", "script")


def _ending(error: BaseException) -> JobEnded:
    if isinstance(error, SignalException):
        return JobEnded("interrupted", error.sigval.name)
    if isinstance(error, KeyboardInterrupt):
        return JobEnded("interrupted", "SIGINT")
    if isinstance(error, ChildFailedError):
        rank, failure = error.get_first_failure()
        return JobEnded("failed", f"rank {rank}: {describe_exit(failure.exitcode)}")
    return JobEnded("failed", Problem.of(error).message)
