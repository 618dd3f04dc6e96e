"""This machine's description, put together from sysfs, the CUDA driver and NVML."""

import os
from collections.abc import Set
from pathlib import Path

from msgspec.structs import replace

from platoon_like.hardware import driver, memory, nvml, sysfs
from platoon_like.hardware.machine import Gpu, Link, Machine, Route, gpu_index


def read_machine(*, gpus: bool, root: Path = Path("/"), allowed: Set[int] | None = None) -> Machine:
    """Describe this machine. Give `gpus=False` where possible: waking the driver takes seconds."""
    return Machine(
        nodes=sysfs.nodes(root, allowed or os.sched_getaffinity(0)),
        gpus=_gpus(root) if gpus else (),
        memory_nodes=sysfs.memory_nodes(root),
        no_memory_policy=memory.obstacle(),
        cpu_quota=sysfs.cpu_quota(root),
    )


def free_memory(machine: Machine, gpu: str) -> int:
    """A GPU's free bytes. NVML is asked first, since the driver answers only within a context."""
    free = nvml.free_memory(machine.gpu(gpu))
    return driver.free_memory(gpu_index(gpu)) if free is None else free


def _gpus(root: Path) -> tuple[Gpu, ...]:
    gpus = [replace(gpu, node=sysfs.pci_node(root, gpu.bus)) for gpu in driver.gpus()]
    routes = (nvml.routes(gpus) if len(gpus) > 1 else None) or {}

    def link(index: int, other: int) -> Link:
        if index == other:
            return Link(Route.SELF, peer=True)
        near, far = gpus[index], gpus[other]
        guess = Route.WITHIN_NODE if near.node == far.node else Route.BETWEEN_NODES
        route, nvlinks = routes.get((near.bus, far.bus), (guess, 0))
        return Link(route, driver.can_access(index, other), nvlinks)

    return tuple(
        replace(gpu, links=tuple(link(index, other) for other in range(len(gpus))))
        for index, gpu in enumerate(gpus)
    )
