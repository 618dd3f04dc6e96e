"""Averaged gradients, against one process that has the whole batch. The runs are simulated."""

import copy
import math

import numpy as np
import pytest
import torch
from lockstep import assert_center_is, training
from reference import (
    BATCH,
    EPOCHS,
    OPTIMIZERS,
    Net,
    alone,
    by_closure,
    clipping,
    plainly,
    whole_batches,
)
from safetensors.torch import load_file
from torch import nn

from platoon_like.ipc import messages


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    ("optimizer", "train", "size"),
    [
        ("sgd", plainly, 36),
        ("adam", plainly, 43),  # the last step has 3, 2 and 2 examples
        ("adam", clipping, 37),  # and here two workers have none
        ("adam", by_closure, 30),
    ],
)
def test_it_equals_one_process_with_the_whole_batch(sim, optimizer, train, size, deterministic):
    training(sim, size, optimizer, train)
    sim.start(3, sync__rule="allreduce", run__deterministic=deterministic)
    assert_center_is(sim, alone(whole_batches(size, 3 * BATCH), optimizer, train))
    assert sim.summary.examples == EPOCHS * size
    assert {worker.steps for worker in sim.summary.workers} == {EPOCHS * math.ceil(size / 12)}


def test_an_ordinary_step_sends_no_message(sim):
    training(sim, 96)
    sent, send = [], sim.send
    sim.send = lambda request: (sent.append(type(request)), send(request))[1]
    sim.start(2, sync__rule="allreduce", validation__every=10**6).end()
    assert sent.count(messages.Arrive) == 2 * 2  # after the first step, and after the last


def test_accumulated_gradients_are_averaged_once_a_step(sim):
    def script(worker, script):
        optimizer = OPTIMIZERS["adam"](model := Net())
        worker.attach(model, optimizer)
        batches = worker.batches(60, BATCH)
        for _ in worker.epochs(EPOCHS):
            for number, indices in enumerate(batches, 1):
                (model(indices) / 3).backward()
                if number % 3 == 0 or number == len(batches):
                    optimizer.step()
                    optimizer.zero_grad()
                    worker.step()
        worker.finish()

    def accumulating(model, optimizer, indices):
        optimizer.zero_grad()
        for part in np.split(indices, range(2 * BATCH, len(indices), 2 * BATCH)):
            (model(part) / 3).backward()
        optimizer.step()

    sim.script, sim.pytorch = script, True
    sim.start(2, sync__rule="allreduce", run__deterministic=True)
    assert_center_is(sim, alone(whole_batches(60, 6 * BATCH), train=accumulating))


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("optimizer", ["adam", "fused"])
def test_an_overflow_in_one_worker_makes_all_skip_the_step(sim, optimizer, explicit):
    scalers = [torch.amp.GradScaler("cpu", init_scale=2.0**n) for n in (3, 8)]

    def scaling(model, optimizer, indices, worker):
        scaler, overflows = scalers[worker.rank], (worker.rank, worker.steps) == (1, 2)
        optimizer.zero_grad()
        scaler.scale(model(indices) * (math.inf if overflows else 1)).backward()
        if explicit:
            scaler.unscale_(optimizer)
            worker.average_gradients()
        scaler.step(optimizer)
        scaler.update()

    training(sim, 24, optimizer, scaling, torch.float32)
    sim.start(2, sync__rule="allreduce")
    batches = list(whole_batches(24, 2 * BATCH))
    assert_center_is(sim, alone(batches[:2] + batches[3:], optimizer, dtype=torch.float32), 1e-6)
    assert scalers[1].get_scale() == 2.0**7


def test_autocast(sim):
    def casting(model, optimizer, indices, worker=None):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(indices)
        loss.backward()
        optimizer.step()

    training(sim, 24, "sgd", casting, torch.float32)
    sim.start(2, sync__rule="allreduce")
    assert_center_is(sim, alone(whole_batches(24, 8), "sgd", casting, torch.float32), 0.01)


def test_a_gradient_that_is_not_finite_is_named_and_reaches_no_weight(sim):
    def poisoned(model, optimizer, indices, worker):
        optimizer.zero_grad()
        (model(indices) * (math.nan if worker.steps == 2 else 1)).backward()
        optimizer.step()

    training(sim, 48, train=poisoned)
    summary = sim.start(2, sync__rule="allreduce", run__max_restarts=0).end()
    assert summary.state == "failed" and "gradient of 'body.0.weight' holds NaN" in summary.reason
    assert all(tensor.isfinite().all() for tensor in load_file(sim.run.center).values())


