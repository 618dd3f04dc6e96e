"""What is tried and what comes of it. A trial trains one model on a fixed budget."""

import math
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

ALONE = ONE_SEAT, ALL_CORES, BIG_BATCH = "one process", "all cores", "all cores, big batch"
PEERS = DDP, BIG_DDP, PERIODIC = "DDP", "DDP, 4 × batch", "periodic averaging"
OURS = ("auto", "allreduce", "easgd", "asgd", "local-sgd", "diloco")
TAU = 10


class Task(Struct, frozen=True):
    """One of the scripts in workers/, and the score that it races to."""

    script: str
    user: tuple[tuple[str, Any], ...]  # as the config's [user] table
    batch_size: int  # of each worker
    epochs: int
    eta: float  # where the search starts
    metric: str
    target: float
    sign: int  # 1 if the metric should fall, -1 if it should rise
    rounds: int  # of τ steps in every worker, between two snapshots
    steps: int | None = None  # of each worker, if these and not the epochs are the budget


TASKS = {
    "Fashion-MNIST": Task(
        "fashion.py", (("network", "plain"),), 64, 3, 0.03, "accuracy", 0.88, -1, 6
    ),
    "translation": Task(
        "translate.py",
        (("width", 48), ("vocabulary", 1000), ("longest", 16), ("dropout", 0.1)),
        *(32, 3, 0.008, "perplexity", 25.0, 1, 1),
    ),
}
GPT = Task("gpt.py", (), 8, 9, 0.004, "loss", 0.0, 1, 3, steps=700)


class Trial(Struct, frozen=True):
    task: Task
    method: str
    workers: int
    eta: float
    seed: int
    slow: bool = False  # the last worker runs at half speed
    deterministic: bool = False
    tau: int = TAU
    alpha: float | None = None
    stretch: float = 1.0  # of the task's steps
    warmup: str | None = None  # "auto" to have the run choose it, by the noise alone
    machines: int = 1
    every: int | None = None  # cluster.every, unless it is the default
    mbit: float | None = None  # a second, each way, if the link between machines is slowed

    @property
    def batch_size(self) -> int:
        return self.task.batch_size * {BIG_BATCH: self.workers, BIG_DDP: 4}.get(self.method, 1)

    @property
    def budget(self) -> int | None:
        """In examples."""
        task = self.task
        return task.steps and round(task.steps * self.stretch) * self.workers * task.batch_size

    @property
    def period(self) -> int:
        """The examples between two snapshots."""
        return self.task.rounds * TAU * self.workers * self.task.batch_size


class Order(Struct, frozen=True):
    """What a runner is told."""

    trial: Trial
    pause: float  # the seconds that a slow worker adds to a step, for each example
    run_dir: str


class Score(Struct, frozen=True):
    seconds: float
    examples: int
    metrics: dict[str, float | None]


class Share(Struct, frozen=True):
    """What a runner answers. Its times are the machine's monotonic clock."""

    began: float
    ended: float
    examples: int
    scores: list[Score]


class Outcome(Struct, frozen=True):
    trial: Trial
    seconds: float
    examples: int
    scores: list[Score]  # in order, and timed from the first step
    exchanging: float | None = None  # the share of our workers' time, waiting included
    link_bytes: int = 0  # between machines, both ways together
    switched_at: int | None = None

    @property
    def speed(self) -> float:
        return self.examples / self.seconds

    @property
    def hit(self) -> Score | None:
        """The first snapshot that is as good as the target."""
        goal = self.trial.task.sign * self.trial.task.target
        return next((score for score in self.scores if self._badness(score) <= goal), None)

    @property
    def seconds_to_target(self) -> float:
        return self.hit.seconds if self.hit else math.inf

    @property
    def examples_to_target(self) -> float:
        return self.hit.examples if self.hit else math.inf

    @property
    def final_badness(self) -> float:
        return self._badness(self.scores[-1]) if self.scores else math.inf

    def __str__(self) -> str:
        trial = self.trial
        return (
            f"{trial.method}{' with a slow worker' * trial.slow}, τ = {trial.tau}, "
            f"η = {trial.eta:g}, seed {trial.seed}: {self.examples:,} examples in "
            f"{self.seconds:.1f} s, to {self.final_badness * trial.task.sign:.4f}"
            + (f", and at the target in {self.hit.seconds:.2f} s" if self.hit else "")
        )

    def _badness(self, score: Score) -> float:
        value = score.metrics[self.trial.task.metric]
        return math.inf if value is None or math.isnan(value) else self.trial.task.sign * value


class Record(dict[Trial, Outcome]):
    """The outcomes so far, a line of a file each, so that a benchmark cut short can continue."""

    def __init__(self, path: Path) -> None:
        self._path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        outcomes = msgspec.json.Decoder(Outcome).decode_lines(path.read_bytes())
        super().__init__((outcome.trial, outcome) for outcome in outcomes)

    def add(self, outcome: Outcome) -> None:
        self[outcome.trial] = outcome
        with self._path.open("ab") as file:
            file.write(msgspec.json.encode(outcome) + b"\n")
