"""Where a center lies: "host" or "cuda:N" for each of its shards, with commas between them."""

from collections.abc import Iterable

HOST = "host"


def of(shards: Iterable[str]) -> str:
    return ",".join(shards)


def shards(location: str) -> list[str]:
    return location.split(",")


def gpus(location: str) -> list[str]:
    """Each once. There are none in host memory, since shards are all of one kind."""
    return [name for name in dict.fromkeys(shards(location)) if name != HOST]


def nearest_device(location: str) -> str:
    """For work on the whole center."""
    return next(iter(gpus(location)), "cpu")
