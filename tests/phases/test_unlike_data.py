"""Workers whose data differ in kind are told from noisy ones."""

import json

import numpy as np
import pytest
import torch
from torch import nn, optim

from platoon_like.center.layout import Layout, Tensor
from platoon_like.center.passes import Pass
from platoon_like.cli import display
from platoon_like.cli.report.findings import findings
from platoon_like.cli.report.history import History
from platoon_like.worker.exchange.sample import RUN_LENGTH, RUNS, Places
from platoon_like.worker.phases import persistence

UNLIKE = "each worker has data of its own kind"


def noise(*seeds):
    return np.random.default_rng(seeds).normal(size=4000)


def with_own_gradients(sim, own_share):
    """That share of a gradient's variance is the same at each step, and is the worker's own."""

    def script(worker, script):
        model = nn.ParameterList([torch.zeros(4000, dtype=torch.float64)])
        worker.attach(model, optimizer := optim.Adam(model.parameters()))
        for step in worker.iterations(100):
            script.pause("training")
            share, own, new = own_share(step), noise(worker.rank), noise(step + 9, worker.rank)
            model[0].grad = torch.tensor(share**0.5 * own + (1 - share) ** 0.5 * new)
            optimizer.step()
            worker.step()
        worker.finish()

    sim.script, sim.pytorch = script, True


@pytest.mark.parametrize(
    ("first", "later", "switched_at"),
    [(0.6, 0.6, None), (0.6, 0.15, None), (0.15, 0.15, 31), (0.6, 0, 69)],
    ids=["unlike", "hidden by noise", "nearly alike", "mixed later"],
)
def test_auto_stays_in_lockstep_while_the_data_is_unlike(sim, first, later, switched_at):
    """The persistence is the own share. A mean over 30 steps falls from 0.6 to 0.05 in 28."""
    with_own_gradients(sim, lambda step: first if step < 40 else later)
    sim.start(2, sync__rule="auto", run__deterministic=True)
    assert sim.until(lambda: sim.block.examples >= 2 * 62)
    sim.interrupt()  # a resume must remember what has been measured
    sim.end()
    sync = sim.start(2).end().sync
    assert sync.switched_at == switched_at
    if not switched_at:
        assert UNLIKE in sync.staying and UNLIKE in findings(History.read(sim.run, "run"))[0]
        assert float(sync.staying[-5:-1]) == pytest.approx(later, abs=0.02)


def test_a_gradient_that_no_worker_has_is_not_read_after_it_is_freed(sim):
    """The allocator gives a block this large back to the system, so a late read would crash."""

    def script(worker, script):
        model = nn.ParameterList([torch.zeros(10), torch.zeros(9_000_000)])
        worker.attach(model, optimizer := optim.Adam(model.parameters()))
        model[0].grad = torch.ones(10)
        optimizer.step()
        assert model[1].grad is None
        worker.step()
        worker.finish()

    sim.script, sim.pytorch = script, True
    assert sim.start(1, sync__rule="auto").end().state == "finished"


@pytest.mark.parametrize("unlike_from", [60, None])
@pytest.mark.parametrize("rule", ["easgd", "asgd", "local-sgd", "auto"])
def test_status_and_the_report_tell_of_unlike_data_in_workers_apart(
    sim, monkeypatch, rule, unlike_from
):
    """All workers also travel the same way, which is no sign of anything."""

    def script(worker, script):
        worker.attach(model := {"w": np.zeros(4000)})
        for step in worker.iterations(120):
            script.pause("training")
            own = noise(0) * (-1) ** worker.rank * (step >= (unlike_from or np.inf))
            model["w"] += 2 * own + noise(1) + noise(step + 9, worker.rank)
            worker.step()
        worker.finish()

    monkeypatch.setattr(persistence, "STEPS", 3)
    monkeypatch.setattr(persistence, "SECONDS", 0)
    sim.script = script
    assert sim.start(2, sync__rule=rule, sync__warmup=0).end().workers[0].persistence
    status = display.status(json.loads(sim.run.summary.read_text()))
    found = " ".join(findings(History.read(sim.run, "run")))
    assert status.count(UNLIKE) == found.count(UNLIKE) == bool(unlike_from)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_a_sample_is_shared_evenly_among_the_trained_tensors(dtype):
    sizes = {"embedding": 900_000, "buffer": 50_000, "missing": 9000, "wide": 40_000, "bias": 10}
    layout = Layout(tuple(Tensor(n, dtype, (s,), (0,), n == "buffer") for n, s in sizes.items()))
    values = [
        torch.full((s,), i + 1.5, dtype=getattr(torch, dtype)) for i, s in enumerate(sizes.values())
    ]
    addresses = [tensor.data_ptr() * (i != 2) for i, tensor in enumerate(values)]
    sample = Places(layout).read(addresses, lambda *copy: Pass.copy(None, *copy))
    share = RUNS * RUN_LENGTH / 4
    counts = [(sample == value).sum() for value in (1.5, 2.5, 0, 4.5, 5.5)]
    assert counts == [share, 0, share, share, 10]


def test_a_long_momentum_is_not_taken_for_unlike_data(sim, monkeypatch):
    def script(worker, script):
        model = nn.ParameterList([torch.zeros(4000, dtype=torch.float64)])
        worker.attach(model, optimizer := optim.SGD(model.parameters(), 0.001, momentum=0.9))
        for step in worker.iterations(320):
            script.pause("training")
            model[0].grad = torch.tensor(noise(step, worker.rank))
            optimizer.step()
            worker.step()
        worker.finish()

    monkeypatch.setattr(persistence, "STEPS", 3)
    monkeypatch.setattr(persistence, "SECONDS", 0)
    sim.script, sim.pytorch = script, True
    assert all(worker.persistence < 0.1 for worker in sim.start(4, sync__tau=1).end(60).workers)
