"""Choosing the center, and checking the path to it."""

import contextlib
import re
import signal

import pytest
from lab import until
from scenarios import ON_GPU

from platoon_like.center.probe import Probe
from platoon_like.center.probe.messages import Visitor

TRAIN = """
    worker = platoon_like.Worker()
    model = {"w": put(np.zeros(3_000_000 if "large" in os.getenv("DOUBLE_REFUSES", "") else 3))}
    worker.attach(model)
    fill(model["w"], np.ones(model["w"].shape))
    worker.sync()
    mark(f"pulled-{worker.rank}", get(model["w"])[0])
"""


@pytest.mark.parametrize("center", ["cuda:0", "host"])
@pytest.mark.slow
def test_every_worker_checks_its_path(cuda_lab, center):
    cuda_lab.run((ON_GPU, TRAIN), "--devices=cuda:0,cuda:0", sync__center=center)
    checks = sorted((e["rank"], e["center"], e["problem"]) for e in cuda_lab.events("proof"))
    assert checks == [(0, center, None), (1, center, None)]
    paths = {row["path"] for row in cuda_lab.events("placement")[0]["workers"]}
    assert paths == {"pinned host memory" if center == "host" else "same GPU"}


@pytest.mark.slow
def test_cpu_workers_on_a_host_center_have_nothing_to_check(lab):
    lab.run("platoon_like.Worker().attach({'w': np.ones(3)})")
    assert lab.events("placement") and not lab.events("proof")


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"DOUBLE_REFUSES": "peer"}, "cuda:1 has no peer access to cuda:0"),
        ({"DOUBLE_REFUSES": "sharing"}, "cuda:0 is in an exclusive compute mode"),
        ({"DOUBLE_REFUSES": "whole"}, "as MIG instances never do"),
        ({"DOUBLE_REFUSES": "ipc"}, "cudaErrorNotSupported"),
        ({"DOUBLE_REFUSES": "reads"}, "that cuda:1 read was corrupt (1 of 1,048,576 values"),
        ({"DOUBLE_REFUSES": "writes"}, "that cuda:1 wrote arrived corrupt"),
        ({"DOUBLE_REFUSES": "crash"}, "the test on cuda:1 ended: killed by SIGKILL"),
        ({"DOUBLE_FREE": "100"}, "a test of the path needs"),
    ],
)
def test_over_the_double_auto_moves_to_the_host_and_says_why(double_lab, fault, reason):
    double_lab.env |= fault
    process = double_lab.run((ON_GPU, TRAIN), "--alpha=0.25")
    assert double_lab.summary["center"] == "host"
    assert process.err.count("the center goes in host memory") == 1 and reason in process.err
    assert "sync.center" not in process.err
    assert min(double_lab.value(f"pulled-{rank}") for rank in range(2)) == 0.75


@pytest.mark.parametrize(
    ("fault", "status", "reason"),
    [
        ("writes", 1, "arrived corrupt"),
        ("large", 1, "cudaErrorMemoryAllocation"),
        ("sharing", 2, "exclusive compute mode"),
    ],
)
@pytest.mark.slow
def test_over_the_double_an_explicit_center_fails_with_the_reason(
    double_lab, fault, status, reason
):
    double_lab.env["DOUBLE_REFUSES"] = fault
    script = TRAIN.replace("np.zeros(", 'np.zeros(dtype="float16", shape=')  # half of its center
    process = double_lab.launch((ON_GPU, script), sync__center="cuda:0")
    process.refuses(status, "sync.center is cuda:0, but", reason)


def test_over_the_double_an_explicit_center_needs_room_for_the_controllers_context(double_lab):
    double_lab.env["DOUBLE_FREE"] = "500000000"
    process = double_lab.launch((ON_GPU, TRAIN), sync__center="cuda:1")
    process.refuses(1, "sync.center is cuda:1, but it needs", "on cuda:1")


def test_over_the_double_auto_times_each_place_and_takes_the_fastest(double_lab):
    process = double_lab.run((ON_GPU, TRAIN.replace("else 3)", "else 2**20)")))
    speeds = dict(re.findall(r"on (\S+), all workers together exchange (\S+) GB/s", process.err))
    assert list(speeds) == ["host", "cuda:0", "cuda:0,cuda:1"]
    assert float(speeds[double_lab.summary["center"]]) == max(map(float, speeds.values()))
    assert "cuda:1 has 1,000 of 16,000 MB in use, contexts included" in process.err


@pytest.mark.slow
def test_over_the_double_a_latecomer_that_fails_is_turned_away(double_lab):
    lab = double_lab
    controller, script = lab.controller(), lab.script(ON_GPU, TRAIN, "wait('go')")
    first = lab.worker(script)
    lab.value("pulled-0")
    late = lab.worker(script, DOUBLE_REFUSES="writes").ends(1)
    assert "cannot use the center on cuda:0: a test pattern that cuda:1 wrote" in late.err
    again = lab.worker(script)
    lab.value("pulled-1")
    lab.mark("go")
    for process in (first, again, controller):
        process.ends()
    assert "going on without it" in controller.err and lab.summary["center"] == "cuda:0"


@pytest.mark.slow
def test_over_the_double_a_helper_that_has_crashed_holds_up_no_timing(double_lab, monkeypatch):
    for name, value in (double_lab.env | {"DOUBLE_REFUSES": "crash"}).items():
        monkeypatch.setenv(name, value)
    visitors = [Visitor("cuda:0"), Visitor("cuda:1")]
    with contextlib.closing(Probe(["host", "cuda:0"], visitors, seconds=9999)) as probe:
        probe.finish(1 << 20)
        until(probe.done)
        host, gpu = probe.outcomes().values()
    assert (host.problem, host.bytes_per_second) == (None, 0) and "SIGKILL" in gpu.problem


def test_a_probe_gives_each_who_asks_the_same_outcomes():
    with contextlib.closing(Probe(["host"], [Visitor("cpu")])) as probe:
        probe.finish(0)
        first = probe.outcomes()
        assert first["host"].problem is None and probe.outcomes() == first


@pytest.mark.slow
def test_over_the_double_a_validator_on_the_cpu_does_not_decide_the_place(double_lab):
    script = """
        worker = platoon_like.Worker()
        if worker.device == "cpu":
            put = np.array
            mark("first")
        wait("first")
        worker.attach({"w": put(np.ones(3))}, validate=lambda _: {"loss": 0})
        worker.finish()
    """
    double_lab.run((ON_GPU, script), validation__device="cpu")
    assert double_lab.summary["center"] == "cuda:0"


@pytest.fixture
def hanging(double_lab, monkeypatch):
    double_lab.env["DOUBLE_REFUSES"] = "hang"
    for name, value in double_lab.env.items():
        monkeypatch.setenv(name, value)
    return double_lab


def test_over_the_double_a_path_that_hangs_is_given_up(hanging):
    with contextlib.closing(Probe(["cuda:0"], [Visitor("cuda:1")], seconds=0.5)) as probe:
        probe.finish(0)
        assert probe.outcomes()["cuda:0"].problem == "the test on cuda:1 hung"


@pytest.mark.slow
def test_over_the_double_ctrl_c_is_heard_during_a_probe(hanging):
    process = hanging.launch(
        (ON_GPU, TRAIN.replace("worker.attach", "mark(worker.rank); worker.attach")), n=2
    )
    hanging.value(0)
    assert hanging.client.status()["center"] is None
    process.send_signal(signal.SIGINT)
    process.ends(130)
