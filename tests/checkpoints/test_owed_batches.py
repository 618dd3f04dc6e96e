"""A checkpoint may owe batches of an epoch that its workers are through."""

import itertools

import numpy as np
import pytest
import torch
from simulation import BATCH, EPOCHS, EXAMPLES


def training(loop, most=None):
    """A script that asks for its batches only inside its loop, and takes `most` in an epoch."""

    def script(worker, script):
        worker.attach({"w": np.zeros(1)})
        for _ in loop(worker):
            for indices in itertools.islice(worker.batches(EXAMPLES, BATCH), most):
                script.pause("training")
                script.sim.trained[indices] += 1
                worker.step()
        worker.finish()

    return script


def counted(worker):
    return worker.epochs(EPOCHS)


def while_running(worker):
    return iter(lambda: worker.running, False)


def leave_a_batch_owed(sim, **settings):
    """Worker 1 dies with its first batch, once worker 0 has left its last epoch without it."""
    first, second = sim.start(2, run__max_restarts=0, **settings).scripts
    sim.bring(second, "training")
    sim.block.slots[1].iterating_until = 0  # so that worker 0 does not wait for the batch
    sim.bring(first, "Idle", alone=True)
    sim.kill(second)
    assert "nobody was left" in sim.end().reason
    assert sim.trained.sum() == EPOCHS * EXAMPLES - BATCH


@pytest.mark.parametrize(
    ("loop", "settings"),
    [(counted, {}), (counted, {"stop__epochs": EPOCHS}), (while_running, {"stop__epochs": EPOCHS})],
)
def test_a_resume_trains_on_them_whatever_the_loop(sim, loop, settings):
    sim.script = training(loop)
    leave_a_batch_owed(sim, **settings)
    assert sim.start(2, **settings).end().state == "finished", sim.log
    assert sim.trained.min() == EPOCHS
    assert not sim.run.checkpoints.newest().manifest.position.owed


def test_they_are_trained_on_at_the_last_epochs_rate(sim):
    rates = []

    def script(worker, script):
        optimizer = torch.optim.SGD((model := torch.nn.Linear(1, 1)).parameters(), lr=1.0)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        worker.attach(model, optimizer, state={"scheduler": scheduler})
        for _ in counted(worker):
            for indices in worker.batches(EXAMPLES, BATCH):
                script.pause("training")
                script.sim.trained[indices] += 1
                rates.append(optimizer.param_groups[0]["lr"])
                optimizer.step()
                worker.step()
            scheduler.step()
        worker.finish()

    sim.script, sim.pytorch = script, True
    leave_a_batch_owed(sim)
    rates.clear()
    assert sim.start(1).end().state == "finished", sim.log
    assert rates == [0.5 ** (EPOCHS - 1)]


def test_a_run_is_not_finished_while_nobody_has_drawn_them(sim):
    sim.script = training(counted)
    leave_a_batch_owed(sim)
    sim.script = training(lambda worker: [])
    summary = sim.start(2).end()
    assert summary.state == "failed" and "the checkpoint owes batches of epoch 0" in summary.reason
    sim.script = training(counted)
    assert sim.start(2).end().state == "finished"
    assert sim.trained.tolist() == [EPOCHS] * EXAMPLES


def test_a_script_that_cuts_its_epochs_short_may_leave_them(sim):
    sim.script = training(counted, most=1)
    for _ in range(2):
        assert sim.start(1).end().state == "finished", sim.log
    assert sim.run.checkpoints.newest().manifest.position.owed
