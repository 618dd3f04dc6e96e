"""`platoon-like doctor`: what this machine has, and what a run would make of it."""

import contextlib
import importlib.metadata
import importlib.util
import os
import platform
import shutil
from collections.abc import Iterator

import msgspec

from platoon_like.center.probe import TIMED_BYTES, Probe
from platoon_like.center.probe.messages import Outcome, Visitor
from platoon_like.config import placement
from platoon_like.config.placement import Placement, Row
from platoon_like.config.schema import Config, Run
from platoon_like.hardware import devices, driver, nvml, topology
from platoon_like.hardware.machine import Gpu, Machine, Node, cpus_of, format_ranges
from platoon_like.hardware.reader import read_machine
from platoon_like.text import table

# The size of the center that is timed, and of the model that the timing stands for.
MEASURED_BYTES, MODEL_BYTES = TIMED_BYTES, 512 << 20
MIB = 1 << 20
# Each name in the diagnosis, and the distributions that may provide it.
PACKAGES = {
    "platoon_like": ("platoon_like",),
    "numpy": ("numpy",),
    "torch": ("torch",),
    "cupy": ("cupy", "cupy-cuda12x", "cupy-cuda13x"),
    "nvidia-ml-py": ("nvidia-ml-py",),
}


class Measurement(msgspec.Struct, frozen=True):
    worker: int
    device: str
    center: str
    path: str
    bytes_per_second: float | None
    problem: str | None


class Diagnosis(msgspec.Struct, frozen=True, kw_only=True):
    format: int = 1
    versions: dict[str, str | None]
    gpus: tuple[Gpu, ...]
    nodes: tuple[Node, ...]
    free_shared_memory: int
    workers: list[Row]
    center: str
    center_nodes: tuple[int, ...]
    paths: list[Measurement]
    contexts: dict[str, dict[str, int]]  # bytes on each GPU, for each place of the center
    notes: list[str]


