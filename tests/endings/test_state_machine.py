"""Whatever befalls a run, in whatever order, it ends, and its end is honest."""

import contextlib
import tempfile

import pytest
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
from simulation import EPOCHS, EXAMPLES, Simulation

from platoon_like.config.warmup import Timings
from platoon_like.ipc import messages

# With these in its log, a checkpoint was not of the run's very last moment.
BEHIND = ("keeps its previous state", "keep their previous states", "no checkpoint was written")
ANYONE = st.integers(0, 3)
live = precondition(lambda self: self.sim.live)
has_scripts = precondition(lambda self: self.sim.scripts)


class Run(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.held = contextlib.ExitStack()
        self.sim = Simulation(self.held.enter_context(tempfile.TemporaryDirectory()))
        self.held.callback(self.sim.close)
        self.asked, self.stopped, self.rewound, self.sound = [], False, False, False

    @initialize(
        kind=st.sampled_from(
            ["asgd", "asgd", "auto", "allreduce", "allreduce", "easgd", "local-sgd", "easgd-sync"]
        ),
        warmup=st.sampled_from([0, 0, 0.6]),
        deterministic=st.sampled_from([False, False, True]),
        workers=st.sampled_from([2, 3, 1]),
        validator=st.sampled_from([None, None, "cpu"]),
        restarts=st.sampled_from([1, 0, 3]),
        by_hand=st.sampled_from([False, False, False, True]),
        head_start=st.integers(0, 40),
        streams=st.sampled_from([False, False, True]),
    )
    def start(
        self,
        kind,
        warmup,
        deterministic,
        workers,
        validator,
        restarts,
        by_hand,
        head_start,
        streams,
    ):
        self.sim.streams = streams
        self.kind, self.deterministic, self.workers = kind, deterministic, workers
        self.settings = {"sync__rule": kind, "run__deterministic": deterministic}
        self.settings |= {"run__max_restarts": restarts, "by_hand": by_hand}
        self.settings |= {"validation__device": validator} if validator else {}
        self.settings |= {"sync__warmup": warmup or 0.25} if warmup or kind == "auto" else {}
        self.resume_with(workers)
        self.all_work(head_start)

    def resume_with(self, workers):
        sim = self.sim
        self.rewound |= sim.run.claimed() and sim.lifecycle.state not in ("finished", "interrupted")
        sim.start(workers, **self.settings)
        self.workers, self.stopped = workers, False
        for _ in range(workers * sim.by_hand):
            sim.launch()

    def pick(self, number):
        return self.sim.scripts[number % len(self.sim.scripts)]

    @precondition(lambda self: not self.sim.live)
    @rule(workers=st.integers(1, 3), head_start=st.integers(0, 20))
    def resume(self, workers, head_start):
        # Another number of workers deals a stream's or a deterministic run's batches anew.
        self.resume_with(self.workers if self.deterministic or self.sim.streams else workers)
        self.all_work(head_start)

    @live
    @rule(turns=st.integers(1, 8))
    def all_work(self, turns):
        for _ in range(turns):
            for script in list(self.sim.scripts):
                self.sim.turn(script)

    @has_scripts
    @rule(who=ANYONE, turns=st.integers(1, 30))
    def one_works(self, who, turns):
        script = self.pick(who)
        for _ in range(turns):
            self.sim.turn(script)

    @live
    @rule(seconds=st.sampled_from([0.01, 1, 12]))
    def time_passes(self, seconds):
        self.sim.tick(seconds)

    @has_scripts
    @rule(who=ANYONE, how=st.sampled_from(["killed", "raises", "hangs"]))
    def one_fails(self, who, how):
        script = self.pick(who)
        if how == "killed":
            self.sim.kill(script)
        elif how == "raises":
            script.throw()
        else:
            script.hung = script.at in ("training", "stepping", "validating")

    @precondition(lambda self: self.sim.live and self.sim.by_hand)
    @rule()
    def one_joins(self):
        self.sim.launch()

    @live
    @rule(request=st.sampled_from([messages.Valid(), messages.Save()]))
    def the_user_asks(self, request):
        self.asked.append(self.sim.send(request))

    @precondition(lambda self: self.sim.live and self.kind == "auto")
    @rule(turns=st.integers(0, 6))
    def the_workers_are_called_back(self, turns):
        """Their warm-up is over, so they part again after a step in lockstep."""
        block = self.sim.block
        if self.sim.until(lambda: not block.in_rounds, seconds=1) and not block.recalled:
            self.sim.controller._phases.begin_return(Timings(self.workers, 1, 2))
            self.all_work(turns)

    @live
    @rule(how=st.sampled_from(["signal", "signal", "stop", "crash"]))
    def it_is_ended(self, how):
        if how == "signal":
            self.sim.interrupt()
        elif how == "stop":
            self.stop()
        else:
            self.asked.clear()
            self.sim.crash()

    def stop(self):
        self.stopped = True
        self.sim.send(messages.Stop())

    @invariant()
    def the_end_is_honest(self):
        self.sound, sim = False, self.sim
        if not (self.rewound or self.averaged_a_death or any(words in sim.log for words in BEHIND)):
            assert sim.trained.max() <= EPOCHS, sim.log
        if not sim.live:
            assert all(self.asked) and sim.summary.ended
        if not sim.live and sim.lifecycle.state == "finished":
            assert sim.chosen <= 1
            if sim.summary.reason == "stop":
                assert self.stopped
            else:
                self.all_the_work_is_done()
        self.sound = True

    @property
    def averaged_a_death(self):
        """Then others may take a worker's step for it, or all their steps may be taken again."""
        averages = self.kind == "allreduce" or "sync__warmup" in self.settings
        return averages and self.sim.deaths

    def all_the_work_is_done(self):
        sim = self.sim
        assert sim.trained.min() >= EPOCHS or self.averaged_a_death, sim.log
        if self.kind == "allreduce":  # whatever has befallen it
            assert sim.center.tolist() == pytest.approx([EPOCHS] * EXAMPLES), sim.log
        # A death loses the steps since an exchange, and a periodic checkpoint is a little stale.
        if self.kind == "asgd" and "sync__warmup" not in self.settings and not sim.deaths:
            assert sim.center.min() >= EPOCHS, sim.log
            assert self.rewound or sim.center.max() == EPOCHS, sim.log
        if not (sim.deaths or self.rewound):
            assert sim.summary.examples == EPOCHS * EXAMPLES, sim.log

    def teardown(self):
        with self.held:
            if self.sound and not self.sim.bug:
                self.no_wait_is_endless()
                self.resume_with(self.workers)
                assert self.sim.end().state == "finished", self.sim.log
                self.the_end_is_honest()

    def no_wait_is_endless(self):
        sim = self.sim
        if not sim.until(lambda: not sim.live, seconds=200):
            # Only the user can tell a hung worker from a slow one in mid-run, or start another.
            assert sim.by_hand or any(script.hung for script in sim.scripts), sim.log
            self.stop()
            sim.end(seconds=1000)
        self.the_end_is_honest()


@pytest.mark.parametrize("runs", [40, pytest.param(400, marks=pytest.mark.slow)])
def test_no_example_is_lost_no_wait_is_endless_and_finished_means_done(runs):
    limits = settings(
        max_examples=runs,
        stateful_step_count=25,
        phases=[Phase.generate],  # shrinking a failure takes minutes
        suppress_health_check=HealthCheck,
    )
    run_state_machine_as_test(Run, settings=limits)
