"""Whatever befalls several machines, a resume finishes the run, and every example is in it."""

import contextlib
import tempfile

import numpy as np
import pytest
from cluster_simulation import EPOCHS, EXAMPLES, ClusterSimulation
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from simulation import under

from platoon_like.config.warmup import Timings

ANY = st.integers(0, 5)
live = precondition(lambda self: self.awake)


class Run(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.held, self.sound = contextlib.ExitStack(), False
        self.forgiven = np.zeros((EPOCHS, EXAMPLES), bool)

    @initialize(
        workers=st.sampled_from([[1, 1], [2, 1], [1, 1, 1], [2, 2]]),
        kind=st.sampled_from(["easgd", "easgd", "auto", "allreduce"]),
        data=st.sampled_from(["batches", "loader", "stream"]),
        loop=st.sampled_from(["epochs(n)", "epochs()", "while running"]),
        asks_early=st.booleans(),
        every=st.sampled_from([1, 4]),
        head_start=st.integers(5, 60),
    )
    def start(self, workers, kind, data, loop, asks_early, every, head_start):
        folder = self.held.enter_context(tempfile.TemporaryDirectory())
        self.sim = sim = ClusterSimulation(folder, workers)
        self.held.callback(sim.close)
        sim.data, sim.loop, sim.asks_early = data, loop, asks_early
        self.settings = under(kind) | {"cluster__every": every, "run__max_restarts": 1}
        sim.start(**self.settings)
        self.all_work(head_start)

    @property
    def awake(self):
        return [machine for machine in self.sim.live if not machine.frozen]

    def pick(self, number):
        return self.awake[number % len(self.awake)]

    @rule(head_start=st.integers(0, 40))
    def resume(self, head_start):
        """Only once something has happened that will end the attempt."""
        sim = self.sim
        if len(self.awake) < len(sim.machines) or any(m.lifecycle.interruption for m in sim.live):
            sim.end()
            self.finished_means_done()
            sim.start(**self.settings)
        self.all_work(head_start)

    @live
    @rule(turns=st.integers(1, 12))
    def all_work(self, turns):
        for _ in range(turns):
            self.sim.work()
            self.sim.tick(0.02)

    @live
    @rule(who=ANY, turns=st.integers(1, 40))
    def one_machine_works(self, who, turns):
        machine = self.pick(who)
        for _ in range(turns):
            self.sim.work([machine])

    @live
    @rule(seconds=st.sampled_from([1, 12]))
    def time_passes(self, seconds):
        self.sim.tick(seconds)

    @live
    @rule(who=ANY, how=st.sampled_from(["freezes", "crashes", "gets a signal"]))
    def one_machine_fails(self, who, how):
        machine = self.pick(who)
        if how == "freezes":
            machine.frozen = True
        elif how == "crashes":
            machine.crash()
        else:
            machine.interrupt()

    @live
    @rule(where=ANY, who=ANY)
    def one_worker_is_killed(self, where, who):
        machine = self.pick(where)
        if machine.scripts:
            script = machine.scripts[who % len(machine.scripts)]
            self.forgive_the_steps_that_die_with(script)
            machine.kill(script)

    def forgive_the_steps_that_die_with(self, script):
        """An asynchronous worker's death loses its steps since its latest exchange."""
        block = script.sim.block
        slot = block.slots[script.rank]
        for step, weights in getattr(script, "steps", {}).items():
            if slot.synced_at < step <= slot.steps and not block.in_rounds:
                self.forgiven |= weights

    @live
    @rule(who=ANY)
    def a_checkpoint_falls_due(self, who):
        self.pick(who).controller.checkpointer.request()

    @precondition(lambda self: self.awake and self.settings["sync__rule"] == "auto")
    @rule(turns=st.integers(0, 8))
    def the_workers_are_called_back(self, turns):
        """Their warm-up is over, so they part again after a step in lockstep."""
        machines = self.sim.machines

        def are_apart():
            return all(m.live and not (m.block.in_rounds or m.block.recalled) for m in machines)

        if self.sim.until(are_apart, seconds=1):
            machines[0].controller._phases.begin_return(Timings(len(machines), 1, 2))
            self.all_work(turns)

    @invariant()
    def finished_means_done(self):
        self.sound, sim = False, self.sim
        if sim.machines[0].lifecycle.state == "finished":
            lost = (sim.center == 0) & ~self.forgiven
            assert not lost.any(), f"epochs and examples {np.argwhere(lost).tolist()}\n{sim.log}"
            position = sim.run.checkpoints.newest().manifest.position
            assert not any(place.owed for place in (position, *position.others.values())), sim.log
        self.sound = True

    def teardown(self):
        with self.held:
            if self.sound and not self.sim.bug:
                self.sim.end()
                self.finished_means_done()
                assert set(self.sim.start(**self.settings).end()) == {"finished"}, self.sim.log
                self.finished_means_done()


@pytest.mark.parametrize("runs", [6, pytest.param(40, marks=pytest.mark.slow)])
def test_every_example_reaches_the_center_after_deaths_freezes_and_resumes(runs):
    limits = settings(
        max_examples=runs,
        stateful_step_count=12,
        phases=[Phase.generate],  # shrinking a failure takes minutes
        suppress_health_check=HealthCheck,
    )
    run_state_machine_as_test(Run, settings=limits)
