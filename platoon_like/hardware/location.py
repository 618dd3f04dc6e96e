"""Where a center lies: "host" or "cuda:N" for each of its shards, with commas between them."""

from collections.abc import Iterable

HOST = "host"


def of(shards: Iterable[str]) -> str:
    return ",".join(shards)


def shards(location: str) -> list[str]:
    return location.split(",")


def gpus(location: str) -> list[str]:
    """The distinct GPUs that hold a shard. The list is empty for a center in host memory."""
    return [name for name in dict.fromkeys(shards(location)) if name != HOST]


def nearest_device(location: str) -> str:
    """The device to use for work on the whole center: its first GPU, or else the CPU."""
    return next(iter(gpus(location)), "cpu")
