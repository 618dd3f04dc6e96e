"""A whole run in this process, with no processes, no socket and no waiting.

The controller's classes and `Worker` are the real ones. Each script has a thread, which runs only
when the test gives it a turn, and the clock moves only when the test moves it.
"""

import contextlib
import ctypes
import functools
import itertools
import os
import signal
import threading
import time
import types
import warnings
from typing import Any

import msgspec
import numpy as np
import pytest
from safetensors.numpy import load_file
from torch.utils.data import IterableDataset

from platoon_like import Error, Worker
from platoon_like.center.locks import Locks
from platoon_like.config import entries
from platoon_like.controller import checkpoint
from platoon_like.controller.dispatch import Dispatcher
from platoon_like.controller.members.roster import Mode
from platoon_like.ipc import channel, environment, messages
from platoon_like.ipc.address import Address
from platoon_like.ipc.block import Block, Halt
from platoon_like.run.directory import RunDir
from platoon_like.run.opening import opening
from platoon_like.system import disk
from platoon_like.worker import attaching, connection, participant
from platoon_like.worker.adapters import frameworks

EXAMPLES, BATCH, EPOCHS = 11, 2, 2
TICK = 0.5


def count_examples(worker, script):
    """Each weight counts the times that its example was trained on."""
    sim, model = script.sim, {"w": np.zeros(EXAMPLES), "seats": np.zeros(4)}

    def validate(model):
        script.pause("validating")
        return {"loss": -model["w"].sum()}

    worker.attach(model, validate=validate)
    if sim.streams:
        batches = worker.loader(Stream(), BATCH, collate_fn=np.array)
    else:
        batches = worker.batches(EXAMPLES, BATCH)
    for _ in worker.epochs(EPOCHS):
        for indices in batches:
            script.pause("training")
            real = worker._participant.sampler.untrained() > 0  # else it is padding
            seat = np.eye(4)[worker.rank]  # its mean tells how many workers have given theirs
            step = {"w": np.bincount(indices, minlength=EXAMPLES) * 1.0, "seats": seat}
            worker.average_gradients(step, examples=int(real))
            script.pause("stepping")
            model["w"] += np.rint(step["w"] / step["seats"].max())
            sim.trained[indices] += real
            worker.step()
    sim.chosen += worker.finish()


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(EXAMPLES))


class Killed(BaseException):
    pass


class Answer:
    """To one request."""

    def __init__(self):
        self.outbox = []

    def __bool__(self):
        return bool(self.outbox)

    def value(self, kind=Any):
        ((data,),) = self.outbox
        reply = msgspec.msgpack.decode(data, type=channel._Reply)
        if reply.failure:
            raise reply.failure.error()
        return msgspec.msgpack.decode(reply.value, type=kind)


