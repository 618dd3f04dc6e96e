"""No wait is endless. Runs are simulated, unless only processes can show the point."""

import os
import select
import signal
import subprocess
import sys

import numpy as np
import pytest
from lab import TIMEOUT, until
from simulation import EPOCHS

from platoon_like.ipc import messages


def hang_one(sim, rank=1):
    assert sim.until(lambda: sim.block.slots[rank].steps and sim.scripts[rank].at == "training")
    sim.scripts[rank].hung = True
    return sim.now


@pytest.mark.parametrize("rule", ["easgd", "local-sgd"])
def test_a_first_worker_that_never_joins_is_ended_and_replaced(sim, rule):
    sim.start(sync__rule=rule)
    sim.scripts[0].hung = True
    assert sim.end(seconds=70).state == "finished" and sim.trained.min() == EPOCHS
    assert "worker 0 has kept the run waiting for 20 s" in sim.log
    assert "worker 0: hung for 60 s" in sim.log


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_restarted_worker_that_is_suspended_before_it_joins_is_ended(sim, deterministic):
    sim.start(run__deterministic=deterministic)
    hang_one(sim)
    sim.kill(sim.scripts[1])
    sim.scripts[1].suspended = True
    assert sim.end(seconds=70).state == "finished" and set(sim.trained) == {EPOCHS}


@pytest.mark.parametrize("rule", ["easgd", "local-sgd"])
@pytest.mark.parametrize("how", ["stop", "seconds"])
def test_a_hung_worker_is_warned_of_and_ended_a_minute_after_a_stop(sim, rule, how):
    def endless(worker, script):
        worker.attach({"w": np.zeros(1)})
        while worker.running:
            script.pause("training", until=lambda due=sim.now + 1: sim.now >= due)
            worker.step()
        worker.finish()

    sim.script = endless
    sim.start(sync__rule=rule, **({"stop__seconds": 200} if how == "seconds" else {}))
    since = hang_one(sim)
    assert sim.until(lambda: "worker 1 has made no step" in sim.log)
    assert not sim.until(lambda: sim.deaths, seconds=since + 200 - sim.now)
    if how == "stop":
        sim.send(messages.Stop())
    summary = sim.end(seconds=70)
    assert (summary.state, summary.reason) == ("finished", how) and sim.now > since + 255
    assert "worker 1: hung for 60 s" in sim.log


def validating_for(seconds):
    def script(worker, script):
        def validate(model):
            script.pause(
                "validating", until=lambda due=script.sim.now + seconds: script.sim.now >= due
            )
            return {"loss": 0}

        worker.attach({"w": np.zeros(1)}, validate=validate)
        while worker.running and worker.steps < 5:
            script.pause("training")
            worker.step()
        worker.finish()

    return script


def test_a_long_first_validation_outlasts_the_time_limit(sim):
    sim.script = validating_for(300)
    summary = sim.start(1, stop__seconds=2, validation__every=2).end(seconds=700)
    assert summary.state == "finished" and "hung" not in sim.log


@pytest.mark.parametrize("every", [2, 1000])
def test_the_time_limit_ends_a_run_whose_every_validation_hangs(sim, every):
    sim.script = validating_for(np.inf)
    summary = sim.start(stop__seconds=20, validation__every=every).end(seconds=800)
    assert summary.state == "failed" and "hung for 600 s" in sim.log and sim.run.center.exists()


def test_a_start_that_hangs_in_every_worker_is_warned_of(sim):
    sim.start().tick(61)
    assert "worker 0 has kept the run waiting for 60 s" in sim.log


def test_a_hung_worker_does_not_keep_the_last_batch_for_ever(sim):
    hang_one(sim.start())
    assert sim.end(seconds=70).state == "finished" and set(sim.trained) == {EPOCHS}


