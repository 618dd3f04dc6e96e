"""Placement as a pure function, on descriptions of machines that the tests do not have."""

from itertools import combinations, permutations

import machines
import pytest
from hypothesis import given
from hypothesis import strategies as st
from machines import build

from platoon_like.center.integrity import Finding
from platoon_like.center.probe.messages import Outcome
from platoon_like.config import placement
from platoon_like.config.schema import Config, Run, Sync, Validation
from platoon_like.hardware import topology
from platoon_like.hardware.machine import cpus_of, format_ranges, parse_ranges


def gpus(*indices):
    return [f"cuda:{index}" for index in indices]


def config(devices, cpus="auto", center="auto", validator=None):
    return Config(
        Run(devices=devices, cpus=cpus), Sync(center=center), Validation(device=validator)
    )


def place(machine, devices, **settings):
    return placement.place(machine, config(devices, **settings))


def cpus(plan):
    return [format_ranges(affinity.cpus) for affinity in plan.affinities]


def test_eight_gpus_get_whole_cores_and_memory_on_their_own_socket():
    plan = place(machines.TWO_SOCKETS, gpus(*range(8)))
    assert cpus(plan) == [f"{c}-{c + 3},{c + 32}-{c + 35}" for c in range(0, 32, 4)]
    assert [affinity.memory for affinity in plan.affinities] == [(0,)] * 4 + [(1,)] * 4
    assert {affinity.threads for affinity in plan.affinities} == {4}
    assert (plan.notes, plan.host_nodes) == ([], (0, 1))


def test_few_workers_divide_their_whole_node_and_the_host_center_stays_on_it():
    plan = place(machines.TWO_SOCKETS, gpus(5, 4), validator="cuda:0")
    assert cpus(plan) == ["16-23,48-55", "24-31,56-63", "0-15,32-47"]
    assert plan.host_nodes == (1,)


@pytest.mark.parametrize(
    ("nodes", "workers", "expected"),
    [
        (2, 1, [(0, 1)]),
        (2, 3, [(0,), (1,), (0,)]),
        (2, 4, [(0,), (1,), (0,), (1,)]),
        (4, 2, [(0, 1), (2, 3)]),
    ],
)
def test_cpu_workers_spread_over_all_nodes(nodes, workers, expected):
    machine = build([], nodes=nodes)
    plan = place(machine, ["cpu"] * workers)
    assert [affinity.nodes for affinity in plan.affinities] == expected
    assert [affinity.memory for affinity in plan.affinities] == [
        n if len(n) == 1 else () for n in expected
    ]
    assert cpus_of(affinity.cpus for affinity in plan.affinities) == cpus_of(machine.cores)
    assert (plan.on_gpus, plan.host_nodes) == ({}, tuple(range(nodes)))
    assert place(machine, ["cpu"] * workers, center="spread").on_host == ",".join(["host"] * nodes)


def test_an_unknown_node_is_not_guessed():
    plan = place(machines.NO_NODES, gpus(0, 1))
    assert [(affinity.cpus, affinity.threads, affinity.memory) for affinity in plan.affinities] == [
        ((), 16, ())
    ] * 2
    (note,) = plan.notes
    assert "no NUMA node is known for cuda:0, cuda:1" in note and plan.host_nodes == ()


def test_a_cpu_set_on_the_other_socket_is_still_divided():
    plan = place(machines.SLURM, gpus(0, 1))
    assert cpus(plan) == ["16-19,48-51", "20-23,52-55"]
    (note,) = plan.notes
    assert "(16-23,48-55) have too few cores near cuda:0, cuda:1" in note
    assert plan.host_nodes == (1,)


def test_a_node_with_too_few_cores_sends_the_rest_elsewhere():
    plan = place(build([0, 0], allowed={0, 16, 17}), gpus(0, 1))
    assert cpus(plan) == ["0", "16-17"] and "near cuda:1," in plan.notes[0]


def test_with_too_few_cores_nobody_is_pinned():
    plan = place(build([], allowed={0, 32, 1, 33}), ["cpu"] * 3)
    assert [(affinity.cpus, affinity.threads) for affinity in plan.affinities] == [((), 1)] * 3
    assert plan.notes == ["3 workers share 2 cores, so none is pinned"]


