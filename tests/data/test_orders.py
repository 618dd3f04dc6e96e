"""Samplers, streams and huge datasets. The runs are simulated."""

import dataclasses
import itertools
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import data

from platoon_like.worker.data import orders

SIZE = 23


def load(sim, make, epochs=2):
    """Returns each batch's epoch, rank and examples, as they are trained on."""
    seen = []

    def script(worker, script):
        model = torch.nn.Linear(1, 1)
        worker.attach(model, optimizer := torch.optim.SGD(model.parameters()))
        loader = make(worker)
        for epoch in worker.epochs(epochs):
            for batch in loader:
                script.pause("training")
                optimizer.step()
                if worker._participant.sampler.untrained():  # else it is padding
                    seen.append((epoch, worker.rank, np.array(batch).tolist()))
                worker.step()
        worker.finish()

    sim.script, sim.pytorch = script, True
    return seen


def examples(seen, epoch):
    return [example for its_epoch, _, batch in seen if its_epoch == epoch for example in batch]


def resumed_run(sim, seen, **settings):
    sim.start(3, **settings).until(lambda: len(seen) >= 4)
    sim.interrupt()
    sim.end()
    assert sim.start(3, **settings).end().state == "finished", sim.log


def shuffling_by_its_own_generator(worker):
    return data.RandomSampler(range(SIZE), generator=torch.Generator().manual_seed(worker.rank))


class Shuffling:
    def __len__(self):
        return SIZE

    def __iter__(self):
        return iter(random.sample(range(SIZE), SIZE))


SAMPLERS = {
    "global generator": lambda _: data.SubsetRandomSampler(range(SIZE)),
    "own generator": shuffling_by_its_own_generator,
    "python": lambda _: Shuffling(),
    "set_epoch": lambda _: data.DistributedSampler(range(SIZE), 1, 0),
}


@pytest.mark.parametrize("rule", ["easgd", "allreduce"])
@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("kind", SAMPLERS)
def test_a_samplers_order_is_dealt_once_and_changes_with_the_epoch(sim, kind, batched, rule):
    def make(worker):
        sampler = SAMPLERS[kind](worker)
        if batched:
            return worker.loader(range(99), batch_sampler=data.BatchSampler(sampler, 3, False))
        return worker.loader(range(99), 3, sampler=sampler, in_order=False)

    resumed_run(sim, seen := load(sim, make), sync__rule=rule)
    first, second = examples(seen, 0), examples(seen, 1)
    assert sorted(first) == sorted(second) == list(range(SIZE))
    assert not {tuple(b) for e, _, b in seen if e == 0} >= {tuple(b) for e, _, b in seen if e == 1}
    assert sim.summary.examples == 2 * SIZE


def test_unshuffled_batches_come_in_order(sim):
    seen = load(sim, lambda worker: worker.loader(range(7), 3, shuffle=False), epochs=1)
    sim.start(2).end()
    assert sorted(batch for *_, batch in seen) == [[0, 1, 2], [3, 4, 5], [6]]


def test_a_batch_sampler_whose_length_varies_keeps_its_first_and_says_so(sim):
    class Growing(list):
        def set_epoch(self, epoch):
            self[:] = [[epoch, number] for number in range(2 + epoch)]

    seen = load(sim, lambda w: w.loader(range(9), batch_sampler=Growing([[0]])))
    with pytest.warns(UserWarning, match="cut or padded to 2"):
        sim.start(1).end()
    assert [batch for *_, batch in seen] == [[0, 0], [0, 1], [1, 0], [1, 1]]


class Noisy(data.IterableDataset):
    """Shuffled, and each example has a random fraction added."""

    def __iter__(self):
        return (number + torch.rand(()).item() for number in np.random.permutation(SIZE))


@pytest.mark.parametrize("settings", [{}, {"sync__warmup": 0.25}, {"run__deterministic": True}])
def test_a_stream_is_dealt_once_across_a_resume_and_no_draw_repeats(sim, settings):
    resumed_run(sim, seen := load(sim, lambda worker: worker.loader(Noisy(), 2)), **settings)
    first, second = examples(seen, 0), examples(seen, 1)
    assert sorted(map(int, first)) == sorted(map(int, second)) == list(range(SIZE))
    assert len({value % 1 for value in first + second}) == sim.summary.examples == 2 * SIZE


class Counting(data.IterableDataset):
    def __init__(self, start=0):
        self.start = start

    def __iter__(self):
        return itertools.count(self.start)


def test_a_stream_that_resumes_with_fewer_workers_skips_nothing(sim):
    seen = load(sim, lambda worker: worker.loader(Noisy(), 1), epochs=1)
    sim.start(2).until(lambda: len(seen) > 2)
    sim.until(lambda: len(seen) > 8, scripts=sim.scripts[:1])
    sim.interrupt()
    sim.end()
    sim.start(1).end()
    assert set(map(int, examples(seen, 0))) == set(range(SIZE))


def test_a_stream_is_whole_in_a_validation_and_refused_if_it_is_only_read(sim):
    def script(worker, script):
        held_out = worker.loader(Noisy(), 2)
        worker.attach({"w": np.zeros(1)}, validate=lambda _: {"loss": sum(map(len, held_out))})
        for _ in worker.iterations(4):
            worker.step()
        assert sim.controller.summary().last.metrics == {"loss": SIZE}
        assert worker.examples < 10
        list(held_out)

    sim.script, sim.pytorch = script, True
    summary = sim.start(2, validation__every=2, sync__rule="local-sgd").end()
    assert "read to its end with no call" in summary.reason


