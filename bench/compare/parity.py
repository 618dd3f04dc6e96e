"""The examples that `auto` needs to reach DDP's final loss, on DDP's own settings."""

from typing import NamedTuple

from baseline import tuned_ddp
from crews import Crews
from msgspec.structs import replace
from tables import spread
from trials import FASHION, GPT, SEEDS, Task, mean_loss

HEAD = ["task", "workers", "η", "DDP's loss", "auto's", "examples, over DDP's", "in lockstep"]
BY_NOISE = (("sync.worth", 0),)  # the workers share cores, so their timing means nothing


class Case(NamedTuple):
    name: str
    task: Task
    workers: int


CASES = [
    Case("GPT", replace(GPT, eta=0.002), 2),
    *(Case("GPT", GPT, workers) for workers in (4, 8)),
    *(Case("GPT, long", replace(GPT, steps=2800, eta=0.0056), workers) for workers in (2, 4, 8)),
    Case("Muon", replace(GPT, user=(("optimizer", "Muon"),), eta=0.031), 4),
    Case("Adafactor", replace(GPT, user=(("optimizer", "Adafactor"),), eta=0.04), 4),
    Case("GPT, large batch", replace(GPT, batch_size=64, steps=300, eta=0.008), 4),
    Case("Fashion-MNIST", FASHION, 8),
]


def row(crews: Crews, case: Case) -> list[str]:
    baseline = tuned_ddp(crews, case.task, case.workers)
    ddp = [replace(baseline.trial, seed=seed) for seed in SEEDS]
    theirs = mean_loss(map(crews.run, ddp))
    ours = [crews.run(replace(trial, method="auto", settings=BY_NOISE, tau=1)) for trial in ddp]
    return [
        *(case.name, f"{case.workers}", f"{baseline.trial.eta:g}"),
        *(f"{theirs:.3f}", f"{mean_loss(ours):.3f}"),
        f"{baseline.stretch(mean_loss(ours) - theirs):.2f}",
        spread((outcome.lockstep_steps / outcome.trial.steps for outcome in ours), ".0%"),
    ]