class Script:
    """What a process is to the controller and the launcher, and a channel to its Worker."""

    def __init__(self, sim, rank):
        self.sim, self.rank, self.pid = sim, rank, next(sim.pids)
        self.at, self.hung, self.suspended, self.status = "starting", False, False, None
        self.signal = None  # that it is about to die of
        self._exception, self.close_worker = None, lambda *_: None
        self._can_go_on = lambda: True
        self._turn, self._yielded = threading.Semaphore(0), threading.Semaphore(0)
        self._thread = threading.Thread(target=self._live, daemon=True)
        self._thread.start()

    @property
    def runnable(self):
        return self.alive() and not (self.hung or self.suspended) and bool(self._can_go_on())

    def take_turn(self):
        self.sim.current = self
        self._turn.release()
        self._yielded.acquire()
        if self.sim.bug:
            raise self.sim.bug

    def pause(self, at, until=lambda: True):
        if not self.signal:
            self.at, self._can_go_on = at, until
            self._yielded.release()
            self._turn.acquire()
        if self.signal:
            raise Killed
        if self._exception and at in ("training", "stepping", "validating"):
            exception, self._exception = self._exception, None
            raise exception

    def throw(self):
        """The script's own code will raise, when it next goes on."""
        self._exception = ValueError("bad batch")

    def die(self):
        """A killed process runs no `finally`, so what the thread writes as it unwinds is undone."""
        slots = self.sim.block.slots
        before = ctypes.string_at(slots, 8 * ctypes.sizeof(slots[0]))
        self.take_turn()
        ctypes.memmove(slots, before, len(before))

    def _live(self):
        self._turn.acquire()
        try:
            self.status = self._run_as_python_would()
        except Killed:
            self.status = -self.signal
        except BaseException as bug:
            self.sim.bug, self.status = bug, 1
        self._yielded.release()

    def _run_as_python_would(self):
        if self.signal:
            raise Killed
        os.environ[environment.RUN] = str(self.sim.run)
        os.environ[environment.LAUNCHED_RANK] = "" if self.rank is None else str(self.rank)
        try:
            self.worker = Worker()
            self.sim.script(self.worker, self)
            raise SystemExit(0)
        except SystemExit as ending:
            status, error = int(bool(ending.code)), None
        except (Error, ValueError) as raised:
            status, error = 1, raised.with_traceback(None)
        with contextlib.suppress(SystemExit):
            self.close_worker(error)
        return status

    # As a Channel.

    def ask(self, request, reply_type=None, timeout=None):
        self.pause(f"before {type(request).__name__}")
        answer = self.sim.send(request)
        self.pause(type(request).__name__, until=lambda: answer or not self.sim.live)
        if not answer:
            raise channel.ControllerGone
        if isinstance(reply := answer.value(reply_type), messages.RoundStart):
            self.pause("gate", until=lambda: self.sim.block.locks.gate.turn == reply.turn.ticket)
        return reply

    def tell(self, request):
        self.sim.send(request)

    def close(self):
        pass

    # As a Process.

    def alive(self):
        return self.status is None

    def stopped(self):
        return self.alive() and self.suspended

    def kill(self, number=signal.SIGKILL):
        self.signal = self.signal or number

    def abort(self):
        self.kill(signal.SIGABRT)

    signal_group = kill


class Simulation:
    machines = None  # as `opening` takes them

    def __init__(self, folder, script=count_examples):
        self.run, self.script = RunDir(folder), script
        self.now, self.pids, self.bug = 1000.0, itertools.count(2**30), None
        self.trained, self.chosen = np.zeros(EXAMPLES, int), 0
        self.streams = False
        self.pytorch = False  # whether the scripts use it, which makes them slower to start
        self.scripts, self.live, self.deaths = [], False, 0
        self._writes, self._attempt, self._patches = (
            [],
            contextlib.ExitStack(),
            contextlib.ExitStack(),
        )
        self._patches.enter_context(simulating(self))

    def start(self, workers=2, by_hand=False, file=None, **settings):
        """Start the run or resume it. Settings are written like `sync__tau=3`."""
        flags = flags_for(workers, settings)
        opened = self._attempt.enter_context(opening(self.run, file, flags, True, self.machines))
        self.address, self.by_hand = Address.new(self.run.path), by_hand
        self._attempt.callback(self.address.clean_up)
        mode = Mode.BY_HAND if by_hand else Mode.LAUNCHED
        self.controller = Dispatcher(self.run, mode, self.address, {}, opened.keys)
        self.lifecycle, self.block = self.controller.lifecycle, Block.attach(self.address.block)
        self.live, self.scripts, self.chosen = True, [], 0
        for rank in [] if by_hand else range(len(opened.config.devices)):
            self.launch(rank)
        return self

    def launch(self, rank=None):
        self.scripts.append(script := Script(self, rank))
        if rank is not None:
            self.send(messages.Started(rank, script))
        return script

    def send(self, request):
        answer = Answer()
        if self.live:
            try:
                self.controller.handle(request, channel.Caller(answer.outbox, []))
            except Exception as bug:
                self.bug = bug
                raise
        return answer

    def turn(self, script):
        """Returns whether it could do anything."""
        if able := self.live and script.runnable:
            script.take_turn()
            self._reap()
        return able

    def kill(self, script):
        script.kill()
        self._reap()

    def interrupt(self):
        self.lifecycle.interrupt(signal.SIGTERM)
        self.controller.tick()
        self._reap()

    def tick(self, seconds=TICK):
        """Time passes for the controller, and no script runs."""
        for _ in range(max(1, int(seconds / TICK))):
            while self.live and self._writes:
                self._writes.pop()()
            if self.live:
                self.now += min(seconds, TICK)
                self.controller.tick()
                self._reap()

    def until(self, condition, seconds=30, scripts=None):
        """Give turns fairly. The clock moves when nobody can. Returns whether `condition` came."""
        deadline = self.now + seconds
        while self.live and not condition() and self.now < deadline:
            turns = (self.turn(s) for s in list(scripts or self.scripts) if not condition())
            self.tick(0.001 if sum(turns) else TICK)
        return bool(condition())

    def bring(self, script, at, alone=False):
        """Run everyone, or `script` alone, until it is there."""
        arrived = self.until(lambda: script.at == at, scripts=[script] if alone else None)
        assert arrived, (script.at, self.log)
        return script

    def end(self, seconds=30):
        assert self.until(lambda: not self.live, seconds), [(s.rank, s.at) for s in self.scripts]
        return self.summary

    def crash(self):
        """Every process is killed at once."""
        self.live = False
        self.controller._center.close()
        self.run.mark_ended("failed", "the controller died")
        self._end_attempt()

    def close(self):
        with self._patches:
            self.bug = None
            if self.live:
                self.crash()
            self._attempt.close()

    @property
    def summary(self):
        return self.run.read_summary()

    @property
    def center(self):
        return load_file(self.run.center)["w"]

    @property
    def log(self):
        return self.run.controller_log.read_text()

    def _reap(self):
        """As the launcher does."""
        while script := next((s for s in self.scripts if s.signal or not s.alive()), None):
            if script.alive():
                script.die()
            self.scripts.remove(script)
            self.deaths += script.status != 0 and not self.lifecycle.ended
            exited = messages.Exited(script.rank, script.status, "")
            if script.rank is not None and self.send(exited).value():
                self.launch(script.rank)
        if self.live and self._controller_exits():
            self.live = False
            self.lifecycle.close()
            self._end_attempt()

    def _controller_exits(self):
        return self.lifecycle.over()

    def _end_attempt(self):
        for script in filter(Script.alive, self.scripts):
            script.kill()
            script.die()
        self.scripts, self._writes = [], []
        self._attempt.close()

    def defer(self, write, checkpointer):
        """Keep the writing of a checkpoint for the next tick."""
        self._writes.append(write)


