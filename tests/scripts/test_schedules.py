"""The run's step, and schedulers that follow it. The runs are simulated."""

import itertools
import math
import warnings

import numpy as np
import pytest
import torch
from simulation import under
from torch.optim import lr_scheduler as lrs

STEPS = 24
SCHEDULERS = {
    "one-cycle": lambda o: lrs.OneCycleLR(o, 1.0, total_steps=STEPS, anneal_strategy="linear"),
    "cosine": lambda o: lrs.CosineAnnealingLR(o, STEPS),  # each rate builds on the one before
    "restarts": lambda o: lrs.CosineAnnealingWarmRestarts(o, 7),
    # Transformers' get_*_schedule functions all return one of these.
    "lambda": lambda o: lrs.LambdaLR(o, lambda step: min(step / 4, (STEPS - step) / 20)),
    "chained": lambda o: lrs.ChainedScheduler([lrs.StepLR(o, 5, 0.5), lrs.ExponentialLR(o, 0.9)]),
    "sequence": lambda o: lrs.SequentialLR(
        o, [lrs.LinearLR(o, total_iters=4), lrs.OneCycleLR(o, 1.0, total_steps=STEPS - 4)], [4]
    ),
}


def new_optimizer():
    model = torch.nn.Linear(1, 1)
    return model, torch.optim.SGD(model.parameters(), 0.5, momentum=0.5)


def plain_rates(kind):
    scheduler, rates = SCHEDULERS[kind](optimizer := new_optimizer()[1]), []
    for step in range(STEPS):
        optimizer.step()
        if step:
            scheduler.step()
        rates.append(optimizer.param_groups[0]["lr"])
    return rates


def scheduled(sim, kind, steps=STEPS, loop=None):
    """Each higher rank is slower. Returns each step's rank, number, rate and progress."""
    seen = []

    def script(worker, script):
        model, optimizer = new_optimizer()
        worker.attach(model, optimizer, scheduler=SCHEDULERS[kind](optimizer))
        for step in loop(worker) if loop else worker.iterations(steps):
            seen.append((worker.rank, step, optimizer.param_groups[0]["lr"], worker.progress))
            for _ in range(1 + 2 * worker.rank):
                script.pause("training")
            model.zero_grad()
            model(torch.zeros(1)).sum().backward()
            optimizer.step()
            worker.step()
        worker.finish()

    sim.script, sim.pytorch = script, True
    return seen


def assert_on_schedule(seen, kind):
    rates = plain_rates(kind)
    assert [rate for _, _, rate, _ in seen] == pytest.approx([rates[s] for _, s, _, _ in seen])
    assert {step for _, step, _, _ in seen} == set(range(STEPS))


@pytest.mark.parametrize("kind", SCHEDULERS)
def test_workers_of_different_speeds_train_at_the_rate_of_the_runs_step(sim, kind):
    seen = scheduled(sim, kind)
    assert sim.start(2).end().state == "finished", sim.log
    assert_on_schedule(seen, kind)
    fast, slow = (worker.steps for worker in sim.summary.workers)
    assert fast > STEPS > slow and fast + slow in (2 * STEPS, 2 * STEPS + 1)
    assert all(step == math.floor(progress * STEPS + 1e-9) for _, step, _, progress in seen)


@pytest.mark.parametrize(
    "settings",
    [{"sync__rule": "allreduce"}, {"sync__rule": "local-sgd"}, {"run__deterministic": True}],
)
def test_in_rounds_every_worker_meets_every_number_once(sim, settings):
    seen = scheduled(sim, "one-cycle")
    assert sim.start(3, sync__tau=5, **settings).end().state == "finished", sim.log
    assert_on_schedule(seen, "one-cycle")
    for rank in range(3):
        assert [step for its_rank, step, *_ in seen if its_rank == rank] == list(range(STEPS))


