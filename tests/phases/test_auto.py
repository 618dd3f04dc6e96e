"""The warm-up, the measured τ, and the recipe that puts them together."""

import json
import math

import numpy as np
import pytest
import torch
from simulation import EPOCHS, EXAMPLES
from torch import nn, optim

from platoon_like.cli import display
from platoon_like.cli.report.history import History
from platoon_like.config import entries, warmup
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
    assert (sync.alpha, sync.beta, sync.tau, sync.warmup) == (0.5, None, "auto", "auto")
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


@pytest.mark.parametrize("at", [4, 16])
def test_a_resume_with_a_file_that_names_no_warm_up_keeps_the_one_that_the_run_had(sim, at):
    """Earlier releases gave auto a quarter of the run, and saved that in its config."""
    file = [entries.checked("sync.rule", "auto")]
    sim.start(2, file=file, sync__warmup=0.25)
    assert sim.until(lambda: sim.block.examples >= at)
    sim.interrupt()
    sim.end()
    assert sim.start(2, file=file).end().state == "finished" and len(switches(sim)) == 1
    saved = sim.run.read_config()
    assert saved.sync.warmup == 0.25


def test_a_share_of_no_budget_is_pointed_out(sim):
    sim.script, sim.added = rising, []
    sim.start(2, sync__rule="auto", sync__warmup=0.25)
    assert sim.until(lambda: sim.block.examples >= 100)
    assert "without one it never ends" in sim.log and sim.block.phase == Phase.LOCKSTEP


def worker_at(pid, steps, syncs, train, sync, wait=0.0):
    return WorkerSummary(0, pid, "cpu", steps, syncs, 0, train, sync, wait, 0, None, 0, {})


@pytest.mark.parametrize(("workers", "k"), [(1, 0.035), (2, 0.035), (8, 0.22), (256, 0.67)])
@pytest.mark.parametrize("cost", [0.001, 0.05, 0.17, 0.9, 30, 1e6])
def test_tau_takes_the_least_time_to_a_loss(cost, workers, k):
    def after(steps, syncs):
        return [worker_at(pid, steps, syncs, steps, syncs * cost) for pid in range(workers)]

    chooser, taus = AutoTau(in_rounds=False), np.arange(1, 1001)
    assert chooser.update(after(0, 0)) is None and chooser.update(after(1, 1)) is None
    seconds = (1 + cost / taus) * (1 + k * (taus - 1))
    assert chooser.update(after(30, 10)) == taus[seconds.argmin()]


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
    assert sim.until(lambda: sim.block.examples >= 160)
    assert sim.block.all_syncs - syncs == 20  # a step takes 11 ms, with the simulation's own 1
    assert "tau=3 (auto)" in display.status(sim.send(messages.Status()).value())


def evidence(**changes):
    return warmup.Evidence(**{"workers": 4, "step": 50, "agreement": 0.4, "cost": 0.2} | changes)


@pytest.mark.parametrize(
    ("changes", "worth", "leaves", "words"),
    [
        ({}, 0.1, True, "agree by 0.40), and averaging and waiting take 20% of a step"),
        ({"agreement": 0.5}, 0.1, False, "agree by 0.50, not under 0.50"),
        ({"agreement": 0.5, "workers": 2}, 0.1, True, "noise dominates"),
        ({"cost": 0.03}, 0.1, False, "take 3% of a step, and sync.worth is 0.1"),
        ({"cost": None}, 0.1, False, "too few steps"),
        ({"cost": None}, 0, True, "noise dominates"),
        ({"agreement": None}, 0, False, "too few steps"),
        ({"obstacle": "no rate factor"}, 0, False, "no rate factor"),
        ({"workers": 1}, 0, False, "one worker"),
    ],
)
def test_lockstep_is_left_when_that_is_safe_and_pays(changes, worth, leaves, words):
    decision, why = warmup.decide(evidence(**changes), worth)
    assert decision == leaves and words in why


def test_machines_evidence_weighs_as_their_workers():
    other = evidence(workers=1, step=40, agreement=0.9, cost=None)
    expected = evidence(workers=5, step=40, agreement=pytest.approx(0.5), cost=None)
    assert warmup.pooled([evidence(), other]) == expected


def noise(step, rank):
    return torch.randn(20_000, generator=torch.Generator().manual_seed(100 * step + rank))


