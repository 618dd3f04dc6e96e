"""The examples that an unchanged script needs to reach DDP's final loss, under each rule."""

from collections.abc import Iterator
from typing import NamedTuple

from baseline import ddp_at
from crews import Crews
from msgspec.structs import replace
from parity import BY_NOISE
from trials import BIG_BATCH, ELASTIC, EQUAL, FASHION, GPT, SEEDS, Task, Trial, mean_loss

HEAD = ["task", "ranks", "η", "way", "DDP's loss", "ours", "examples, over DDP's"]
LONG = replace(GPT, steps=2800)
# The ranks share cores, which is no slow link. So `auto` is kept from adapting to their waits.
WAYS = {
    "8 bits": (EQUAL, (*BY_NOISE, ("sync.late", "false"))),
    "late": (EQUAL, BY_NOISE),
    "auto": (ELASTIC, (*BY_NOISE, ("sync.tau", 1), ("cluster.bits", 8))),
}


class Case(NamedTuple):
    name: str
    task: Task  # at the rate that the part `examples` finds best for DDP
    workers: int
    ways: list[str]


CASES = [
    Case("GPT", replace(GPT, eta=0.002), 2, ["8 bits", "late", "auto"]),
    Case("GPT", replace(GPT, eta=0.004), 4, ["late", "auto"]),
    Case("GPT", replace(GPT, eta=0.0057), 8, ["8 bits", "late"]),
    Case("GPT, long", replace(LONG, eta=0.0079), 2, ["8 bits"]),
    Case("GPT, long", replace(LONG, eta=0.011), 8, ["8 bits", "late", "auto"]),
    Case("Fashion-MNIST", replace(FASHION, eta=0.17), 8, ["8 bits"]),
]


def rows(crews: Crews, case: Case) -> Iterator[list[str]]:
    baseline = ddp_at(crews, Trial(case.task, BIG_BATCH, case.workers, case.task.eta))
    ddp = [replace(baseline.trial, seed=seed) for seed in SEEDS]
    theirs = mean_loss(map(crews.run, ddp))
    for way in case.ways:
        method, settings = WAYS[way]
        ours = mean_loss(crews.run(replace(t, method=method, settings=settings)) for t in ddp)
        figures = f"{theirs:.3f}", f"{ours:.3f}", f"{baseline.stretch(ours - theirs):.2f}"
        yield [case.name, f"{case.workers}", f"{case.task.eta:g}", way, *figures]
