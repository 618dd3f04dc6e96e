"""What a run puts on each GPU beside the script's own tensors, and whether there is room for it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from platoon_like.hardware import location
from platoon_like.hardware.machine import Machine
from platoon_like.text import sizes

# What a process's CUDA context takes on a GPU. Small cards need about 100 MB, and large ones this.
CONTEXT_BYTES = 600_000_000
# The most of a GPU's free memory that the center may take. When it is made, training has yet to
# allocate gradients and two moments, each of the center's size.
CENTER_SHARE = 1 / 4
# The most that the probe may take. It runs while the workers load their models, and then ends.
PROBE_SHARE = 1 / 2


class Needs(NamedTuple):
    """The bytes that a model makes a run allocate."""

    model: int
    center: int  # including all its planes
    joins: int = 0  # the controller's copies for joins between machines
    anchors: int = 0  # what each worker keeps beside its weights, such as for those joins

    def on(self, gpu: str, center: str) -> int:
        """The bytes that the controller allocates on `gpu`, if the center lies at `center`."""
        shards = location.shards(center)
        own_shards = self.center * shards.count(gpu) // len(shards)
        return own_shards + self.joins * (gpu == location.nearest_device(center))


class Room:
    """Says why a location of the center lacks GPU memory. Each method gives None if it has enough.

    `devices` are those of the workers, and `free` reads a GPU's free memory.
    """

    def __init__(self, machine: Machine, devices: Sequence[str], free: Callable[[str], int]):
        self._machine, self._devices, self._free = machine, devices, free

    def for_probe(self, center: str, timed_bytes: int) -> str | None:
        """The probe has one helper on each worker's GPU, and one on each GPU with a shard.

        Each has a context there, and up to `timed_bytes` of weights.
        """
        shards = location.gpus(center)
        for gpu in dict.fromkeys(name for name in (*shards, *self._devices) if name != "cpu"):
            size = ((gpu in self._devices) + (gpu in shards)) * (CONTEXT_BYTES + timed_bytes)
            if size > PROBE_SHARE * (left := self._left(gpu, 0)):
                return _too_little("a test of the path", size, gpu, left)
        return None

    def for_center(self, center: str, needs: Needs, share: float = CENTER_SHARE) -> str | None:
        """The center may take `share` of what the anchors and the controller's context leave."""
        for gpu in location.gpus(center):
            coming = CONTEXT_BYTES + self._devices.count(gpu) * needs.anchors
            left = max(self._left(gpu, needs.model) - coming, 0)
            if (size := needs.on(gpu, center)) > share * left:
                return _too_little("it", size, gpu, left)
        return None

    def _left(self, gpu: str, model: int) -> int:
        """A GPU's free memory, allowing for workers that have yet to load their models there."""
        workers = self._devices.count(gpu) * (CONTEXT_BYTES + model)
        return max(min(self._free(gpu), self._machine.gpu(gpu).memory - workers), 0)


def _too_little(what: str, size: int, gpu: str, left: int) -> str:
    needed, room = sizes(size, left)
    return f"{what} needs {needed} on {gpu}, and would leave too little of {room} for training"