@pytest.mark.parametrize("rule", ["easgd", "allreduce", "auto"])
@pytest.mark.parametrize("kind", ["cosine", "chained"])
def test_a_restart_and_a_resume_with_more_workers_keep_the_schedule(sim, rule, kind):
    seen = scheduled(sim, kind)
    sim.start(2, **under(rule)).until(lambda: seen and seen[-1][1] >= 3)
    sim.kill(sim.bring(sim.scripts[0], "training"))
    sim.until(lambda: seen[-1][1] >= 12)
    sim.interrupt()
    sim.end()
    before = len(seen)
    sim.start(3, **under(rule)).until(lambda: seen[-1][1] >= 18)
    assert seen[before][1] - seen[before - 1][1] in (0, 1)
    sim.kill(sim.bring(sim.scripts[0], "training"))
    assert sim.end().state == "finished", sim.log
    assert_on_schedule(seen, kind)


@pytest.mark.parametrize("workers", [(2, 1), (1, 3)])
@pytest.mark.parametrize("closure", [False, True])
def test_a_schedule_over_epochs_follows_the_data_when_the_workers_change(sim, workers, closure):
    seen = []

    def script(worker, script):
        (model, optimizer), batches = new_optimizer(), worker.batches(12, 1)
        total = 4 * len(batches)
        scheduler = lrs.CosineAnnealingLR(optimizer, total)
        if closure:  # whose length no state_dict holds
            scheduler = lrs.LambdaLR(optimizer, lambda s: (1 + math.cos(math.pi * s / total)) / 2)
        worker.attach(model, optimizer, scheduler=scheduler)
        for _ in worker.epochs(4):
            for _ in batches:
                seen.append((worker.examples // worker.size / total, scheduler.get_last_lr()[0]))
                optimizer.step()
                worker.step()
        worker.finish()

    sim.script, sim.pytorch = script, True
    sim.start(workers[0], sync__rule="local-sgd", sync__tau=1, stop__epochs=2).end()
    sim.start(workers[1], sync__rule="local-sgd", sync__tau=1, stop__epochs=4).end()
    assert len(seen) == 48 and seen[-1][1] < 0.01
    assert all(rate == pytest.approx((1 + math.cos(math.pi * at)) / 4) for at, rate in seen)


def test_a_second_loop_that_has_nothing_left_says_so(sim):
    def script(worker, script):
        worker.attach({"w": np.zeros(1)})
        for _ in itertools.chain.from_iterable(map(worker.iterations, (2, 4, 3))):
            worker.step()

    sim.script = script
    with pytest.warns(UserWarning, match=r"iterations\(3\) yields nothing"):
        assert sim.start(1).end().examples == 4


@pytest.mark.parametrize("rule", ["easgd", "local-sgd", "auto"])
def test_stop_steps_is_the_same_budget_for_any_loop(sim, rule):
    seen = scheduled(sim, "cosine", loop=lambda worker: iter(lambda: worker.running, False))
    summary = sim.start(2, **under(rule), sync__tau=5, stop__steps=STEPS).end()
    assert (summary.state, summary.reason, summary.progress) == ("finished", "steps", 1)
    assert len(seen) in (2 * STEPS, 2 * STEPS + 1)


@pytest.mark.parametrize("kind", ["one-cycle", "sequence"])
def test_a_schedule_that_is_too_short_stays_at_its_last_rate(sim, kind):
    seen = scheduled(sim, kind, steps=STEPS + 5)
    assert sim.start(2).end().state == "finished", sim.log
    assert seen[-1][1:3] == (STEPS + 4, plain_rates(kind)[-1])


def test_a_step_that_was_begun_gets_its_batch_after_a_stop(sim):
    def script(worker, script):
        worker.attach({"w": np.zeros(1)})
        batches = worker.batches(9, 2)
        endless = (batch for _ in range(999) for batch in batches)
        for _ in worker.iterations():
            script.pause("training")
            next(endless)
            worker.step()
        worker.finish()

    sim.script = script
    assert sim.start(2, stop__examples=41).end().reason == "examples"


def test_every_worker_gives_the_plateau_scheduler_the_same_scores(sim):
    rates, results = {}, {0: [], 1: []}

    def plateau(optimizer):
        return lrs.ReduceLROnPlateau(optimizer, factor=0.5, patience=1)

    def script(worker, script):
        model, optimizer = new_optimizer()
        worker.attach(
            model,
            optimizer,
            scheduler=plateau(optimizer),
            validate=lambda _: {"loss": abs(worker.examples - 30)},
            on_validation=results[worker.rank].append,
        )
        for _ in worker.iterations(60):
            for _ in range(1 + worker.rank):
                script.pause("training")
            worker.step()
        worker.finish()
        rates[worker.rank] = optimizer.param_groups[0]["lr"]

    sim.script, sim.pytorch = script, True
    sim.start(2, sync__tau=1, validation__every=10).until(lambda: len(results[1]) == 6)
    sim.kill(sim.scripts[1])
    sim.until(lambda: len(results[0]) == len(results[1]) == 8)
    sim.interrupt()
    sim.end()
    assert sim.start(2, sync__tau=1, validation__every=10).end().state == "finished", sim.log
    alone = plateau(new_optimizer()[1])
    for result in results[0][:-1]:  # the final validation is not periodic
        alone.step(result["metrics"]["loss"])
    assert results[0] == results[1]
    assert rates[0] == rates[1] == alone.get_last_lr()[0] < 0.1


@pytest.mark.parametrize("each_step", [True, False])
def test_a_scheduler_in_state_that_counts_steps_gets_a_warning(sim, each_step):
    def script(worker, script):
        model, optimizer = new_optimizer()
        worker.attach(model, optimizer, state={"s": (scheduler := lrs.StepLR(optimizer, 9))})
        for _ in worker.epochs(3):
            for number in range(5):
                script.pause("training", until=lambda now=sim.now: sim.now > now)
                optimizer.step()
                if each_step or number == 4:
                    scheduler.step()
                worker.step()

    sim.script, sim.pytorch = script, True
    with warnings.catch_warnings(record=True, action="always") as caught:
        sim.start(2).end()
    assert any("own steps" in str(warning.message) for warning in caught) == each_step


class ByEpochNumber(lrs.LRScheduler):
    def step(self, epoch):
        pass

    def _initial_step(self):
        pass


def stepping_it_too(worker, model, optimizer):
    worker.attach(model, optimizer, scheduler=(scheduler := SCHEDULERS["chained"](optimizer)))
    scheduler.step()
    worker.step()


def never_stepping(worker, model, optimizer):
    worker.attach(model, optimizer)
    list(worker.iterations(5))


def attaching(make, **others):
    return lambda worker, model, optimizer: worker.attach(
        model, optimizer, scheduler=make(optimizer), **others
    )


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (stepping_it_too, "the script steps it too"),
        (never_stepping, "with no call of worker.step()"),
        (attaching(lrs.ReduceLROnPlateau), "needs scores"),
        (attaching(lambda o: lrs.ReduceLROnPlateau(o, "max"), validate=dict), "mode='max'"),
        (attaching(lambda _: lrs.StepLR(new_optimizer()[1], 1)), "was not given"),
        (attaching(ByEpochNumber), "needs 'epoch'"),
        (attaching(lambda _: math.cos), "takes PyTorch's learning-rate schedulers"),
    ],
)
def test_mistakes_are_named(sim, mistake, words):
    sim.script, sim.pytorch = lambda worker, _: mistake(worker, *new_optimizer()), True
    summary = sim.start(1).end()
    assert summary.state == "failed" and words in summary.reason


def reading_progress(sim, epochs, each_step=True):
    def script(worker, script):
        worker.attach({"w": np.zeros(1)})
        for _ in worker.epochs(epochs) if epochs else [0]:
            for number in range(3):
                if each_step or not number:
                    assert worker.progress < 1
                worker.step()
        worker.finish()

    sim.script = script
    with warnings.catch_warnings(record=True, action="always") as caught:
        sim.start(1).end()
    return " ".join(str(warning.message) for warning in caught)


def test_progress_that_has_no_budget_warns(sim):
    assert "stays 0, because the run has no budget" in reading_progress(sim, None)


def test_progress_through_one_epoch_of_unknown_length_is_an_error(sim):
    reading_progress(sim, 1)
    assert "would stay 0" in sim.summary.reason and "iterations(n)" in sim.summary.reason


@pytest.mark.parametrize("each_step", [True, False])
def test_progress_by_whole_epochs_warns_only_a_script_that_wants_more(sim, each_step):
    assert ("only as an epoch ends" in reading_progress(sim, 3, each_step)) == each_step
    assert sim.summary.state == "finished"
