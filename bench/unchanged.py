"""What our code adds to a step of workers/gpt_ddp.py, and to its start: python bench/unchanged.py

All the jobs are alive at once, and take turns of a few steps. So a noisy host slows all alike.
Arguments, such as --batch-size 64, go to the script.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

SOURCE = (Path(__file__).parent.parent / "workers/gpt_ddp.py").read_text()
BLOCK, TURNS, UNTIMED_TURNS, STARTS = 10, 45, 15, 3
LAST_LINE = "    scheduler.step()\n"
TAKING_TURNS = f"""{LAST_LINE}
    if _ % {BLOCK} == {BLOCK - 1}:
        dist.barrier()
        if rank == 0:
            print(time.perf_counter() - began, flush=True)
            input()
        dist.barrier()
        began = time.perf_counter()
        model.require_backward_grad_sync = not os.environ["ALONE"]
"""
TORCHRUN, OURS = "-m torch.distributed.run", "-m platoon_like torchrun"
ALONE = "no communication"
WAYS = {
    "torchrun": TORCHRUN,
    ALONE: TORCHRUN,
    "staying with DDP": f"{OURS} --set sync.worth=1",
    "8 bits": f"{OURS} --set sync.bits=8 --set sync.late=false",
    "8 bits, late": f"{OURS} --set sync.bits=8 --set sync.late=true",
    "auto, after the switch": f"{OURS} --set sync.warmup=1 --tau 1 --set cluster.bits=8",
}


def command(way: str, steps: int) -> list[str]:
    flags = f"--standalone --local-addr 127.0.0.1 --nproc-per-node 2 train.py --steps {steps}"
    return [sys.executable, *WAYS[way].split(), *flags.split(), *sys.argv[1:]]


def loopback_bytes() -> int:
    counts = Path("/proc/self/net/dev").read_text().partition(" lo:")[2]
    return int(counts.split()[0])


def time_turns() -> tuple[dict[str, list[float]], dict[str, int]]:
    """Each way's seconds for a step in each turn, and its bytes in its last turn."""
    seconds: dict[str, list[float]] = {way: [] for way in WAYS}
    sent = {}
    with contextlib.ExitStack() as held:
        jobs = {}
        for way in WAYS:
            env = os.environ | {"ALONE": "1" * (way == ALONE)}
            pipes = {
                "stdin": subprocess.PIPE,
                "stdout": subprocess.PIPE,
                "stderr": subprocess.DEVNULL,
            }
            job = subprocess.Popen(command(way, BLOCK * (TURNS + 1)), env=env, bufsize=0, **pipes)  # type: ignore[call-overload]
            jobs[way] = held.enter_context(job)
            job.stdout.readline()
        for _ in range(TURNS):
            for way, job in jobs.items():
                before = loopback_bytes()
                job.stdin.write(b"\n")
                seconds[way].append(float(job.stdout.readline()) / BLOCK)
                sent[way] = loopback_bytes() - before
        for job in jobs.values():
            job.communicate(b"\n")
    return {way: own[UNTIMED_TURNS:] for way, own in seconds.items()}, sent


def time_a_start(way: str) -> float:
    began = time.perf_counter()
    subprocess.run(command(way, 1), capture_output=True, check=True)
    return time.perf_counter() - began


def quartiles(values: Iterable[float]) -> str:
    low, median, high = statistics.quantiles(values)
    return f"{median:.2f} ({low:.2f} to {high:.2f})"


def main() -> None:
    os.environ |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    Path("train.py").write_text(SOURCE.replace(LAST_LINE, TAKING_TURNS))
    seconds, sent = time_turns()
    print(f"| A step | ms | Over torchrun's | Over one with {ALONE} | Bytes |")
    for way, own in seconds.items():
        ratios = (quartiles(map(float.__truediv__, own, seconds[w])) for w in ("torchrun", ALONE))
        cells = (
            f"{1000 * statistics.fmean(own):.1f}",
            *ratios,
            f"{sent[way] / sent['torchrun']:.2f}",
        )
        print(f"| {way} | {' | '.join(cells)} |")
    added = (time_a_start("staying with DDP") - time_a_start("torchrun") for _ in range(STARTS))
    print(f"seconds added to a whole command: {quartiles(added)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        main()
