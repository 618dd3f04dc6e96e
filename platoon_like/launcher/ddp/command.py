"""`platoon-like exec`: any other command that starts the ranks of a DDP script."""

import contextlib
import functools
import os
import shutil
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path

from platoon_like.config.entries import Entry
from platoon_like.errors import UsageError
from platoon_like.ipc.messages import JobEnded
from platoon_like.launcher.ddp.job import Job
from platoon_like.launcher.ddp.settings import config_for
from platoon_like.launcher.script import Script
from platoon_like.run.directory import RunDir
from platoon_like.system.process import describe_exit, die_with_parent

TYPED = (signal.SIGINT, signal.SIGQUIT)  # a terminal sends these to the command as well
PASSED_ON = (*TYPED, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def execute(run: RunDir, command: list[str], file: Sequence[Entry], flags: Sequence[Entry]) -> int:
    """Returns the command's exit status, or 128 + N if signal N has ended it."""
    if not shutil.which(command[0]):
        hint = "; put python before a script" * command[0].endswith(".py")
        raise UsageError(f"there is no program {command[0]} to run{hint}")
    with Job(run, config_for(1, file, flags), Script(command[0], command[1:], False)) as job:
        received: list[signal.Signals] = []
        try:
            status = _run(command, received)
        except OSError as error:
            job.end(JobEnded("failed", reason := f"cannot run {command[0]}: {error.strerror}"))
            raise UsageError(reason) from None
        if not status:
            job.end(JobEnded("finished", "script"))
        elif received:
            job.end(JobEnded("interrupted", received[0].name))
        else:
            job.end(JobEnded("failed", describe_exit(status)))
    return status if status >= 0 else 128 - status


def _run(command: list[str], received: list[signal.Signals]) -> int:
    """The command gets the signals that this process does, and keeps its open descriptors."""
    children: list[subprocess.Popen[bytes]] = []

    def pass_on(number: int, _: object) -> None:
        received.append(signal.Signals(number))
        if children and not (number in TYPED and _has_the_terminal()):
            children[0].send_signal(number)

    for number in PASSED_ON:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, pass_on)
    tie = functools.partial(die_with_parent, signal.SIGKILL)
    child = subprocess.Popen(command, close_fds=False, preexec_fn=tie)
    children.append(child)
    for number in received[:1]:  # which came while it started
        child.send_signal(number)
    return child.wait()


def _has_the_terminal() -> bool:
    with contextlib.suppress(OSError), Path("/dev/tty").open("rb") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
