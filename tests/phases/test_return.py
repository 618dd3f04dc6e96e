"""`auto` goes back to lockstep if training apart turns out slower, with its price in examples."""

import json

import pytest
import torch
from cluster_simulation import ClusterSimulation
from torch import nn, optim

from platoon_like.cli import display
from platoon_like.cli.report.findings import findings
from platoon_like.cli.report.history import History
from platoon_like.config.warmup import Timings
from platoon_like.controller.phases import payoff
from platoon_like.ipc import messages
from platoon_like.ipc.block import Phase
from platoon_like.run.summary import WorkerSummary

STEPS = 150


def verdicts(stretches, tau=1, returns=0, validating=0.0):
    """Each stretch lasts ten seconds, and is given as each worker's steps in it."""
    judge, steps, found = payoff.Payoff(Timings(2, 0.1, returns=returns)), [0, 0], []
    for number, added in enumerate([(0, 0), *stretches]):
        steps = [before + more for before, more in zip(steps, added, strict=True)]
        seconds = 8.0 * number, 1.0 * number, 1.0 * number, validating * number
        workers = [
            WorkerSummary(rank, rank, "cpu", count, count, 0, *seconds, None, 0, {})
            for rank, count in enumerate(steps)
        ]
        found.append(judge.update(workers, tau))
    return [timings for timings in found if timings]


def test_the_run_goes_back_after_several_slow_stretches_in_a_row():
    slow, slower, quick = (80, 80), (60, 60), (120, 120)
    (timings,) = verdicts([slower, slow, slower, slower])
    assert timings == Timings(2, 0.1, pytest.approx(0.125 * 1.01), returns=1)
    assert not verdicts([slow, slow, slow, quick] * 3)
    assert not verdicts([slow] * 7, returns=1) and verdicts([slow] * 8, returns=1)


def test_the_time_apart_counts_the_period_and_all_workers_but_no_validation():
    assert not verdicts([(110, 110)] * 4) and verdicts([(110, 110)] * 4, tau=20)
    assert not verdicts([(200, 20)] * 4)
    assert not verdicts([(110, 110)] * 4, validating=30)


def slow_apart(sim, monkeypatch):
    """A step takes `sim.pace[0]` in lockstep and `sim.pace[1]` apart. Gradients are noise.

    Returns each worker's weights and optimizer state after each of its steps in lockstep.
    """
    monkeypatch.setattr(payoff, "STEPS", 5)
    monkeypatch.setattr(payoff, "SECONDS", 0)
    states = {}

    def script(worker, script):
        model = nn.ParameterList([torch.zeros(500)])
        worker.attach(model, optimizer := optim.Adam(model.parameters()))
        generator, block = torch.Generator().manual_seed(worker.seed), script.sim.block
        for _ in worker.iterations(STEPS):
            script.pause("training")
            model[0].grad = torch.randn(500, generator=generator)
            sim.now += sim.pace[block.phase != Phase.LOCKSTEP]
            optimizer.step()
            if worker._participant.connection.slot.commits_at:  # its gradients were averaged
                state = optimizer.state[model[0]]
                parts = model[0].detach(), state["exp_avg"], state["exp_avg_sq"]
                states.setdefault(int(state["step"]), []).append(torch.cat(parts))
            worker.step()
        worker.finish()

    sim.script, sim.pytorch, sim.pace = script, True, [0.01, 0.03]
    return states


def changes_of_phase(run):
    kinds = (json.loads(line)["event"] for line in run.events.read_text().splitlines())
    return [kind for kind in kinds if kind in ("warmed-up", "returned")]


def assert_equal_after_the_return(states, workers):
    *_, last = steps = sorted(states)
    after = [step for step in steps if step > steps[-1] - 40 and len(states[step]) == workers]
    assert len(steps) < last and len(after) >= 38  # some steps were taken apart
    assert all(torch.equal(states[step][0], other) for step in after for other in states[step])


