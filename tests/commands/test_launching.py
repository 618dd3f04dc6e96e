"""The ways to start and stop a run from Python, and to debug one."""

import json
import subprocess
import sys
import threading

import pytest
from lab import TIMEOUT, until

import platoon_like
from platoon_like.ipc import environment

TRAIN = """
    worker = platoon_like.Worker()
    worker.attach({"w": np.zeros(1)}, validate=lambda model: {"loss": float(sys.argv[1])})
    for _ in worker.iterations(3):
        worker.step()
    if worker.finish() and sys.argv[2:]:
        Path(sys.argv[2]).write_text(json.dumps(sys.argv[3:]))
"""


def test_a_module_runs_and_is_recorded_with_its_arguments(lab):
    (lab.folder / "package").mkdir()
    (lab.folder / "package/sibling.py").touch()
    lab.script("from . import sibling", TRAIN, name="package/train.py")
    arguments = ["1", "out.json", "é \udcff"]
    lab.cli("run", "-m", "package.train", "-n1", "--run-dir", lab.dir, "--", *arguments).ends()
    assert lab.value("out") == arguments[2:]
    record = {"module": "package.train", "arguments": arguments, "directory": str(lab.folder)}
    assert json.loads((lab.dir / "command.json").read_text()) == record


def test_launch_returns_the_summary_or_raises_and_needs_no_main_thread(lab):
    caller = """
        from concurrent.futures import ThreadPoolExecutor
        launch = lambda **more: platoon_like.launch("train.py", workers=1, **more)
        config = {"stop": {"steps": 2}}
        mark("summary", ThreadPoolExecutor().submit(launch, config=config, args=[0.5]).result())
        try:
            launch(args=["text"], run_dir="bad")
        except platoon_like.Error as error:
            mark("error", str(error))
    """
    lab.script(TRAIN)
    lab.python(lab.script(caller, name="caller.py")).ends()
    summary = lab.value("summary")
    assert (summary["reason"], summary["best"]["metrics"]) == ("steps", {"loss": 0.5})
    assert summary.pop("run_dir") == str(directory := next(lab.folder.glob("runs/*")))
    assert summary == json.loads((directory / "summary.json").read_text())
    assert "could not convert string to float" in lab.value("error")


def test_launch_refuses_before_it_writes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for arguments, words in [
        ({}, "does not exist"),
        ({"args": "--lr 1"}, "not one string"),
        ({"resume": True}, "needs a run_dir"),
        ({"config": {"sync": {"tau": 0}}}, "sync.tau must be"),
    ]:
        with pytest.raises(platoon_like.Error, match=words):
            platoon_like.launch("missing.py", **arguments)
    monkeypatch.setenv(environment.LAUNCHED_RANK, "0")
    with pytest.raises(platoon_like.Error, match="called in a worker"):
        platoon_like.launch(__file__)
    assert not list(tmp_path.iterdir())


def test_a_command_stops_the_run_through_the_controller_and_not_through_a_client(lab):
    script = """
        worker = platoon_like.Worker()
        worker.attach({"w": np.zeros(1)})
        try:
            worker.request("by_client")
        except platoon_like.Error as error:
            mark("error", str(error))
        assert worker.running
        worker.request("enough")
        assert not worker.running
        worker.finish()
    """
    controller = platoon_like.Controller(lab.dir, {"run": {"devices": ["cpu"]}})

    @controller.command
    def by_client(_):
        return lab.client.stop()

    @controller.command
    def enough(_):
        controller.stop()

    process = lab.worker(lab.script(script))
    assert controller.serve() == 0
    process.ends()
    assert "call controller.stop()" in lab.value("error") and lab.summary["reason"] == "stop"


def test_another_thread_stops_a_controller(tmp_path):
    controller = platoon_like.Controller(tmp_path / "run", {"run": {"devices": ["cpu"]}})
    (thread := threading.Thread(target=controller.serve)).start()
    until((tmp_path / "run/controller.json").exists)
    controller.stop()
    thread.join(TIMEOUT)
    assert platoon_like.Client(tmp_path / "run").status()["reason"] == "stop"


DEBUGGED = """
    worker = platoon_like.Worker()
    worker.attach({"w": np.zeros(1)})
    answer = 6
    breakpoint()
    worker.finish()
"""


def test_a_lone_worker_has_the_debugger(lab):
    command = [sys.executable, "-m", "platoon_like", "run", lab.script(DEBUGGED), "-n1"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=lab.folder, env=lab.env, **pipes) as process:
        shown = b""
        while not shown.endswith(b"(Pdb) "):
            shown += (more := process.stdout.read1())
            assert more, shown
        assert process.communicate(b"p answer * 7\nc\n", TIMEOUT)[0].startswith(b"42\n")
    assert process.returncode == 0


def test_several_workers_are_told_what_to_do_instead(lab):
    lab.launch(DEBUGGED).refuses(2, "breakpoint() needs the terminal", "-n 1")


def test_a_sweep_fills_in_the_scripts_arguments(lab):
    flags = ["--run-dir=sweep", "-n1", "--set=stop.steps=2", "--set=user.tag=a b"]
    arguments = ["{user.loss}", "{run_dir}/out.json", "--tag={user.tag}", '{"other": {braces}}']
    script = lab.script(TRAIN)
    lab.cli("sweep", script, *flags, "--", *arguments).refuses(2, "{user.loss}, which has no value")
    process = lab.cli("sweep", script, *flags, "--grid=user.loss=2,0.5", "--", *arguments).ends()
    assert "best: trial-002, user.loss=0.5" in process.out
    for trial in ("trial-001", "trial-002"):
        assert lab.value(f"sweep/{trial}/out") == ["--tag=a b", arguments[-1]]
