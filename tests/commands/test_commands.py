"""The command line, and runs started by hand."""

import json

import pytest
from lab import ROOT, until
from safetensors.numpy import load_file

STEADY = """
    worker = platoon_like.Worker()
    model = {"w": np.zeros(4)}
    worker.attach(model)
    while worker.running:
        model["w"] += 1
        if worker.eta == 0.01:
            mark(f"eta-{worker.rank}")
        worker.step(loss=0.25)
        time.sleep(0.001)
    mark(f"chosen-{worker.rank}", worker.finish())
"""


@pytest.mark.slow
def test_the_digits_example_reaches_96_percent(lab):
    process = lab.cli(
        "run", ROOT / "workers/digits.py", "-c", ROOT / "controller/digits.toml"
    ).ends()
    (run,) = (lab.folder / "runs").iterdir()
    summary = json.loads((run / "summary.json").read_text())
    assert summary["best"]["metrics"]["accuracy"] >= 0.96
    assert process.out.count("held-out accuracy") == 1
    for worker in summary["workers"]:
        parts = [worker[f"{part}_seconds"] for part in ("train", "sync", "wait", "validation")]
        assert min(parts[:2]) > 0 and sum(parts) <= summary["seconds"] + 0.1


def test_output_is_prefixed_and_kept_and_arguments_are_passed(lab):
    script = """
        worker = platoon_like.Worker()
        worker.attach({"w": np.ones(1)})
        print(sys.argv[1:])
        sys.stderr.buffer.write(b"[bold]\\xff no newline")
    """
    process = lab.run(script, "--", "--tau", "a b")
    assert sorted(process.out.splitlines()) == [f"[{r}] ['--tau', 'a b']" for r in (0, 1)]
    assert "[1] [bold]\ufffd no newline\n" in process.err and "no [stop] is set" in process.err
    log = (lab.dir / "logs/worker-1.log").read_bytes()
    assert sorted(log.splitlines()) == [b"['--tau', 'a b']", b"[bold]\xff no newline"]


@pytest.mark.slow
def test_status_set_and_stop(lab):
    process = lab.launch(STEADY, "--tau=1e9")
    assert [worker["syncs"] for worker in lab.training(2)["workers"]] == [0, 0]
    lab.cli("set", lab.dir, "tau=0").refuses(2, "tau must be")
    lab.cli("set", lab.dir, "eta=0.5", "tua=3").refuses(2, "tua; the nearest is sync.tau")
    lab.cli("set", lab.dir, "center=host").refuses(2, "center cannot be set")
    lab.cli("set", lab.dir, "rho=1").refuses(2, "needs a learning rate")
    assert lab.client.status()["sync"]["eta"] is None
    assert "warning: alpha is 0" in lab.cli("set", lab.dir, "alpha=0", "--json").ends().err
    assert "alpha is 0" not in lab.cli("set", lab.dir, "tau=4", "eta=0.01", "alpha=0.2").ends().err
    status = json.loads(lab.cli("status", lab.dir, "--json").ends().out)
    assert status["sync"] == {
        "switched_at": None,
        "rule": "easgd",
        "alpha": 0.2,
        "beta": 0.4,
        "tau": 4,
        "eta": 0.01,
        "rho": 5,
    }
    lab.value("eta-0"), lab.value("eta-1")
    until(lambda: all(worker["syncs"] for worker in lab.client.status()["workers"]))
    assert "loss=0.25" in lab.cli("status", lab.dir).ends().out
    lab.cli("stop", lab.dir).ends()
    process.ends()
    assert lab.client.status() == lab.summary
    assert (lab.summary["state"], lab.summary["reason"]) == ("finished", "stop")
    assert lab.value("chosen-0") + lab.value("chosen-1") == 1
    lab.cli("set", lab.dir, "tau=4").refuses(1, "has ended")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "missing.py"], "missing.py does not exist"),
        (["run", "train.py", "--tau", "0"], "--tau must be"),
        (["run", "train.py", "--alpha", "2"], "--alpha must be"),
        (["run", "train.py", "--alpha=0.1", "--set", "sync.beta=1"], "--alpha and sync.beta"),
        (["run", "train.py", "--devices", "cuda:5"], "--devices needs cuda:5"),
        (["run", "train.py", "--set", "tau"], "KEY=VALUE"),
        (["run", "train.py", "-c", "none.toml"], "none.toml"),
        (["run", "train.py", "--run-dir", "train.py"], "as a run directory"),
        (["status", "nowhere"], "no run in"),
    ],
)
def test_wrong_usage_starts_nothing(lab, arguments, message):
    lab.script("")
    process = lab.cli(*arguments).refuses(2, message)
    assert len(process.err.splitlines()) == 1 and not (lab.folder / "runs").exists()


