"""Which CPUs and memory each worker gets: a pure function of the machine.

Workers divide all the cores that the run may use, however few the workers are. So pinning leaves
no core of their nodes idle, and two runs at once load the cores evenly instead of both crowding
onto the first ones.
"""

from collections.abc import Sequence
from typing import TypeVar

import msgspec

from platoon_like.hardware.machine import Core, Machine, Node, cpus_of, format_ranges, parse_ranges

T = TypeVar("T")


class Affinity(msgspec.Struct, frozen=True):
    """One worker's share of the machine."""

    cpus: tuple[int, ...]  # empty if the worker is not pinned
    threads: int
    nodes: tuple[int, ...] = ()  # the NUMA nodes of those CPUs
    memory: tuple[int, ...] = ()  # the node to prefer, if there is one


class Assignment(msgspec.Struct, frozen=True):
    affinities: list[Affinity]  # by rank
    notes: list[str]  # a line for the user on each way in which the placement falls short


def assign(
    machine: Machine, devices: Sequence[str], cpus: str | Sequence[str] = "auto"
) -> Assignment:
    """Give the worker on each of `devices` its share of the machine. `cpus` is `run.cpus`."""
    notes: list[str] = []
    shares: list[list[Core]]
    if cpus == "auto":
        shares = _share_out(machine, devices, notes)
    elif cpus == "off":
        shares = [[] for _ in devices]
    else:
        shares = [_cores_among(machine, parse_ranges(text)) for text in cpus]
    affinities = [_affinity(machine, cores, len(devices)) for cores in shares]
    if machine.no_memory_policy and len(machine.nodes) > 1 and any(shares):
        notes.append(
            f"no memory policy is set ({machine.no_memory_policy}); "
            "by default, memory comes from the node that first touches it"
        )
    return Assignment(affinities, notes)


def center_nodes(machine: Machine, affinities: Sequence[Affinity]) -> tuple[int, ...]:
    """The NUMA nodes for a host center: these workers' nodes, or none if any is not pinned."""
    if not all(affinity.nodes for affinity in affinities):
        return ()
    return _for_memory(
        machine, sorted({node for affinity in affinities for node in affinity.nodes})
    )


def _share_out(machine: Machine, devices: Sequence[str], notes: list[str]) -> list[list[Core]]:
    usable = [node for node in machine.nodes if node.cores]
    shares: list[list[Core]] = [[] for _ in devices]
    if (count := len(machine.cores)) < len(devices):
        cores = "1 core" if count == 1 else f"{count} cores"
        notes.append(f"{len(devices)} workers share {cores}, so none is pinned")
        return shares
    if set(devices) == {"cpu"} and len(devices) < len(usable):
        groups = _split(usable, len(devices))
        return [[core for node in group for core in node.cores] for group in groups]
    for node, ranks in _assign_nodes(machine, devices, notes).items():
        for rank, share in zip(sorted(ranks), _split(node.cores, len(ranks)), strict=True):
            shares[rank] = list(share)
    return shares


def _assign_nodes(
    machine: Machine, devices: Sequence[str], notes: list[str]
) -> dict[Node, list[int]]:
    """Each node's ranks, never more than its cores. A GPU's worker goes to the GPU's node."""
    ranks: dict[Node, list[int]] = {node: [] for node in machine.nodes}
    anywhere, unknown, displaced = [], [], []
    for rank, device in enumerate(devices):
        if device == "cpu":
            anywhere.append(rank)
        elif (home := machine.home(device)) is None:
            unknown.append(device)  # a guess could tie it to the wrong socket for good
        elif len(ranks[home]) < len(home.cores):
            ranks[home].append(rank)
        else:
            anywhere.append(rank)
            displaced.append(device)
    for rank in anywhere:
        ranks[max(ranks, key=lambda node: len(node.cores) / (len(ranks[node]) + 1))].append(rank)
    if unknown:
        notes.append(
            f"no NUMA node is known for {_names(unknown)}, so workers there are not pinned"
        )
    if displaced:
        notes.append(
            f"the allowed CPUs ({format_ranges(cpus_of(machine.cores))}) have too few cores near "
            f"{_names(displaced)}, so workers there use another node's; ask for CPUs near the "
            "GPUs (in SLURM, --gres-flags=enforce-binding)"
        )
    return ranks


def _affinity(machine: Machine, cores: Sequence[Core], workers: int) -> Affinity:
    # One thread a core: a second hyperthread adds little to dense arithmetic.
    threads = len(cores) or len(machine.cores) // workers
    if machine.cpu_quota:
        threads = min(threads, int(machine.cpu_quota / workers))
    cpus = cpus_of(cores)
    nodes = tuple(node.id for node in machine.nodes if set(cpus) & set(cpus_of(node.cores)))
    return Affinity(
        cpus, max(threads, 1), nodes, _for_memory(machine, nodes if len(nodes) == 1 else ())
    )


def _for_memory(machine: Machine, nodes: Sequence[int]) -> tuple[int, ...]:
    if machine.no_memory_policy or len(machine.nodes) == 1:
        return ()
    return tuple(node for node in nodes if node in machine.memory_nodes)


def _cores_among(machine: Machine, cpus: set[int]) -> list[Core]:
    return [part for core in machine.cores if (part := tuple(cpu for cpu in core if cpu in cpus))]


def _split(items: Sequence[T], parts: int) -> list[Sequence[T]]:
    """Cut `items` into nearly equal parts. Neighbours stay together, since they share caches."""
    return [items[i * len(items) // parts : (i + 1) * len(items) // parts] for i in range(parts)]


def _names(devices: Sequence[str]) -> str:
    return ", ".join(dict.fromkeys(devices))
