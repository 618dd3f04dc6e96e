"""`auto` trains apart only while that saves more time than it costs in examples."""

import json

import pytest
import torch
from cluster_simulation import ClusterSimulation
from torch import nn, optim

from platoon_like.cli import display
from platoon_like.cli.report.findings import findings
from platoon_like.cli.report.history import History
from platoon_like.config import price, warmup
from platoon_like.config.warmup import Evidence, Timings
from platoon_like.controller.phases import payoff
from platoon_like.ipc import messages
from platoon_like.ipc.block import Phase
from platoon_like.run.summary import WorkerSummary

STEPS = 150


def test_the_price_follows_the_measurements_and_goes_on_rising():
    prices = [price.of_workers(workers) for workers in range(1, 65)]
    assert prices[0] == 1 and prices == sorted(prices) and prices[7] < prices[-1]
    assert price.examples(8, tau=3) == pytest.approx(price.of_workers(8) * (1 + 2 * 7 * 0.011))


@pytest.mark.parametrize(
    ("changes", "leaves", "words"),
    [
        ({"workers": 2}, True, "1.01 times the examples, and 0.89 times the time"),
        ({"workers": 64}, False, "take 12% of a step; training apart should need 1."),
        ({"workers": 64, "cost": 0.5}, True, "should need"),
        ({"workers": 2, "exchange": 0.12, "tau": 1}, False, "1.01 times the time"),
        ({"workers": 2, "exchange": 0.12}, True, "1.04 times the examples"),  # at τ = 4
        ({"workers": 2, "tau": 21}, False, "1.23 times the examples"),
        ({"workers": 2, "apart_seconds": 0.098}, False, "100.0 ms in lockstep, and took 98.0 ms"),
        ({"workers": 2, "apart_seconds": 0.09}, True, "should need"),
    ],
)
def test_lockstep_is_left_only_if_the_saving_exceeds_the_price(changes, leaves, words):
    evidence = Evidence(
        **{"step": 50, "agreement": 0.1, "cost": 0.12, "step_seconds": 0.1} | changes
    )
    decision, why = warmup.decide(evidence, worth=0.1)
    assert decision == leaves and words in why
    assert warmup.decide(evidence, worth=0)[0]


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
    assert timings == Timings(2, 0.1, pytest.approx(0.125 * price.of_workers(2)), returns=1)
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
    assert f"back in lockstep since step {summary.sync.returned_at} (a step takes" in status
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


def test_eight_ranks_of_a_ddp_script_have_their_own_measured_price():
    evidence = warmup.Evidence(8, 0, agreement=0.2, cost=0.08)
    assert warmup.decide(evidence, 0.01)[0]
    leaves, why = warmup.decide(evidence, 0.01, price.extra_of_ranks(8))
    assert not leaves and "1.11 times the examples" in why
