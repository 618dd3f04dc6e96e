"""Several machines, each a real torchrun agent on the loopback address."""

import collections
import json
import os
import signal
import socket
from pathlib import Path

import numpy as np
import pytest
import torch
from lab import TIMEOUT, until
from reference import BATCH, alone, clipping, whole_batches
from safetensors.numpy import load_file
from safetensors.torch import load_file as load_tensors

from platoon_like import Client, Error
from platoon_like.controller.cluster.plan import WHOLE_EVERY

slow = pytest.mark.slow
ONE_BIT_IN_SHARDS = "--set=cluster.bits=1", "--set=sync.center=['host','host']"

# Each step adds 1 to the weight of each example in it, so the center shows what it has got.
COUNTING = """
    worker = platoon_like.Worker()
    model = {"seen": np.zeros(worker.user.get("size", 600))}
    loss = lambda model: {"loss": -model["seen"].mean()}
    scores, log = [], open(f"trained-{os.getpid()}.txt", "w", buffering=1)
    worker.attach(model, validate=loss, on_validation=scores.append)
    batches = worker.batches(len(model["seen"]), 5)
    for epoch in worker.epochs():
        for indices in batches:
            model["seen"][indices] += 1
            print(*indices, file=log)
            time.sleep(worker.user.get("pause", 0.005))
            worker.step()
    lead = worker.finish()
    mark(f"end-{worker.rank}", [worker.size, worker.seed, lead, model["seen"], len(scores)])
"""


class Job:
    def __init__(self, lab):
        self._lab = lab
        with socket.create_server(("127.0.0.1", 0)) as server:
            self._port = server.getsockname()[1]
        self.agents = []

    def agent(self, workers, *flags, count=2, restarts=0, **settings):
        """The first hosts the store."""
        torchrun = f"""-m torch.distributed.run --nnodes {count} --nproc-per-node 1
            --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{self._port} --local-addr 127.0.0.1
            --rdzv-conf is_host={not self.agents},keep_alive_interval=1 --max-restarts {restarts}
            -m platoon_like run train.py --run-dir {self._lab.dir} -n {workers}"""
        sets = [f"--set={k.replace('__', '.')}={json.dumps(v)}" for k, v in settings.items()]
        self.agents.append(self._lab.python(*torchrun.split(), *sets, *flags))
        return self.agents[-1]

    def start(self, body, workers, *flags, **settings):
        self._lab.script(body)
        for own in workers:
            self.agent(own, *flags, count=len(workers), **settings)
        return self

    def ends(self, status=0):
        for agent in self.agents:
            agent.ends(status)
        return self

    def refuses(self, *words):
        for agent in self.ends(1).agents:
            assert all(word in agent.err for word in words), agent.err

    def processes(self, agent):
        """It and its descendants."""
        found = [agent.pid]
        for pid in found:
            for children in Path(f"/proc/{pid}/task").glob("*/children"):
                found += map(int, children.read_text().split())
        return found


@pytest.fixture
def job(lab):
    lab.env |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    return Job(lab)


def trained(lab):
    """How often each example was."""
    words = (word for path in lab.folder.glob("trained-*") for word in path.read_text().split())
    return collections.Counter(map(int, words))


def test_machines_of_different_sizes_make_one_run(lab, job):
    job.start(
        COUNTING, [1, 2], *ONE_BIT_IN_SHARDS, stop__epochs=3, sync__tau=1, sync__alpha=0.5
    ).ends()
    assert trained(lab) == dict.fromkeys(range(600), 3)
    sizes, seeds, leads, weights, scores = zip(
        *(lab.value(f"end-{r}") for r in range(3)), strict=True
    )
    assert (sizes, len(set(seeds)), sum(leads)) == ((3, 3, 3), 3, 1)
    summary, center = lab.summary, load_file(lab.dir / "center.safetensors")["seen"]
    assert (summary["state"], summary["reason"], summary["examples"]) == (
        "finished",
        "epochs",
        1800,
    )
    assert [worker["rank"] for worker in summary["workers"]] == [0, 1, 2]
    assert set(scores) == {len(lab.events("validation"))} and scores[0] >= 2
    np.testing.assert_array_equal(weights, [center] * 3)
    assert center.min() > 0.15  # whichever machine had the example


