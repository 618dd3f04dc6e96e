"""A host center in shards, beside the same center whole: python bench/shards.py"""

import contextlib
import functools
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from harness import Barrier, in_workers, side_by_side, split

from platoon_like import Client, Worker
from platoon_like.center.locks import Locks
from platoon_like.center.native import Op
from platoon_like.center.store import Center
from platoon_like.system import shared_memory
from platoon_like.worker.adapters.arrays import ArrayModel

WEIGHTS, SHARDS = 25_000_000, (1, 2, 5)


def model() -> dict[str, np.ndarray[tuple[int], np.dtype[np.float32]]]:
    return {f"t{i}": np.ones(n, np.float32) for i, n in enumerate(split(WEIGHTS, 128))}


def exchange_seconds() -> dict[str, float]:
    survey, rivals, locks = ArrayModel(model()).survey(), {}, Locks().initialise()
    with contextlib.ExitStack() as held:
        for shards in SHARDS:
            name, location = f"/shards-{os.getpid()}", ",".join(["host"] * shards)
            center = Center.create(location, survey.layout.size, name, locks)
            shared_memory.remove(name)
            held.callback(center.close)
            walk = center.make_pass("cpu", lambda: None)
            walk.bind(survey.layout.rows(survey.addresses))
            walk.run(Op.PUSH)
            rivals[str(shards)] = functools.partial(walk.run, Op.EXCHANGE, 0.5)
        return side_by_side(rivals, lambda: None, calls=5, rounds=31)


def controller_memory(worker: Worker, barrier: Barrier) -> dict[str, float]:
    """The controller's peak memory in MB, which it reaches while it writes a checkpoint."""
    worker.attach(model())
    with ThreadPoolExecutor() as threads:
        saving = threads.submit(Client(run := os.environ["PLATOON_LIKE_RUN"]).save)
        while not saving.done():
            worker.step()
    pid = json.loads(Path(run, "controller.json").read_text())["process"]["pid"]
    (peak,) = re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return {"peak": int(peak) / 1000}


if __name__ == "__main__":
    times = exchange_seconds()
    print("shards  exchange ms  ratio  controller MB")
    for shards in SHARDS:
        peak = in_workers(controller_memory, ["cpu"], center=["host"] * shards)["peak"]
        seconds = times[str(shards)]
        print(f"{shards:6} {seconds * 1e3:12.2f} {seconds / times['1']:6.2f} {peak:14.1f}")