def test_a_run_that_is_slower_apart_goes_back_with_equal_workers_and_stays(sim, monkeypatch):
    states = slow_apart(sim, monkeypatch)
    summary = sim.start(3, sync__rule="auto", sync__tau=1).end(60)
    assert summary.state == "finished" and summary.examples >= 3 * STEPS
    assert changes_of_phase(sim.run) == ["warmed-up", "returned"]
    assert_equal_after_the_return(states, workers=3)
    squares = states[max(states) - 40][0][-500:].mean() / (1 - 0.999 ** (max(states) - 40))
    assert squares == pytest.approx(1 / 3, rel=0.05)  # the mean gradient's, as if never apart
    assert summary.sync.switched_at is None and 50 < summary.sync.returned_at < 80
    status = display.status(json.loads(sim.run.summary.read_text()))
    assert f"back in lockstep since step {summary.sync.returned_at} (a step has taken" in status
    history = History.read(sim.run, "run")
    assert "the workers became equal again" in history.incidents[-1][1]
    assert "ms apart, counting the added examples" in findings(history)[0]


@pytest.mark.parametrize(
    "settings", [{"sync__worth": 0}, {"sync__warmup": 60}, {"run__deterministic": True}]
)
def test_a_switch_that_time_has_not_decided_is_final(sim, monkeypatch, settings):
    slow_apart(sim, monkeypatch)
    assert sim.start(2, sync__rule="auto", sync__tau=1, **settings).end(60).sync.switched_at
    assert changes_of_phase(sim.run) == ["warmed-up"]


def test_a_run_whose_steps_have_only_grown_longer_leaves_again(sim, monkeypatch):
    slow_apart(sim, monkeypatch)
    sim.start(2, sync__rule="auto", sync__tau=1)
    assert sim.until(lambda: sim.block.recalled)
    sim.pace[0] = 0.05
    assert sim.end(60).sync.switched_at > 80
    assert changes_of_phase(sim.run) == ["warmed-up", "returned", "warmed-up"]


@pytest.mark.parametrize("step", [40, None, 80], ids=["apart", "gathering", "back"])
def test_a_resume_keeps_the_timings(sim, monkeypatch, step):
    states = slow_apart(sim, monkeypatch)
    sim.start(2, sync__rule="auto", sync__tau=1)
    assert sim.until(lambda: sim.block.steps_taken >= 2 * step if step else sim.block.recalled)
    sim.interrupt()
    assert sim.end().state == "interrupted"
    assert sim.start(2, sync__tau=1).end(60).sync.returned_at
    assert changes_of_phase(sim.run) == ["warmed-up", "returned"]
    assert_equal_after_the_return(states, workers=2)


def test_a_checkpoint_and_the_death_of_the_donor_do_not_stop_a_return(sim, monkeypatch):
    states = slow_apart(sim, monkeypatch)
    sim.start(3, sync__rule="auto", sync__tau=1)
    assert sim.until(lambda: sim.block.recalled)
    donor, other, late = sim.scripts
    sim.bring(donor, "AwaitLockstep", alone=True)
    saved = sim.send(messages.Save())
    sim.until(lambda: False, seconds=1, scripts=[donor, other])
    sim.bring(late, "AwaitLockstep", alone=True)
    sim.kill(donor)
    assert sim.end(60).sync.returned_at and saved.value()
    assert_equal_after_the_return(states, workers=3)


@pytest.mark.parametrize("workers", [[1, 1], [2, 1, 1]])
def test_several_machines_go_back_together(tmp_path, monkeypatch, workers):
    sim = ClusterSimulation(tmp_path, workers)
    try:
        states = slow_apart(sim, monkeypatch)
        sim.start(sync__rule="auto", sync__tau=1)
        assert set(sim.end()) == {"finished"}, sim.log
        for machine in sim.machines:
            assert changes_of_phase(machine.run) == ["warmed-up", "returned"], sim.log
        assert_equal_after_the_return(states, sum(workers))
    finally:
        sim.close()


def with_two_weights(sim, monkeypatch, make, step):
    """Steps are slow apart. `make` gives the optimizers, and `step` steps them at a count."""
    slow_apart(sim, monkeypatch)

    def script(worker, script):
        model = nn.ParameterList([torch.zeros(500), torch.zeros(500)])
        worker.attach(model, optimizers := make(model))
        script.optimizers, script.group = optimizers, optimizers[0].param_groups[0]
        generator = torch.Generator().manual_seed(worker.seed)
        for count, _ in enumerate(worker.iterations(STEPS)):
            script.pause("training")
            for weight in model:
                weight.grad = torch.randn(500, generator=generator)
            sim.now += sim.pace[script.sim.block.phase != Phase.LOCKSTEP]
            step(count, model, script)
            worker.step()
        worker.finish()

    sim.script = script


