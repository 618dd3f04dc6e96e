"""Ordered runs: they repeat bit for bit, and nobody is left waiting."""

import os
import shutil
import signal

import pytest
import scenarios
from lab import until
from safetensors.numpy import load_file

from platoon_like.config.schema import RULE_NAMES

# Noise, 16-bit rounding, momentum and a decay by epoch: all that a resume must bring back.
NOISY = """
    class Momentum:
        v, rate = np.zeros(50), 0.1
        def state_dict(self): return {"v": self.v, "rate": self.rate}
        def load_state_dict(self, state): vars(self).update(state)

    worker = platoon_like.Worker()
    data, sgd = np.random.randn(203, 50), Momentum()
    model = {"w": np.zeros(50), "half": np.zeros((130, 50), "float16")}  # in several stripes
    validate = lambda m: {"loss": m["w"].std() + np.random.rand() * 0}
    worker.attach(model, validate=validate if "validate" in sys.argv else None, state={"sgd": sgd})
    batches = worker.batches(len(data), 4)
    for epoch in worker.epochs(6):
        for indices in batches:
            pulls = {"w": data[indices].mean(0) + np.random.randn(50) - model["w"]}
            worker.average_gradients(pulls)
            sgd.v = 0.5 * sgd.v + pulls["w"]
            model["w"] += sgd.rate * worker.eta * (1 - worker.progress) * sgd.v
            model["half"] += 0.01 * sgd.v
            if "late" in sys.argv:
                time.sleep(os.urandom(1)[0] / 1e5 * worker.rank)
            if "pause" in sys.argv and worker.rank == 0 and worker.steps == 40:
                mark("paused")
                wait("go")
            worker.step()
        sgd.rate *= 0.8
    worker.finish()
"""
SCHEDULES = {"sync__tau": [[0, 5], [500, 3]], "sync__eta": [[0, 1.0], [700, 0.5]]}


def center_bytes(lab):
    data = (lab.dir / "center.safetensors").read_bytes()
    shutil.rmtree(lab.dir)
    return data


def interrupt(lab, process):
    lab.value("paused")
    process.send_signal(signal.SIGINT)
    until(lambda: "writing a checkpoint" in process.err)
    lab.mark("go")
    process.ends(130)


@pytest.mark.parametrize("rule", [rule for rule in RULE_NAMES if rule != "equal"])
def test_the_same_bytes_whatever_the_delays_validations_and_interruptions(lab, rule):
    settings = {"n": 3, "sync__rule": rule, "run__deterministic": True, **SCHEDULES}
    lab.run(NOISY, **settings)
    expected = center_bytes(lab)
    settings["sync__center"] = ["host"] * 2
    interrupt(lab, lab.launch(NOISY, "--", "late", "validate", "pause", **settings))
    assert 0 < lab.summary["examples"] < 6 * 203
    lab.run(NOISY, "--resume", "--", "late", "validate", n=None, sync__center=["host"] * 5)
    assert lab.summary["center"] == "host,host,host,host,host"
    assert lab.summary["examples"] == 6 * 203 and center_bytes(lab) == expected


@pytest.mark.slow
def test_patience_ends_at_the_same_point_with_a_dedicated_validator(lab):
    settings = {"run__deterministic": True, "validation__patience": 2, **SCHEDULES}
    lab.run(NOISY, "--", "validate", validation__every=60, **settings)
    assert lab.summary["reason"] == "patience"
    expected = center_bytes(lab)
    lab.run(
        NOISY, "--", "validate", "late", validation__every=60, validation__device="cpu", **settings
    )
    assert center_bytes(lab) == expected
    lab.run(NOISY, "--", "validate", validation__every=60, run__seed=1, **settings)
    assert center_bytes(lab) != expected


@pytest.mark.slow
def test_a_pytorch_run_repeats_across_a_resume(lab):
    scenarios.pytorch_repeats_across_a_resume(lab, "cpu")


LEVEL = """
    worker = platoon_like.Worker()
    model = {"w": np.zeros(1_000_000)}
    worker.attach(model, validate=lambda m: {"loss": m["w"][0], "spread": np.ptp(m["w"])})
    while worker.running:
        assert np.ptp(model["w"]) == 0
        model["w"] += 1 + worker.rank
        %s
        worker.step()
    worker.finish()
"""
# The last worker to sum gets through half of the stripes, and dies.
HALF = """if worker.rank == 2 and worker.steps == 2:
            walk = worker._participant.replica._pass
            walk.state.size //= 2
            walk.conclude = lambda: os.kill(os.getpid(), 9)"""


