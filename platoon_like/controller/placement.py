"""Where the run goes on this machine: each worker's affinity, and a center that all can reach."""

import contextlib
import functools
import os
from collections.abc import Iterator

from msgspec.structs import replace

from platoon_like.center.integrity import Finding, Scratch
from platoon_like.center.probe import TIMED_BYTES, Probe
from platoon_like.center.probe.messages import Outcome, Visitor
from platoon_like.center.store import Center, Handle
from platoon_like.config import placement
from platoon_like.controller.context import Context, Part
from platoon_like.errors import USE_HOST, Error, UsageError
from platoon_like.hardware import location, nvml, pinning, topology
from platoon_like.hardware.affinity import Affinity, assign
from platoon_like.hardware.machine import gpu_index
from platoon_like.hardware.reader import free_memory, read_machine
from platoon_like.hardware.room import CENTER_SHARE, Needs, Room
from platoon_like.ipc import messages
from platoon_like.run import events

TIMED_FROM = 8 << 20  # bytes. A smaller model's exchange is quick anywhere, so it is not timed.


class Placement(Part):
    """Chooses where the center goes, and which CPUs each worker gets.

    Helper processes try out the places on GPUs while the workers start, and the first model
    settles the choice. Every worker checks its own path to the center before it attaches.
    """

    def __init__(self, context: Context, name: str) -> None:
        super().__init__(context)
        self._name, config = name, self._config
        self._machine = placement.machine_for(config)
        self._devices = config.devices  # a worker started by hand may bring another
        self._plan = plan = self._with_room_to_probe(placement.place(self._machine, config))
        self._location: str | None = None
        self._paths: list[str] = []
        self._scratches: dict[int, tuple[Scratch, str]] = {}
        self._probed, self._probe = placement.worth_probing(plan, config), None
        self._outcomes: dict[str, Outcome] = {}
        if self._probed:
            placed = dict(zip(config.devices, plan.affinities, strict=True))
            visitors = [Visitor(d, own.cpus, d in config.run.devices) for d, own in placed.items()]
            self._probe = Probe(self._probed, visitors, plan.host_nodes)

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

    def path_check(self, rank: int, needs: Needs, weights_device: str) -> messages.PathCheck:
        """Prepare the check of a worker's path, which must succeed before it may attach."""
        is_validator = rank == len(self._config.run.devices)  # it must not settle the place
        if self._location is None and not (is_validator and self._plan.on_gpus):
            self._location = self._settle(needs, weights_device)
        if self._location is None:
            return messages.PathCheck(pending=True)
        if not location.gpus(self._location) and weights_device == "cpu":
            return messages.PathCheck()  # plain memory, with nothing between
        self._drop_scratch(rank)
        scratch = Scratch(self._location, f"{self._name}-check-{rank}")
        self._scratches[rank] = scratch, weights_device
        return messages.PathCheck(handle=scratch.handle)

    def confirm_path(self, rank: int, finding: Finding) -> None:
        """Do the controller's half of a worker's check, and turn the worker away if it fails."""
        if rank not in self._scratches:
            raise Error("no check was asked of this worker")
        scratch, device = self._scratches.pop(rank)
        with contextlib.closing(scratch):
            problem = scratch.confirm(finding, device).problem
        self._log.event(events.PathChecked(rank, self._location, problem))
        if problem:
            advice = "run `platoon-like doctor`" if scratch.handle.on_host else USE_HOST
            raise Error(f"it cannot use the center on {self._location}: {problem}; {advice}")

    def build(self, size: int, planes: int) -> Center:
        """Allocate the center where it was settled to go, and show the placement."""
        if self._location is None:
            raise Error("a worker must check its path before it attaches")
        nodes = () if location.gpus(self._location) else self._plan.host_nodes
        locks, mib = self._block.locks, self._config.sync.stripe_mib
        center = Center.create(self._location, size, self._name, locks, planes, mib, nodes)
        self._announce(center.handle, nodes)
        return center

    def close(self) -> None:
        self._end_probe()
        for rank in list(self._scratches):
            self._drop_scratch(rank)

    def _room(self) -> Room:
        """The GPUs' room as it is now. It reads each one's free memory once at most."""
        free = functools.cache(functools.partial(free_memory, self._machine))
        return Room(self._machine, self._devices, free)

    def _with_room_to_probe(self, plan: placement.Placement) -> placement.Placement:
        """Rule out the places whose probe could crowd out a worker, unless the user chose them."""
        if self._config.sync.center != "auto":
            return plan
        lacks_room = functools.partial(self._room().for_probe, timed_bytes=TIMED_BYTES)
        obstacles = {each: why or lacks_room(each) for each, why in plan.on_gpus.items()}
        return replace(plan, on_gpus=obstacles)

    def _settle(self, needs: Needs, weights_device: str) -> str | None:
        """Where the center goes, or None until the probe is over."""
        plan, auto = self._plan, self._config.sync.center == "auto"
        chosen = plan.on_host
        if plan.on_gpus and not (auto and weights_device == "cpu"):
            if self._probe:
                is_timed = len(self._probed) > 1 and needs.model >= TIMED_FROM
                self._probe.finish(needs.model * is_timed)
                if not self._probe.done():
                    return None
                self._outcomes = self._probe.outcomes()
                self._end_probe()  # or its helpers' memory would count as taken for good
            chosen = self._choose(needs, auto)
        self._end_probe()
        self._paths = [
            topology.path(self._machine, "cpu" if weights_device == "cpu" else device, chosen)
            for device in self._config.devices
        ]
        return chosen

    def _choose(self, needs: Needs, auto: bool) -> str:
        plan, lacks_room = self._plan, functools.partial(self._lacks_room, needs, auto)
        chosen, reason = placement.choose(plan, self._outcomes, lacks_room)
        if reason and auto:
            self._log.warn(f"the center goes {placement.describe_refusal(plan, chosen, reason)}")
        elif reason:
            kind = UsageError if any(plan.on_gpus.values()) else Error
            raise kind(f"sync.center is {self._config.sync.center}, but {reason}; {USE_HOST}")
        return chosen

    def _lacks_room(self, needs: Needs, auto: bool, center: str) -> str | None:
        """Why the center does not fit at the location `center`, or None if it fits.

        A trial allocation comes last, as it costs a CUDA context on each GPU.
        """
        if reason := self._room().for_center(center, needs, CENTER_SHARE if auto else 1):
            return reason
        try:
            Center.create(center, needs.center, self._name, self._block.locks).close()
        except Error as error:
            return Finding.of(error).problem
        return None

    def _announce(self, handle: Handle, nodes: tuple[int, ...]) -> None:
        rows = placement.rows(self._machine, self._config, self._paths)
        if (threads := os.environ.get(pinning.THREADS, "")).isdecimal():  # the user's choice holds
            rows = [replace(row, threads=int(threads)) for row in rows]
        self._log.event(events.Placement(rows, handle.location, nodes))
        lines = [*placement.describe(rows), *self._plan.notes, *self._figures(handle)]
        if nodes:
            where = placement.describe_host(nodes, len(handle.shards))
            lines.append(f"the center's memory: {where}")
        for line in lines:
            self._log.inform(line)
        if warning := topology.crossing(self._machine, self._config.run.devices, handle.location):
            self._log.warn(warning)

    def _figures(self, handle: Handle) -> Iterator[str]:
        for outcome in self._outcomes.values():
            if speed := outcome.bytes_per_second:
                yield f"on {outcome.location}, all workers together exchange {speed / 1e9:.1f} GB/s"
            elif outcome.problem:
                yield f"the check of {outcome.location} has failed: {outcome.problem}"
        for name in sorted({*self._devices, *handle.shards} - {"cpu", "host"}, key=gpu_index):
            if (free := nvml.free_memory(gpu := self._machine.gpu(name))) is not None:
                yield (
                    f"{name} has {(gpu.memory - free) / 1e6:,.0f} of {gpu.memory / 1e6:,.0f} MB in "
                    "use, contexts included; the center takes "
                    f"{handle.shard_bytes * handle.shards.count(name) / 1e6:,.0f} MB there"
                )

    def _end_probe(self) -> None:
        if self._probe:
            self._probe.close()
            self._probe = None

    def _drop_scratch(self, rank: int) -> None:
        if rank in self._scratches:
            self._scratches.pop(rank)[0].close()
