"""Workers that die, freeze or diverge, and a machine that runs short."""

import contextlib
import os
import signal
import socket
import subprocess
from collections import Counter
from pathlib import Path

import msgspec
import numpy as np
import pytest
import zmq
from lab import until
from safetensors.numpy import load_file

from platoon_like import Error
from platoon_like.ipc import leftovers
from platoon_like.run.directory import RunDir
from platoon_like.system import shared_memory

LOOP = """
    worker = platoon_like.Worker()
    model = {"w": np.zeros(1_000_000)}
    worker.attach(model, validate=lambda m: {"loss": -m["w"][0]})
    mark(f"start-{worker.rank}-{worker.steps}", [worker.seed, model["w"][0]])
    while worker.running:
        model["w"] += 1
        worker.step()
        if worker.rank == 1:
            %s
        time.sleep(0.001)
    mark(f"chosen-{worker.rank}", worker.finish())
"""
# Worker 1 takes a stripe's lock, once, and stays there.
HOLD = """if not marked("held") and worker.steps == 15:
                from platoon_like.center import native
                walk = worker._participant.replica._pass
                walk.state.ticket = -1
                while not native.take(walk.address, 3): pass
                mark("held", os.getpid())
                time.sleep(1000)"""


def workers(lab):
    return lab.client.status()["workers"]


def restarted(lab, rank, times=1):
    """Wait until the rank's new worker has exchanged."""
    until(lambda: workers(lab)[rank]["restarts"] == times)
    syncs = workers(lab)[rank]["syncs"]
    until(lambda: workers(lab)[rank]["syncs"] > syncs)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raise ValueError('bad batch')", "ValueError: bad batch"),
        ("os.kill(os.getpid(), 9)", "killed by SIGKILL"),
        ("os.kill(os.getpid(), 15); time.sleep(100)", "killed by SIGTERM"),
        ("sys.exit('no data')", "exit status 1 (no data)"),
    ],
)
def test_a_dead_worker_is_restarted_from_the_center(lab, fault, cause):
    process = lab.launch(LOOP % f"if worker.steps == 25: {fault}")
    (seed, _), (new_seed, weight) = lab.value("start-1-0"), lab.value("start-1-25")
    assert new_seed != seed and weight > 0
    restarted(lab, 1)
    lab.client.stop()
    assert f"worker 1: {cause}; steps lost: " in process.ends().err
    assert [w["restarts"] for w in lab.summary["workers"]] == [0, 1]
    assert lab.value("chosen-0") != lab.value("chosen-1")


@pytest.mark.slow
def test_out_of_restarts_the_run_goes_on_and_alpha_follows(lab):
    process = lab.launch(LOOP % "os._exit(3)", run__max_restarts=2)
    until(lambda: "going on without it" in process.err)
    assert lab.client.status()["sync"]["alpha"] == 0.9
    lab.client.stop()
    process.ends()
    assert [event["restarted"] for event in lab.events("loss")] == [True, True, False]


@pytest.mark.slow
def test_a_run_that_loses_every_worker_fails(lab):
    script = (LOOP % "1 / 0").replace("worker.rank == 1", "True")
    assert "ZeroDivisionError: division by zero, after 1 restarts" in (
        lab.launch(script, run__max_restarts=1).ends(1).err
    )
    assert len(lab.events("loss")) == 4 and lab.summary["state"] == "failed"


@pytest.mark.parametrize("where", ["", "platoon_like.Worker().attach({'w': np.ones(1)})"])
@pytest.mark.slow
def test_a_failure_before_the_first_step_ends_the_run_with_one_traceback(lab, where):
    process = lab.launch(f"{where}\n1 / 0", n=3).ends(1)
    assert process.err.count("Traceback") == 1 and not lab.events("loss")


@pytest.mark.slow
def test_a_validate_function_that_has_never_worked_is_not_retried(lab):
    script = LOOP.replace('-m["w"][0]', "1 / 0") % "pass"
    lab.launch(script, validation__every=20).ends(1)
    assert "ZeroDivisionError" in lab.summary["reason"] and not lab.events("loss")


@pytest.mark.slow
def test_a_failed_worker_that_cannot_exit_is_replaced(lab):
    hang = "__import__('threading').Thread(target=signal.pause).start(); 1 / 0"
    process = lab.launch(LOOP % f"if worker.steps == 5: {hang}", run__freeze_seconds=0.5)
    lab.value("start-1-5")
    lab.client.stop()
    assert "worker 1: ZeroDivisionError" in process.ends().err


