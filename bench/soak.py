"""Kills of workers and of whole runs, and memory over a long one: python bench/soak.py [FLAGS]

Each trial runs under `easgd`, and under `auto` with kills before and after a fixed warm-up ends.
Two more kill around a switch that the run chooses for itself, and around its return to lockstep.
The flags go to `platoon-like run`. The soak ends within 25 minutes, and fails if a run hangs,
fails or leaves anything behind.
"""

import contextlib
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.datasets import load_digits

from platoon_like import Client
from platoon_like.ipc.block import Block, Phase
from platoon_like.run.directory import RunDir
from platoon_like.system.process import Process

WORKER_KILLS, RUN_KILLS, STEPS = 200, 50, 1_000_000
# The fewest kills on each side of a switch that the run chooses. Every fourth kills the whole run.
KILLS_A_SIDE = 8
KILLS_WARMUP = 50_000  # the warm-up's examples, chosen so that about half the kills fall in it
CHOOSING: dict[str, Any] = {  # the settings of a run that chooses its own switch
    "script": "soak_torch_worker.py",
    "sync__rule": "auto",
    "run__workers": 3,
    "run__max_restarts": 1000,
    "checkpoint__every_seconds": 0.2,
}
DELAY_SECONDS = 0.05  # added to each step apart, which is several times a step in lockstep
HANG_SECONDS = 30
DEADLINE = time.monotonic() + 25 * 60


class Run:
    def __init__(self, folder: Path, script: str = "soak_worker.py", **settings: Any) -> None:
        user = {"data": str(folder.parent / "digits.npz"), "ballast": 2_000_000, "pause": 0.002}
        settings = {f"user__{key}": value for key, value in user.items()} | settings
        flags = [f"--set={k.replace('__', '.')}={json.dumps(v)}" for k, v in settings.items()]
        path = Path(__file__).with_name(script)
        command = ["-Pm", "platoon_like", "run", str(path), f"--run-dir={folder}", "--resume"]
        self.dir, self.client = RunDir(folder), Client(folder)
        self.launcher = subprocess.Popen(
            [sys.executable, *command, *flags, *sys.argv[1:]], stderr=subprocess.DEVNULL
        )
        self.processes = {Process.of(self.launcher.pid)}
        self.address = until(lambda: (found := self.dir.address()) and found.live() and found)
        self.processes.add(self.address.process)

    def workers(self) -> list[dict[str, Any]]:
        workers: list[dict[str, Any]] = self.client.status()["workers"]
        self.processes.update(Process.of(worker["pid"]) for worker in workers)
        return workers

    def kill(self) -> None:
        self.workers()
        for process in self.processes:
            process.kill()
        until(lambda: not any(map(Process.alive, self.processes)))

    def finish(self) -> dict[str, Any]:
        status = self.launcher.wait(max(DEADLINE - time.monotonic(), 0))
        left = [
            *Path("/dev/shm").glob(f"*{self.address.token}*"),
            *filter(Process.alive, self.processes),
        ]
        if status or left:
            sys.exit(f"exit status {status} ({self.client.status()['reason']}); left: {left}")
        return self.client.status()


@contextlib.contextmanager
def running(folder: Path, **settings: Any) -> Iterator[Run]:
    run = Run(folder, **settings)
    try:
        yield run
    finally:
        run.launcher.kill()
        run.launcher.wait()


def until(condition: Callable[[], Any], pause: float = 0.005) -> Any:
    deadline = min(time.monotonic() + HANG_SECONDS, DEADLINE)
    while not (value := condition()):
        if time.monotonic() > deadline:
            sys.exit("the run hangs")
        time.sleep(pause)
    return value


def kill_a_worker(run: Run, block: Block, inside: bool) -> bool:
    """Kill a worker, inside a pass if `inside`. Returns whether it died holding a lock."""
    examples = block.examples
    until(lambda: block.examples > examples + 400)

    def holders() -> list[int]:
        return [lock.holder for lock in block.locks.stripes[:8] if lock.holder]

    def victims() -> list[int]:
        pids = holders() if inside else [worker["pid"] for worker in run.workers()]
        return [pid for pid in pids if pid != run.address.process.pid and Process.of(pid).alive()]

    victim = Process.of(random.choice(until(victims, pause=0)))
    run.processes.add(victim)
    victim.kill()
    held = victim.pid in holders()
    until(lambda: not victim.alive())
    return held


