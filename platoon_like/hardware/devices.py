"""The devices of this machine, named "cpu" and "cuda:N"."""

import importlib.util

from platoon_like.errors import UsageError
from platoon_like.hardware import driver
from platoon_like.hardware.machine import gpu_index

CUDA_13_FROM = (7, 5)  # the least compute capability for CUDA 13; a V100 has 7.0


def default_devices(workers: int | None) -> list[str]:
    """One device for each worker: every GPU or, with none, two workers on the CPU."""
    if gpus := driver.gpu_count():
        return [f"cuda:{index}" for index in range(workers or gpus)]
    return ["cpu"] * (workers or 2)


def require(device: str, key: str) -> None:
    """Refuse a device that cannot be used here. `key` is the setting that asked for it."""
    if device == "cpu":
        return
    count = driver.gpu_count()
    if gpu_index(device) >= count:
        visible = ", ".join(f"cuda:{index}" for index in range(count)) or "none"
        raise UsageError(f"{key} needs {device}, which is not there (visible GPUs: {visible})")
    if importlib.util.find_spec("cupy") is None:
        raise UsageError(f"{device} {needs_cupy()}, or train on the CPU with --devices cpu,cpu")


def cuda_major() -> int:
    """The newest CUDA that the driver runs, and that still compiles for all of these GPUs."""
    if any(capability < CUDA_13_FROM for capability in driver.capabilities()):
        return 12
    return min(int((driver.version() or "13").partition(".")[0]), 13)


def needs_cupy() -> str:
    return f"needs CuPy: pip install 'platoon_like[cuda{cuda_major()}]'"
