"""Where the run goes on this machine: each worker's affinity, and a center that all can reach."""

import contextlib
import os

from msgspec.structs import replace

from platoon_like.center.integrity import Finding, Scratch
from platoon_like.center.probe import Probe, Visitor
from platoon_like.center.store import Center
from platoon_like.config import placement
from platoon_like.controller.context import Context, Part
from platoon_like.errors import USE_HOST, Error, UsageError
from platoon_like.hardware import memory, nvml, pinning, topology
from platoon_like.hardware.affinity import Affinity, assign
from platoon_like.hardware.reader import read_machine
from platoon_like.ipc import messages
from platoon_like.run import events


class Placement(Part):
    """Helper processes try out a GPU center while the workers start, and the first model settles
    where the center goes. Every worker checks its own path to that place before it attaches.
    """

    def __init__(self, context: Context, name: str) -> None:
        super().__init__(context)
        self._name, config = name, self._config
        self._machine = placement.machine_for(config)
        self._plan = plan = placement.place(self._machine, config)
        self._devices = config.devices  # a worker started by hand may bring another
        self._location: str | None = None
        self._paths: list[str] = []
        self._scratches: dict[int, tuple[Scratch, str]] = {}
        self._probe: Probe | None = None
        if plan.gpu and not plan.obstacle:
            self._probe = Probe(plan.gpu, list(map(Visitor, dict.fromkeys(config.devices))))

    def affinity(self, rank: int, device: str) -> Affinity:
        if device != "cpu" and not self._machine.gpus:
            self._machine = read_machine(gpus=True)
        if device != (planned := self._config.devices[rank]):
            self._log.warn(
                f"a worker is on {device}, and the run was placed for {planned}; for the best "
                "CPUs and center, give the controller the workers' --devices"
            )
        # A worker may see GPUs that the controller does not, and so cannot place.
        visible = device in (f"cuda:{index}" for index in range(len(self._machine.gpus)))
        self._devices[rank] = device if visible else "cpu"
        return assign(self._machine, self._devices, self._config.run.cpus).affinities[rank]

    def path_check(self, rank: int, size: int, weights_device: str) -> messages.PathCheck:
        """The check that a worker must pass before it may attach to a center of `size` bytes."""
        if self._location is None:
            self._location = self._settle(size, weights_device)
        if self._location is None:
            return messages.PathCheck(pending=True)
        if self._location == "host" and weights_device == "cpu":
            return messages.PathCheck()  # plain memory, with nothing between
        self._drop_scratch(rank)
        scratch = Scratch(self._location, f"{self._name}-check-{rank}")
        self._scratches[rank] = scratch, weights_device
        return messages.PathCheck(handle=scratch.handle)

    def confirm_path(self, rank: int, finding: Finding) -> None:
        """Finish a worker's check from this side, and turn the worker away if it fails."""
        if rank not in self._scratches:
            raise Error("no check was asked of this worker")
        scratch, device = self._scratches.pop(rank)
        with contextlib.closing(scratch):
            problem = scratch.confirm(finding, device).problem
        self._log.event(events.PathChecked(rank, self._location, problem))
        if problem:
            advice = "run `platoon-like doctor`" if self._location == "host" else USE_HOST
            raise Error(f"it cannot use the center on {self._location}: {problem}; {advice}")

    def build(self, size: int, planes: int) -> Center:
        """Allocate the center where it was settled to go, and show the placement."""
        if self._location is None:
            raise Error("a worker must check its path before it attaches")
        nodes = self._plan.host_nodes if self._location == "host" else ()
        mib = self._config.sync.stripe_mib
        with memory.preferring(nodes):
            center = Center.create(self._location, size, self._name, self._block.locks, planes, mib)
        self._announce(self._location, nodes)
        return center

    def close(self) -> None:
        self._end_probe()
        for rank in list(self._scratches):
            self._drop_scratch(rank)

    def _settle(self, size: int, weights_device: str) -> str | None:
        """Where the center goes, or None until the probe is over."""
        gpu, auto = self._plan.gpu, self._config.sync.center == "auto"
        location = "host"
        if gpu and not (auto and weights_device == "cpu"):
            if self._probe and not self._probe.done():
                return None
            if not (reason := self._plan.obstacle or self._try(gpu, size, auto)):
                location = gpu
            elif auto:
                self._log.warn(f"the center goes in host memory, not on {gpu}: {reason}")
            else:
                kind = UsageError if self._plan.obstacle else Error
                raise kind(f"sync.center is {gpu}, but {reason}; {USE_HOST}")
        self._end_probe()
        self._paths = [
            topology.path(self._machine, "cpu" if weights_device == "cpu" else device, location)
            for device in self._config.devices
        ]
        return location

    def _try(self, gpu: str, size: int, leave_room: bool) -> str | None:
        """Why the center cannot go on `gpu`. Allocating comes last, as it costs a context there."""
        assert self._probe, "a GPU with no obstacle is probed"
        for finding in self._probe.findings():
            if finding.problem:
                return finding.problem
        described = self._machine.gpu(gpu)
        free = nvml.free_memory(described)
        if leave_room and (
            reason := topology.crowding(size, described.memory if free is None else free)
        ):
            return reason
        try:
            Center.create(gpu, size, self._name, self._block.locks).close()
        except Error as error:
            return Finding.of(error).problem
        return None

    def _announce(self, location: str, nodes: tuple[int, ...]) -> None:
        rows = placement.rows(self._machine, self._config, self._paths)
        if (threads := os.environ.get(pinning.THREADS, "")).isdecimal():  # the user's choice holds
            rows = [replace(row, threads=int(threads)) for row in rows]
        self._log.event(events.Placement(rows, location, nodes))
        lines = [*placement.describe(rows), *self._plan.notes]
        if nodes:
            lines.append(f"the center's memory: {placement.describe_host(nodes)}")
        for line in lines:
            self._log.inform(line)
        if warning := topology.crossing(self._machine, self._config.run.devices, location):
            self._log.warn(warning)

    def _end_probe(self) -> None:
        if self._probe:
            self._probe.close()
            self._probe = None

    def _drop_scratch(self, rank: int) -> None:
        if rank in self._scratches:
            self._scratches.pop(rank)[0].close()
