"""A resume on several simulated machines trains again on whatever its center lacks."""

import contextlib

import numpy as np
import pytest
import torch
from cluster_simulation import BATCH, EPOCHS, EXAMPLES, ClusterSimulation, data_of


@pytest.fixture
def make(tmp_path):
    with contextlib.ExitStack() as held:
        yield lambda *given: held.enter_context(
            contextlib.closing(ClusterSimulation(tmp_path, *given))
        )


def freeze_one_and_resume(sim):
    """Machine 1 freezes in its second epoch. The others train to their ends before they give up."""
    frozen = sim.start(sync__tau=1).machines[1]
    assert sim.until(lambda: frozen.block.slots[0].steps == 6)
    frozen.frozen = True
    assert set(sim.end()) == {"failed"}
    assert [m.run.checkpoints.newest().states[0].epoch for m in sim.machines[::2]] == [EPOCHS] * 2
    assert set(sim.start(sync__tau=1).end()) == {"finished"}, sim.log


@pytest.mark.parametrize("data", ["batches", "loader", "stream"])
def test_a_machine_that_had_finished_goes_back_to_the_epoch_of_the_last_join(make, data):
    def script(worker, script):
        worker.attach(model := {"w": np.zeros((EPOCHS, EXAMPLES))})
        for epoch in worker.epochs(EPOCHS):
            for indices in data_of(worker, data):
                script.pause("training")
                model["w"][epoch, indices] += 1
                worker.step()
        worker.finish()

    freeze_one_and_resume(sim := make([1, 1, 1], script))
    assert np.count_nonzero(sim.center) == EPOCHS * EXAMPLES
    assert sim.machines[0].summary.examples >= EPOCHS * EXAMPLES
    assert not any(
        machine.run.checkpoints.newest().manifest.position.owed for machine in sim.machines
    )


def test_a_scheduler_that_counts_epochs_goes_back_with_its_worker(make):
    def script(worker, script):
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        worker.attach(model, optimizer, state={"scheduler": scheduler})
        rates[worker.rank] = seen = {}  # in the latest attempt
        for epoch in worker.epochs(EPOCHS):
            for _ in worker.batches(EXAMPLES, BATCH):
                script.pause("training")
                seen[epoch] = optimizer.param_groups[0]["lr"]
                optimizer.step()
                worker.step()
            scheduler.step()
        worker.finish()

    rates, sim = {}, make([1, 1, 1], script)
    sim.pytorch = True
    freeze_one_and_resume(sim)
    assert sorted(rates.values(), key=len) == [{}, {2: 0.25}, {1: 0.5, 2: 0.25}]


def test_a_center_that_lacks_the_steps_of_a_dead_group_is_not_saved(make):
    """In lockstep, steps reach the center only in a round."""
    sim = make([1, 1]).start(sync__rule="allreduce")
    lead, other = sim.machines
    assert sim.until(lambda: lead.block.slots[0].steps == 4)
    lead.interrupt()
    lead.kill(lead.scripts[0])
    assert sim.end() == ["interrupted", "interrupted"]
    assert "the center lacks the last steps" in lead.log and not lead.run.checkpoints.newest()
    assert other.run.checkpoints.newest()
    assert sim.start(sync__rule="allreduce").end() == ["finished", "finished"]
    assert np.count_nonzero(sim.center) == EPOCHS * EXAMPLES


def test_a_machine_whose_center_lacks_steps_takes_no_further_part(make):
    """Its other worker has ended well, so the death alone would not fail the run."""

    def script(worker, script):
        worker.attach({"w": np.zeros(1)})
        for _ in range(0 if worker.rank == 0 else 9):
            script.pause("training")
            worker.average_gradients({"w": np.ones(1)})
            worker.step()
        worker.finish()

    sim = make([2, 1], script).start(sync__rule="allreduce", run__max_restarts=0)
    lead = sim.machines[0]
    assert sim.until(lambda: lead.block.slots[1].steps == 4)
    lead.kill(lead.scripts[1])
    assert sim.end() == ["failed", "failed"]
    assert "its center lacks the latest steps" in lead.summary.reason
