"""The exchange on the CPU, beside a bare loop in C (its floor): python bench/exchange.py"""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from harness import Barrier, in_workers, own_figures, side_by_side, split

from platoon_like import Worker

CASES = [
    ("easgd", 25_000_000, "float32", 1),
    ("easgd", 25_000_000, "float32", 2),
    ("easgd", 250_000_000, "float32", 1),
    ("easgd", 250_000_000, "float32", 2),
    ("easgd", 25_000_000, "bfloat16", 1),
    ("easgd", 25_000_000, "float16", 1),
    ("asgd", 25_000_000, "float32", 2),
]
STRIPE_MIB = (0.4, 1, 4, 16, 100)


def measure(
    worker: Worker, barrier: Barrier, floor: str, rule: str, n: int, dtype: str
) -> dict[str, float]:
    kind = ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype
    worker.attach({f"t{i}": np.ones(length, kind) for i, length in enumerate(split(n, 128))})
    arrays = [np.ones(n, np.float32) for _ in range(3 if rule == "asgd" else 2)]
    floor_loop = functools.partial(
        ctypes.CDLL(floor)[rule],
        *(ctypes.c_void_p(array.ctypes.data) for array in arrays),
        ctypes.c_long(n),
        ctypes.c_float(0.45),
    )
    times = side_by_side({"floor": floor_loop, "ours": worker.sync}, barrier, 1_000_000_000 // n)
    figures = own_figures(worker)
    waited = figures["wait_seconds"]
    return {**times, "waiting": waited / (waited + figures["sync_seconds"])}


def elastic(x: Any, c: Any, exchange: Any) -> None:
    d = exchange.alpha * (x - c)
    x -= d
    c += d


def own_rule(worker: Worker, barrier: Barrier, n: int) -> dict[str, float]:
    """Time the built-in rule in worker 0 and the same rule as a function in worker 1, in turn."""
    model = {f"t{i}": np.ones(length, np.float32) for i, length in enumerate(split(n, 128))}
    worker.attach(model, rule=elastic if worker.rank else None)
    for array in model.values():
        array += 1 + worker.rank
    rivals = {"native": worker.sync, "function": worker.sync}
    rivals["native" if worker.rank else "function"] = lambda: None
    times = side_by_side(rivals, barrier, calls=10)
    return {name: worker.size * seconds for name, seconds in times.items()}  # in_workers averages


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        floor, source = f"{folder}/floor.so", Path(__file__).with_name("floor.c")
        build = ["cc", "-O3", "-march=native", "-shared", "-fPIC", str(source), "-o", floor]
        subprocess.run(build, check=True)
        print("rule   weights  dtype     workers  floor ms  ours ms  ratio  ns/weight  waiting")
        for rule, n, dtype, workers in CASES:
            row = in_workers(measure, ["cpu"] * workers, floor, rule, n, dtype, rule=rule)
            print(
                f"{rule:6} {n // 10**6:6}M  {dtype:9} {workers:7} {row['floor'] * 1e3:9.2f}"
                f" {row['ours'] * 1e3:8.2f} {row['ours'] / row['floor']:6.2f}"
                f" {row['ours'] / n * 1e9:10.3f} {row['waiting']:8.1%}",
                flush=True,
            )
        row = in_workers(own_rule, ["cpu"] * 2, 25_000_000)
        print(
            f"\neasgd as a function, 25M: {row['function'] * 1e3:.2f} ms,"
            f" {row['function'] / row['native']:.2f} times the built-in rule's"
        )
        print("\nstripe MiB  ratio  waiting, with two workers")
        for mib in STRIPE_MIB:
            case = floor, "easgd", 25_000_000, "float32"
            row = in_workers(measure, ["cpu"] * 2, *case, stripe_mib=mib)
            print(f"{mib:10} {row['ours'] / row['floor']:6.2f} {row['waiting']:8.1%}")


if __name__ == "__main__":
    main()
