"""The exchange beside other ways to do it, and the time to a first step: python bench/rivals.py"""

import functools
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import posix_ipc
import torch
import torch.distributed as dist
from harness import Barrier, in_workers, side_by_side, split
from torch.distributed.algorithms.model_averaging.utils import average_parameters

from platoon_like import Worker
from platoon_like.hardware import driver

WEIGHTS, TENSORS, ALPHA = 25_000_000, 128, 0.45
REPEATS, CALLS = 15, 4
PLATOON, AVERAGE, FLAT = "Platoon's way", "average_parameters", "flat all-reduce"
RIVALS = {"easgd": [PLATOON, AVERAGE, FLAT], "local-sgd": [AVERAGE, FLAT]}

FIRST_STEP = """
import time, numpy, platoon_like
worker = platoon_like.Worker()
worker.attach({"w": numpy.ones(10_000, "float32")})
worker.step()
print(f"stepped at {time.monotonic()}")
worker.finish()
"""


def exchanges(
    worker: Worker, barrier: Barrier, rule: str, folder: str, lock_name: str
) -> dict[str, float]:
    """Seconds a call, keyed by "name/repeat", while all the workers call without a pause."""
    backend = "gloo" if worker.device == "cpu" else "nccl"
    dist.init_process_group(
        backend, f"file://{folder}/store", rank=worker.rank, world_size=worker.size
    )
    lengths = split(WEIGHTS, TENSORS)
    model = torch.nn.ParameterList(map(torch.ones, lengths)).to(worker.device)
    worker.attach(model)
    flat = torch.ones(WEIGHTS, device=worker.device)
    shared = np.memmap(f"{folder}/center", np.float32, "r+").view(np.ndarray)
    centers, lock = np.split(shared, np.cumsum(lengths[:-1])), posix_ipc.Semaphore(lock_name)

    def platoon() -> None:
        """Exchange as Platoon does: under one semaphore, tensor by tensor, in NumPy on the host."""
        on_host = [parameter.detach().cpu() for parameter in model]
        with lock:
            for x, c in zip(map(torch.Tensor.numpy, on_host), centers, strict=True):
                difference = ALPHA * (x - c)
                x -= difference
                c += difference
        if worker.device != "cpu":
            for parameter, weights in zip(model, on_host, strict=True):
                parameter.data.copy_(weights)

    everyone = dist.new_group()
    calls: dict[str, Callable[[], object]] = {
        rule: worker.sync,
        PLATOON: platoon,
        AVERAGE: lambda: average_parameters(model.parameters(), everyone),
        FLAT: lambda: dist.all_reduce(flat.div_(worker.size)),
    }

    def to_its_end(name: str) -> None:
        calls[name]()
        if worker.device != "cpu":
            torch.cuda.synchronize()

    rivals = {name: functools.partial(to_its_end, name) for name in (rule, *RIVALS[rule])}
    repeats = [side_by_side(rivals, barrier, CALLS, rounds=1) for _ in range(REPEATS)]
    dist.destroy_process_group()
    return {f"{name}/{i}": row[name] for i, row in enumerate(repeats) for name in row}


def compare_exchanges(rule: str) -> dict[str, list[float]]:
    lock = posix_ipc.Semaphore(None, posix_ipc.O_CREX, initial_value=1)
    two = ["cuda:0", "cuda:1"] if driver.gpu_count() > 1 else ["cpu", "cpu"]
    try:
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            np.ones(WEIGHTS, np.float32).tofile(f"{folder}/center")
            row = in_workers(exchanges, two, rule, folder, lock.name, rule=rule)
    finally:
        lock.unlink()
    return {name: [row[f"{name}/{i}"] for i in range(REPEATS)] for name in (rule, *RIVALS[rule])}


def seconds_to_first_step() -> float:
    """The time from starting the command until both workers have stepped."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(FIRST_STEP)
        command = [sys.executable, "-m", "platoon_like", "run", "train.py", "--devices=cpu,cpu"]
        start = time.monotonic()
        ran = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True)
    return max(map(float, re.findall(r"stepped at ([\d.]+)", ran.stdout))) - start


def milliseconds(seconds: list[float]) -> str:
    middle, least, most = (1e3 * pick(seconds) for pick in (statistics.median, min, max))
    return f"{middle:6.1f} ms ({least:.1f} to {most:.1f})"


def main() -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    for rule in RIVALS:
        times = compare_exchanges(rule)
        for name, seconds in times.items():
            ratio = statistics.median(seconds) / statistics.median(times[rule])
            print(f"{name:18} {ratio:5.2f} × {milliseconds(seconds)}", flush=True)
        print()
    starts = [seconds_to_first_step() for _ in range(REPEATS)]
    print(f"from the command to the first step: {milliseconds(starts)}")


if __name__ == "__main__":
    main()
