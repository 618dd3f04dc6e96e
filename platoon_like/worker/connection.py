"""A worker's membership of a run: connecting to it, asking its controller, and leaving."""

import math
import os
import signal
import threading
import time
from typing import Any

import numpy as np

from platoon_like.center.rules import Rule
from platoon_like.config import entries
from platoon_like.errors import Error, UsageError
from platoon_like.hardware import devices
from platoon_like.ipc import environment, messages
from platoon_like.ipc.address import Address
from platoon_like.ipc.block import Block, Halt
from platoon_like.ipc.channel import Channel, ControllerGone
from platoon_like.ipc.messages import Problem
from platoon_like.run.directory import RunDir
from platoon_like.run.timeline import Timeline
from platoon_like.system.process import Process
from platoon_like.worker.signals import defer_signals

PATIENCE_SECONDS = 10  # for a controller started at the same time to begin or resume its run
WATCH_SECONDS = 0.25
ORPHAN_SECONDS = 3  # for a worker whose controller is gone to notice at a step
LEAVE_SECONDS = 30


class Connection:
    """A worker's link to its controller and to the control block.

    `rank` and `size` count the workers on this machine. `machines` gives those of the whole run.
    """

    ANSWER_SECONDS = math.inf

    def __init__(self, run: RunDir, device: str | None, rank: int | None = None) -> None:
        """Connect to the run. A worker that was started by hand has no `rank`, and is given one."""
        self.run, self.launched = run, rank is not None
        self._address = address = self._find_controller()
        self._channel = Channel(address)
        self._released, self._compared = threading.Event(), set[str]()
        try:
            connect = messages.Connect(Process.current(), rank, device)
            connected = self._channel.ask(connect, messages.Connected, self.ANSWER_SECONDS)
            self.block = Block.attach(address.block)
        except Error:
            self._channel.close()
            if self.launched and self.run.read_summary().ended:
                raise self._ending() from None
            raise
        self.rank, self.is_validator = connected.rank, connected.is_validator
        self.device, self.affinity = connected.device, connected.affinity
        self.restarts = connected.restarts
        self.returning = connected.resumed or self.restarts > 0
        self.config = self.run.read_config()
        self.size, self.slot = len(self.config.run.devices), self.block.slots[self.rank]
        self.machines = self.run.machines(self.config)
        self.main_run = self.run.lead(self.machines)
        self.set_seeds()
        traced = self.config.run.trace
        self.timeline = Timeline(self.run, self.config, self.rank) if traced else None
        self._depend_on_the_controller()

    @property
    def attempt(self) -> str:
        """A name that differs between one controller of the run and the next."""
        return self._address.block.strip("/")

    @property
    def rule(self) -> Rule:
        return self.machines.rule(self.config.sync)

    def ask(self, request: messages.Request, reply_type: Any = None) -> Any:
        try:
            return self._channel.ask(request, reply_type)
        except ControllerGone:
            raise self._ending() from None
        except Error:
            self.check()
            raise

    def tell(self, request: messages.Request) -> None:
        self._channel.tell(request)

    def misconfigured(self, text: str) -> None:
        """Refuse a config that does not suit the script, with `text` as the reason."""
        raise UsageError(text)

    def set_seeds(self) -> None:
        """Derive the data's seed, which all workers share, and this worker's own."""
        self.data_seed: int = self.config.run.seed % 2**32
        entropy = [self.data_seed, self.machines.rank(self.rank), self.restarts]
        self.seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])

    def require_same(self, name: str, digest: int) -> None:
        """Have the controller check that all workers have the same `digest` for `name`.

        Only this process's first digest under each name is compared.
        """
        if name not in self._compared:
            self._compared.add(name)
            self.ask(messages.Compare(self.rank, name, digest))

    def check(self) -> None:
        """Exit if the run has failed, was interrupted or has lost its controller.

        Ending the loops instead would let the script export a model that is not finished.
        """
        if self.block.halt == Halt.ABORT:
            raise self._ending()

    def release(self) -> None:
        """Stop depending on the controller, so that the script may outlive it."""
        self._released.set()

    def leave(self, problem: Problem | None, done: bool) -> bool:
        """Tell the controller that this worker leaves. Return whether it heard."""
        needed_it = not self._released.is_set()
        self.release()
        if self.timeline:
            self.timeline.close()
        try:
            self._channel.ask(messages.Leave(self.rank, problem, done), timeout=LEAVE_SECONDS)
        except Error:
            if not self._address.process.alive():
                self._address.clean_up()
                if needed_it:
                    self._end_children()
            return False
        finally:
            self._channel.close()
        return True

    def _depend_on_the_controller(self) -> None:
        if self.launched:
            defer_signals(lambda: bool(self.block.interrupted))
        threading.Thread(target=self._watch, name="platoon-like-watch", daemon=True).start()

    def _find_controller(self) -> Address:
        deadline = time.monotonic() + PATIENCE_SECONDS * (not self.launched)
        while not (self.run.claimed() and (address := self.run.find_controller())):
            if time.monotonic() < deadline:
                time.sleep(0.02)
            elif self.run.claimed():
                raise self._ending()
            else:
                raise UsageError(
                    f"{environment.RUN} names {self.run}, which holds no run; start a controller"
                )
        return address

    def _ending(self) -> SystemExit:
        """The exception with which a worker exits when its run has ended."""
        if self.launched:
            return SystemExit(1)  # the launcher says why
        summary = self.run.outcome()
        return SystemExit(
            f"platoon-like: the run in {self.run} has ended ({summary.state}: {summary.reason})"
        )

    def _watch(self) -> None:
        """Poll the controller from a thread, and end this worker if the controller has died.

        Nothing else would tell the worker, and its script may never reach another step.
        """
        while self._address.live():
            if self._released.wait(WATCH_SECONDS):
                return
        self._address.clean_up()
        self.block.halt = Halt.ABORT
        self.block.notify()
        if not self._released.wait(ORPHAN_SECONDS):
            self._end_children()
            os.kill(os.getpid(), signal.SIGKILL)

    def _end_children(self) -> None:
        for process in Process.current().descendants():
            process.kill()


def requested_device() -> str | None:
    if not (typed := os.environ.get(environment.DEVICE)):
        return None
    device: str = entries.checked("validation.device", typed, environment.DEVICE).value
    devices.require(device, environment.DEVICE)
    return device
