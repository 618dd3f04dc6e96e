"""A run says that it has finished only if it has, and loses no work. These are simulated runs."""

import gc
import shutil
import weakref

import numpy as np
import pytest
import torch
from simulation import EPOCHS, EXAMPLES

from platoon_like import Error
from platoon_like.ipc import messages
from platoon_like.ipc.scores import Score

ALL = [EPOCHS] * EXAMPLES


def with_the_last_batch(sim):
    """Worker 1 holds a batch of the last epoch, and worker 0 has been through all the rest."""
    first, second = sim.scripts[:2]
    assert sim.until(lambda: second.at == "training" and sim.block.slots[1].epoch == EPOCHS - 1)
    sim.bring(first, "AwaitBatches", alone=True)
    return second


def interrupt(sim):
    sim.interrupt()
    assert sim.end().state == "interrupted"


def files(sim):
    return {path: path.read_bytes() for path in sim.run.path.rglob("*") if path.is_file()}


@pytest.mark.parametrize("rule", ["easgd", "local-sgd"])
@pytest.mark.parametrize("restarts", [0, 1])
def test_the_last_batches_of_a_dead_worker_are_trained_on(sim, rule, restarts):
    sim.start(sync__rule=rule, sync__tau=100, run__max_restarts=restarts)
    if rule == "easgd":
        sim.kill(with_the_last_batch(sim))
    else:  # the other waits for it in a round
        assert sim.until(lambda: sim.block.slots[1].epoch == EPOCHS - 1)
        sim.bring(second := sim.scripts[1], "training")
        sim.bring(sim.scripts[0], "Arrive", alone=True)
        sim.kill(second)
    assert sim.end().state == "finished" and sim.trained.tolist() == ALL


@pytest.mark.parametrize("steps", [1, 5])
@pytest.mark.parametrize("by_hand", [False, True])
def test_a_deterministic_run_fails_without_a_workers_share(sim, steps, by_hand):
    sim.start(by_hand=by_hand, run__deterministic=True, run__max_restarts=0, sync__tau=100)
    for _ in range(2 * by_hand):
        sim.launch()
    second = sim.scripts[1]
    assert sim.until(lambda: sim.block.slots[1].steps == steps and second.at == "training")
    sim.until(lambda: False, seconds=1, scripts=sim.scripts[:1])
    sim.kill(second)
    assert sim.end().state == "failed" and "worker 1" in sim.summary.reason


def test_a_resume_with_a_config_that_names_no_seed_keeps_the_runs(sim):
    sim.start(run__seed=7)
    assert sim.until(lambda: sim.trained.sum() > 4)
    interrupt(sim)
    sim.start(file=[]).end()
    assert sim.run.read_config().run.seed == 7 and sim.trained.tolist() == ALL


@pytest.mark.parametrize("rule", ["asgd", "local-sgd"])
@pytest.mark.parametrize("workers", [1, 2])
def test_a_signal_during_a_long_validation_neither_loses_nor_repeats_work(sim, rule, workers):
    settings = {"sync__rule": rule, "sync__tau": 3, "validation__every": 4}
    sim.start(workers, **settings)
    assert sim.until(lambda: any(script.at == "validating" for script in sim.scripts))
    next(script for script in sim.scripts if script.at == "validating").hung = True
    interrupt(sim)
    assert sim.start(workers, **settings).end().examples == EPOCHS * EXAMPLES
    assert sim.center.tolist() == [EPOCHS / (1 if rule == "asgd" else workers)] * EXAMPLES


def another_model(worker, script):
    worker.attach({"w": np.zeros(3)})


def test_a_refused_resume_changes_nothing(sim):
    sim.start().end()
    before, sim.script = files(sim), another_model
    sim.start(sync__tau=5, workers=3).end()
    assert sim.lifecycle.exit_status == 2 and "differs" in sim.lifecycle.reason
    assert files(sim) == before
    with pytest.raises(Error, match="alpha must be"):
        sim.start(sync__beta=9)
    assert files(sim) == before


def test_a_resume_with_no_checkpoint_left_spares_the_center(sim):
    sim.start().end()
    shutil.rmtree(sim.run.path / "checkpoints")
    before = files(sim)
    with pytest.raises(Error, match="no checkpoint left"):
        sim.start()
    assert files(sim) == before


def test_the_center_of_a_run_that_never_saved_is_moved_aside(sim):
    sim.start(1, run__max_restarts=0)
    assert sim.until(lambda: sim.trained.sum() > 6)
    sim.kill(sim.scripts[0])
    assert sim.end().state == "failed"
    center = sim.run.center.read_bytes()
    assert sim.start(1).end().state == "finished"
    assert (sim.run.path / "center-1.safetensors").read_bytes() == center


