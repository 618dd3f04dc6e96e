"""What is tried and what comes of it. A trial trains one model on a fixed budget."""

import math
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

BIG_BATCH = "one process"  # with all the workers' batches at once, which is DDP's arithmetic
PEERS = DDP, BF16_DDP, POWER_SGD, POST_LOCAL, APART = (
    "DDP",
    "DDP, bfloat16 hook",
    "DDP, PowerSGD hook",
    "post-local SGD",
    "no communication",
)
# These two have DDP's loop.
UNCHANGED = EQUAL, ELASTIC = "platoon-like torchrun", "platoon-like torchrun --rule auto"
OURS = ("auto", "allreduce", "easgd", "asgd", "local-sgd", "diloco")
TUNING_SEED, SEEDS = 0, (4, 5, 6)  # nothing is chosen on those that are reported


class Task(Struct, frozen=True):
    """One of the scripts in workers/, and its budget."""

    script: str
    batch_size: int  # of each worker
    steps: int | None  # of each worker; without them, the epochs are the budget
    eta: float  # where the search starts
    user: tuple[tuple[str, Any], ...] = ()  # as the config's [user] table
    epochs: int = 100
    score_every: int | None = None  # examples; the final weights are always scored


GPT = Task("gpt.py", 8, 700, 0.004)
FASHION = Task("fashion.py", 64, 350, 0.12, (("network", "plain"),))


class Link(Struct, frozen=True):
    """Each machine's, each way."""

    mbit: float | None = None  # a second
    delay_ms: float = 0


class Trial(Struct, frozen=True):
    task: Task
    method: str
    workers: int
    eta: float
    seed: int = TUNING_SEED
    stretch: float = 1.0  # of the task's steps
    slow: bool = False  # the last worker runs at half speed
    sleeps: float = 0.0  # times as long as a forward pass has computed, to stand in for computing
    tau: int | None = None
    settings: tuple[tuple[str, Any], ...] = ()  # config keys, for our methods
    local_from: int = 0  # the step after which post-local SGD or PowerSGD is no longer DDP,
    with_rate_factor: bool = False  # and whether its rate then gets auto's rate factor
    rank: int = 1  # PowerSGD's
    machines: int = 1
    link: Link = Link()
    python: str | None = None  # that has another installation of platoon_like, to race against

    @property
    def name(self) -> str:
        tuned = {POST_LOCAL: f", τ = {self.tau}", POWER_SGD: f", rank {self.rank}"}
        name = (
            self.method
            + tuned.get(self.method, "")
            + (f", in {self.python}" if self.python else "")
        )
        name += "".join(f", {key}={value}" for key, value in self.settings)
        return name + ", with our rate factor" * self.with_rate_factor

    @property
    def batch_size(self) -> int:
        return self.task.batch_size * (self.workers if self.method == BIG_BATCH else 1)

    @property
    def steps(self) -> int:
        return round((self.task.steps or 0) * self.stretch)

    @property
    def budget(self) -> int | None:
        """In examples."""
        return self.steps * self.workers * self.task.batch_size or None


class Order(Struct, frozen=True):
    """What a runner is told."""

    trial: Trial
    pause: float  # the seconds that a slow worker adds to a step
    run_dir: str


class Score(Struct, frozen=True):
    seconds: float
    examples: int
    metrics: dict[str, float | None]


class Mark(Struct, frozen=True, array_like=True):
    """How far a worker on one of several machines had come."""

    steps: int
    seconds: float
    link_bytes: int


class Share(Struct, frozen=True):
    """What a runner answers. Its times are the machine's monotonic clock."""

    began: float
    ended: float
    examples: int
    scores: list[Score]
    marks: list[Mark]


class Outcome(Struct, frozen=True):
    trial: Trial
    seconds: float
    examples: int
    scores: list[Score]  # in order, and timed from the first step
    marks: list[Mark] = []  # the lead's. The last has the bytes of the final join too.
    switched_at: int | None = None
    tau: int | None = None  # at the end

    @property
    def loss(self) -> float:
        """The final one, on held-out data. It is infinite after a divergence."""
        value = self.scores[-1].metrics["loss"] if self.scores else None
        return math.inf if value is None or math.isnan(value) else value

    @property
    def lockstep_steps(self) -> int:
        return self.switched_at or self.trial.steps

    def __str__(self) -> str:
        trial = self.trial
        return (
            f"{trial.name} with {trial.workers} workers{', one slow' * trial.slow}, "
            f"τ = {self.tau or trial.tau or 1}, η = {trial.eta:g}, seed {trial.seed}: "
            f"{self.examples:,} examples in {self.seconds:.1f} s, to {self.loss:.4f}"
            + (f", with the switch at step {self.switched_at}" if self.switched_at else "")
        )


def mean_loss(outcomes: Iterable[Outcome]) -> float:
    return statistics.mean(outcome.loss for outcome in outcomes)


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