@pytest.mark.slow
def test_the_batches_of_a_dead_worker_are_dealt_again(lab):
    script = """
        worker = platoon_like.Worker()
        worker.attach({"w": np.zeros(1)})
        batches = worker.batches(103, 4)
        next(iter(batches))
        for epoch in worker.epochs(3):
            for indices in batches:
                if worker.rank == 1 and worker.steps == 3 and not marked("died"):
                    mark("died")
                    os.kill(os.getpid(), 9)
                with open("seen.txt", "a") as file:
                    file.write("".join(f"{index}\\n" for index in indices))
                worker.step()
                if worker.rank == 0:
                    wait("died")
        worker.finish()
    """
    assert "batches passed on: 1" in lab.run(script).err
    assert Counter((lab.folder / "seen.txt").read_text().split()) == {f"{i}": 3 for i in range(103)}
    assert lab.summary["examples"] == 309


@pytest.mark.parametrize("rule", ["easgd", "local-sgd"])
def test_a_holder_that_dies_hands_its_lock_on(lab, rule):
    process = lab.launch(LOOP % HOLD, sync__rule=rule)
    os.kill(lab.value("held"), signal.SIGKILL)
    restarted(lab, 1)
    lab.client.stop()
    process.ends()


@pytest.mark.slow
def test_a_frozen_holder_is_replaced_and_those_behind_it_are_not(lab):
    process = lab.launch(LOOP % HOLD, n=3, run__freeze_seconds=2)
    os.kill(lab.value("held"), signal.SIGSTOP)
    restarted(lab, 1)
    lab.client.stop()
    assert "worker 1: frozen for 2 s" in process.ends().err
    assert [w["restarts"] for w in lab.summary["workers"]] == [0, 1, 0]


@pytest.mark.slow
def test_a_slow_worker_and_a_suspended_run_are_left_alone(lab):
    process = lab.launch(LOOP % "time.sleep(0.3)", run__freeze_seconds=2, sync__rule="local-sgd")
    pids = [w["pid"] for w in lab.training(2)["workers"]] + [lab.events("start")[0]["pid"]]
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    lab.python("-c", "import time; time.sleep(2.5)").ends()  # longer than the deadline
    for pid in reversed(pids):
        os.kill(pid, signal.SIGCONT)
    lab.client.stop()
    process.ends()
    assert not lab.events("loss")


@pytest.mark.slow
def test_ctrl_c_ends_a_run_that_is_stuck_behind_a_lock(lab):
    process = lab.launch(LOOP % HOLD, run__freeze_seconds=1000, checkpoint__wait_seconds=1000)
    lab.value("held")
    process.send_signal(signal.SIGINT)
    until(lambda: "writing a checkpoint" in process.err)
    process.send_signal(signal.SIGINT)
    process.refuses(130, "interrupted")


@pytest.mark.parametrize("rule", ["easgd", "asgd", "easgd-sync", "diloco"])
@pytest.mark.slow
def test_after_divergence_a_resume_goes_on_from_before(lab, rule):
    script = LOOP % "if marked('now') and worker.eta > 0.4: model['w'][7] = np.inf"
    process = lab.launch(script, "--eta=0.5", sync__rule=rule)
    lab.training(2)
    lab.client.valid()
    saved, best = lab.client.save(), (lab.dir / "best.safetensors").read_bytes()
    lab.mark("now")
    process.refuses(1, "worker 1: 'w' holds NaN or infinity", "eta=0.5")
    assert np.isfinite(load_file(lab.dir / "center.safetensors")["w"]).all()
    assert (lab.dir / "best.safetensors").read_bytes() == best
    again = lab.run(script, "--resume", "--eta=0.1", stop__examples=saved["examples"] + 100)
    assert f"resumed at {saved['examples']:,} examples" in again.err


@pytest.mark.slow
def test_by_hand_a_new_worker_takes_a_vacant_rank(lab):
    controller, script = lab.controller("-n", 2), lab.script(LOOP % "pass")
    first = lab.worker(script)
    lab.training(1)
    second = lab.worker(script)
    lab.training(2)
    second.kill()
    until(lambda: lab.events("loss"))
    third = lab.worker(script)
    restarted(lab, 1)
    assert workers(lab)[1]["pid"] == third.pid
    lab.client.stop()
    for process in (first, third, controller):
        process.ends()