@pytest.mark.parametrize("comes_back", [True, False])
def test_a_validator_that_is_restarting_at_the_end_fails_nothing(sim, comes_back):
    sim.start(validation__device="cpu")
    assert sim.until(lambda: sim.trained.sum() > 20)
    sim.kill(sim.scripts[2])
    sim.scripts[2].hung = not comes_back
    summary = sim.end(seconds=100)
    assert (summary.state, summary.last.examples) == ("finished", EPOCHS * EXAMPLES)


def test_a_validator_started_by_hand_too_late_is_told_so(sim):
    sim.start(1, by_hand=True, validation__device="cpu")
    worker = sim.bring(sim.launch(), "training")
    validator = sim.bring(sim.launch(), "before Ready", alone=True)
    assert sim.until(lambda: sim.lifecycle.ended, scripts=[worker])
    assert sim.end().state == "finished" and validator.status is not None


def test_deleting_the_checkpoints_during_a_run_fails_nothing(sim):
    sim.start()
    assert sim.until(lambda: sim.trained.sum() > 2)
    saved = sim.send(messages.Save())
    assert sim.until(lambda: saved)
    shutil.rmtree(sim.run.path / "checkpoints")
    sim.kill(sim.scripts[1])
    assert sim.end().state == "finished" and sim.run.checkpoints.examine()[0]


def test_an_optimizer_that_cannot_be_saved_is_found_out_at_the_first_step(join):
    worker, model = join(), torch.nn.Linear(1, 1)
    worker.attach(model, optimizer := torch.optim.SGD(model.parameters(), lr=0.1))
    optimizer.state[model.weight]["schedule"] = lambda: 0
    with pytest.warns(UserWarning, match="leave out the SGD optimizer.*is a function"):
        worker.step()


def test_a_closed_worker_lets_go_of_the_model(join):
    worker, model = join("--eta=0.1"), torch.nn.Linear(1, 1)
    worker.attach(model, torch.optim.SGD(model.parameters(), lr=0.1), validate=lambda _: {})
    for _ in worker.batches(3, 1):
        worker.step(loss=model.weight)
        break
    worker.close()
    weight, model = weakref.ref(model.weight), None
    gc.collect()
    assert weight() is None


def test_a_validation_on_request_uses_no_patience(sim):
    def unchanging(worker, script):
        worker.attach({"w": np.zeros(1)}, validate=lambda _: {"loss": 1})
        while worker.running:
            script.pause("training")
            worker.step()
        worker.finish()

    sim.script = unchanging
    sim.start(1, validation__every=100, validation__patience=2)
    for _ in range(5):
        answer = sim.send(messages.Valid())
        assert sim.until(answer.__bool__) and answer.value(Score).examples < 100
    summary = sim.end()
    assert summary.reason == "patience" and 300 <= summary.examples < 310


def test_periods_that_pass_during_a_validation_are_skipped(sim):
    sim.start(validation__every=2, validation__device="cpu")
    validator = sim.bring(sim.scripts[2], "validating")
    assert sim.until(lambda: sim.trained.sum() == EPOCHS * EXAMPLES, scripts=sim.scripts[:2])
    assert validator.at == "validating"
    sim.end()
    assert sim.log.count("validation: ") <= 3  # that one, perhaps one more, and the final one


def test_a_deterministic_run_does_not_finish_its_epochs_without_a_worker_that_left_early(sim):
    def leaving(worker, script):
        worker.attach({"w": np.zeros(1)})
        for _ in worker.epochs():
            for _ in worker.batches(8, 2):
                worker.step()
                if worker.rank:
                    return
        worker.finish()

    sim.script = leaving
    summary = sim.start(run__deterministic=True, stop__epochs=2).end()
    assert summary.state == "failed" and "worker 1 left early" in summary.reason


def test_a_run_that_starts_again_does_not_keep_the_earlier_best(sim):
    sim.start(validation__every=2)
    assert sim.until(sim.run.best.exists)
    sim.crash()
    assert sim.start().summary.best is None and (sim.run.path / "best-1.safetensors").exists()


@pytest.mark.parametrize(("dies", "expected"), [(False, [0]), (True, [1])])
def test_the_lead_is_chosen_even_if_the_run_ends_before_it_asks_again(sim, dies, expected):
    def scoring(worker, script):
        validate = None if worker.rank else lambda _: {"loss": 0}
        worker.attach({"w": np.zeros(1)}, validate=validate)
        worker.step()
        if worker.finish():
            chosen.append(worker.rank)

    sim.script, chosen = scoring, []
    lead, other = sim.start().scripts
    sim.bring(lead, "Validated")
    sim.until(lambda: not other.alive(), seconds=2, scripts=[other])
    assert sim.lifecycle.ended
    if dies:
        sim.kill(lead)
    sim.end()
    assert chosen == expected