def test_steps_that_are_all_skipped_end_the_run(sim):
    training(sim, 96, train=lambda *_: None, epochs=20)
    summary = sim.start(2, sync__rule="allreduce", run__max_restarts=0).end()
    assert summary.state == "failed" and "100 steps were skipped" in summary.reason


def test_all_step_at_the_first_workers_rate_and_keep_their_own(sim):
    def at_odds(model, optimizer, indices, worker):
        optimizer.param_groups[0]["lr"] = rate = 0.01 * (1 + worker.rank)
        plainly(model, optimizer, indices)
        assert optimizer.param_groups[0]["lr"] == rate

    training(sim, 24, train=at_odds)
    sim.start(2, sync__rule="allreduce")
    assert_center_is(sim, alone(whole_batches(24, 8)))


def test_a_rate_that_is_set_after_the_mean_holds_for_that_step(sim):
    def late(model, optimizer, indices, worker=None):
        optimizer.zero_grad()
        model(indices).backward()
        if worker:
            worker.average_gradients(examples=1000 * len(indices))
        optimizer.param_groups[0]["lr"] *= 0.5
        optimizer.step()

    training(sim, 24, train=late)
    sim.start(2, sync__rule="allreduce", stop__examples=40)
    assert_center_is(sim, alone(list(whole_batches(24, 8))[:5], train=late))


def test_an_array_gradient_that_is_not_finite_is_traced_to_its_worker(sim):
    def script(worker, script):
        worker.attach(weights := {"w": np.zeros(1)})
        while worker.running:
            poisoned = (worker.rank, worker.steps) == (1, 2)
            worker.average_gradients(gradients := {"w": np.array([np.nan if poisoned else 1])})
            weights["w"] += gradients["w"]
            worker.step()
        worker.finish()

    sim.script = script
    sim.start(2, sync__rule="allreduce", stop__examples=8, run__max_restarts=0).end()
    assert "worker 1: the gradient of 'w' holds NaN" in sim.summary.reason
    assert np.isfinite(sim.center)


def test_budgets_and_validations_fall_on_the_step_that_reaches_them(sim):
    training(sim, 96)
    sim.start(2, sync__rule="allreduce", stop__examples=72, validation__every=32)
    assert_center_is(sim, alone(list(whole_batches(96, 8))[:9]))
    for steps in (4, 8):
        loss = alone(list(whole_batches(96, 8))[:steps])(np.arange(96)).item()
        assert f"loss={loss:.6g} at {8 * steps} examples" in sim.log


def test_a_script_with_its_own_data_weighs_and_counts_its_examples(sim):
    def script(worker, script):
        weights = {"w": np.zeros((2, 3), np.float32), "idle": np.ones(2), "n": np.arange(2)}
        worker.attach(weights)
        while worker.running:
            examples = 1 + 2 * worker.rank
            gradients = {"w": np.arange(6.0).reshape(3, 2).T * (1 + 4 * worker.rank)}
            worker.average_gradients(gradients, examples=examples)
            assert list(gradients) == ["w"]
            weights["w"] -= gradients["w"]
            worker.step(examples)
        worker.finish()

    sim.script = script
    assert sim.start(2, sync__rule="allreduce", stop__examples=20).end().examples == 20
    np.testing.assert_array_equal(sim.center, -5 * 4 * np.arange(6.0).reshape(3, 2).T)


def refusal(sim, model, optimizer, step):
    def script(worker, script):
        worker.attach(own := copy.deepcopy(model), its := optimizer(own))
        step(worker, own, its)
        worker.step()

    sim.script, sim.pytorch = script, True
    summary = sim.start(2, sync__rule="auto", stop__examples=100).end()
    assert summary.state == "failed"
    return summary.reason


@pytest.mark.parametrize(
    ("gradients", "words"),
    [
        (None, "call worker.average_gradients() before each update"),
        ([1], "needs a dict of gradients"),
        ({"v": np.ones(2)}, "a gradient for 'v'"),
        ({"w": np.ones(3)}, "has shape [2], and its gradient [3]"),
    ],
)
def test_arrays_without_fitting_gradients_are_refused(sim, gradients, words):
    def step(worker, *_):
        if gradients:
            worker.average_gradients(gradients)

    assert words in refusal(sim, {"w": np.ones(2)}, lambda _: None, step)


