"""The held-out loss on digits that are split by class: python bench/unlike.py

With `sync.worth` at 0, only what `auto` sees of the gradients keeps it in lockstep. The fixed
warm-up shows what a switch would cost. Each figure is a mean of three seeds, with its range.
"""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from platoon_like.run.directory import RunDir
from platoon_like.run.summary import Summary

SEEDS = 11, 12, 13
WAYS = {
    "allreduce": ["--rule=allreduce"],
    "auto": ["--rule=auto", "--set=sync.worth=0"],
    "auto, switching after 5%": ["--rule=auto", "--set=sync.warmup=0.05"],
}


def train(workers: int, seed: int, flags: list[str]) -> Summary:
    script = Path(__file__).with_name("unlike_worker.py")
    with tempfile.TemporaryDirectory() as folder:
        command = ["-Pm", "platoon_like", "run", str(script), f"--run-dir={folder}/run", *flags]
        command += [f"-n{workers}", f"--set=run.seed={seed}"]
        subprocess.run([sys.executable, *command], check=True, stderr=subprocess.DEVNULL)
        return RunDir(f"{folder}/run").read_summary()


def main() -> None:
    for workers in map(int, sys.argv[1:] or (2, 4)):
        for name, flags in WAYS.items():
            runs = [train(workers, seed, flags) for seed in SEEDS]
            losses = [run.last.metrics["loss"] or 0.0 for run in runs if run.last]
            switched = sum(bool(run.sync.switched_at) for run in runs)
            print(
                f"{workers} workers, {name}: {statistics.fmean(losses):.4f} ({min(losses):.4f} to "
                f"{max(losses):.4f}); {switched} switched, "
                f"{sum(bool(run.unlike_data) for run in runs)} warned of the data",
                flush=True,
            )


if __name__ == "__main__":
    main()
