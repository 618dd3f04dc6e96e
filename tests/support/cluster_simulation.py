"""A run on several machines in this process, built on simulation.py.

Each machine has the real controller, with its network thread and the real joins. That thread takes
turns as a script does, and a stand-in for gloo carries its collectives.
"""

import collections
import contextlib
import itertools
import threading
import time
import types

import msgspec
import numpy as np
import torch
from safetensors.numpy import load_file
from simulation import TICK, Killed, Script, Simulation, flags_for, simulating
from torch.utils.data import IterableDataset

from platoon_like import Error
from platoon_like.center.locks import Counter
from platoon_like.cluster.link import Link
from platoon_like.config.machines import Machines
from platoon_like.config.resolve import resolve
from platoon_like.controller.cluster import network
from platoon_like.controller.cluster.cluster import PARTING_SECONDS
from platoon_like.run import adoption
from platoon_like.run.directory import RunDir

EXAMPLES, BATCH, EPOCHS = 19, 2, 3
TIMEOUT = 5  # for a silent machine
WAIT = 0.1  # as long as `Counter.wait_for` waits


def mark_examples(worker, script):
    """Each example has a weight for each epoch, which is 0 until the example is trained on."""
    cluster, model = script.sim.cluster, {"w": np.zeros((EPOCHS, EXAMPLES))}
    worker.attach(model)
    script.steps = {}  # the weights that each of its steps has changed
    early = data_of(worker, cluster.data) if cluster.asks_early else None
    for _ in epochs_of(worker, cluster.loop):
        for indices in data_of(worker, cluster.data) if early is None else early:
            script.pause("training")
            step, participant = {"w": np.zeros((EPOCHS, EXAMPLES))}, worker._participant
            if participant.sampler.untrained():  # else the batch is padding
                step["w"][epoch_of_the_batch(participant), indices] = 1
            script.steps[worker.steps + 1] = step["w"] > 0
            worker.average_gradients(step)
            script.pause("stepping")
            model["w"] += step["w"]
            worker.step()
    worker.finish()


def data_of(worker, kind):
    if kind == "batches":
        return worker.batches(EXAMPLES, BATCH)
    dataset = Stream() if kind == "stream" else range(EXAMPLES)
    return worker.loader(dataset, BATCH, collate_fn=np.array)


def epochs_of(worker, loop):
    """With any `loop` but "epochs(n)", stop.epochs has the number."""
    if loop == "while running":
        return iter(lambda: worker.running, False)
    return worker.epochs(EPOCHS) if loop == "epochs(n)" else worker.epochs()


def epoch_of_the_batch(participant):
    """A batch that has come back from a dead worker may be of an earlier epoch."""
    slot, size = participant.connection.slot, participant.epochs.size
    return slot.untrained()[slot.given - slot.trained - 1][0] // size if size else slot.epoch


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(EXAMPLES))


class NetworkThread(Script):
    def __init__(self, machine, serve):
        self._serve = serve
        super().__init__(machine, None)

    def _run_as_python_would(self):
        if self.signal:
            raise Killed
        self._serve()


class SimulatedLink:
    """Each collective waits until all machines have come to it."""

    def __init__(self, cluster, index):
        self.index, self.count = index, len(cluster.machines)
        self._cluster, self._numbers = cluster, itertools.count()

    def talk(self, own):
        said = self._gather(msgspec.msgpack.encode(own))
        return [msgspec.msgpack.decode(data, type=type(own)) for data in said]

    def sum(self, tensor):
        return tensor.copy_(torch.stack(self._gather(tensor.clone())).sum(0))

    def take_leads(self, tensor):
        tensor.copy_(self._gather(tensor.clone())[0])

    def _gather(self, own):
        cluster, deadline = self._cluster, self._cluster.now + TIMEOUT
        given = cluster.collectives[next(self._numbers)]
        given[self.index] = own

        def over():
            absent = [m for index, m in enumerate(cluster.machines) if index not in given]
            return not absent or cluster.now > deadline or not all(m.live for m in absent)

        cluster.current.pause("collective", until=over)
        if len(given) < self.count:
            raise Error("another machine is gone or silent")
        return [given[index] for index in range(self.count)]


def shared(name):
    """An attribute that all machines have in common."""
    return property(
        lambda self: getattr(self.cluster, name),
        lambda self, value: setattr(self.cluster, name, value),
    )


