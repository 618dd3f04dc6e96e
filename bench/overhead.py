"""What a run costs besides large exchanges: python bench/overhead.py"""

import itertools
import json
import os
import re
import time
from pathlib import Path
from typing import Any

import numpy as np
from harness import Barrier, in_workers, side_by_side, split

from platoon_like import Worker

LARGE = 25_000_000


def small_model(worker: Worker, barrier: Barrier, framework: str) -> dict[str, float]:
    model: Any
    if framework == "numpy":
        model = {f"t{i}": np.ones(n, np.float32) for i, n in enumerate(split(10_000, 10))}
    else:
        import torch

        model = torch.nn.Sequential(*(torch.nn.Linear(44, 45) for _ in range(5)))
    worker.attach(model)
    x, c = np.ones(10_000, np.float32), np.ones(10_000, np.float32)

    def empty(examples: int | None = None, **metrics: Any) -> None:
        pass

    rivals = {
        "call": lambda: empty(loss=0.5),
        "step": lambda: worker.step(loss=0.5),
        "numpy": lambda: np.add(c, x, out=c),
        "exchange": worker.sync,
    }
    return side_by_side(rivals, barrier, calls=20_000)


def scan() -> dict[str, float]:
    """Time the search for tensors that have moved, in a module with 1,000 of them."""
    import torch

    from platoon_like.worker.adapters.torch.module import ModuleModel

    layers = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(500)))
    model = ModuleModel(layers, [torch.optim.SGD(layers.parameters())], (), [])
    model.survey()
    return side_by_side({"part": lambda: model.moved(1), "whole": model.moved}, int, calls=1200)


def kilobytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def huge_dataset(worker: Worker, barrier: Barrier, size: int) -> dict[str, float]:
    worker.attach({"w": np.ones(1)})
    start, before = time.perf_counter(), kilobytes("VmRSS")
    next(batches := iter(worker.batches(size, 256)))
    first = time.perf_counter()
    for _ in itertools.islice(batches, 2000):
        worker.step()
    later, grown = (time.perf_counter() - first) / 2000, kilobytes("VmHWM") - before
    return {"first": first - start, "later": later, "megabytes": grown / 1000}


def memory(worker: Worker, barrier: Barrier) -> dict[str, float]:
    """Growth of the peak resident size beyond the model and the shared center, in models."""
    model = {f"t{i}": np.ones(n, np.float32) for i, n in enumerate(split(LARGE, 128))}

    def growth() -> float:
        return (kilobytes("VmHWM") - kilobytes("RssShmem") - before) * 1024 / (4 * LARGE)

    before = kilobytes("VmRSS")
    worker.attach(model, validate=lambda _: {"loss": 0.0})
    for _ in range(100):
        worker.step()
    training = growth()
    worker.finish()  # validates, and writes best.safetensors
    return {"training": training, "validating": growth()}


def controller_load(worker: Worker, barrier: Barrier) -> dict[str, float]:
    worker.attach({"w": np.ones(100_000, np.float32)})
    run = os.environ["PLATOON_LIKE_RUN"]
    pid = json.loads(Path(run, "controller.json").read_text())["process"]["pid"]

    def cpu_seconds() -> float:
        user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")

    barrier()
    start, before = time.monotonic(), cpu_seconds()
    while time.monotonic() - start < 15:
        worker.step(loss=0.5)
    return {"share": (cpu_seconds() - before) / (time.monotonic() - start)}


def main() -> None:
    for framework in ("numpy", "torch"):
        us = {
            name: seconds * 1e6
            for name, seconds in in_workers(small_model, ["cpu"], framework, tau=10**12).items()
        }
        print(f"{framework}: step() {us['step']:.2f} µs; an empty function {us['call']:.2f} µs")
        print(
            f"{framework}: exchange of 10,000 weights in 10 tensors {us['exchange']:.1f} µs; "
            f"one NumPy addition of that size {us['numpy']:.1f} µs"
        )
    times = scan()
    print(
        f"the scan of 1,000 tensors: {times['part'] * 1e6:.0f} µs at each exchange with tau = 1, "
        f"and {times['whole'] * 1e6:.0f} µs for all of them"
    )
    for size in (2**24, 10**9):  # the largest that is shuffled in memory, and one that is not
        row = in_workers(huge_dataset, ["cpu"], size)
        print(
            f"{size:,} examples: {row['first'] * 1e3:.0f} ms to the first batch of 256, "
            f"{row['later'] * 1e6:.0f} µs for each later one, {row['megabytes']:.0f} MB"
        )
    extra = in_workers(memory, ["cpu"])
    print(
        f"extra memory, in models of 100 MB: {extra['training']:.2f} training, "
        f"{extra['validating']:.2f} validating"
    )
    share = in_workers(controller_load, ["cpu", "cpu"])["share"]
    print(f"controller, while two workers step without a pause: {share:.2%} of a core")


if __name__ == "__main__":
    main()
