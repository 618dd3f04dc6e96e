"""Scripts that would train the wrong thing, or never end, without a word."""

import pytest
import torch
from models import sgd, small
from torch import nn

from platoon_like import Error

START = """
    worker = platoon_like.Worker()
    w = np.zeros(3)
    worker.attach({"w": w}, validate=lambda _: {"loss": worker.user.get("loss", 0)})
    batches = worker.batches(40, 2)
"""
MISTAKES = {
    "no worker has called step()": "for _ in batches: w += 1",
    "used up with no call of worker.step()": """
        for _ in worker.epochs(2):
            for _ in batches: w += 1; worker.step()
            for _ in batches: pass
    """,
    "weights do not change": "for _ in batches: w = w + 1; worker.step(loss=0)",
    "no validation gave a finite loss": "worker.user['loss'] = np.nan",
}


@pytest.mark.parametrize("warning", MISTAKES)
def test_a_mistake_is_named(lab, warning):
    assert warning in lab.run((START, MISTAKES[warning], "worker.finish()"), "--tau=1", n=1).err


@pytest.mark.slow
def test_one_step_an_epoch_is_none_and_after_finish_the_batches_are_whole(lab):
    loop = """
        for _ in worker.epochs(3):
            w += len(list(batches))
            worker.step(loss=0)
        worker.finish()
        mark("after", sorted(np.concatenate(list(batches))))
    """
    assert "warning" not in lab.run((START, loop), n=1).err.lower()
    assert lab.value("after") == list(range(40))


@pytest.mark.slow
def test_a_loop_that_counts_its_own_steps_ends_with_the_run(lab):
    loop = """
        while worker.steps < 10**9:
            for _ in batches: worker.step()
    """
    assert "still asks for batches" in lab.run((START, loop), n=1, stop__examples=100).err
    assert (lab.summary["state"], lab.summary["examples"]) == ("finished", 100)


@pytest.mark.slow
def test_workers_put_a_set_in_the_same_order(lab):
    lab.env.pop("PYTHONHASHSEED", None)
    lab.run((START, "mark(f'order-{worker.rank}', list({f'label {n}' for n in range(50)}))"))
    assert lab.value("order-0") == lab.value("order-1")


def test_a_lone_script_keeps_its_own_seed(lab):
    script = """
        worker = platoon_like.Worker()
        np.random.seed(7)
        worker.attach({"w": np.zeros(3)})
        assert np.random.rand() == np.random.RandomState(7).rand()
    """
    lab.python(lab.script(script)).ends()


@pytest.mark.slow
def test_a_worker_that_leaves_a_deterministic_run_early_is_named(lab):
    loop = """
        for epoch in worker.epochs(3):
            for _ in batches: worker.step()
            if worker.rank: break
    """
    assert "worker 1 left early" in lab.run((START, loop), run__deterministic=True).err


def test_a_group_added_later_must_be_in_the_model(join):
    worker, model = join(), small()
    worker.attach(model, optimizer := sgd(model))
    optimizer.add_param_group({"params": [nn.Parameter(torch.ones(3))]})
    with pytest.raises(Error, match="not a parameter of the model"):
        worker.sync()


def test_one_row_of_a_frozen_table_cannot_train_unnoticed(join):
    worker, table = join(), nn.Embedding(100_000, 1).requires_grad_(False)
    worker.attach(model := nn.Sequential(table, nn.Linear(1, 1)), optimizer := sgd(model))
    table.requires_grad_()
    model(torch.tensor([1])).backward()
    optimizer.step()
    table.requires_grad_(False)
    with pytest.raises(Error, match="was frozen at attach"):
        worker.sync()


class Merging(nn.Linear):
    def __init__(self):
        super().__init__(50, 50)
        self.weight.requires_grad_(False)

    def train(self, mode=True):
        self.weight.data += -self.bias.data if mode else self.bias.data
        return super().train(mode)


def test_adapters_that_merge_for_validation_are_no_mistake(lab, join):
    worker = join("--set=validation.every=1")
    worker.attach(Merging(), validate=lambda _: {"loss": 0})
    worker.step()
    assert worker.finish() and len(lab.events("validation")) == 2
