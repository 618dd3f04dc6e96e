"""A description of a machine: all that placement may know of it."""

import enum
from collections.abc import Iterable
from itertools import groupby

import msgspec

Core = tuple[int, ...]  # the CPUs that are hyperthreads of one core


class Route(enum.Enum):
    """What lies between two GPUs, from worst to best, in the words of `nvidia-smi topo -m`."""

    BETWEEN_NODES = "SYS"
    WITHIN_NODE = "NODE"
    HOST_BRIDGE = "PHB"
    SWITCHES = "PXB"
    ONE_SWITCH = "PIX"
    NVLINK = "NV"
    SELF = "X"


_RANKS = {route: rank for rank, route in enumerate(Route)}


class Link(msgspec.Struct, frozen=True):
    route: Route
    peer: bool  # whether kernels at this end can use the memory at the other
    nvlinks: int = 0

    @property
    def quality(self) -> float:
        """A score that only ranks links. Any link with peer access beats any without."""
        return len(Route) * self.peer + _RANKS[self.route] + self.nvlinks / (self.nvlinks + 1)


class Gpu(msgspec.Struct, frozen=True):
    name: str
    uuid: str
    bus: str  # the PCI address, as sysfs writes it
    memory: int
    node: int | None = None
    exclusive: bool = False  # its compute mode admits one process at most
    links: tuple[Link, ...] = ()  # to each GPU, in CUDA's order

    @property
    def mig(self) -> bool:
        return self.uuid.startswith("MIG-")


class Node(msgspec.Struct, frozen=True):
    """A NUMA node that has CPUs. `cores` holds only those that this process may use."""

    id: int
    socket: int
    cores: tuple[Core, ...]


class Machine(msgspec.Struct, frozen=True):
    nodes: tuple[Node, ...]
    gpus: tuple[Gpu, ...] = ()  # the visible ones, in CUDA's order
    memory_nodes: tuple[int, ...] = ()  # the NUMA nodes whose memory this process may use
    no_memory_policy: str | None = None  # why no NUMA memory policy may be set, if that is so
    cpu_quota: float | None = None  # a container's limit, in CPUs

    @property
    def cores(self) -> list[Core]:
        return [core for node in self.nodes for core in node.cores]

    def gpu(self, device: str) -> Gpu:
        return self.gpus[gpu_index(device)]

    def link(self, device: str, other: str) -> Link:
        return self.gpu(device).links[gpu_index(other)]

    def home(self, device: str) -> Node | None:
        """The node nearest to a GPU, where that is known."""
        if len(self.nodes) == 1:
            return self.nodes[0]
        return next((node for node in self.nodes if node.id == self.gpu(device).node), None)


def gpu_index(device: str) -> int:
    return int(device.removeprefix("cuda:"))


def cpus_of(cores: Iterable[Core]) -> tuple[int, ...]:
    return tuple(sorted(cpu for core in cores for cpu in core))


def parse_ranges(text: str) -> set[int]:
    """The numbers in the kernel's list format, as in "0-3,8"."""
    spans = (part.split("-") for part in text.strip().split(",") if part)
    return {number for span in spans for number in range(int(span[0]), int(span[-1]) + 1)}


def format_ranges(numbers: Iterable[int]) -> str:
    runs = groupby(enumerate(sorted(numbers)), key=lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return ",".join(f"{span[0]}-{span[-1]}" if span[1:] else f"{span[0]}" for span in spans)


def bus_id(text: str) -> str:
    """A PCI address as sysfs writes it. NVML's has capitals and a longer domain."""
    domain, _, rest = text.lower().partition(":")
    return f"{int(domain, 16):04x}:{rest}"