def fading(sim, make=torch.optim.Adam, seconds=(0, 0, 0, 0), sizes=(1, 1, 1, 1)):
    """Each gradient is unit noise, beside a signal whose square is 3 up to step 30 and then 0."""

    def script(worker, script):
        model = nn.ParameterList([torch.zeros(20_000)])
        worker.attach(model, optimizer := make(model.parameters()))
        for step in worker.iterations(60):
            script.pause("training")
            own = sizes[worker.rank] * noise(step, worker.rank)
            model[0].grad = math.sqrt(3) * (step < 30) + own
            sim.now += seconds[worker.rank]
            optimizer.step()
            worker.step()
        worker.finish()

    sim.script, sim.pytorch = script, True


@pytest.mark.parametrize(
    ("resumed_at", "sizes"), [(None, (1, 1, 1, 1)), (33, (1, 1, 1, 1)), (None, (2, 0, 0, 0))]
)
def test_the_run_switches_at_the_step_that_the_closed_form_gives(sim, resumed_at, sizes):
    """The agreement falls from 13/16 to 1/4, so a mean over 30 steps is under 1/2 after 17."""
    fading(sim, sizes=sizes)
    sim.start(4, sync__rule="auto", run__deterministic=True)
    if resumed_at:
        assert sim.until(lambda: sim.block.examples >= 4 * resumed_at)
        sim.interrupt()
        assert "the gradients agree by 0." in sim.end().sync.staying
        sim.start(4)
    assert sim.end().sync.switched_at == 30 + 17 + 1  # the next step's notes tell of it
    assert "because noise dominates the gradients (they agree by 0.4" in sim.log
    assert "left lockstep at step 48" in display.status(json.loads(sim.run.summary.read_text()))
    assert "the warm-up ended" in History.read(sim.run, "run").incidents[-1][1]
    assert sim.start(4).end().sync.switched_at == 48


@pytest.mark.parametrize(
    ("make", "settings", "words"),
    [
        (torch.optim.Adam, {"sync__worth": 1}, "and sync.worth is 1"),
        (torch.optim.SGD, {"sync__worth": 0}, "may be unstable on 1/4 of the batch"),
        (torch.optim.Rprop, {"sync__worth": 0}, "not known how Rprop's steps follow"),
    ],
)
def test_a_run_that_stays_in_lockstep_says_why(sim, make, settings, words):
    fading(sim, make, seconds=(0.001,) * 4)
    sim.start(4, sync__rule="auto", **settings).end()
    assert json.loads(sim.run.summary.read_text())["sync"]["switched_at"] is None
    assert words in sim.log.partition("the run has not left lockstep, because")[2]
    assert sim.log.count("will keep DDP's arithmetic throughout") == (make is not optim.Adam)


@pytest.mark.parametrize(
    ("large", "agreement"),
    [
        (noise, 0.25),
        (lambda _, rank: 1.0 * (torch.arange(20_000) == rank), (4 / 4 + 96) / 100),
        (lambda step, rank: noise(step, rank * (step < 25)), 1),
    ],
    ids=["a small tensor with its own optimizer", "an embedding", "signal that comes back"],
)
def test_agreement_is_that_of_the_weights_that_are_trained_now(sim, large, agreement):
    def script(worker, script):
        model = nn.ParameterList([torch.zeros(20_000), torch.zeros(96)])
        worker.attach(model, optimizers := [optim.Adam([weight]) for weight in model])
        for step in worker.iterations(60):
            script.pause("training")
            model[0].grad, model[1].grad = large(step, worker.rank), torch.ones(96)
            for optimizer in optimizers:
                optimizer.step()
            worker.step()
        measured.append(worker._participant.parts.checkpointer.recent_gradients.agreement)
        worker.finish()

    sim.script, sim.pytorch, measured = script, True, []
    assert sim.start(4, sync__rule="auto", sync__worth=1).end().state == "finished", sim.log
    assert measured == [pytest.approx(agreement, abs=0.01)] * 4


def test_waiting_for_a_slow_worker_makes_leaving_worth_it(sim):
    fading(sim, seconds=(0.01, 0))
    assert sim.start(2, sync__rule="auto").end().sync.switched_at
    assert "averaging and waiting take" in sim.log
