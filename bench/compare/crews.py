"""Starting the processes that a method needs, and having them run trials."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

import msgspec
from trials import (
    BIG_BATCH,
    EQUAL,
    OURS,
    PEERS,
    UNCHANGED,
    Order,
    Outcome,
    Record,
    Share,
    Task,
    Trial,
)

from platoon_like import Client
from platoon_like.hardware.affinity import Affinity, assign
from platoon_like.hardware.reader import read_machine
from platoon_like.run.directory import RunDir

PATIENCE_SECONDS = 900  # for a crew to start, and for a trial to end
REPORT_SECONDS = 1  # by when the ranks have told the controller how a trial ended
RUNNER = str(Path(__file__).with_name("runner.py"))
STANDALONE = ["--standalone", "--local-addr=127.0.0.1"]


class Post(msgspec.Struct, frozen=True):
    """What a runner is started with."""

    address: str
    task: Task
    data: str | None
    devices: list[str]
    affinities: list[Affinity]


class Crew(contextlib.ExitStack):
    """The runners for a trial and all those like it. They sleep between trials."""

    def __init__(self, trial: Trial, devices: list[str], data: str | None) -> None:
        super().__init__()
        self._devices = devices
        self._folder = folder = self.enter_context(tempfile.TemporaryDirectory())
        listener = self.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(address := f"{folder}/orders")
        listener.listen()
        listener.settimeout(PATIENCE_SECONDS)
        count = 1 if trial.method == BIG_BATCH else len(devices)
        affinities = assign(read_machine(gpus=devices[0] != "cpu"), devices[:count]).affinities
        post = msgspec.json.encode(Post(address, trial.task, data, devices, affinities)).decode()
        env = os.environ | {
            "OMP_NUM_THREADS": str(affinities[0].threads),
            "GLOO_SOCKET_IFNAME": "lo",
        }
        self._launch(trial, count, post, env)
        self._connections = [self.enter_context(listener.accept()[0]) for _ in range(count)]

    def run(self, trial: Trial, pause: float) -> Outcome:
        if trial.method in UNCHANGED:
            return self._run_unchanged(trial, pause)
        if trial.method not in OURS:
            return outcome_of(trial, self._ask(Order(trial, pause, "")))
        with tempfile.TemporaryDirectory() as folder:
            with _controller(run := RunDir(f"{folder}/run"), trial, self._devices):
                shares = self._ask(Order(trial, pause, str(run)))
            summary = run.read_summary()
        if summary.state != "finished" and "NaN" not in (summary.reason or ""):
            sys.exit(f"{trial} failed: {summary.reason}")
        switched_at, tau = summary.sync.switched_at or None, summary.sync.tau
        return msgspec.structs.replace(outcome_of(trial, shares), switched_at=switched_at, tau=tau)

    def _run_unchanged(self, trial: Trial, pause: float) -> Outcome:
        """Each trial makes a new DDP module, which starts the rule afresh."""
        outcome = outcome_of(trial, self._ask(Order(trial, pause, "")))
        time.sleep(REPORT_SECONDS)
        status = Client(f"{self._folder}/0").status()
        steps_before = status["workers"][0]["steps"] - trial.steps
        switched_at = (status["sync"]["switched_at"] or steps_before) - steps_before or None
        print(*status.get("verdict", ()), sep="\n", file=sys.stderr)
        return msgspec.structs.replace(outcome, switched_at=switched_at, tau=status["sync"]["tau"])

    def _launch(self, trial: Trial, count: int, post: str, env: dict[str, str]) -> None:
        if trial.method in PEERS + UNCHANGED:
            flags = [*STANDALONE, f"--nproc-per-node={count}", "--monitor-interval=1"]
            self._start([*torchrun_for(trial, f"{self._folder}/0"), *flags, RUNNER, post], env)
        else:
            for rank in range(count):
                self._start([sys.executable, RUNNER, post], env | {"RANK": str(rank)})

    def _start(self, command: list[str], env: dict[str, str]) -> None:
        process = self.enter_context(subprocess.Popen(command, env=env))
        self.push(lambda failed, *_: process.terminate() if failed else None)

    def _ask(self, order: Order) -> list[Share]:
        for connection in self._connections:
            connection.settimeout(PATIENCE_SECONDS)
            connection.sendall(msgspec.json.encode(order) + b"\n")
        lines = [connection.makefile("rb").readline() for connection in self._connections]
        if not all(lines):
            sys.exit(f"a process died in {order.trial}")
        return [msgspec.json.decode(line, type=Share) for line in lines]


class Crews(contextlib.ExitStack):
    """Runs the trials that are not on record yet, and starts each crew when it is first needed."""

    def __init__(self, folder: Path, devices: list[str], data: str | None) -> None:
        super().__init__()
        setup = zlib.crc32(repr((devices, data)).encode())
        self._record = Record(folder / f"outcomes-{setup:08x}.jsonl")
        self._devices, self._data = devices, data
        self._crews: dict[object, Crew] = {}

    def run(self, trial: Trial, pause: float = 0.0) -> Outcome:
        if trial not in self._record:
            self._record.add(outcome := self._try(trial, pause))
            print(outcome, file=sys.stderr)
        return self._record[trial]

    def _try(self, trial: Trial, pause: float) -> Outcome:
        own = trial.method, trial.settings
        kind = next((kind for kind in (PEERS, OURS) if trial.method in kind), own)
        if kind not in self._crews:
            self._crews[kind] = self.enter_context(Crew(trial, self._devices, self._data))
        return self._crews[kind].run(trial, pause)


def torchrun_for(trial: Trial, run_dir: str) -> list[str]:
    """PyTorch's own for its methods, and else ours."""
    if trial.method not in UNCHANGED:
        return [sys.executable, "-m", "torch.distributed.run"]
    rule = "equal" if trial.method == EQUAL else "auto"
    flags = [f"--run-dir={run_dir}", f"--rule={rule}"]
    flags += (f"--set={key}={value}" for key, value in trial.settings)
    return [trial.python or sys.executable, "-Pm", "platoon_like", "torchrun", *flags]


def flags_for(trial: Trial) -> list[str]:
    settings = {
        "run.cpus": "off",  # the runners of every method have pinned themselves already
        "run.seed": trial.seed,
        "sync.rule": trial.method,
        "sync.tau": trial.tau,
        "stop.examples": trial.budget,
        "validation.every": trial.task.score_every,
        **dict(trial.settings),
    }
    return [f"--set={key}={value}" for key, value in settings.items() if value is not None]


@contextlib.contextmanager
def _controller(run: RunDir, trial: Trial, devices: list[str]) -> Iterator[None]:
    command = [sys.executable, "-Pm", "platoon_like", "controller", f"--run-dir={run}"]
    command += [f"--devices={','.join(devices)}", *flags_for(trial)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as controller:
        try:
            yield
            controller.wait(PATIENCE_SECONDS)  # it waits for ever for workers that never came
        except BaseException:
            controller.terminate()
            raise


def outcome_of(trial: Trial, shares: list[Share]) -> Outcome:
    began, ended = min(share.began for share in shares), max(share.ended for share in shares)
    scores = sorted((score for share in shares for score in share.scores), key=lambda s: s.seconds)
    timed = [msgspec.structs.replace(score, seconds=score.seconds - began) for score in scores]
    marks = max(shares, key=lambda share: len(share.scores)).marks
    return Outcome(trial, ended - began, sum(share.examples for share in shares), timed, marks)
