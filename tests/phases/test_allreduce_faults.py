"""Averaged gradients through deaths, restarts and resumes. The runs are simulated."""

import numpy as np
import pytest
import simulation
import torch
from lockstep import assert_center_is, training
from reference import (
    BATCH,
    OPTIMIZERS,
    Net,
    alone,
    plainly,
    whole_batches,
)

from platoon_like.ipc import messages


@pytest.mark.parametrize("given", [[], [0], [1, 0], [1, 2]])
@pytest.mark.parametrize("restarts", [0, 1])
def test_a_death_repeats_the_step_among_the_rest_and_a_restart_takes_their_state(
    sim, given, restarts
):
    """The center is that of one process, on whichever examples each step has averaged."""
    released = set()

    def held(model, optimizer, indices, worker):
        if worker.steps == 2:
            sim.current.pause("held", lambda: worker.rank in released)
        plainly(model, optimizer, indices)

    steps = training(sim, 96, train=held)
    victim = sim.start(3, sync__rule="allreduce", run__max_restarts=restarts).scripts[0]
    assert sim.until(lambda: all(script.at == "held" for script in sim.scripts))
    for rank in given:
        released.add(rank)
        sim.until(lambda: False, seconds=1)
    assert sim.block.locks.gate.passes % 6 == len(given)
    sim.kill(victim)
    released.update(range(3))
    sim.end()
    assert sorted(np.concatenate(list(steps.values()))) == sorted(2 * [*range(96)])
    assert_center_is(sim, alone(np.array(steps[step]) for step in sorted(steps)))
    assert len(steps[6]) == (12 if restarts else 8)


def test_a_restarted_worker_takes_a_second_optimizer_and_a_scheduler_by_steps(sim):
    def script(worker, script):
        model = Net()
        first, second = (torch.optim.Adam(m.parameters()) for m in (model.body, model.rare))
        scheduler = torch.optim.lr_scheduler.OneCycleLR(second, 0.1, 100)
        worker.attach(model, first, state={"second": second, "scheduler": scheduler})
        for indices in worker.batches(96, BATCH):
            script.pause("training")
            model.zero_grad()
            model(np.append(indices, 7)).backward()
            worker.average_gradients()
            for thing in first, second, scheduler:
                thing.step()
            seen.setdefault(scheduler.last_epoch, []).append(model.rare.bias.item())
            worker.step()
        worker.finish()

    seen, sim.script, sim.pytorch = {}, script, True
    sim.start(2, sync__rule="allreduce")
    assert sim.until(lambda: sim.block.examples >= 24)
    sim.kill(sim.bring(sim.scripts[1], "training"))
    assert sim.end().state == "finished"
    assert len(seen[10]) == 2 and all(len(set(biases)) == 1 for biases in seen.values())


def test_a_run_resumes_to_the_same_weights(sim):
    training(sim, 48)
    sim.start(2, sync__rule="allreduce")
    assert sim.until(lambda: sim.block.examples >= 24)
    sim.interrupt()
    assert sim.end().state == "interrupted" and sim.summary.examples < 48
    sim.start(2, sync__rule="allreduce")
    assert_center_is(sim, alone(whole_batches(48, 8)))


def test_a_resumed_worker_whose_own_state_is_older_takes_the_newest(sim):
    steps = training(sim, 96)
    sim.start(2, sync__rule="allreduce", run__max_restarts=0)
    assert sim.until(lambda: sim.block.examples >= 16)
    saved = sim.send(messages.Save())
    assert sim.until(lambda: saved)
    sim.kill(sim.bring(sim.scripts[0], "training"))
    assert sim.until(lambda: sim.block.examples >= 64)
    sim.interrupt()
    sim.end()
    sim.start(2, sync__rule="allreduce").end()
    assert_center_is(sim, alone(np.array(steps[step]) for step in sorted(steps)))


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("victims", [[1], [0, 1]], ids=["one", "all"])
def test_a_death_after_the_mean_leaves_each_example_in_the_center_once(sim, victims, streams):
    sim.streams = streams
    scripts = list(sim.start(2, sync__rule="allreduce", validation__every=99).scripts)
    assert sim.until(lambda: sim.block.examples >= 8)
    sim.bring(scripts[1], "stepping")
    for rank in victims:
        sim.kill(scripts[rank])
    summary = sim.end()
    assert (summary.state, summary.examples) == ("finished", simulation.EPOCHS * 11)
    assert sim.center.tolist() == [simulation.EPOCHS] * 11


def test_a_worker_that_comes_back_after_the_others_have_finished_has_their_optimizer_state(sim):
    def script(worker, script):
        optimizer = OPTIMIZERS["adam"](model := Net())
        worker.attach(model, optimizer)
        for indices in worker.loader(simulation.Stream(), 1):
            script.pause("training")
            plainly(model, optimizer, indices.numpy())
            steps.append(int(optimizer.state[model.body[0].weight]["step"]))
            worker.step()
        worker.finish()

    steps, sim.script, sim.pytorch = [], script, True
    first, victim = sim.start(2, sync__rule="allreduce").scripts
    assert sim.until(lambda: len(steps) == 6)
    sim.kill(sim.bring(victim, "training"))
    sim.bring(first, "Idle", alone=True)
    assert sim.end().examples == 11 and steps == [1, 1, 2, 2, 3, 3, 4, 5, 6, 7, 8]
