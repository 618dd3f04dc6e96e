"""workers/finetune.py with two CPU ranks, under torchrun and under `platoon-like torchrun`.

The learning rate is the argument, or else the best of RATES under torchrun on a seed of its own.
The two commands then take turns, seed by seed.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

SCRIPT = Path(__file__).resolve().parent.parent / "workers/finetune.py"
RATES, TUNING_SEED, SEEDS = (0.01, 0.02, 0.04), 1, (2, 3, 4)
LAUNCHERS = {
    "torchrun": ["-m", "torch.distributed.run"],
    "platoon-like torchrun": ["-m", "platoon_like", "torchrun"],
}


class Result(NamedTuple):
    whole_seconds: float
    training_seconds: float
    loss: float


def train(launcher: str, rate: float, seed: int) -> Result:
    command = [*LAUNCHERS[launcher], "--standalone", "--nproc-per-node=2", str(SCRIPT)]
    command += f"--use_cpu --output_dir out --learning_rate {rate} --seed {seed}".split()
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        done = subprocess.run(
            [sys.executable, *command], cwd=folder, capture_output=True, text=True
        )
        seconds = time.perf_counter() - began
        if done.returncode:
            sys.exit(f"{launcher} failed:\n{done.stderr}")
        history = json.loads(Path(folder, "out/trainer_state.json").read_text())["log_history"]
    last = {key: value for entry in history for key, value in entry.items()}
    result = Result(seconds, last["train_runtime"], last["eval_loss"])
    said = [line for line in done.stderr.splitlines() if "DDP" in line]
    print(f"{launcher}, rate {rate}, seed {seed}: {result}", *said[-1:], file=sys.stderr)
    return result


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = str(max(len(os.sched_getaffinity(0)) // 2, 1))
    given = [float(argument) for argument in sys.argv[1:]]
    rate = given[0] if given else min(RATES, key=lambda r: train("torchrun", r, TUNING_SEED).loss)
    turns = [{launcher: train(launcher, rate, seed) for launcher in LAUNCHERS} for seed in SEEDS]
    print(f"At a rate of {rate}\n\n| | Whole command, s | Training, s | Final loss |")
    print("|---|--:|--:|--:|")
    for launcher in LAUNCHERS:
        columns = zip(*(turn[launcher] for turn in turns), strict=True)
        whole, training, loss = map(statistics.median, columns)
        print(f"| {launcher} | {whole:.0f} | {training:.0f} | {loss:.3f} |")
