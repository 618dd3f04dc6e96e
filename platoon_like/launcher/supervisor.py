"""`platoon-like run`: starts the controller and the workers, and sees that they all end."""

import contextlib
import os
import signal
import subprocess
import sys
import threading

import msgspec

from platoon_like.config import placement
from platoon_like.config.schema import Config
from platoon_like.errors import Error
from platoon_like.hardware import pinning
from platoon_like.ipc import environment, messages
from platoon_like.ipc.channel import Channel, ControllerGone
from platoon_like.launcher import debugging
from platoon_like.launcher.relay import Relay
from platoon_like.launcher.script import Script
from platoon_like.run.directory import RunDir
from platoon_like.run.opening import Opened
from platoon_like.system.process import Process, describe_exit, die_with_parent, noting_signals

POLL_SECONDS = 0.05

Child = subprocess.Popen[bytes]


class _Supervisor:
    """Runs the controller and the workers as child processes.

    Each child leads a process group of its own. So Ctrl-C reaches only the launcher, and ending the
    group also ends whatever the child started.
    """

    def __init__(
        self, opened: Opened, script: Script, signals: list[signal.Signals], interactive: bool
    ) -> None:
        self._run, self._config = opened.run, opened.config
        self._script, self._signals, self._signalled = script, signals, False
        self._controller = _start_controller(opened)
        self._workers: dict[int, tuple[Child, Process]] = {}
        self._machines = self._run.machines(self._config)
        self._interactive = interactive and self._machines.size == 1
        self._relay = Relay(self._goes_on, shows_prompts=self._interactive)

    def supervise(self) -> int:
        """Forward signals and the workers' exits to the controller, and return its exit code."""
        for rank in range(len(self._config.devices)):
            self._start(rank)
        controller = self._controller
        while (address := self._run.address()) is None:  # the controller is not listening yet
            if controller.poll() is not None:
                return controller.wait()
            self._relay.pump(0.01)
        with contextlib.closing(Channel(address)) as channel:
            for rank, (_, process) in self._workers.items():
                channel.tell(messages.Started(rank, process))
            while controller.poll() is None:
                while self._signals:
                    self._signalled = True
                    controller.send_signal(self._signals.pop(0))
                for rank, (worker, _) in list(self._workers.items()):
                    if worker.poll() is not None and not self._signals:
                        self._reap(rank, channel)
                # Once the workers are gone, the controller is about to follow.
                self._relay.pump(POLL_SECONDS if self._workers else 0.005)
        return controller.wait()

    def suspend(self, *_: object) -> None:
        """Make Ctrl-Z and `fg` reach the children."""
        children = [Process.of(self._controller.pid), *(p for _, p in self._workers.values())]
        for child in children:
            child.signal_group(signal.SIGSTOP)
        signal.raise_signal(signal.SIGSTOP)
        for child in children:
            child.signal_group(signal.SIGCONT)

    def close(self) -> None:
        for rank in list(self._workers):
            self._end(rank)
        self._relay.close()

    def _goes_on(self) -> bool:
        return not (self._signals or self._signalled) and self._controller.poll() in (None, 0)

    def _start(self, rank: int) -> Process:
        has_input = self._interactive and rank == 0
        worker = _start_worker(self._run, self._config, rank, self._script, has_input)
        self._workers[rank] = worker, (process := Process.of(worker.pid))
        self._relay.add(self._machines.rank(rank), worker, self._run.log_of(rank, self._config))
        return process

    def _end(self, rank: int) -> int:
        worker, process = self._workers.pop(rank)
        process.signal_group(signal.SIGKILL)
        environment.kill_launched(str(self._run), [rank])
        return worker.wait()

    def _reap(self, rank: int, channel: Channel) -> None:
        """Tell the controller how a worker has ended, and restart the worker if it says so."""
        status = self._end(rank)
        exited = messages.Exited(rank, status, self._relay.last_words(self._machines.rank(rank)))
        with contextlib.suppress(ControllerGone):
            if channel.ask(exited, bool):
                channel.tell(messages.Started(rank, self._start(rank)))


def supervise(
    opening: contextlib.AbstractContextManager[Opened], script: Script, interactive: bool = False
) -> int:
    """Run `script` once for each device, and return the run's exit status.

    If it is `interactive`, a lone worker reads our standard input, as a debugger needs to.
    """
    script.require()
    script.require_a_worker()
    with opening as opened:
        with contextlib.suppress(Error):  # the controller tells of a full disk
            script.record(opened.run)
        with noting_signals() as signals, contextlib.ExitStack() as held:
            supervisor = _Supervisor(opened, script, signals, interactive)
            held.callback(supervisor.close)
            if threading.current_thread() is threading.main_thread():
                before = signal.signal(signal.SIGTSTP, supervisor.suspend)
                held.callback(signal.signal, signal.SIGTSTP, before)
            code = supervisor.supervise()
        return _exit_status(opened.run, code)


def _start_controller(opened: Opened) -> Child:
    command = [sys.executable, "-Pm", "platoon_like.controller", "launched", str(opened.run)]
    return subprocess.Popen(
        [*command, str(os.getpid()), msgspec.json.encode(opened.keys).decode()],
        stdin=subprocess.DEVNULL,
        pass_fds=[opened.lock],
        start_new_session=True,
    )


def _start_worker(run: RunDir, config: Config, rank: int, script: Script, has_input: bool) -> Child:
    affinity = placement.affinity_of(config, rank)
    env = {
        pinning.THREADS: str(affinity.threads),  # else each worker starts a thread for every core
        "PYTHONHASHSEED": "0",  # else labels numbered from a set differ between workers
        "PYTHONBREAKPOINT": "" if has_input else debugging.HOOK,
        **os.environ,
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",  # so that a hung worker shows its stack when it is ended
        environment.RUN: str(run),
        environment.DEVICE: config.devices[rank],
        environment.LAUNCHED_RANK: str(rank),
    }

    def before_exec() -> None:
        die_with_parent(signal.SIGKILL)
        pinning.before_exec(affinity)

    return subprocess.Popen(
        [sys.executable, *script.command],
        env=env,
        stdin=None if has_input else subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=before_exec,
    )


def _exit_status(run: RunDir, code: int) -> int:
    """Turn the controller's exit code into the run's, and clean up if the controller died."""
    if address := run.address():
        address.clean_up()
        run.withdraw()
    # On a full disk the summary may be unable to say that a signal ended the run.
    if code >= 0 and not address and (code > 128 or run.read_summary().ended):
        return code
    reason = f"the controller died: {describe_exit(code)}"
    # If the summary is stale because the disk has failed, this raises that error instead.
    run.mark_ended("failed", reason)
    raise Error(f"failed: {reason}")
