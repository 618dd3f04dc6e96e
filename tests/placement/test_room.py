"""Which GPU is charged for what, on a described machine with made-up free memory."""

import machines
import pytest

from platoon_like.hardware.room import Needs, Room

MB = 10**6
MACHINE = machines.with_gpus(machines.NVSWITCH, memory=16_000 * MB)


def room(workers, **free_mb):
    """GPUs that `free_mb` does not name, as in cuda1=500, are empty."""
    devices = [index if index == "cpu" else f"cuda:{index}" for index in workers]
    return Room(MACHINE, devices, lambda gpu: free_mb.get(gpu.replace(":", ""), 16_000) * MB)


def test_a_gpu_holds_its_shards_and_the_first_holds_what_joins_keep():
    needs, center = Needs(model=100, center=400, joins=230), "cuda:1,cuda:0,cuda:0,cuda:2"
    assert [needs.on(f"cuda:{index}", center) for index in range(4)] == [200, 330, 100, 0]


def test_a_center_may_take_a_quarter_of_what_the_controllers_context_leaves():
    needs = Needs(model=1000 * MB, center=1000 * MB)
    assert room([0, 1], cuda0=4600, cuda1=0).for_center("cuda:0", needs) is None
    assert room([0, 1], cuda0=4599).for_center("cuda:0", needs) == (
        "it needs 1,000 MB on cuda:0, and would leave too little of 3,999 MB for training"
    )
    assert room([0, 1], cuda0=1600).for_center("cuda:0", needs, share=1) is None


def test_shards_cost_a_context_on_each_gpu():
    assert "on cuda:1" in room([0, 1], cuda1=600).for_center("cuda:0,cuda:1", Needs(MB, MB))


@pytest.mark.parametrize(("workers", "fits"), [([1, 1], True), ([0, 1], True), ([0, 0], False)])
def test_each_worker_keeps_its_anchors_on_its_own_gpu(workers, fits):
    needs = Needs(model=1000 * MB, center=1000 * MB, anchors=1000 * MB)
    assert (room(workers, cuda0=5600).for_center("cuda:0", needs) is None) == fits


def test_a_gpu_whose_worker_has_not_started_is_not_taken_for_empty():
    needs = Needs(model=3000 * MB, center=3000 * MB)
    assert room([1]).for_center("cuda:0", needs) is None
    assert "of 11,800 MB" in room([0]).for_center("cuda:0", needs)


@pytest.mark.parametrize(
    ("center", "free", "problem"),
    [
        ("cuda:0", {"cuda0": 2800, "cuda1": 1400, "cuda2": 0}, None),
        ("cuda:0", {"cuda0": 2799}, "needs 1,400 MB on cuda:0"),
        ("cuda:0", {"cuda1": 1399}, "needs 700 MB on cuda:1"),
        ("cuda:0,cuda:1", {"cuda1": 2799}, "needs 1,400 MB on cuda:1"),
        ("cuda:2", {"cuda2": 1399}, "needs 700 MB on cuda:2"),
    ],
)
def test_the_probe_has_a_context_for_a_gpus_workers_and_one_for_its_shards(center, free, problem):
    found = room([0, 1, 1, "cpu"], **free).for_probe(center, timed_bytes=100 * MB)
    assert problem in found if problem else found is None