def examine() -> Diagnosis:
    """Read the machine, and place and time a run that has no flags and a model that fits."""
    machine, free = read_machine(gpus=True), _free_shared_memory()
    config = Config(Run(devices=devices.default_devices(None)))
    plan = placement.place(machine, config)
    notes = [*_missing(machine), *plan.notes]
    outcomes, center = dict[str, Outcome](), next(iter(plan.on_gpus), plan.on_host)
    if not machine.gpus or _installed("cupy"):
        size = min(MEASURED_BYTES, max(free // 2 // MIB, 1) * MIB)
        outcomes = _measure(machine, config, plan, size)
        center, reason = placement.choose(plan, outcomes, lambda _: None)
        if reason:
            notes.append(f"the center would go {placement.describe_refusal(plan, center, reason)}")
    if warning := topology.crossing(machine, config.devices, center):
        notes.append(warning)
    routes = [topology.path(machine, device, center) for device in config.devices]
    return Diagnosis(
        versions=_versions(),
        gpus=machine.gpus,
        nodes=machine.nodes,
        free_shared_memory=free,
        workers=placement.rows(machine, config, routes),
        center=center,
        center_nodes=plan.host_nodes if center == "host" else (),
        paths=[path for o in outcomes.values() for path in _measurements(machine, config, o)],
        contexts={where: o.contexts for where, o in outcomes.items() if any(o.contexts.values())},
        notes=notes,
    )


def describe(diagnosis: Diagnosis) -> str:
    center = diagnosis.center
    if center == "host":
        center = placement.describe_host(diagnosis.center_nodes)
    sections = {
        "Versions": table([(name, found or "none") for name, found in diagnosis.versions.items()]),
        "GPUs": _gpus(diagnosis.gpus) if diagnosis.gpus else ["none"],
        "Topology": _topology(diagnosis.gpus) if len(diagnosis.gpus) > 1 else [],
        "NUMA nodes": _nodes(diagnosis.nodes),
        "Shared memory": [f"{diagnosis.free_shared_memory / 1e6:,.0f} MB free"],
        "A run with no flags": [*placement.describe(diagnosis.workers), f"center: {center}"],
        "Paths, with all workers exchanging at once": _paths(diagnosis.paths)
        if diagnosis.paths
        else [],
        "GPU memory that the run's contexts take": _contexts(diagnosis.contexts),
        "Notes": diagnosis.notes,
    }
    return "\n\n".join("\n  ".join([title, *lines]) for title, lines in sections.items() if lines)


def _measure(machine: Machine, config: Config, plan: Placement, size: int) -> dict[str, Outcome]:
    visitors = list(map(Visitor, config.devices, (affinity.cpus for affinity in plan.affinities)))
    places = list(dict.fromkeys([plan.on_host, *placement.worth_probing(plan, config)]))
    gpus = {f"cuda:{index}": gpu for index, gpu in enumerate(machine.gpus)}
    with contextlib.closing(Probe(places, visitors, plan.host_nodes, gpus)) as probe:
        probe.finish(MODEL_BYTES if gpus else size, size)
        return probe.outcomes()


def _measurements(machine: Machine, config: Config, outcome: Outcome) -> Iterator[Measurement]:
    for rank, (device, found) in enumerate(zip(config.devices, outcome.findings, strict=True)):
        center, path = outcome.location, topology.path(machine, device, outcome.location)
        yield Measurement(rank, device, center, path, found.bytes_per_second, found.problem)


def _missing(machine: Machine) -> Iterator[str]:
    cuda = driver.version()
    if not machine.gpus:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        why = "see nvidia-smi" if visible is None else f"CUDA_VISIBLE_DEVICES is {visible!r}"
        found = f"the driver shows no GPU ({why})" if cuda else "there is no NVIDIA driver"
        yield f"{found}, so runs use the CPU"
        return
    if not _installed("cupy"):
        yield f"training on a GPU {devices.needs_cupy()}"
    elif devices.cuda_major() < 13 and _version("cupy-cuda13x"):
        yield f"CUDA 13 cannot serve this driver and these GPUs, so the run {devices.needs_cupy()}"
    if not _installed("pynvml"):
        yield "NVLink and PCIe switches go unseen, and runs start slower: pip install nvidia-ml-py"


def _installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def _versions() -> dict[str, str | None]:
    found: dict[str, str | None]
    found = {"python": platform.python_version(), "linux": platform.release()}
    for name, distributions in PACKAGES.items():
        found[name] = next(filter(None, map(_version, distributions)), None)
    return found | {"driver": nvml.driver_version(), "cuda": driver.version()}


def _version(distribution: str) -> str | None:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(distribution)
    return None


def _free_shared_memory() -> int:
    try:
        return shutil.disk_usage("/dev/shm").free
    except OSError:
        return 0


def _gpus(gpus: tuple[Gpu, ...]) -> list[str]:
    lines = [("device", "name", "memory", "node", "mode", "bus", "UUID")]
    for index, gpu in enumerate(gpus):
        size, mode = f"{gpu.memory / 1e9:.1f} GB", "exclusive" if gpu.exclusive else "shared"
        node = "unknown" if gpu.node is None else str(gpu.node)
        lines.append((f"cuda:{index}", gpu.name, size, node, mode, gpu.bus, gpu.uuid))
    return table(lines)


def _topology(gpus: tuple[Gpu, ...]) -> list[str]:
    names = [f"cuda:{index}" for index in range(len(gpus))]
    lines = [["", *names]]
    for name, gpu in zip(names, gpus, strict=True):
        cells = (f"{to.route.value}{to.nvlinks or ''}{'' if to.peer else '*'}" for to in gpu.links)
        lines.append([name, *cells])
    return [*table(lines), "as in `nvidia-smi topo -m`; * marks no peer access"]


def _nodes(nodes: tuple[Node, ...]) -> list[str]:
    lines = [(n.id, n.socket, len(n.cores), format_ranges(cpus_of(n.cores))) for n in nodes]
    return table([("node", "socket", "allowed cores", "allowed CPUs"), *lines])


def _paths(paths: list[Measurement]) -> list[str]:
    lines: list[tuple[object, ...]] = [("worker", "device", "center", "path", "bandwidth")]
    for path in paths:
        speed = path.bytes_per_second
        result = f"{speed / 1e9:.2f} GB/s" if speed else "intact, and not timed"
        result = f"failed: {path.problem}" if path.problem else result
        lines.append((path.worker, path.device, path.center, path.path, result))
    return table(lines)


def _contexts(contexts: dict[str, dict[str, int]]) -> list[str]:
    """A table of the memory that CUDA contexts take on each GPU, not counting the center."""
    lines = [
        [where, *(f"{n / 1e6:,.0f} MB" for n in each.values())] for where, each in contexts.items()
    ]
    return table([["center", *next(iter(contexts.values()))], *lines]) if lines else []
