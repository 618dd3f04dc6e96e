"""Which GPUs train, and which holds the center: pure functions of the machine."""

from collections.abc import Collection, Sequence
from itertools import combinations, permutations, product

from platoon_like.hardware import location
from platoon_like.hardware.machine import Machine, Route, gpu_index


def best_devices(
    machine: Machine, count: int, center: str | None = None, validator: str | None = None
) -> list[str]:
    """The best-connected `count` GPUs, including any named `center` and not the `validator`'s.

    A set is grown from each GPU in turn, since trying all sets is too slow beyond 16 GPUs.
    """
    spare = [name for index in range(len(machine.gpus)) if (name := f"cuda:{index}") != validator]
    if len(spare) < count:
        return [f"cuda:{index}" for index in range(count)]

    def grown(seed: str) -> list[str]:
        chosen = [seed]
        while len(chosen) < count:
            larger = ([*chosen, device] for device in spare if device not in chosen)
            chosen = max(larger, key=lambda devices: _merit(machine, devices))
        return sorted(chosen, key=gpu_index)

    sets = map(grown, [center] if center in spare else spare)
    return max(sets, key=lambda devices: _merit(machine, devices))


def best_center(machine: Machine, workers: Sequence[str]) -> str:
    """Of the workers' GPUs, the one whose worst link from them is best."""

    def merit(center: str) -> tuple[float, float]:
        qualities = [machine.link(device, center).quality for device in workers]
        return min(qualities), sum(qualities)

    return max(workers, key=merit)


def obstacle(machine: Machine, center: str, devices: Sequence[str]) -> str | None:
    """Why a `center` on GPUs cannot serve these devices, as far as can be told without trying."""
    gpus, shards = [device for device in devices if device != "cpu"], location.gpus(center)
    for device in (*shards, *gpus):
        if machine.gpu(device).exclusive:
            return f"{device} is in an exclusive compute mode, which admits only one process"
    for shard, device in product(shards, gpus):
        if device != shard and (machine.gpu(device).mig or machine.gpu(shard).mig):
            return f"{device} and {shard} cannot share memory, as MIG instances never do"
        if not machine.link(device, shard).peer:
            return f"not every GPU can reach it ({device} has no peer access to {shard})"
    return None


def crossing(machine: Machine, workers: Collection[str], center: str) -> str | None:
    """A warning, if exchanges must cross from one CPU socket to another."""
    gpus = sorted({*workers, *location.gpus(center)} - {"cpu"}, key=gpu_index)
    for device, other in combinations(gpus, 2):
        route = machine.link(device, other).route
        homes = machine.home(device), machine.home(other)
        sockets = {home.socket for home in homes if home}
        apart = len(sockets) > 1 if all(homes) else route is Route.BETWEEN_NODES
        if apart and (not location.gpus(center) or route is not Route.NVLINK):
            return (
                f"the run crosses CPU sockets, as between {device} and {other}, where an exchange "
                "can be ten times slower; if workers wait, raise tau or use one socket's GPUs"
            )
    return None


def path(machine: Machine, device: str, center: str) -> str:
    """How weights on `device` reach the center's farthest shard, in a few words."""
    if not (gpus := location.gpus(center)):
        return "shared memory" if device == "cpu" else "pinned host memory"
    if device == "cpu":
        return "staged copies"
    link = min((machine.link(device, gpu) for gpu in gpus), key=lambda link: link.quality)
    if link.route is Route.SELF:
        return "same GPU"
    if link.route is Route.NVLINK:
        return f"peer, NVLink x{link.nvlinks}"
    return f"peer, PCIe ({link.route.value})"


def _merit(machine: Machine, devices: Sequence[str]) -> tuple[float, int, int, float]:
    """Rank a set of GPUs: by its worst link, then CPUs nearby, then few sockets, then all links."""
    qualities = [machine.link(*pair).quality for pair in permutations(devices, 2)]
    homes = [home for device in devices if (home := machine.home(device))]
    stranded, sockets = sum(not home.cores for home in homes), {home.socket for home in homes}
    return min(qualities, default=0), -stranded, -len(sockets), round(sum(qualities), 6)