def rule_settings(rule: str, warmup: int) -> dict[str, Any]:
    return {"sync__rule": rule, "sync__warmup": warmup if rule == "auto" else 0}


def sides(rule: str, warming_up: list[bool]) -> str:
    if rule != "auto":
        return ""
    if all(warming_up) or not any(warming_up):
        sys.exit("all the kills came on one side of the switch")
    return f" and {sum(warming_up)} in the warm-up"


def kill_workers(folder: Path, rule: str) -> None:
    settings = {"run__workers": 4, "run__max_restarts": 1000, "checkpoint__every_seconds": 5}
    settings |= rule_settings(rule, KILLS_WARMUP)
    with running(folder / "killed", **settings) as run:
        block, with_lock, warming_up = Block.attach(run.address.block), 0, []
        for number in range(WORKER_KILLS):
            with_lock += kill_a_worker(run, block, bool(number % 2))
            warming_up.append(block.phase == Phase.LOCKSTEP)
        run.client.stop()
        killed = run.finish()
    budget = {"stop__examples": killed["examples"], "user__pause": 0, "user__ballast": 1}
    with running(folder / "calm", **settings, **budget) as run:
        calm = run.finish()
    losses = (folder / "killed" / "events.jsonl").read_text().count('"event":"loss"')
    hurt, unhurt = (1 - summary["last"]["metrics"]["loss"] for summary in (killed, calm))
    print(
        f"{rule}: {losses} workers killed, {with_lock} holding a lock{sides(rule, warming_up)}; "
        "no hang, nothing left. "
        f"Accuracy after {killed['examples']:,} examples: {hurt:.2%}, and {unhurt:.2%} undisturbed"
    )


def kill_a_run(folder: Path, settings: dict[str, Any], at_least: int) -> tuple[int, bool, str]:
    """Kill a whole run. Returns the examples it had saved, whether it was saving, and its token."""
    with running(folder, run__workers=2, checkpoint__every_seconds=0.05, **settings) as run:
        if (resumed := run.client.status()["examples"]) < at_least:
            sys.exit(f"resumed at {resumed} examples, and {at_least} were saved")
        until(lambda: run.client.status()["examples"] > resumed)
        saved = run.client.save()["examples"]
        time.sleep(random.uniform(0, 0.3))
        run.kill()
    return saved, (folder / "checkpoints" / "partial").exists(), run.address.token


def kill_runs(folder: Path, rule: str) -> None:
    saved, saving, tokens, warming_up = 0, 0, [], []
    warmup = 10**9
    for number in range(RUN_KILLS):
        if number == RUN_KILLS // 2:  # how far a run gets between kills depends on the machine
            warmup = saved + 100
        saved, was_saving, token = kill_a_run(folder / "whole", rule_settings(rule, warmup), saved)
        warming_up.append('"warmed-up"' not in (folder / "whole" / "events.jsonl").read_text())
        saving += was_saving
        tokens.append(token)
    with running(folder / "whole", stop__examples=saved + 10_000) as run:
        accuracy = 1 - run.finish()["last"]["metrics"]["loss"]
    left = [path for token in tokens for path in Path("/dev/shm").glob(f"*{token}*")]
    print(
        f"{rule}: {RUN_KILLS} whole runs killed, {saving} during a save{sides(rule, warming_up)}; "
        "each resumed. "
        f"Segments left: {len(left)}. Final accuracy: {accuracy:.2%}"
    )


def kill_workers_then_all(run: Run, block: Block) -> list[bool]:
    """Kill three workers and then the whole run. Returns whether each kill came in lockstep."""
    in_lockstep = []
    for number in range(3):
        kill_a_worker(run, block, bool(number % 2))
        in_lockstep.append(block.phase == Phase.LOCKSTEP)
    run.kill()
    return [*in_lockstep, block.phase == Phase.LOCKSTEP]