def test_a_refused_memory_policy_leaves_the_pinning():
    plan = place(build([0, 1], no_memory_policy="refused"), gpus(0, 1))
    assert cpus(plan) == ["0-15,32-47", "16-31,48-63"]
    assert [affinity.memory for affinity in plan.affinities] == [(), ()] and plan.host_nodes == ()
    (note,) = plan.notes
    assert "no memory policy is set (refused)" in note


def test_a_containers_quota_bounds_the_threads():
    plan = place(build([], cpu_quota=6.5), ["cpu"] * 2)
    assert [affinity.threads for affinity in plan.affinities] == [3, 3]


def test_the_config_turns_pinning_off_or_gives_the_cpus():
    plan = place(machines.TWO_SOCKETS, gpus(0, 4), cpus="off")
    assert [(affinity.cpus, affinity.memory) for affinity in plan.affinities] == [((), ())] * 2
    assert plan.host_nodes == ()
    plan = place(machines.TWO_SOCKETS, gpus(0, 4), cpus=["16-17,48", "15-16"])
    assert cpus(plan) == ["16-17,48", "15-16"]
    assert [(affinity.threads, affinity.memory) for affinity in plan.affinities] == [
        (2, (1,)),
        (2, ()),
    ]


@given(
    allowed=st.sets(st.integers(0, 23), min_size=1),
    gpu_nodes=st.lists(st.sampled_from([0, 1, 2, 7, None]), min_size=3, max_size=3),
    devices=st.lists(st.sampled_from(["cpu", *gpus(0, 1, 2)]), min_size=1, max_size=8),
)
def test_workers_never_share_a_core_or_leave_the_allowed_set(allowed, gpu_nodes, devices):
    plan = place(build(gpu_nodes, nodes=3, cores=4, allowed=allowed), devices)
    cores = [core for affinity in plan.affinities for core in {cpu % 12 for cpu in affinity.cpus}]
    assert len(cores) == len(set(cores))
    assert set(cpus_of(affinity.cpus for affinity in plan.affinities)) == {
        c for c in allowed if c % 12 in cores
    }
    assert all(
        affinity.threads >= 1 and (affinity.cpus or plan.notes) for affinity in plan.affinities
    )


@pytest.mark.parametrize(
    ("machine", "count", "settings", "expected"),
    [
        (machines.TWO_SOCKETS, 4, {}, (0, 1, 2, 3)),
        (machines.TWO_SOCKETS, 2, {"center": "cuda:7"}, (6, 7)),
        (machines.TWO_SOCKETS, 2, {"validator": "cuda:1"}, (2, 3)),
        (machines.ONE_APART, 3, {}, (1, 2, 3)),
        (machines.BRIDGED, 2, {}, (1, 3)),
        (machines.CUBE_MESH, 2, {}, (0, 3)),
        (machines.NVSWITCH, 3, {"validator": "cuda:0"}, (1, 2, 3)),
        (machines.CONSUMER, 1, {}, (0,)),
        (build(machines.EIGHT, allowed=set(range(16, 32))), 1, {}, (4,)),
        (build(machines.EIGHT, allowed=set(range(16, 32))), 4, {}, (4, 5, 6, 7)),
    ],
)
def test_few_workers_take_the_best_connected_gpus(machine, count, settings, expected):
    assert topology.best_devices(machine, count, **settings) == gpus(*expected)


@pytest.mark.parametrize("machine", [machines.TWO_SOCKETS, machines.CUBE_MESH, machines.BRIDGED])
def test_no_other_set_has_a_better_worst_link(machine):
    def worst(devices):
        return min(machine.link(*pair).quality for pair in permutations(devices, 2))

    every = gpus(*range(len(machine.gpus)))
    for count in range(2, len(every)):
        best = max(map(worst, combinations(every, count)))
        assert worst(topology.best_devices(machine, count)) == best


