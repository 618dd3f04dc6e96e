"""Buffers that are merged, and tensors that each worker keeps. The runs are simulated."""

import copy

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from simulation import under
from torch import nn

RULES = ["easgd", "asgd", "easgd-sync", "local-sgd", "diloco", "allreduce", "auto"]


def with_buffers(**buffers):
    model = nn.Linear(1, 1)
    for name, value in buffers.items():
        model.register_buffer(name, value)
    return model


def train(sim, build, change, steps=12, **attached):
    """`change(model, worker)` comes before each step. Returns the models as each loop left them."""
    models = {}

    def script(worker, script):
        model = build()
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1)
        worker.attach(model, optimizer, **attached)
        for _ in worker.iterations(steps):
            script.pause("training")
            change(model, worker)
            optimizer.step()
            worker.step()
        models[worker.rank] = copy.deepcopy(model)
        worker.finish()

    sim.script, sim.pytorch = script, True
    return models


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rule", RULES)
def test_masks_that_workers_prune_at_different_times_stay_0_or_1(sim, rule, dtype):
    def prune(model, worker):
        assert set(model.mask.flatten().tolist()) <= {0, 1}
        if worker.steps == 2 * worker.rank:
            model.mask[0, [worker.rank, 3]] = 0

    validate = lambda _: {"loss": 0}  # noqa: E731
    build = lambda: with_buffers(mask=torch.ones(1, 6, dtype=dtype))  # noqa: E731
    models = train(sim, build, prune, validate=validate)
    sim.start(3, **under(rule), validation__every=4)
    assert sim.end().state == "finished", sim.log
    masks = [load_file(sim.run.center)["mask"], *(model.mask for model in models.values())]
    assert [mask.tolist() for mask in masks] == [[[0, 0, 0, 0, 1, 1]]] * 4
    assert "as in a queue" not in sim.log


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("easgd", [[1, 0, 4, 0], [1, 2, 7, 0], [1, 2, 5, 0]]),
        ("local-sgd", [[1, 2, 6, 0]] * 3),
        ("easgd-sync", [[1, 2, 6, 0]] * 3),
    ],
)
def test_only_an_element_that_both_sides_have_changed_is_blended(sim, rule, expected):
    def change(model, worker):
        model.b.copy_(torch.tensor([[1, 0, 4, 0], [0, 2, 8, 0]][worker.rank]))

    models = train(sim, lambda: with_buffers(b=torch.zeros(4)), change, steps=1)
    sim.start(2, sync__rule=rule, sync__tau=1, sync__alpha=0.25, run__deterministic=True).end()
    buffers = models[0].b, models[1].b, load_file(sim.run.center)["b"]
    assert [buffer.tolist() for buffer in buffers] == expected


def with_a_teacher():
    student = with_buffers(queue=torch.zeros(8, 2), at=torch.zeros((), dtype=torch.long))
    teacher = nn.Linear(2, 2, dtype=torch.bfloat16).requires_grad_(False)
    teacher.weight.zero_(), teacher.bias.zero_()
    return nn.ModuleDict({"student": student, "teacher": teacher})


def enqueue(model, worker):
    model.student.queue[model.student.at % 8] = worker.rank + 2
    model.student.at += worker.rank * 2 + 1


def enqueue_and_teach(model, worker):
    enqueue(model, worker)
    for tensor in model.teacher.parameters():
        tensor.data += worker.rank + 2


@pytest.mark.parametrize("rule", RULES)
def test_local_tensors_stay_each_workers_own_through_validations_and_a_resume(sim, rule):
    def validate(model):
        whole = len({*model.teacher.weight.flatten().tolist(), *model.teacher.bias.tolist()}) == 1
        assert whole and len(set(model.student.queue.flatten().tolist()) - {0}) <= 1
        return {"loss": 0}

    local = ["student.queue", "student.at", "teacher"]
    models = train(sim, with_a_teacher, enqueue_and_teach, 16, local=local, validate=validate)
    for steps in (9, 16):
        summary = sim.start(2, **under(rule), validation__every=5, stop__steps=steps).end()
    for rank, worker in enumerate(summary.workers):
        assert (models[rank].student.queue == rank + 2).all()
        assert models[rank].student.at == worker.steps * (2 * rank + 1)
        assert (models[rank].teacher.bias == worker.steps * (rank + 2)).all()
    center, names = load_file(sim.run.center), ["student.queue", "student.at", "teacher.bias"]
    states = [model.state_dict() for model in models.values()]
    assert any(all(torch.equal(center[name], state[name]) for name in names) for state in states)
    assert "as in a queue" not in sim.log


def test_a_queue_that_is_not_local_gets_one_warning(sim):
    train(sim, with_a_teacher, enqueue)
    assert sim.start(2).end().state == "finished"
    assert sim.log.count("as in a queue") == sim.log.count("local=['student.queue']") == 1


def test_a_teacher_that_is_not_local_is_refused_soon_after_it_changes(sim, monkeypatch):
    monkeypatch.setattr("platoon_like.worker.exchange.replica.SURVEY_SHARE", 1)

    def teach_later(model, worker):
        model.teacher.bias.data += worker.steps == 5

    train(sim, with_a_teacher, teach_later, steps=100)
    summary = sim.start(1).end()
    assert "'teacher.bias'" in summary.reason and "local=[...]" in summary.reason
    assert summary.workers[0].steps == 6


def test_an_array_can_be_local_and_a_wrong_name_is_refused(sim):
    def script(worker, _):
        model = {"w": np.zeros(1), "own": np.zeros(1)}
        with pytest.raises(Exception, match=r"local names 'ow'.*the nearest is 'own'"):
            worker.attach(model, local=["ow"])
        worker.attach(model, local=["own"])
        model["w"] += 4
        model["own"] += 4
        worker.sync()
        model["own"] += 1
        worker.pull()
        assert (model["w"], model["own"]) == (1, 5)

    sim.script = script
    assert sim.start(1, sync__alpha=0.25).end().state == "finished"
