"""What we put beside a DDP script's job: our bootstrap in its ranks, and a controller.

The ranks need neither the controller nor the run directory. Whatever goes wrong with those costs
one line, and the job's result is always its own.
"""

import contextlib
import itertools
import os
import subprocess
import sys
import time
from pathlib import Path

from platoon_like.config import resolve
from platoon_like.config.schema import Config
from platoon_like.controller.reporting.advice import frozen_center
from platoon_like.errors import Error, UsageError
from platoon_like.ipc import environment
from platoon_like.ipc.channel import Channel
from platoon_like.ipc.messages import JobEnded
from platoon_like.launcher.script import Script
from platoon_like.run.directory import InUse, RunDir
from platoon_like.system.process import describe_exit

BOOTSTRAP = Path(__file__).with_name("bootstrap")
ENDING_SECONDS, POLL_SECONDS = 5, 0.01
NO_DDP = "the script trains no DistributedDataParallel module over all its ranks"
NOT_LOADED = (
    "no rank on this machine loaded platoon-like. A rank must keep the PYTHONPATH that it is "
    "given, run without -E, -I and -S, and use a Python in which platoon_like is installed"
)


class OtherKindOfRun(UsageError):
    """The directory holds the weights and checkpoints of a run of Workers."""


class Job(contextlib.ExitStack):
    """Processes that are started from now on inherit the bootstrap. Call `end` after them."""

    def __init__(self, run: RunDir, config: Config, script: Script) -> None:
        super().__init__()
        self.run: RunDir | None = None  # unless it cannot be used
        self._controller: subprocess.Popen[bytes] | None = None
        try:
            self._start_controller(run, config, script)
        except OtherKindOfRun:
            self.close()
            raise
        except (Error, OSError) as error:
            _say(f"{error}; the job goes on with no run directory")
        for warning in frozen_center(config.sync, 0, config.sync.has_warmup):
            _say(f"warning: {warning}")
        paths = filter(None, [str(BOOTSTRAP), os.environ.get("PYTHONPATH")])
        os.environ["PYTHONPATH"] = os.pathsep.join(paths)
        os.environ[environment.DDP_CONFIG] = resolve.dump(config)
        os.environ[environment.DDP_RUN] = str(self.run or "")
        os.environ[environment.DDP_LAUNCHER] = str(os.getpid())

    def end(self, ending: JobEnded) -> None:
        """Stop the controller, and print the run's last lines."""
        if not (self.run and self._controller):
            return
        if status := _stop(self._controller, self.run, ending):
            _say(f"the controller was lost ({describe_exit(status)}), so the run has no figures")
            with contextlib.suppress(Error, OSError):
                if address := self.run.address():
                    address.clean_up()
                    self.run.withdraw()
                self.run.mark_ended(ending.state, ending.reason)
            return
        with contextlib.suppress(Error):
            unseen = [NO_DDP if self.run.loaded.exists() else NOT_LOADED]
            for line in self.run.read_summary().verdict or unseen * (ending.state == "finished"):
                _say(line)

    def _start_controller(self, given: RunDir, config: Config, script: Script) -> None:
        """Machines may be given the same directory. Each takes the first that is free."""
        for run in map(given.of_machine, itertools.count()):
            if run.claimed() and not run.read_summary().under_torchrun:
                raise OtherKindOfRun(
                    f"{run} holds a run of `platoon-like run`; choose another directory"
                )
            with contextlib.suppress(InUse):
                lock = self.enter_context(run.locked(wait=False))
                break
        if run.used() and not run.claimed():
            raise OtherKindOfRun(f"{run} holds files of another run; choose another directory")
        for stale in (run.center, run.loaded):  # a job that is requeued comes with the same one
            stale.unlink(missing_ok=True)
        run.claim(config, under_torchrun=True)
        script.record(run)
        with run.controller_log.open("ab") as log:
            self._controller = subprocess.Popen(
                [sys.executable, "-Pm", "platoon_like.controller.ddp", str(run), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[lock],
                start_new_session=True,
            )
        self.run = run
        _say(f"run in {run}")


def _stop(controller: subprocess.Popen[bytes], run: RunDir, ending: JobEnded) -> int:
    """Returns the controller's exit status, which is 0 if it has written the summary."""
    deadline = time.monotonic() + ENDING_SECONDS
    with contextlib.suppress(Error, OSError, subprocess.TimeoutExpired):
        while controller.poll() is None and not run.address() and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        if address := run.address():
            with contextlib.closing(Channel(address)) as channel:
                channel.ask(ending, timeout=ENDING_SECONDS)
            controller.wait(ENDING_SECONDS)
    controller.kill()
    return controller.wait()


def _say(text: str) -> None:
    with contextlib.suppress(OSError):
        sys.stderr.write(f"platoon-like: {text}\n")