class Machine(Simulation):
    now, pids, bug, current, script = map(shared, ("now", "pids", "bug", "current", "script"))

    def __init__(self, cluster, machines):
        self.cluster, self.machines = cluster, machines
        self.run = cluster.run.of_machine(machines.index)
        self.scripts, self.live, self.deaths = [], False, 0
        self._writes, self._attempt = [], contextlib.ExitStack()
        self.network, self.frozen, self._exits_at = None, False, None

    @property
    def threads(self):
        return [*self.scripts, self.network] if self.live else []

    def turn(self, script):
        return not self.frozen and super().turn(script)

    def tick(self):
        """The controller's loop goes round. The cluster moves the clock."""
        if not self.frozen:
            super().tick(0)

    def _controller_exits(self):
        """As a real one does, it first lets the others hear how it has ended."""
        if not self.lifecycle.over():
            return False
        self._exits_at = self._exits_at or self.now + PARTING_SECONDS
        return self.controller._cluster._network.parted.is_set() or self.now > self._exits_at

    def _end_attempt(self):
        self.scripts.append(self.network)
        self.frozen, self._exits_at = False, None
        super()._end_attempt()


class ClusterSimulation:
    def __init__(self, folder, workers, script=mark_examples):
        """`workers` has each machine's number of them."""
        self.run, self.script = RunDir(folder), script
        self.now, self.pids, self.bug, self.current = 1000.0, itertools.count(2**30), None, None
        self.data, self.loop, self.asks_early = "batches", "epochs(n)", True
        self.pytorch = False
        self.machines = [Machine(self, Machines(workers, i)) for i in range(len(workers))]
        self._patches = contextlib.ExitStack()
        self._patch(self._patches.enter_context(simulating(self)))

    @property
    def live(self):
        """The machines whose controllers are."""
        return [machine for machine in self.machines if machine.live]

    @property
    def center(self):
        return load_file(self.run.center)["w"]

    @property
    def states(self):
        return [machine.summary.state for machine in self.machines]

    @property
    def log(self):
        return "\n".join(f"machine {i}:\n{m.log}" for i, m in enumerate(self.machines))

    def start(self, **settings):
        """Start the run or resume it, as torchrun's launchers do."""
        settings = {"cluster__bits": 32, "cluster__every": 1, **settings}
        if self.loop != "epochs(n)":
            settings["stop__epochs"] = EPOCHS
        self._adopt_the_newest_checkpoint(settings)
        self.collectives = collections.defaultdict(dict)
        for machine in self.machines:
            self._starting = machine
            machine.start(machine.machines.own, **settings)
        return self

    def defer(self, write, checkpointer):
        (machine,) = (m for m in self.live if m.controller.checkpointer is checkpointer)
        machine.defer(write, checkpointer)

    def work(self, machines=None):
        """Give each thread one turn. Returns whether any could do something."""
        return sum(m.turn(thread) for m in machines or self.machines for thread in m.threads) > 0

    def tick(self, seconds=TICK):
        """Time passes for the controllers, and no thread runs."""
        for _ in range(max(1, int(seconds / TICK))):
            self.now += min(seconds, TICK)
            for machine in self.machines:
                machine.tick()

    def until(self, condition, seconds=60):
        """Give turns fairly. The clock moves when nobody can. Returns whether `condition` came."""
        deadline = self.now + seconds
        while self.live and not condition() and self.now < deadline:
            self.tick(0.001 if self.work() else TICK)
        return bool(condition())

    def end(self):
        """Run until the machines have ended, and kill those that are frozen."""
        ended = self.until(lambda: all(machine.frozen for machine in self.live))
        assert ended, ([[t.at for t in m.threads] for m in self.machines], self.log)
        for machine in self.live:
            machine.crash()
        return self.states

    def close(self):
        with self._patches:
            self.bug = None
            for machine in self.live:
                machine.crash()

    def _adopt_the_newest_checkpoint(self, settings):
        saved = {
            i: found for i, m in enumerate(self.machines) if (found := m.run.checkpoints.newest())
        }
        source = max(saved, key=lambda i: saved[i].manifest.position.examples, default=None)
        for index, machine in enumerate(self.machines):
            if source not in (None, index):
                config = resolve([], flags_for(machine.machines.own, settings))
                adoption.adopt(machine.run, config, machine.machines, saved[source], source)

    def _patch(self, patch):
        def thread(target, name, daemon):
            self._starting.network = NetworkThread(self._starting, target)
            return types.SimpleNamespace(start=lambda: None)

        def wait_until(condition):
            deadline = self.now + WAIT
            self.current.pause("waiting", until=lambda: condition() or self.now > deadline)
            return condition()

        def wait_for(counter, value):
            return wait_until(lambda: counter.current == value % 2**32)

        def sleep(seconds):
            steps = (block := self.current.sim.block).steps_taken
            wait_until(lambda: block.steps_taken != steps)

        def link(machines, seconds):
            return SimulatedLink(self, machines.index)

        threads = types.SimpleNamespace(Thread=thread, Event=threading.Event)
        patch.setattr(network, "threading", threads)
        patch.setattr(network, "time", types.SimpleNamespace(monotonic=time.monotonic, sleep=sleep))
        patch.setattr(Counter, "wait_for", wait_for)
        patch.setattr(Link, "between_controllers", link)
