"""Where a run's workers and center go, given the machine and the config, and how that is shown."""

from collections.abc import Callable, Mapping, Sequence

import msgspec

from platoon_like.center.probe.messages import Outcome
from platoon_like.config.schema import MAX_SHARDS, Config
from platoon_like.hardware import location, topology
from platoon_like.hardware.affinity import Affinity, assign, center_nodes
from platoon_like.hardware.location import HOST
from platoon_like.hardware.machine import Machine, format_ranges, gpu_index
from platoon_like.hardware.reader import read_machine
from platoon_like.text import table


class Placement(msgspec.Struct, frozen=True):
    affinities: list[Affinity]  # by rank
    notes: list[str]
    on_gpus: dict[str, str | None]  # the center's GPU locations, best first, with any obstacle
    on_host: str  # the center's location if no GPU takes it
    host_nodes: tuple[int, ...]  # the NUMA nodes of a center in host memory; empty for any


class Row(msgspec.Struct, frozen=True):
    """One worker's line in the placement table that is printed at the start of a run."""

    worker: str
    device: str
    node: str
    cpus: str
    threads: int
    path: str


def machine_for(config: Config) -> Machine:
    return read_machine(gpus=not {*config.devices, *config.sync.shards} <= {"cpu", "host"})


def affinity_of(config: Config, rank: int) -> Affinity:
    """The CPUs, NUMA nodes and number of threads of the worker with this rank.

    Every call gives the same answer, in any process, so a restarted worker gets its CPUs back.
    """
    return assign(machine_for(config), config.devices, config.run.cpus).affinities[rank]


def place(machine: Machine, config: Config) -> Placement:
    assigned = assign(machine, config.devices, config.run.cpus)
    nodes = center_nodes(machine, assigned.affinities[: len(config.run.devices)])
    wanted = _wanted(machine, config, len(nodes))
    on_gpus = filter(location.gpus, wanted)
    return Placement(
        affinities=assigned.affinities,
        notes=assigned.notes,
        on_gpus={each: topology.obstacle(machine, each, config.devices) for each in on_gpus},
        on_host=next((each for each in wanted if not location.gpus(each)), HOST),
        host_nodes=nodes,
    )


def _wanted(machine: Machine, config: Config, nodes: int) -> list[str]:
    workers, sync = config.run.devices, config.sync
    if sync.shards:
        return [location.of(sync.shards)]
    if "cpu" in workers:
        return [location.of([HOST] * (max(nodes, 1) if sync.center == "spread" else 1))]
    spread = location.of(sorted(set(workers), key=gpu_index)[:MAX_SHARDS])
    return [spread] if sync.center == "spread" else [topology.best_center(machine, workers), spread]


def worth_probing(plan: Placement, config: Config) -> list[str]:
    """The center's locations that should be tried out before one is chosen, the safest first.

    The host is timed only if there are several GPUs. With one GPU, no other place could be faster.
    """
    open_ = [each for each, obstacle in plan.on_gpus.items() if not obstacle]
    is_a_choice = config.sync.center == "auto" and len(plan.on_gpus) > 1
    return [plan.on_host] * bool(open_ and is_a_choice) + open_


def choose(
    plan: Placement, outcomes: Mapping[str, Outcome], lacks_room: Callable[[str], str | None]
) -> tuple[str, str | None]:
    """Pick the center's fastest working location, and say why the preferred one failed, if it did.

    The host always works. Locations that were not timed keep their order. `lacks_room` is called
    only for a location that would otherwise win.
    """
    reasons = {each: why or outcomes[each].problem for each, why in plan.on_gpus.items()}
    speeds = {each: outcome.bytes_per_second for each, outcome in outcomes.items()}
    for each in sorted([*reasons, plan.on_host], key=lambda each: -speeds.get(each, 0)):
        if each != plan.on_host:
            reasons[each] = reasons[each] or lacks_room(each)
        if not reasons.get(each):
            break
    return each, next(iter(reasons.values()), None)


def describe_refusal(plan: Placement, chosen: str, reason: str) -> str:
    where = f"on {chosen}" if location.gpus(chosen) else "in host memory"
    return f"{where}, not on {next(iter(plan.on_gpus))}: {reason}"


def rows(machine: Machine, config: Config, paths: Sequence[str]) -> list[Row]:
    affinities = place(machine, config).affinities
    return [
        Row(
            worker="validator" if rank == len(config.run.devices) else str(rank),
            device=device,
            node=format_ranges(affinity.nodes) or "any",
            cpus=format_ranges(affinity.cpus) or "any",
            threads=affinity.threads,
            path=path,
        )
        for rank, (device, affinity, path) in enumerate(
            zip(config.devices, affinities, paths, strict=True)
        )
    ]


def describe(placed: Sequence[Row]) -> list[str]:
    header = ("worker", "device", "node", "CPUs", "threads", "path to the center")
    return table([header, *map(msgspec.structs.astuple, placed)])


def describe_host(nodes: Sequence[int], shards: int = 1) -> str:
    if shards > 1 and nodes:
        return f"host, in {shards} shards on nodes {format_ranges(nodes[:shards])}"
    if len(nodes) > 1:
        return f"host, interleaved over nodes {format_ranges(nodes)}"
    return f"host, node {nodes[0]}" if nodes else "host"
