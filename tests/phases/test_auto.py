"""The warm-up, the measured τ, and the recipe that puts them together."""

import json
import math

import numpy as np
import pytest
import torch
from simulation import EPOCHS, EXAMPLES
from torch import nn

from platoon_like.cli import display
from platoon_like.config import entries
from platoon_like.config.resolve import dump, load, resolve
from platoon_like.controller.period import AutoTau
from platoon_like.errors import UsageError
from platoon_like.ipc import messages
from platoon_like.ipc.block import Phase
from platoon_like.run.summary import WorkerSummary


def resolved(**settings):
    flags = (entries.checked(key.replace("__", "."), value) for key, value in settings.items())
    return resolve([entries.checked("run.devices", ["cpu"] * 2)], list(flags))


def switches(sim):
    events = map(json.loads, sim.run.events.read_text().splitlines())
    return [event["examples"] for event in events if event["event"] == "warmed-up"]


def test_auto_fills_in_only_what_the_user_has_left_unset():
    sync = resolved(sync__rule="auto").sync
    assert (sync.alpha, sync.beta, sync.tau, sync.warmup) == (0.5, None, "auto", 0.25)
    config = resolved(sync__rule="auto", sync__beta=0.4, sync__tau=3, sync__warmup=0)
    sync = config.sync
    assert (sync.alpha, sync.beta, sync.tau, sync.warmup) == (None, 0.4, 3, 0)
    assert load(dump(config)) == config
    assert "warmup" not in dump(resolved())


def test_a_deterministic_run_does_not_measure_tau():
    assert resolved(sync__rule="auto", run__deterministic=True).sync.tau == 1
    with pytest.raises(UsageError, match="depends on timing"):
        resolved(sync__tau="auto", run__deterministic=True)


def rising(worker, script):
    """Rank r adds r + 1 at each step, or the mean of those while gradients are averaged."""
    worker.attach(model := {"w": np.zeros(1)})
    while worker.running:
        script.pause("training")
        worker.average_gradients(gradients := {"w": np.array([worker.rank + 1.0])})
        model["w"] += gradients["w"]
        script.sim.added.append(gradients["w"][0])
        worker.step(5)
    worker.finish()


@pytest.mark.parametrize("warmup", [0.4, 40])
@pytest.mark.parametrize(
    ("rule", "then"),
    [
        ("easgd", 0),
        ("asgd", 0),
        ("easgd-sync", 0.9 * 3),
        ("local-sgd", 3),
        ("diloco", 0.7 * 1.5 * 3),
    ],
)
def test_the_rule_takes_over_when_the_warm_up_ends(sim, rule, then, warmup):
    """After a stop, a synchronous rule `then` makes one more round, of two steps."""
    sim.script, sim.added = rising, []
    momentum = {"sync__outer_momentum": 0.5} if rule in ("asgd", "diloco") else {}
    sim.start(2, sync__rule=rule, sync__warmup=warmup, stop__examples=100, **momentum)
    assert sim.until(lambda: sim.block.examples >= 10)
    assert "warming up by allreduce" in display.status(sim.send(messages.Status()).value())
    assert sim.until(lambda: sim.block.phase != Phase.LOCKSTEP)
    sim.send(messages.Stop())
    assert sim.end().state == "finished"
    assert switches(sim) == [40] and sim.added[:8] == [1.5] * 8 and 1.5 not in sim.added[8:]
    assert sim.center == pytest.approx(4 * 1.5 + then)


def test_asgd_carries_on_from_the_warm_up_with_nothing_counted_twice(sim):
    sim.script, sim.added = rising, []
    sim.start(2, sync__rule="asgd", sync__warmup=40, stop__examples=100).end()
    assert sim.center == 4 * 1.5 + sum(sim.added[8:]) > 12


@pytest.mark.parametrize("at", [4, 16])
def test_a_run_resumes_on_either_side_of_the_switch(sim, at):
    sim.start(2, sync__rule="auto", sync__warmup=0.6)
    assert sim.until(lambda: sim.block.examples >= at)
    sim.interrupt()
    assert sim.end().state == "interrupted" and len(switches(sim)) == (at == 16)
    assert (sim.start(2).block.phase == Phase.LOCKSTEP) == (at == 4)
    assert sim.end().examples == EPOCHS * EXAMPLES and set(sim.trained) == {EPOCHS}
    assert switches(sim) == [15]


def test_a_share_of_no_budget_is_pointed_out(sim):
    sim.script, sim.added = rising, []
    sim.start(2, sync__rule="auto")
    assert sim.until(lambda: sim.block.examples >= 100)
    assert "without one it never ends" in sim.log and sim.block.phase == Phase.LOCKSTEP