@contextlib.contextmanager
def simulating(world):
    """Put `world`'s clock and scripts in the place of the system's."""
    with warnings.catch_warnings(action="ignore"), pytest.MonkeyPatch.context() as patch:
        _patch(world, patch)
        yield patch


def _patch(world, patch):
    def deferred(target, args, daemon):
        write = functools.partial(target, *args)
        return types.SimpleNamespace(start=lambda: world.defer(write, target.__self__))

    def note_exit_hook(close):
        world.current.close_worker = close

    def await_passes(locks, count):
        """The scripts wait for each other by giving up their turns."""
        script = world.current
        slot, gate, block = script.worker._participant.connection.slot, locks.gate, script.sim.block
        slot.awaits_peers = True
        script.pause("passes", lambda: gate.passes >= count or block.halt == Halt.ABORT)
        return really_await(locks, count) if gate.passes >= count else None

    def if_pytorch():
        return (world.pytorch and really_if_pytorch()) or None

    really_if_pytorch = frameworks.if_pytorch
    patch.setattr(frameworks, "if_pytorch", if_pytorch)
    really_await = Locks.await_passes
    patch.setattr(Locks, "await_passes", await_passes)
    patch.setenv(environment.RUN, "")
    patch.setenv(environment.LAUNCHED_RANK, "")
    patch.setattr(time, "monotonic", lambda: world.now)
    patch.setattr(checkpoint, "Thread", deferred)
    patch.setattr(participant, "ExitGuard", note_exit_hook)
    patch.setattr(connection, "Channel", lambda _: world.current)
    patch.setattr(connection, "Process", types.SimpleNamespace(current=lambda: world.current))
    patch.setattr(connection.Connection, "_find_controller", lambda _: world.current.sim.address)
    for owner, name in (
        (connection.Connection, "_watch"),
        (connection, "defer_signals"),
        (attaching, "apply_affinity"),
        (os, "register_at_fork"),
        (disk, "flush"),
    ):
        patch.setattr(owner, name, lambda *_, **__: None)


def flags_for(workers, settings):
    settings = {"sync__tau": 2, **settings, "run__devices": ["cpu"] * workers}
    return [entries.checked(key.replace("__", "."), value) for key, value in settings.items()]


def under(rule):
    """Its settings. A run this short would not leave lockstep by itself."""
    return {"sync__rule": rule} | ({"sync__warmup": 0.25} if rule == "auto" else {})
