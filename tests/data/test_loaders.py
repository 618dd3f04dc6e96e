"""Loaders, with and without processes of their own."""

import pytest
import torch

from platoon_like import Error

START = """
    import torch
    from torch.utils.data import DataLoader, DistributedSampler
    worker = platoon_like.Worker()
    worker.attach(torch.nn.Linear(1, 1))
"""


@pytest.mark.slow
def test_with_loader_processes_every_example_comes_once_an_epoch(lab):
    script = """
        class Numbers:
            def __len__(self): return 203
            def __getitem__(self, index):
                try:
                    worker.sync()
                except platoon_like.Error:
                    worker.close()  # would leave the run in the parent's name
                    return index

        loader = worker.loader(Numbers(), 8, num_workers=2, persistent_workers=worker.rank == 1)
        peeked = next(iter(loader))
        seen = []
        for epoch in worker.epochs(3):
            seen.append([])
            barrier(f"epoch-{epoch}")
            for batch in loader:
                seen[-1] += batch.tolist()
                worker.step()
        mark(f"seen-{worker.rank}", seen)
        worker.finish()
    """
    lab.run((START, script))
    epochs = [a + b for a, b in zip(lab.value("seen-0"), lab.value("seen-1"), strict=True)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(203))] * 3
    assert lab.summary["examples"] == 3 * 203


def test_prefetched_batches_are_not_counted(lab):
    script = """
        for batch in worker.loader(range(1000), 10, num_workers=1, prefetch_factor=20):
            worker.step()
            assert worker.examples == 10 * worker.steps
        worker.finish()
    """
    lab.run((START, script), n=1, stop__examples=50)
    assert lab.summary["examples"] == 50


@pytest.mark.slow
def test_a_loader_of_ones_own_and_a_warning_when_workers_are_seeded_alike(lab):
    script = """
        torch.manual_seed(7)
        sampler = DistributedSampler(range(40), worker.size, worker.rank)
        for epoch in worker.epochs():
            sampler.set_epoch(epoch)
            for batch in DataLoader(range(40), 5, sampler=sampler):
                worker.step(len(batch))
        worker.finish()
    """
    process = lab.run((START, script), stop__epochs=3)
    assert (lab.summary["examples"], lab.summary["reason"]) == (120, "epochs")
    assert "same random numbers from torch" in process.err


def test_loader_options(join):
    worker = join()
    worker.attach(torch.nn.Linear(1, 1))
    loader = worker.loader(range(23), 5, shuffle=True, drop_last=True, collate_fn=len)
    assert (len(loader), list(loader)) == (4, [5] * 4)
    for dataset, options, message in [
        (object(), {}, "a dataset with a length"),
        (range(24), {}, "epochs of 23 examples"),
    ]:
        with pytest.raises(Error, match=message):
            worker.loader(dataset, 5, **options)