@pytest.mark.slow
def test_the_next_run_removes_what_a_killed_one_left_and_not_a_live_ones(lab):
    def held(run):
        token = RunDir(run).address().token
        return [*Path("/dev/shm").glob(f"*{token}*"), *Path("/tmp").glob(f"*{token}*")]

    dead, live = lab.controller(), lab.cli("controller", "--run-dir", "live")
    until(lambda: RunDir(lab.dir).address() and RunDir(lab.folder / "live").address())
    assert len(held(lab.dir)) == 2
    dead.kill()
    dead.wait()
    script = lab.script("platoon_like.Worker().attach({'w': np.ones(1)})")
    lab.cli("run", script, "-n", 1, "--run-dir", "next").ends()
    assert not held(lab.dir) and len(held(lab.folder / "live")) == 2
    lab.cli("stop", "live").ends()
    live.ends()


def test_a_segment_in_use_is_kept_even_if_its_owners_pid_means_nothing_here():
    name = f"/platoon-like-99999999-{os.urandom(8).hex()}-center"
    with shared_memory.create(name, 1):
        leftovers.remove()
        assert Path(f"/dev/shm{name}").exists()
    leftovers.remove()
    assert not Path(f"/dev/shm{name}").exists()


def test_too_little_shared_memory_is_a_message():
    with pytest.raises(Error, match="raise --shm-size"):
        shared_memory.create(f"/platoon-like-test-{os.getpid()}", 1 << 50)


def test_a_disk_that_takes_no_more_harms_no_earlier_file(lab):
    full = "if marked('full'): resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, -1)); mark('set')"
    process = lab.launch(("import resource", LOOP % full))
    lab.training(2)
    folder = Path(lab.client.save()["path"])
    before = {path: path.read_bytes() for path in folder.iterdir()}
    lab.mark("full")
    lab.value("set")
    lab.cli("save", lab.dir).refuses(1, "the earlier ones are intact")
    assert before == {path: path.read_bytes() for path in folder.iterdir()}
    lab.client.stop()
    process.ends()


@pytest.mark.slow
def test_two_runs_at_once_with_long_paths_under_nohup(lab):
    long = lab.folder / ("a b" * 60) / ("é" * 100)
    long.mkdir(parents=True)
    lab.env["TMPDIR"] = str(long)
    nohup = "import os, sys; os.execvp('nohup', ['nohup', sys.executable, *sys.argv[1:]])"
    command = ["-c", nohup, "-m", "platoon_like", "run", lab.script(LOOP % "pass"), "-n", 1]
    runs = {long / name: lab.python(*command, "--run-dir", long / name) for name in "xy"}
    for lab.dir, process in runs.items():
        lab.client = type(lab.client)(lab.dir)
        lab.training(1)
        process.send_signal(signal.SIGHUP)
    for folder, process in runs.items():
        type(lab.client)(folder).stop()
        process.ends()


@pytest.mark.slow
def test_bad_messages_and_vanishing_clients_never_stop_the_controller(lab):
    process = lab.launch(LOOP % "pass", n=1)
    lab.training(1)
    path = RunDir(lab.dir).address().socket
    assert path.parent.stat().st_mode & 0o777 == 0o700
    requests = [
        {"type": "Valid"},
        {"type": "Save"},
        {"type": "Done", "rank": 0},
        {"type": "Leave", "rank": 999, "failure": None},
        {"type": "Exited", "rank": 999, "returncode": -9, "last_words": ""},
        {"type": "Set", "changes": {"tau": [[]]}},
    ]
    with zmq.Context() as context:
        for data in (b"", b"\xc1", b"\x91" * 99999, bytes(65 << 20)):
            with context.socket(zmq.DEALER) as client:
                client.linger = 200
                client.connect(f"ipc://{path}")
                client.send(data)
        with context.socket(zmq.DEALER) as client:
            client.connect(f"ipc://{path}")
            for request in requests:
                client.send(msgspec.msgpack.encode(request))
            assert client.poll(60_000)
    with contextlib.closing(socket.socket(socket.AF_UNIX)) as raw:
        raw.connect(str(path))
        raw.send(b"GET / HTTP/1.0\r\n\r\n")
    lab.client.stop()
    assert "Traceback" not in process.ends().err and not lab.events("loss")


def test_the_slurm_template_resumes_and_requeues(lab):
    """With stand-ins for the two commands that it calls."""
    for name, body in {"platoon-like": "exit 138", "scontrol": ""}.items():
        (lab.folder / name).write_text(f'#!/bin/sh\necho {name} "$@"\n{body}\n')
        (lab.folder / name).chmod(0o755)
    env = {"PATH": f"{lab.folder}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    template = Path(__file__).parents[2] / "scripts" / "slurm.sbatch"
    said = subprocess.run(["bash", template], env=env, capture_output=True, text=True).stdout
    assert "--run-dir runs/7 --resume" in said and "scontrol requeue 7" in said
