"""Failures and signals. The `lab` fixture checks that each leaves nothing behind."""

import os
import signal

import numpy as np
import pytest
from lab import until
from safetensors.numpy import load_file

FOREVER = """
    import subprocess
    worker = platoon_like.Worker()
    model = {"a": np.ones(3), "b": np.ones(3)}
    worker.attach(model)
    if "helper" in sys.argv:
        subprocess.Popen(["sleep", "1000"])
    while worker.running:
        worker.step()
        if worker.rank == worker.size - 1 and worker.steps == 5:
            %s
        time.sleep(0.001)
    if worker.finish():
        mark("exported")
"""


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("raise ValueError('bad batch')", "worker 0: ValueError: bad batch"),
        ("os.kill(os.getpid(), 9)", "worker 0: killed by SIGKILL"),
        ("os._exit(3)", "worker 0: exit status 3"),
        ("sys.exit('no data')", "worker 0: exit status 1 (no data)"),
        ("model['b'][1] = np.nan", "worker 0: 'b' holds NaN or infinity"),
    ],
)
def test_a_failure_says_which_worker_and_why(lab, fault, reason):
    process = lab.launch(FOREVER % fault, "--", "helper", run__max_restarts=0, n=1).ends(1)
    assert process.err.count(reason) == 1
    assert process.err.count("Traceback") == ("raise" in fault)
    assert lab.summary["state"] == "failed" and reason in lab.summary["reason"]
    assert not (lab.folder / "exported.json").exists()
    assert np.isfinite(load_file(lab.dir / "center.safetensors")["b"]).all()


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("import no_such_module", "No module named 'no_such_module'"),
        ("print('hello')", "without calling Worker().attach()"),
        ("platoon_like.Worker()", "without calling Worker().attach()"),
        ("w = platoon_like.Worker(); w.attach({'w': np.ones(1)}); w.finish() and 1 / 0", "Zero"),
        ("w = platoon_like.Worker(); w.rank and 1 / 0; w.attach({'w': np.ones(1)})", "worker 1"),
    ],
)
@pytest.mark.slow
def test_a_failure_outside_training_fails_the_run(lab, script, reason):
    lab.launch(script).ends(1)
    assert lab.summary["state"] == "failed" and reason in lab.summary["reason"]


@pytest.mark.slow
def test_workers_whose_tensors_differ_are_refused(lab):
    script = """
        worker = platoon_like.Worker()
        worker.attach({name: np.ones(2 + worker.rank * (name > "a")) for name in "abc"})
    """
    process = lab.launch(script).refuses(1)
    assert process.err.count("it has 'b' (float64") == 1 and "'c'" not in process.err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_interrupts_the_run_and_keeps_the_center(lab, number):
    process = lab.launch(FOREVER % "pass", "--", "helper")
    lab.training(2)
    process.send_signal(number)
    process.refuses(128 + number)
    assert not lab.leftovers()
    assert (lab.summary["state"], lab.summary["reason"]) == ("interrupted", number.name)
    assert (lab.dir / "center.safetensors").exists() and not (lab.folder / "exported.json").exists()


@pytest.mark.slow
def test_ctrl_c_before_the_script_has_joined(lab):
    process = lab.launch("mark(os.getpid()); signal.pause()")
    until(lambda: list(lab.folder.glob("*.json")))
    process.send_signal(signal.SIGINT)
    process.refuses(130)


def test_a_killed_launcher_takes_everything_with_it(lab):
    process = lab.launch(FOREVER % "pass", "--", "helper")
    lab.training(2)
    process.kill()
    until(lambda: not lab.leftovers())
    assert lab.summary["reason"] == "the launcher was killed"


def test_a_killed_controller_fails_the_run(lab):
    process = lab.launch(FOREVER % "pass", "--", "helper")
    lab.training(2)
    os.kill(lab.events("start")[0]["pid"], signal.SIGKILL)
    process.refuses(1, "the controller died: killed by SIGKILL")
    assert lab.summary["state"] == "failed"


@pytest.mark.slow
def test_by_hand_workers_do_not_outlive_a_killed_controller(lab):
    controller = lab.controller("-n", 2)
    script = lab.script(FOREVER % "mark('busy'); time.sleep(1000)")
    stepping = lab.worker(script, "helper")
    lab.training(1)
    busy = lab.worker(script, "helper")
    lab.value("busy")
    controller.kill()
    stepping.refuses(1, "the controller died")
    busy.ends(-signal.SIGKILL)
    assert lab.client.status()["state"] == "failed"


@pytest.mark.slow
def test_by_hand_a_killed_worker_is_noticed(lab):
    controller, worker = lab.controller("-n", 1), lab.worker(lab.script(FOREVER % "pass"))
    lab.training(1)
    worker.kill()
    controller.refuses(1, f"worker 0: its process ({worker.pid}) died")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_script_run_alone_leaves_nothing_when_it_is_ended(lab, number):
    script = """
        platoon_like.Worker().attach({"w": np.ones(1)})
        mark("token", json.loads(next(Path().glob("*/controller.json")).read_text())["token"])
        signal.signal(signal.SIGINT, signal.default_int_handler)
        mark("ready")
        time.sleep(1000)
    """
    process = lab.python(lab.script(script))
    lab.value("ready")
    process.send_signal(number)
    process.ends(-number)
    until(lambda: not lab.leftovers())
    assert not any(lab.value("token") in name for name in os.listdir("/dev/shm"))  # noqa: PTH208


def test_a_request_is_not_lost_behind_a_flood_of_reports(lab):
    script = """
        from platoon_like.ipc.messages import Report
        worker = platoon_like.Worker()
        for _ in range(30_000):
            worker._participant.connection.tell(Report(0, {}, 0))
        worker.attach({"w": np.ones(3)})
    """
    lab.run(script, n=1)


def test_training_goes_on_while_the_controller_is_frozen(lab):
    process = lab.launch(
        FOREVER % "mark('begun'); wait('frozen'); [worker.step() for _ in range(999)]; mark('done')"
    )
    lab.value("begun")
    pid = lab.events("start")[0]["pid"]
    os.kill(pid, signal.SIGSTOP)
    try:
        lab.mark("frozen")
        lab.value("done")
    finally:
        os.kill(pid, signal.SIGCONT)
    assert lab.client.stop()["workers"][1]["syncs"] >= 100
    process.ends()