@slow
@pytest.mark.parametrize(("workers", "size"), [([2, 1], 43), ([1, 1, 1], 37)])
def test_allreduce_equals_one_process_with_the_whole_batch(lab, job, workers, size):
    script = f"""
        sys.path.append({str(Path(__file__).parents[1] / "support")!r})
        from reference import BATCH, EPOCHS, OPTIMIZERS, Net, clipping
        worker = platoon_like.Worker()
        optimizer = OPTIMIZERS["adam"](model := Net())
        worker.attach(model, optimizer)
        batches = worker.batches({size}, BATCH)
        for _ in worker.epochs(EPOCHS):
            for indices in batches:
                clipping(model, optimizer, indices, worker)
                worker.step()
        worker.finish()
    """
    job.start(script, workers, sync__rule="allreduce").ends()
    expected = alone(whole_batches(size, 3 * BATCH), train=clipping).state_dict()
    center = load_tensors(lab.dir / "center.safetensors")
    torch.testing.assert_close(center, expected, rtol=0, atol=1e-12)
    assert lab.summary["examples"] == 2 * size


@slow
def test_auto_switches_on_all_machines_and_keeps_one_schedule(lab, job):
    script = """
        import torch
        worker = platoon_like.Worker()
        model = torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1))
        optimizer = torch.optim.Adam(model.parameters(), 0.05)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 400)
        def loss(model):
            x = torch.randn(64, 4)
            return (model(x) - x.sum(1, keepdim=True)).square().mean()
        worker.attach(model, optimizer, scheduler=scheduler, validate=lambda m: {"loss": loss(m)})
        for step in worker.iterations(400):
            optimizer.zero_grad()
            loss(model).backward()
            optimizer.step()
            time.sleep(0.005 * (1 + worker.rank))
            worker.step(64)
            if step == 15:
                mark(f"early-{worker.rank}", model[1].weight.detach().numpy())
        mark(f"last-{worker.rank}", step)
        worker.finish()
    """
    job.start(script, [1, 1], "--rule=auto").ends()
    assert 30 <= lab.summary["sync"]["switched_at"] < 300
    assert lab.value("early-0") == lab.value("early-1")
    fast, slower = (worker["steps"] for worker in lab.summary["workers"])
    assert fast > slower and fast + slower == pytest.approx(800, abs=20)
    assert min(lab.value("last-0"), lab.value("last-1")) > 380
    assert lab.summary["last"]["metrics"]["loss"] < 0.05


@slow
def test_commands_act_on_all_machines_and_a_killed_worker_is_restarted(lab, job):
    job.start(COUNTING, [1, 1])
    follower = Client(lab.dir / "machines/1")
    os.kill(lab.training(2)["workers"][1]["pid"], signal.SIGKILL)
    until(lambda: lab.client.status()["workers"][1]["restarts"] == 1)
    assert lab.client.valid()["metrics"]["loss"] < 0
    lab.client.set(tau=3)
    until(lambda: follower.status()["sync"]["tau"] == 3)
    with pytest.raises(Error, match="only machine 0"):
        follower.set(tau=4)
    lab.client.stop()
    job.ends()
    assert lab.summary["state"] == "finished"


@slow
def test_early_stopping_ends_all_machines(lab, job):
    job.start(COUNTING, [1, 1], validation__every=300, stop__target=-1).ends()
    assert lab.summary["reason"] == "target"


@slow
@pytest.mark.parametrize("victim", ["controller", "agent", "machine"])
def test_torchrun_resumes_after_a_machine_is_killed_and_no_example_is_lost(lab, job, victim):
    settings = {"restarts": 3, "stop__epochs": 2, "user__size": 3000, "user__pause": 0.02}
    settings |= {"sync__tau": 1, "sync__alpha": 0.5}
    settings |= {"cluster__bits": 1 if victim == "machine" else 32}
    if victim != "controller":  # or torchrun does not admit an agent in place of another
        lab.env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    job.start(COUNTING, [1, 1], "--resume", **settings)
    until(lambda: lab.training(2)["examples"] > 1000)
    if victim == "controller":
        os.kill(lab.events("start")[0]["pid"], signal.SIGKILL)
    else:
        killed = job.agents.pop()
        for pid in job.processes(killed) if victim == "machine" else [killed.pid]:
            os.kill(pid, signal.SIGKILL)
        until(lambda: "failed" in job.agents[0].err)
        job.agent(1, "--resume", **settings)
    job.ends()
    assert "resumed at" in job.agents[0].err and "resumed at" in job.agents[1].err
    counts = trained(lab)
    assert len(counts) == 3000 and min(counts.values()) == 2
    assert counts.total() < 6000 + (5 * WHOLE_EVERY if victim == "machine" else 0) + 300
    assert lab.summary["examples"] == pytest.approx(6000, abs=100)
    assert load_file(lab.dir / "center.safetensors")["seen"].min() > 0.3  # one time gives 0.25