def in_a_dataclass(items):
    return dataclasses.make_dataclass("Batch", ["items", "other"])(items, object())


def test_an_endless_stream_survives_a_peek_and_a_restart(sim):
    def make(worker):
        next(iter(loader := worker.loader(Counting(), 1)))
        return loader

    seen = load(sim, make, epochs=None)
    sim.start(2, stop__examples=40).until(lambda: len(seen) > 9)
    sim.kill(sim.bring(sim.scripts[1], "training"))
    assert sim.end().reason == "examples"
    even, odd = ([n for _, r, (n,) in seen if r == rank] for rank in (0, 1))
    assert even == list(range(0, 2 * len(even), 2))
    assert odd == list(range(1, 2 * len(odd), 2))  # with the one that it died with


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (lambda w: {"sampler": data.DistributedSampler(range(8), 2, w.rank)}, "split it by rank"),
        (lambda w: {"dataset": Counting(w.rank)}, "split it by rank"),
        (lambda w: {"dataset": Counting(w.rank), "collate_fn": in_a_dataclass}, "split it by rank"),
        (lambda w: {"dataset": Counting(), "shuffle": True}, "takes no shuffle=True"),
        (lambda w: {"sampler": itertools.count()}, "a sampler with a length"),
        (lambda w: {"sampler": range(10**12)}, "a sampler with a length"),
        (lambda w: {"sampler": [0], "shuffle": True}, "keep one of them"),
        (lambda w: {"batch_sampler": [[0]], "batch_size": 4}, "leave out batch_size"),
    ],
)
def test_what_cannot_be_dealt_is_refused(sim, arguments, words):
    load(sim, lambda worker: worker.loader(**{"dataset": range(8)} | arguments(worker)))
    assert words in sim.start(2).end().reason


@given(size=st.integers(2, 40_000), seed=st.integers(0, 9), cut=st.floats(0, 1))
def test_an_order_that_is_never_stored_is_a_permutation(size, seed, cut):
    order = orders.Shuffled(size, seed)
    order._in_memory, middle = False, min(max(int(cut * size), 1), size - 1)
    parts = order.indices(0, 0, middle), order.indices(0, middle, size)
    assert np.array_equal(np.sort(np.concatenate(parts)), np.arange(size))


def test_a_billion_examples_are_shuffled_evenly_and_anew_each_epoch():
    order = orders.Shuffled(10**9, 0)
    one, other = (order.indices(epoch, 5 * 10**8, 5 * 10**8 + 40_000) / 10**9 for epoch in (0, 1))
    counts = np.histogram2d(one[:-1], one[1:], 10, [(0, 1)] * 2)[0]
    assert ((counts - 400) ** 2 / 400).sum() < 150  # χ² of 99 degrees exceeds that once in 1,000
    assert abs(np.corrcoef(one, other)[0, 1]) < 0.02


@pytest.mark.parametrize("older", [False, True])
def test_a_checkpoint_keeps_the_shuffle_that_it_began_with(sim, monkeypatch, older):
    monkeypatch.setattr(orders, "LARGEST_IN_MEMORY", 4)
    seen = load(sim, lambda worker: worker.loader(range(SIZE), 2), epochs=1)
    sim.start(1, stop__examples=8).block.whole_permutation = older
    sim.end()
    sim.start(1, stop__examples=99).end()
    stored = np.random.default_rng([0, 0]).permutation(SIZE).tolist()
    assert sorted(examples(seen, 0)) == list(range(SIZE))
    assert (examples(seen, 0) == stored) == older


@pytest.mark.parametrize("mode", ["generator", "persistent"])
def test_no_two_loader_processes_draw_the_same_numbers(lab, mode):
    script = """
        import random, torch
        class Draws:
            def __len__(self): return 8
            def __getitem__(self, _):
                return np.array([torch.rand(()).item(), np.random.rand(), random.random()])
        worker = platoon_like.Worker()
        worker.attach(torch.nn.Linear(1, 1))
        options = {"generator": torch.Generator().manual_seed(0)}
        options["persistent_workers"] = sys.argv[1] == "persistent"
        loader, draws = worker.loader(Draws(), 1, num_workers=1, **options), []
        for _ in worker.epochs(2):
            for batch in loader:
                draws += batch.flatten().tolist()
                worker.step()
        mark(f"draws-{worker.rank}", draws)
        worker.finish()
    """
    lab.run(script, "--", mode, run__deterministic=True)
    assert len({*lab.value("draws-0"), *lab.value("draws-1")}) == 2 * 8 * 3


@pytest.mark.parametrize("warmup", [0, 0.25])
def test_a_stream_whose_worker_is_gone_is_not_finished_until_a_resume_reads_its_share(sim, warmup):
    seen = load(sim, lambda worker: worker.loader(Noisy(), 2), epochs=3)
    sim.start(2, sync__warmup=warmup, run__max_restarts=0).until(lambda: len(seen) > 14)
    sim.kill(sim.bring(sim.scripts[1], "training"))
    assert sim.end().state == "failed" and "share of the data; --resume" in sim.summary.reason
    assert sim.start(2).end().state == "finished"
    for epoch in range(3):
        assert sorted(map(int, examples(seen, epoch))) == list(range(SIZE))