def one_adam(model):
    return [optim.Adam(model.parameters())]


def two_adams(model):
    return [optim.Adam([weight]) for weight in model]


def step_all(count, model, script):
    for optimizer in script.optimizers:
        optimizer.step()


def step_as_a_gan(count, model, script):
    for optimizer in script.optimizers[: 1 + (count % 5 == 0)]:
        optimizer.step()


def step_every_other_time(count, model, script):
    if count % 2:
        step_all(count, model, script)


def add_a_group(count, model, script):
    if count == 35:
        script.optimizers[0].add_param_group({"params": [model[1]]})
    step_all(count, model, script)


@pytest.mark.parametrize(
    ("make", "step", "returns"),
    [
        (two_adams, step_all, True),
        (two_adams, step_as_a_gan, False),
        (one_adam, step_every_other_time, False),
        (lambda model: two_adams(model)[:1], add_a_group, False),
    ],
)
def test_a_script_that_acts_on_its_own_count_stays_apart(sim, monkeypatch, make, step, returns):
    with_two_weights(sim, monkeypatch, make, step)
    assert sim.start(2, sync__rule="auto", sync__tau=1).end(60).state == "finished"
    assert changes_of_phase(sim.run) == ["warmed-up", "returned"][: 1 + returns]


def test_a_group_that_the_script_has_kept_still_sets_the_rate_after_a_return(sim, monkeypatch):
    def step(count, model, script):
        script.group["lr"] = 1 / (1000 + count)
        assert script.optimizers[0].param_groups[0]["lr"] == 1 / (1000 + count)
        step_all(count, model, script)

    with_two_weights(sim, monkeypatch, one_adam, step)
    summary = sim.start(2, sync__rule="auto", sync__tau=1).end(60)
    assert summary.state == "finished" and summary.sync.returned_at


def test_a_worker_that_has_just_restarted_is_not_the_donor(sim, monkeypatch):
    with_two_weights(sim, monkeypatch, one_adam, step_all)
    sim.start(3, sync__rule="auto", sync__tau=1)
    assert sim.until(lambda: sim.block.recalled)
    first, other, late = sim.scripts
    late.hung = True
    sim.kill(first)
    assert sim.until(lambda: any(s.rank == 0 and s.at == "AwaitLockstep" for s in sim.scripts))
    late.hung = False
    assert sim.until(lambda: sim.block.phase == Phase.LOCKSTEP and other.at == "training")
    assert all(state["step"] > 40 for state in other.optimizers[0].state.values())


def test_a_machines_only_worker_is_ended_if_it_hangs_in_a_return(tmp_path, monkeypatch):
    sim = ClusterSimulation(tmp_path, [1, 1])
    try:
        slow_apart(sim, monkeypatch)
        sim.start(sync__rule="auto", sync__tau=1, run__hang_seconds=0.2)
        assert sim.until(lambda: sim.machines[0].block.recalled)
        (victim,) = sim.machines[1].scripts
        while victim.at != "training":
            sim.work()
            sim.tick(0.001)
        victim.hung = True
        assert sim.until(lambda: not victim.alive(), seconds=10)
    finally:
        sim.close()


@pytest.mark.parametrize(
    ("rule", "decay", "words"),
    [
        ("auto", 0, "should need 1.00 times the examples"),
        ("auto", 0.1, "should need 1.06 times the examples"),
        ("easgd", 0, "of a step; now"),
    ],
)
def test_the_price_is_that_of_the_rule_and_the_optimizer(sim, monkeypatch, rule, decay, words):
    def make(model):
        return [optim.Adam(model.parameters(), weight_decay=decay)]

    with_two_weights(sim, monkeypatch, make, step_all)
    sim.start(4, sync__rule=rule, sync__warmup="auto", sync__tau=1, stop__steps=45).end(60)
    assert words in sim.log.partition("the warm-up is over")[2]
    assert ("Nesterov" in sim.log) == (rule == "auto" and not decay)