@slow
def test_the_rest_save_and_exit_when_a_machine_hangs(lab, job):
    job.start(COUNTING, [2, 1], cluster__timeout_seconds=5)
    lab.training(3)
    frozen = job.processes(job.agents[1])[1:]
    for pid in frozen:
        os.kill(pid, signal.SIGSTOP)
    try:
        until(lambda: lab.summary["state"] == "failed")
    finally:
        for pid in frozen:
            os.kill(pid, signal.SIGCONT)
    job.ends(1)
    assert "gone or silent" in lab.summary["reason"]
    assert lab.events("checkpoint")


@slow
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--tau=3"], ["sync.tau is 3 on machine 1 and 10 on machine 0"]),
        (["--rule=diloco"], ["diloco works on one machine only"]),
        (["--run-dir=elsewhere"], ["must be on a file system that all machines share"]),
        (["--", "7"], ["machine 1's model differs", "w"]),
    ],
)
def test_machines_that_differ_are_refused_by_name(lab, job, flags, words):
    lab.script("""
        worker = platoon_like.Worker()
        worker.attach({"w": np.zeros(int(sys.argv[1]) if sys.argv[1:] else 5)})
        while worker.running:
            worker.step()
    """)
    job.agent(2)
    job.agent(1, *flags)
    job.refuses(*words)


@slow
def test_a_signal_to_torchrun_saves_and_a_resume_needs_the_same_machines(lab, job):
    job.start(COUNTING, [1, 1])
    lab.training(2)
    for agent in job.agents:
        agent.terminate()
    for agent in job.agents:  # torchrun's own process sometimes aborts as it exits
        assert agent.wait(TIMEOUT) in (1, -signal.SIGABRT), agent.err
    assert lab.summary["state"] == "interrupted" and lab.events("checkpoint")
    lab.launch(COUNTING, "--resume").refuses(2, "was on 2 machines of 1 + 1 workers")


@slow
@pytest.mark.parametrize("rule", ["easgd", "allreduce"])
def test_each_worker_resumes_with_its_own_objects_and_local_tensors(lab, job, rule):
    script = """
        import torch
        worker, model = platoon_like.Worker(), torch.nn.Linear(2, 1)
        model.register_buffer("mine", torch.zeros(1))
        optimizer, reader = torch.optim.Adam(model.parameters()), torch.nn.BatchNorm1d(1)
        worker.attach(model, optimizer, state={"reader": reader}, local=["mine"])
        steps = [state["step"].item() for state in optimizer.state.values()]
        mark(f"began-{worker.rank}", [model.mine.item(), reader.running_mean.item(), steps])
        model.mine.fill_(10 + worker.rank), reader.running_mean.fill_(20 + worker.rank)
        for _ in worker.iterations():
            model(torch.randn(2)).backward()
            optimizer.step()
            time.sleep(0.01)
            worker.step()
        mark(f"weights-{worker.rank}", model.weight.detach().numpy())
        worker.finish()
    """
    for steps in (30, 60):
        flags = f"--rule={rule}", "--resume", "--set=validation.every=7"
        Job(lab).start(script, [1, 1], *flags, stop__steps=steps).ends()
    for rank in (0, 1):
        mine, read, steps = lab.value(f"began-{rank}")
        assert (mine, read) == (10 + rank, 20 + rank) and steps[0] > 20
    assert (lab.value("weights-0") == lab.value("weights-1")) == (rule == "allreduce")


@slow
def test_a_machine_that_leaves_early_fails_a_run_of_epochs(lab, job):
    leaving = COUNTING.replace("worker.step()", "worker.step(); worker.rank and sys.exit()")
    job.start(leaving, [1, 1], stop__epochs=2, validation__device="cpu").agents[0].ends(1)
    job.agents[1].wait(TIMEOUT)
    assert "machine 1 left early" in lab.summary["reason"] and lab.summary["progress"] < 0.6
    assert len(list(lab.dir.rglob("validator.log"))) == 1


@slow
def test_a_worker_that_never_gives_its_gradients_ends_the_run(lab, job):
    script = """
        worker, model = platoon_like.Worker(), {"w": np.zeros(3)}
        worker.attach(model)
        for step in worker.iterations(99):
            worker.average_gradients({"w": np.ones(3)})
            worker.step()
            time.sleep(999 * (step == 9 and worker.rank))
    """
    job.start(script, [1, 1], "--rule=allreduce", run__hang_seconds=1).ends(1)
    assert "worker 1: hung for" in job.agents[1].err and lab.events("checkpoint")