@pytest.mark.parametrize(
    ("machine", "devices", "center"),
    [
        (machines.ONE_APART, (0, 1, 2, 3), "cuda:2"),
        (machines.BRIDGED, (0, 1, 3), "cuda:1"),
        (machines.CUBE_MESH, (1, 4, 5, 6), "cuda:5"),
        (machines.TWO_SOCKETS, (0, 1, 1), "cuda:1"),
    ],
)
def test_the_center_goes_on_the_best_connected_gpu(machine, devices, center):
    plan = place(machine, gpus(*devices))
    spread = ",".join(gpus(*sorted(set(devices))))
    assert list(plan.on_gpus.items()) == [(center, None), (spread, None)]
    assert place(machine, gpus(*devices), center="spread").on_gpus == {spread: None}


@pytest.mark.parametrize(
    ("speeds", "broken", "full", "expected"),
    [
        ((0, 0, 0), [], [], ("cuda:0", None)),
        ((3, 2, 9), [], [], ("cuda:0,cuda:1", None)),
        ((9, 2, 3), [], [], ("host", None)),
        ((3, 2, 9), [], ["cuda:0,cuda:1"], ("host", None)),
        ((0, 0, 0), [], ["cuda:0"], ("cuda:0,cuda:1", "full")),
        ((3, 0, 0), ["host", "cuda:0", "cuda:0,cuda:1"], [], ("host", "broken")),
    ],
)
def test_auto_takes_the_fastest_place_that_works(speeds, broken, full, expected):
    plan = place(machines.NVSWITCH, gpus(0, 1))
    outcomes = {
        where: Outcome(where, [Finding("broken" * (where in broken), speed)])
        for where, speed in zip(placement.worth_probing(plan, config([])), speeds, strict=True)
    }
    chosen, reason = placement.choose(plan, outcomes, lambda where: "full" * (where in full))
    assert (chosen, reason or None) == expected


@pytest.mark.parametrize(
    ("machine", "reason", "alone"),
    [
        (machines.CONSUMER, "cuda:1 has no peer access to cuda:0", False),
        (machines.with_gpus(machines.NVSWITCH, uuid="MIG-1"), "MIG instances", False),
        (machines.with_gpus(machines.NVSWITCH, exclusive=True), "exclusive compute mode", True),
    ],
)
def test_what_rules_out_a_gpu_center(machine, reason, alone):
    assert all(reason in obstacle for obstacle in place(machine, gpus(0, 1)).on_gpus.values())
    assert reason in place(machine, gpus(0), validator="cuda:1").on_gpus["cuda:0"]
    assert bool(place(machine, gpus(0, 0)).on_gpus["cuda:0"]) == alone


def test_on_one_node_an_unknown_node_is_that_one():
    plan = place(machines.CONSUMER, gpus(0, 1))
    assert (cpus(plan), plan.notes) == (["0-7,16-23", "8-15,24-31"], [])


@pytest.mark.parametrize(
    ("machine", "devices", "center", "warns"),
    [
        (machines.TWO_SOCKETS, (0, 3), "cuda:0", False),
        (machines.TWO_SOCKETS, (0, 3), "cuda:4", True),
        (machines.ONE_APART, (0, 1, 2, 3), "cuda:2", True),
        (machines.NO_NODES, (0, 1), "host", True),
        (machines.NVSWITCH, (0, 7), "cuda:0", False),
        (machines.NVSWITCH, (0, 7), "host", True),
        (build([0, 1], nodes=4), (0, 1), "host", False),
    ],
)
def test_crossing_sockets_is_warned_of(machine, devices, center, warns):
    assert bool(topology.crossing(machine, gpus(*devices), center)) == warns


def test_the_table():
    machine, run = machines.BRIDGED, config(gpus(0, 1, 3), validator="cpu")
    paths = [topology.path(machine, device, "cuda:1") for device in run.devices]
    assert placement.describe(placement.rows(machine, run, paths)) == [
        "worker     device  node  CPUs         threads  path to the center",
        "0          cuda:0  0     0-4,32-36    5        peer, PCIe (PIX)",
        "1          cuda:1  0     5-9,37-41    5        same GPU",
        "2          cuda:3  0     10-15,42-47  6        peer, NVLink x4",
        "validator  cpu     1     16-31,48-63  16       staged copies",
    ]


@given(st.sets(st.integers(0, 40)))
def test_cpu_lists_round_trip(numbers):
    assert parse_ranges(format_ranges(numbers)) == numbers