def worker_at(pid, steps, syncs, train, sync, wait=0.0):
    return WorkerSummary(0, pid, "cpu", steps, syncs, 0, train, sync, wait, 0, None, 0, {})


@pytest.mark.parametrize(("cost", "tau"), [(0.01, 1), (0.05, 1), (0.06, 2), (0.9, 18), (1e6, 1000)])
def test_tau_is_the_shortest_that_keeps_exchanges_under_a_twentieth(cost, tau):
    chooser = AutoTau(in_rounds=False)
    assert chooser.update([worker_at(1, 0, 0, 0, 0)]) is None
    assert chooser.update([worker_at(1, 1, 1, 1, cost)]) is None
    assert chooser.update([worker_at(1, 30, 10, 30, 10 * cost)]) == tau
    assert tau == 1000 or cost / (tau + cost) <= 0.05 < cost / (tau - 1 + cost)


def test_waiting_for_a_slow_worker_does_not_lengthen_the_period_of_rounds():
    chooser = AutoTau(in_rounds=True)
    chooser.update([worker_at(pid, 0, 0, 0, 0) for pid in (1, 2)])
    assert chooser.update([worker_at(1, 9, 9, 9, 0.1, wait=9), worker_at(2, 9, 9, 18, 0.1)]) == 1


def test_workers_and_status_follow_the_measured_tau(sim):
    def costly(worker, script):
        worker.attach({"w": np.zeros(1)})
        slot = worker._participant.connection.slot
        while worker.running:
            script.pause("training")
            syncs, sim.now = slot.syncs, sim.now + 0.01
            worker.step()
            cost = 0.004 * (slot.syncs - syncs)
            slot.sync_seconds, sim.now = slot.sync_seconds + cost, sim.now + cost

    sim.script = costly
    sim.start(1, sync__tau="auto")
    assert sim.until(lambda: sim.block.examples >= 100)
    syncs = sim.block.all_syncs
    assert sim.until(lambda: sim.block.examples >= 170)
    assert sim.block.all_syncs - syncs == 10  # a step takes 11 ms, with the simulation's own 1
    assert "tau=7 (auto)" in display.status(sim.send(messages.Status()).value())


def rates_in_force(sim, make, **settings):
    """The rate and the decay inside each of the first worker's steps."""
    seen = []

    def script(worker, script):
        optimizer = make((model := nn.Linear(2, 1)).parameters())
        worker.attach(model, optimizer)
        group = optimizer.param_groups[0]
        if worker.rank == 0:
            optimizer.register_step_pre_hook(
                lambda *_: seen.append((group["lr"], group["weight_decay"]))
            )
        while worker.running:
            script.pause("training")
            model(torch.ones(2)).backward()
            optimizer.step()
            assert group["lr"] == 0.1
            worker.step(1)
        worker.finish()

    sim.script, sim.pytorch = script, True
    sim.start(4, stop__examples=40, run__deterministic=True, **settings)
    return seen


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adam])
def test_adams_rate_follows_its_second_moment_across_a_resume(sim, kind):
    def make(weights):
        return kind(weights, 0.1, (0.9, 0.8), weight_decay=0.5)

    seen = rates_in_force(sim, make, sync__rule="auto", sync__tau=1, sync__warmup=16)
    assert sim.until(lambda: sim.block.examples >= 24)
    sim.interrupt()
    assert sim.end().examples < 40
    sim.start(4, sync__tau=1).end()
    shares = [(1 - 0.8**k) / (1 - 0.8 ** (k + 4)) for k in range(1, 7)]
    gains = [1] * 4 + [5 / 4 * math.sqrt(1 + 3 * share) for share in shares]
    decays = [0.5 / gain if kind is torch.optim.AdamW else 0.5 for gain in gains]
    np.testing.assert_allclose(seen, np.transpose([0.1 * np.array(gains), decays]))
    assert f"{kind.__name__}'s learning rate raised by up to 2.50 times" in sim.log


def test_a_warm_up_alone_leaves_the_rate_as_it_is(sim):
    seen = rates_in_force(sim, lambda w: torch.optim.AdamW(w, 0.1), sync__warmup=16)
    sim.end()
    assert set(seen) == {(0.1, 0.01)} and "hint" not in sim.log


@pytest.mark.parametrize(("kind", "hints"), [(torch.optim.Adam, 1), (torch.optim.SGD, 0)])
def test_the_default_rule_with_an_adaptive_optimizer_gets_one_hint(sim, kind, hints):
    rates_in_force(sim, lambda weights: kind(weights, 0.1), sync__tau=10)
    sim.end()
    assert sim.log.count("--rule auto") == hints
