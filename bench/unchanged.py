"""workers/gpt_ddp.py under torchrun and under `platoon-like torchrun`, in turns.

python bench/unchanged.py PART, where a part is examples, steps or start. The rates are DDP's best
in bench/compare, which trains the same model.
"""

import json
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

SOURCE = (Path(__file__).parent.parent / "workers/gpt_ddp.py").read_text()
LAST_LINE = "    scheduler.step()\n"
LOOKING = SOURCE.replace(LAST_LINE, f"{LAST_LINE}    model.state_dict()\n")
RATES, STEPS, SHORTER, LONGER = {2: 0.002, 4: 0.004}, 700, 0.7, 1.4
TUNING_SEED, SEEDS, TURNS = 0, (4, 5, 6), 5
TORCHRUN, OURS = "-m torch.distributed.run", "-m platoon_like torchrun --run-dir run"
BY_NOISE = f"{OURS} --set sync.worth=0"


class Result(NamedTuple):
    loss: float
    step_seconds: float
    whole_seconds: float
    switched_at: int | None
    last_line: str


def train(
    command: str, ranks: int = 2, seed: int = SEEDS[0], steps: int = STEPS, source: str = SOURCE
) -> Result:
    flags = f"--standalone --local-addr 127.0.0.1 --nproc-per-node {ranks}"
    line = f"{command} {flags} train.py --lr {RATES[ranks]} --seed {seed} --steps {steps}"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(source)
        began = time.perf_counter()
        done = subprocess.run(
            [sys.executable, *line.split()], cwd=folder, capture_output=True, text=True
        )
        whole, summary = time.perf_counter() - began, Path(folder, "run/summary.json")
        if not (found := re.search(r"loss (\S+) .* after (\S+) s", done.stdout)):
            sys.exit(f"{line} failed:\n{done.stderr}")
        switch = (
            json.loads(summary.read_text())["sync"]["switched_at"] if summary.exists() else None
        )
    last_line = "".join(done.stderr.splitlines()[-1:])
    result = Result(float(found[1]), float(found[2]) / steps, whole, switch, last_line)
    print(f"{line}: {result}", file=sys.stderr)
    return result


def spread(values: Iterable[float], form: str = ".2f") -> str:
    least, *_, most = each = sorted(values)
    return f"{statistics.median(each):{form}} ({least:{form}} to {most:{form}})"


def examples() -> None:
    """As in bench/compare, DDP's slope on another seed turns a difference in loss into examples."""
    print("| Ranks | Script | torchrun's loss | Ours | Examples, over torchrun's | Switch |")
    for ranks in RATES:
        short, long = (
            train(TORCHRUN, ranks, TUNING_SEED, round(share * STEPS)) for share in (SHORTER, LONGER)
        )
        slope = (short.loss - long.loss) / math.log(LONGER / SHORTER)
        theirs = statistics.fmean(train(TORCHRUN, ranks, seed).loss for seed in SEEDS)
        for name, source in [("as it is", SOURCE), ("looking", LOOKING)][: 2 if ranks == 2 else 1]:
            results = [train(BY_NOISE, ranks, seed, source=source) for seed in SEEDS]
            ours = statistics.fmean(result.loss for result in results)
            switch = spread((result.switched_at or STEPS for result in results), ".0f")
            stretch = math.exp((ours - theirs) / slope)
            print(f"| {ranks} | {name} | {theirs:.3f} | {ours:.3f} | {stretch:.2f} | {switch} |")


def steps() -> None:
    """Each is timed from its 100th step. Ranks with equal batches agree, and so keep measuring."""

    def timed(command: str, source: str = SOURCE, then: str = "pass") -> float:
        at_100 = f"    if _ == 99: dist.barrier(); began = time.perf_counter(); {then}\n"
        source = source.replace(LAST_LINE, LAST_LINE + at_100)
        source = source.replace("model.eval()", "dist.barrier(); model.eval()")
        return train(command, steps=300, source=source).step_seconds

    agreeing = SOURCE.replace("args.seed * ranks + rank", "args.seed")
    ways: dict[str, Callable[[], float]] = {
        "allreduce": lambda: timed(f"{OURS} --rule allreduce"),
        "torchrun": lambda: timed(TORCHRUN),
        "measuring": lambda: timed(OURS, agreeing),
        "switched": lambda: timed(f"{OURS} --set sync.warmup=1"),
        "no communication": lambda: timed(
            TORCHRUN, then="model.require_backward_grad_sync = False"
        ),
    }
    turns = [{name: way() for name, way in ways.items()} for _ in range(TURNS)]
    for ours, theirs in [
        ("allreduce", "torchrun"),
        ("measuring", "torchrun"),
        ("switched", "torchrun"),
        ("switched", "no communication"),
    ]:
        print(f"{ours} over {theirs}: {spread(turn[ours] / turn[theirs] for turn in turns)}")


def start() -> None:
    added = (
        train(OURS, steps=1).whole_seconds - train(TORCHRUN, steps=1).whole_seconds
        for _ in range(TURNS)
    )
    print(f"seconds added to a whole command: {spread(added)}")


if __name__ == "__main__":
    os.environ |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    parts = {part.__name__: part for part in (examples, steps, start)}
    parts.get("".join(sys.argv[1:]), lambda: sys.exit(__doc__))()