def kill_around_a_chosen_switch(folder: Path) -> None:
    warming_up: list[bool] = []
    while warming_up.count(False) < KILLS_A_SIDE:
        with running(folder / "chosen", **CHOOSING) as run:
            warming_up += kill_workers_then_all(run, block := Block.attach(run.address.block))
    with running(folder / "chosen", **CHOOSING, stop__examples=block.examples + 2000) as run:
        summary = run.finish()
    before, loss = sum(warming_up), summary["last"]["metrics"]["loss"]
    if before < KILLS_A_SIDE or not summary["sync"]["switched_at"] or loss > 0.05:
        sys.exit(f"{before} kills came before the switch, and the run ended as {summary}")
    print(
        f"auto: {len(warming_up)} kills, {before} before the switch that the run chose at step "
        f"{summary['sync']['switched_at']:,}; no hang. The loss fell from 64 to {loss:.4f}"
    )


def kill_around_a_return(folder: Path) -> None:
    """Resume the run that has chosen its switch, with steps that are now slow apart."""
    settings = CHOOSING | {"user__delay": DELAY_SECONDS, "stop__examples": 10**9}
    gathering, in_lockstep = 0, list[bool]()
    with running(folder / "chosen", **settings) as run:
        block = Block.attach(run.address.block)
        in_lockstep += kill_workers_then_all(run, block)
    while in_lockstep.count(True) < KILLS_A_SIDE:
        with running(folder / "chosen", **settings) as run:
            block = Block.attach(run.address.block)
            until(lambda: block.recalled or block.phase == Phase.LOCKSTEP)  # noqa: B023
            if block.recalled:  # the first kill is of the whole run, and the next of the donor
                gathering += 1
                if gathering == 1:
                    run.kill()
                    continue
                Process.of(run.workers()[0]["pid"]).kill()
            in_lockstep += kill_workers_then_all(run, block)
    settings["stop__examples"] = block.examples + 2000
    with running(folder / "chosen", **settings) as run:
        summary = run.finish()
    step, loss = summary["sync"].get("returned_at"), summary["last"]["metrics"]["loss"]
    if all(in_lockstep) or not step or loss > 0.05:
        sys.exit(f"kills in lockstep: {in_lockstep}; the run ended as {summary}")
    print(
        f"auto: {in_lockstep.count(False)} kills before the return at step {step:,}, {gathering} "
        f"during it and {sum(in_lockstep)} after it; no hang. The loss is {loss:.4f}"
    )


def watch_memory(folder: Path, rule: str) -> None:
    settings = {"run__workers": 1, "user__pause": 0, "user__ballast": 1}
    settings |= rule_settings(rule, 4 * STEPS)  # for half of the steps
    with running(folder / "long", checkpoint__every_seconds=1, **settings) as run:
        readings = []
        for steps in (STEPS // 10, STEPS):
            while not (workers := run.workers()) or workers[0]["steps"] < steps:
                examples = run.client.status()["examples"]
                until(lambda: run.client.status()["examples"] > examples, 0.2)  # noqa: B023
                time.sleep(0.2)
            pids = run.launcher.pid, run.address.process.pid, workers[0]["pid"]
            readings.append([resident_megabytes(pid) for pid in pids])
        run.client.stop()
        run.finish()
    for name, before, after in zip(("launcher", "controller", "worker"), *readings, strict=True):
        print(
            f"{rule}, {name}: {before:.1f} MB at {STEPS // 10:,} steps, {after:.1f} MB at {STEPS:,}"
        )


def resident_megabytes(pid: int) -> float:
    return int(re.findall(r"VmRSS:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1e3


def main() -> None:
    images, labels = load_digits(return_X_y=True)
    with tempfile.TemporaryDirectory() as name:
        kill_around_a_chosen_switch(Path(name))
        kill_around_a_return(Path(name))
    for rule in ("auto", "easgd"):
        with tempfile.TemporaryDirectory() as name:
            np.savez(Path(name, "digits.npz"), images / 8 - 1, labels)
            for trial in (kill_workers, kill_runs, watch_memory):
                trial(Path(name), rule)
                sys.stdout.flush()


if __name__ == "__main__":
    main()