@pytest.mark.slow
def test_a_round_cut_short_by_a_death_is_repeated(lab):
    settings = {"sync__rule": "local-sgd", "run__max_restarts": 0, "stop__examples": 8}
    lab.run(LEVEL % HALF, "--tau=1", n=3, **settings)
    assert set(load_file(lab.dir / "center.safetensors")["w"]) == {2 + 2 + 1.5}


@pytest.mark.slow
def test_workers_that_end_at_different_steps_leave_nobody_waiting(lab):
    script = LEVEL % "if worker.steps == 1 + 3 * worker.rank: break"
    lab.run(script, "--tau=2", n=3, sync__rule="local-sgd", validation__every=1)
    assert [worker["steps"] for worker in lab.summary["workers"]] == [1, 4, 7]
    assert lab.summary["last"]["metrics"]["loss"] == (2 + 4 + 6) / 3 + (4 + 6) / 2 + 6 + 6


@pytest.mark.slow
def test_commands_and_a_frozen_worker_in_a_synchronous_run(lab):
    process = lab.launch(LEVEL % "pass", sync__rule="diloco", run__freeze_seconds=2)
    pid = lab.training(2)["workers"][1]["pid"]
    assert lab.client.valid()["metrics"]["spread"] == 0
    assert lab.client.set(tau=3)["tau"] == 3
    lab.cli("set", lab.dir, "alpha=0.1").refuses(2, "no meaning under diloco")
    os.kill(pid, signal.SIGSTOP)
    until(lambda: lab.client.status()["workers"][1]["restarts"])
    syncs = lab.client.status()["workers"][1]["syncs"]
    until(lambda: lab.client.status()["workers"][1]["syncs"] > syncs)
    assert lab.client.save()["examples"] > 0
    lab.client.stop()
    process.ends()
    assert [event["rank"] for event in lab.events("loss")] == [1]
    for words in ("diloco, synchronous: workers wait", "outer_lr=0.7", "effective batch 2 (2 x 1)"):
        assert words in process.err


@pytest.mark.slow
def test_a_deterministic_run_does_not_go_on_without_a_workers_data(lab):
    script = LEVEL % "if worker.rank and worker.steps == 3: os._exit(5)"
    lab.launch(script, run__deterministic=True, run__max_restarts=0).refuses(1, "exit status 5")


# Adam, in NumPy. After each step the workers compare their weights, which a mean of equals keeps.
LOCKSTEP = """
    class Adam:
        m = v = np.zeros(1)
        def state_dict(self): return {"m": self.m, "v": self.v}
        def load_state_dict(self, state): vars(self).update(state)

    worker = platoon_like.Worker()
    model, adam = {"w": np.zeros(500_000), "echo": np.zeros(1)}, Adam()
    worker.attach(model, state={"adam": adam})
    while worker.running:
        gradients = {"w": np.full(500_000, np.random.randn()), "echo": model["w"][:1].copy()}
        if worker.rank == 0 and worker.steps == 5 and not marked("died"):
            mark("died")
            walk = worker._participant.replica._pass
            walk.state.size //= 2
            walk.conclude = lambda: os.kill(os.getpid(), 9)
        worker.average_gradients(gradients)
        assert np.ptp(gradients["w"]) == 0
        assert abs(gradients["echo"][0] - model["w"][0]) < 1e-9
        adam.m = 0.999 * adam.m + 0.001 * gradients["w"][:1]
        adam.v = 0.999 * adam.v + 0.001 * gradients["w"][:1] ** 2
        model["w"] -= adam.m / np.sqrt(adam.v)
        worker.step()
    worker.finish()
"""


def test_a_worker_killed_inside_a_sum_of_gradients_comes_back_in_step(lab):
    process = lab.launch(LOCKSTEP, "--rule=allreduce", n=3)
    lab.training(3)
    until(lambda: lab.client.status()["workers"][0]["steps"] > 30)
    lab.cli("set", lab.dir, "tau=2").refuses(2, "no meaning under allreduce")
    lab.client.stop()
    process.ends()
    assert [event["rank"] for event in lab.events("loss")] == [0]


@pytest.mark.slow
def test_a_stop_ends_the_worker_that_hangs_and_not_those_who_wait_for_its_gradients(lab):
    hang = "worker.average_gradients({}) if worker.rank or worker.steps < 3 else time.sleep(999)"
    process = lab.launch(LEVEL % hang, "--rule=allreduce", run__hang_seconds=2)
    until(lambda: lab.training(2)["workers"][0]["steps"] == 3)
    lab.client.stop()
    process.ends()
    assert [event["rank"] for event in lab.events("loss")] == [0]
