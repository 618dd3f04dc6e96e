"""What a script would do across ranks under DDP either works or is refused. No process starts."""

import copy
import io
import types

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from platoon_like.errors import UsageError
from platoon_like.huggingface.support import require_independent_workers
from platoon_like.huggingface.tokens import Tokens
from platoon_like.worker.trainers import same_data
from platoon_like.worker.trainers.collectives import Collectives


@pytest.fixture
def model():
    model = nn.Linear(2, 2)
    model.register_buffer("queue", torch.zeros(4))
    return model


@pytest.fixture
def collectives(model):
    (collectives := Collectives(lambda: model.training)).watch(model)
    yield collectives
    collectives.close()


USES = {
    "in the loss": lambda model, gathered: model(torch.ones(2)) @ gathered,
    "as a count": lambda model, gathered: model.bias.sum().div_(gathered.long().sum()),
    "in a queue": lambda model, gathered: model.queue.__setitem__(slice(2), gathered),
    "in a weight": lambda model, gathered: model.bias.data.lerp_(gathered * 2, 0.1),
}


@pytest.mark.parametrize("use", USES)
def test_gathered_values_may_be_evaluated_with_and_not_trained_on(model, collectives, use):
    with pytest.raises(UsageError, match=r"training on values .*`platoon-like torchrun`"):
        USES[use](model, collectives.mark(torch.ones(2)))
    USES[use](model.eval(), collectives.mark(torch.ones(2)))


def test_their_mean_may_be_logged_and_saved(model, collectives):
    total = torch.zeros(())
    total += collectives.mark({"loss": model.bias * 0 + 3})["loss"].mean()
    torch.save(copy.deepcopy(total), file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue())).item() == total.item() == 3
    collectives.close()
    assert f"{torch.zeros(()).add_(total):.1f}" == "3.0"


def has_a_group():
    return dist.is_available() and dist.is_initialized()


def pick(value):
    return torch.tensor([value]).gather(0, torch.tensor([int(has_a_group())]))


def mean_over_ranks(value):
    if has_a_group():
        dist.all_reduce(value, dist.ReduceOp.AVG)
    return value


def test_a_collective_that_is_skipped_is_refused_in_a_module_and_pointed_out_elsewhere(collectives):
    class Loss(nn.Module):
        def forward(self, value, across_ranks):
            return mean_over_ranks(value) if across_ranks else pick(value)

    assert Loss()(1, across_ranks=False) == 1
    with pytest.raises(UsageError, match=r"mean_over_ranks\(\), at .*test_across_ranks.py"):
        Loss()(1, across_ranks=True)
    with pytest.warns(UserWarning, match="unless it only logs"):
        assert mean_over_ranks(1) == 1
    with pytest.raises(UsageError, match=r"a call of torch\.distributed"), collectives.explaining():
        dist.all_reduce(torch.ones(1))
    collectives.close()
    assert Loss()(1, across_ranks=True) == 1


def test_sync_batch_norm_is_refused():
    with pytest.raises(UsageError, match="the SyncBatchNorm '0'"):
        Collectives(bool).watch(nn.Sequential(nn.SyncBatchNorm(1)))


def contrastive():
    (loss := nn.Identity()).gather_across_devices = True
    return {"pairs": nn.Sequential(loss)}


ADALORA = types.SimpleNamespace(peft_config={"default": types.SimpleNamespace(peft_type="ADALORA")})


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ({"args": types.SimpleNamespace(num_generations=8)}, "completions over ranks"),
        ({"loss": contrastive()}, "gather_across_devices needs"),
        ({"model": ADALORA}, "use --rule allreduce"),
    ],
)
def test_methods_that_depend_on_other_ranks_are_refused_unless_there_are_none(parts, words):
    trainer = types.SimpleNamespace(**{"args": None, "model": None} | parts)
    require_independent_workers(trainer, types.SimpleNamespace(size=1, always_averages=True))
    with pytest.raises(UsageError, match=words):
        require_independent_workers(trainer, types.SimpleNamespace(size=2, always_averages=False))


def test_a_worker_alone_weighs_its_tokens_as_it_would_beside_usual_others():
    tokens = Tokens(workers=4)
    for count in 50 * [10, 30]:
        tokens.count(torch.tensor(count))
    assert tokens.weigh(1.0) == pytest.approx(4 * 30 / (30 + 3 * 20))


class Augmented:
    """By a generator that no seed reaches."""

    def __init__(self, rank):
        self.generator = torch.Generator().manual_seed(rank)

    def __len__(self):
        return 9

    def __getitem__(self, index):
        return index + torch.rand((), generator=self.generator)


@pytest.mark.parametrize(
    ("make", "refused"),
    [
        (lambda rank: DataLoader(range(10)), False),
        (lambda rank: DataLoader(range(10), shuffle=True), False),
        (lambda rank: DataLoader(Augmented(rank)), False),
        (lambda rank: DataLoader(range(10)[rank::2]), True),
        (lambda rank: DataLoader(range(10), sampler=range(rank, 10, 2)), True),
    ],
)
@pytest.mark.parametrize("seeded", [True, False])
def test_data_that_is_split_by_rank_is_found(sim, make, refused, seeded):
    def script(worker, script):
        worker._participant.drawn = 0 if seeded else worker.rank
        loader = make(worker.rank)
        same_data.require_same(worker._participant, "data", loader.dataset, loader, loader.sampler)
        worker.attach(nn.Linear(1, 1))
        worker.finish()

    sim.script, sim.pytorch = script, True
    state = sim.start(2).end().state
    assert ("Do not split it by rank" in sim.log) == refused
    assert state == "finished" or refused
    assert state == "failed" or not (refused and seeded)