def test_a_slow_start_that_all_share_and_a_long_export_are_left_alone(sim):
    script = sim.script
    sim.script = lambda worker, own: (script(worker, own), own.pause("exporting"))
    sim.start().tick(500)
    sim.bring(sim.scripts[0], "exporting")
    sim.tick(500)
    assert sim.end().state == "finished" and "hung" not in sim.log


@pytest.mark.parametrize("rule", ["easgd", "local-sgd"])
def test_a_save_during_an_interruption_gets_its_checkpoint(sim, rule):
    sim.start(sync__rule=rule)
    assert sim.until(sim.trained.any)
    sim.interrupt()
    sim.bring(sim.scripts[0], "Saved")
    answer = sim.send(messages.Save())
    assert sim.end(seconds=1).state == "interrupted" and answer.value()["path"].endswith("000001")


HUNG = """
    import subprocess
    worker = platoon_like.Worker()
    worker.attach({"w": np.zeros(1)})
    subprocess.Popen(["sleep", "1000"], start_new_session=True)
    def wait_for_ever():
        mark("hung")
        time.sleep(1000)
    while worker.running:
        worker.step()
        if worker.rank == 1:
            wait_for_ever()
        time.sleep(0.01)
    worker.finish()
"""


def test_a_hung_worker_shows_its_stack_and_no_detached_child_is_left(lab):
    process = lab.launch(HUNG, run__hang_seconds=2)
    lab.value("hung")
    lab.client.stop()
    assert "in wait_for_ever" in process.ends().err and not lab.processes()


def test_ctrl_c_ends_a_child_in_a_session_of_its_own(lab):
    process = lab.launch(HUNG, n=1)
    lab.training(1)
    process.send_signal(signal.SIGINT)
    process.ends(130)
    until(lambda: not lab.processes())


def test_a_signal_ends_a_run_whose_output_nobody_reads(lab):
    script = lab.script("""
        worker = platoon_like.Worker()
        worker.attach({"w": np.zeros(1)})
        while worker.running:
            worker.step()
            print("x" * 1000)
    """)
    command = [sys.executable, "-m", "platoon_like", "run", script, "-n1", "--run-dir", lab.dir]
    unread, pipe = os.pipe()
    with subprocess.Popen(command, cwd=lab.folder, env=lab.env, stdout=pipe, stderr=pipe) as run:
        until(lambda: not select.select([], [pipe], [], 0)[1])
        run.terminate()
        status = run.wait(TIMEOUT)
    os.close(unread)
    os.close(pipe)
    assert status == 143 and lab.events("checkpoint")


def test_a_worker_whose_gradients_are_awaited_is_ended_after_ten_times_the_limit(sim):
    sim.start(sync__rule="allreduce", run__hang_seconds=6)
    since = hang_one(sim)
    assert sim.end(seconds=70).state == "finished" and sim.now > since + 60
    assert "worker 1: hung for 60 s" in sim.log and sim.trained.min() == EPOCHS


@pytest.mark.parametrize("occasion", ["handover", "checkpoint", "end"])
def test_a_worker_that_hangs_while_it_writes_its_state_is_ended(sim, occasion):
    class State:
        def state_dict(self):
            if sim.block.slots[0].saving and sim.current is first:
                first.pause("stuck", until=lambda: False)
            return {}

        def load_state_dict(self, state):
            pass

    def script(worker, script):
        worker.attach({"w": np.zeros(1)}, state={"state": State()})
        for _ in worker.iterations(20):
            script.pause("training")
            worker.average_gradients({"w": np.ones(1)})
            worker.step()
        worker.finish()

    sim.script = script
    first, second = sim.start(2, sync__rule="allreduce", run__hang_seconds=1).scripts
    assert sim.until(lambda: sim.block.examples > 4)
    if occasion == "handover":
        sim.kill(second)
    elif occasion == "checkpoint":
        sim.send(messages.Save())
    sim.bring(first, "stuck")
    assert sim.end().state == "finished" and "worker 0: hung for 10 s" in sim.log
    assert sim.run.center.exists()
