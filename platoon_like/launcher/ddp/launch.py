"""This process becomes torchrun, with a controller beside it and our bootstrap in its ranks."""

import argparse
import contextlib
import itertools
import os
import subprocess
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path

from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from platoon_like.config.entries import Entry
from platoon_like.config.schema import MAX_WORKERS, Config
from platoon_like.errors import Error, UsageError
from platoon_like.ipc import environment, messages
from platoon_like.ipc.channel import Channel
from platoon_like.launcher.ddp.settings import config_for
from platoon_like.launcher.script import Script
from platoon_like.run.directory import InUse, RunDir
from platoon_like.system.process import describe_exit, noting_signals

BOOTSTRAP = Path(__file__).with_name("bootstrap")
ENDING_SECONDS = 10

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
    if parsed.run_path and parsed.start_method == "fork":
        _say("forked ranks do not run our bootstrap, so the run stays with DDP")
        return int(_torchrun(arguments).state != "finished")
    with contextlib.ExitStack() as held:
        run, lock = _take_a_directory(run, parsed.nnodes, held)
        held.enter_context(viewing(run))
        controller = _start_controller(run, config, lock)
        with contextlib.suppress(Error):
            Script(parsed.training_script, parsed.training_script_args, parsed.module).record(run)
        paths = filter(None, [str(BOOTSTRAP), os.environ.get("PYTHONPATH")])
        os.environ.update({environment.TORCHRUN: str(run), "PYTHONPATH": os.pathsep.join(paths)})
        ending = _torchrun(arguments)
        with noting_signals():  # torchrun's handlers would raise
            if ending.state != "finished":
                environment.kill_ranks(str(run))
            _end(run, controller, ending)
    return int(ending.state != "finished")


def _ranks(parsed: argparse.Namespace) -> int:
    try:
        ranks: int = torchrun.determine_local_world_size(parsed.nproc_per_node)
    except ValueError as error:
        raise UsageError(str(error)) from None
    if not 1 <= ranks <= MAX_WORKERS:
        raise UsageError(f"--nproc-per-node must be from 1 to {MAX_WORKERS}, not {ranks}")
    return ranks


def _take_a_directory(run: RunDir, nodes: str, held: contextlib.ExitStack) -> tuple[RunDir, int]:
    """Machines need not share one. If they do, each takes the first that is free."""
    if set(nodes.split(":")) == {"1"}:
        return run, held.enter_context(run.locked())
    candidates = map(run.of_machine, itertools.count())
    while True:
        with contextlib.suppress(InUse):
            return (own := next(candidates)), held.enter_context(own.locked(wait=False))


def _start_controller(run: RunDir, config: Config, lock: int) -> subprocess.Popen[bytes]:
    """A job that is requeued comes again with the same directory."""
    if run.used() and not (run.claimed() and run.read_summary().under_torchrun):
        raise UsageError(f"{run} holds a run of `platoon-like run`; choose another directory")
    run.claim(config, under_torchrun=True)
    _say(f"run in {run}")
    command = [sys.executable, "-Pm", "platoon_like.controller.ddp", str(run), str(os.getpid())]
    return subprocess.Popen(
        command, stdin=subprocess.DEVNULL, pass_fds=[lock], start_new_session=True
    )


def _torchrun(arguments: list[str]) -> messages.TorchrunEnded:
    try:
        torchrun.main(arguments)
    except (Exception, KeyboardInterrupt) as error:
        traceback.print_exception(error)
        return _ending(error)
    return messages.TorchrunEnded("finished", "script")


def _end(run: RunDir, controller: subprocess.Popen[bytes], ending: messages.TorchrunEnded) -> None:
    """The job's result is torchrun's, whatever has become of the controller."""
    with contextlib.suppress(Error, subprocess.TimeoutExpired):
        while controller.poll() is None and not run.address():
            with contextlib.suppress(subprocess.TimeoutExpired):
                controller.wait(0.01)
        if address := run.address():
            with contextlib.closing(Channel(address)) as channel:
                channel.ask(ending, timeout=ENDING_SECONDS)
        controller.wait(ENDING_SECONDS)
    controller.kill()
    if status := controller.wait():
        _say(f"the controller was lost ({describe_exit(status)}), so the run has no figures")
        if address := run.address():
            address.clean_up()
            run.withdraw()
        with contextlib.suppress(Error):
            run.mark_ended(ending.state, ending.reason)


def _ending(error: BaseException) -> messages.TorchrunEnded:
    if isinstance(error, SignalException):
        return messages.TorchrunEnded("interrupted", error.sigval.name)
    if isinstance(error, KeyboardInterrupt):
        return messages.TorchrunEnded("interrupted", "SIGINT")
    if isinstance(error, ChildFailedError):
        rank, failure = error.get_first_failure()
        return messages.TorchrunEnded("failed", f"rank {rank}: {describe_exit(failure.exitcode)}")
    return messages.TorchrunEnded("failed", messages.Problem.of(error).message)


def _say(text: str) -> None:
    print(f"platoon-like: {text}", file=sys.stderr)