def test_sparse_gradients_are_refused(sim):
    def step(worker, model, optimizer):
        model(torch.tensor([1])).sum().backward()
        optimizer.step()

    model = nn.Embedding(3, 2, sparse=True)
    assert "'weight' is sparse" in refusal(sim, model, OPTIMIZERS["sgd"], step)


def test_an_optimizer_that_searches_is_refused(sim):
    def step(worker, model, optimizer):
        by_closure(model, optimizer, np.arange(4))

    reason = refusal(sim, Net(), lambda model: torch.optim.LBFGS(model.parameters()), step)
    assert "LBFGS evaluates the loss several times" in reason


def test_gradients_too_large_for_a_cache_are_averaged_alike(sim):
    def script(worker, script):
        model = nn.ParameterList([torch.zeros(9_000_001)])
        worker.attach(model)
        model[0].grad = ramp * (1 + 2 * worker.rank)
        worker.average_gradients()
        averaged.append(torch.equal(model[0].grad, 2 * ramp))

    ramp, averaged = torch.arange(9_000_001.0) % 1021, []
    sim.script, sim.pytorch = script, True
    sim.start(2, sync__rule="allreduce")
    assert sim.until(lambda: len(averaged) == 2) and all(averaged)


def test_a_step_on_what_is_left_over_after_the_last_epochs_loop_is_taken_together(sim):
    def script(worker, script):
        optimizer = OPTIMIZERS["adam"](model := Net())
        batches = worker.batches(2 * BATCH, BATCH)
        worker.attach(model, optimizer)
        for _ in worker.epochs(1):
            for indices in batches:
                script.pause("training", until=lambda: sim.block.cursor == 2 * BATCH)
                model(indices).backward()
            optimizer.step()
            worker.step()
        worker.finish()

    sim.script, sim.pytorch = script, True
    sim.start(2, sync__rule="allreduce")
    assert_center_is(sim, alone(whole_batches(2 * BATCH, 2 * BATCH, 1)))


@pytest.mark.parametrize("arrays", [False, True])
def test_a_validation_in_the_middle_of_a_step_leaves_its_gradients_alone(sim, arrays):
    def script(worker, script):
        module, gradients = nn.ParameterList([torch.zeros(1000)]), {}
        model = {"0": module[0].detach().numpy()} if arrays else module

        def validate(_):
            validations.append(script.in_step)
            for gradient in gradients.values():
                gradient.fill(99)
            gradients.clear(), module.zero_grad(), (module[0] * 99).sum().backward()
            return {"loss": 0}

        worker.attach(model, validate=validate)
        for _ in worker.iterations(3):
            script.pause("training")
            module[0].grad, gradients["0"] = torch.ones(1000), np.ones(1000, np.float32)
            script.in_step = True
            worker.average_gradients(gradients if arrays else None)
            script.in_step = False
            means.append(float((gradients["0"] if arrays else module[0].grad).mean()))
            worker.step()
        worker.finish()

    validations, means, sim.script, sim.pytorch = [], [], script, True
    first, victim = sim.start(2, sync__rule="allreduce", run__max_restarts=0).scripts
    assert sim.until(lambda: sim.block.all_syncs == 2 and first.at == victim.at == "training")
    sim.bring(first, "passes", alone=True)
    sim.send(messages.Valid())
    sim.kill(victim)
    assert sim.end().state == "finished" and validations[0] and set(means) == {1}


def test_a_skipped_step_keeps_the_tensors_of_static_gradients(sim):
    def script(worker, script):
        model = nn.ParameterList([torch.zeros(2)])
        worker.attach(model, optimizer := torch.optim.SGD(model.parameters(), 1))
        model[0].grad = static = torch.zeros(2)
        for step in worker.iterations(3):
            static.fill_(1)  # as the replay of a CUDA graph does
            if (worker.rank, step) != (1, 1):
                optimizer.step()
            worker.step()
        worker.finish()

    sim.script, sim.pytorch = script, True
    assert sim.start(2, sync__rule="allreduce").end().state == "finished"
    assert load_file(sim.run.center)["0"].tolist() == [-2, -2]