@pytest.mark.slow
def test_a_run_is_never_overwritten(lab):
    lab.run("platoon_like.Worker().attach({'w': np.ones(1)})", n=1)
    files = {path: path.read_bytes() for path in lab.dir.rglob("*.*")}
    lab.launch("").refuses(2, "already holds a run")
    lab.controller().refuses(2, "already holds a run")
    assert files == {path: path.read_bytes() for path in lab.dir.rglob("*.*")}
    lab.worker("-c", "import platoon_like; platoon_like.Worker()").refuses(1, "has ended")


def test_by_hand_with_a_late_worker_and_a_custom_command(lab):
    script = """
        worker = platoon_like.Worker()
        model = {"w": np.zeros(2)}
        worker.attach(model)
        mark(f"start-{worker.rank}", [model["w"][0], worker.request("note", np.int64(worker.rank))])
        for _ in range(1 + 2 * worker.rank):
            model["w"] += 4
            worker.step()
        mark(f"stepped-{worker.rank}")
        wait("leave")
    """
    first = lab.worker(lab.script(script))  # before its controller
    controller = lab.python(ROOT / "controller/serve.py", "-n", 2, "--run-dir", lab.dir)
    lab.value("stepped-0")
    lab.client.set(tau=1, alpha=0.5)
    second = lab.worker("train.py")
    lab.value("stepped-1")
    lab.worker("train.py").refuses(1, "already has all its workers")
    lab.mark("leave")
    first.ends(), second.ends(), controller.ends()
    assert lab.value("start-1") == [0, [0, 1]]
    assert [worker["steps"] for worker in lab.summary["workers"]] == [1, 3]
    assert load_file(lab.dir / "center.safetensors")["w"].tolist() == [5, 5]


@pytest.mark.slow
def test_by_hand_a_wrong_model_is_turned_away_and_the_run_goes_on(lab):
    controller, first = lab.controller("-n", 2), lab.worker(lab.script(STEADY))
    lab.training(1)
    wrong = lab.script(STEADY.replace("zeros(4)", "zeros(5)"), name="wrong.py")
    lab.worker(wrong).refuses(1, "'w' (float64 [5]) where the center has 'w' (float64 [4])")
    lab.worker("train.py", PLATOON_LIKE_DEVICE="cuda:3").refuses(2, "PLATOON_LIKE_DEVICE needs")
    lab.client.stop()
    first.ends(), controller.ends()


def test_a_controller_with_no_workers_can_be_stopped(lab):
    controller = lab.controller()
    until((lab.dir / "summary.json").exists)
    lab.client.stop()
    controller.ends()


def test_a_command_that_raises_fails_only_its_request(lab):
    script = """
        import threading, pytest
        controller = platoon_like.Controller("run", {"run": {"workers": 1}})
        controller.command(lambda x: 1 / x)
        thread = threading.Thread(target=controller.serve)
        thread.start()
        with platoon_like.Worker() as worker:
            worker.attach({"w": np.ones(1)})
            with pytest.raises(platoon_like.Error, match="ZeroDivisionError"):
                worker.request("<lambda>", 0)
            with pytest.raises(platoon_like.Error, match="may hold numbers"):
                worker.request("<lambda>", object())
            assert worker.request("<lambda>", 4) == 0.25
        thread.join()
    """
    lab.worker(lab.script(script)).ends()
    assert lab.summary["state"] == "finished"
