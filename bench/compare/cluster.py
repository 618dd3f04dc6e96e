"""The GPT across a slow link: a race of two machines, and the examples and bytes of more."""

import statistics
from collections.abc import Iterator

import tuning
from baseline import Baseline, ddp_at
from crews import Crews
from msgspec.structs import replace
from tables import spread, table
from trials import (
    BF16_DDP,
    BIG_BATCH,
    DDP,
    ELASTIC,
    EQUAL,
    GPT,
    SEEDS,
    UNCHANGED,
    Link,
    Outcome,
    Trial,
    mean_loss,
)

DELAY_MS, LINK_STEPS = 20, 3  # the link takes so many steps' time, which leaves DDP a quarter
WAYS = (*UNCHANGED, "auto")
SHORT = 0.2  # of the budget, which is enough for DDP's pace and bytes
SETTLED = 60  # steps, by when `equal` has made its first trial
ON_TIME = (BF16_DDP, EQUAL)  # whose every step waits for the link
HEAD = ["method", "examples", "bytes", "seconds", "over DDP's"]
SHAPES_HEAD = ["machines", "workers each", "method", "examples", "bytes"]


def race(crews: Crews, other_python: str | None) -> Iterator[str]:
    """Each machine has one worker, so that two cores are enough."""
    baseline = ddp_at(crews, Trial(replace(GPT, eta=0.002), BIG_BATCH, 2, 0.002))
    unlimited = crews.run(ddp := replace(baseline.trial, method=DDP, machines=2, stretch=SHORT))
    mbit = round(_bytes_a_step(unlimited) / 2 * 8e-6 * _pace(unlimited) / LINK_STEPS, -1)
    ddp = replace(ddp, stretch=1.0, link=Link(mbit))
    warmup = tuning.warmup_steps(crews, replace(ddp, method="auto", link=Link()))
    power_sgd = tuning.fitted(crews, baseline, tuning.power_sgd(crews, baseline, ddp, warmup))
    for link in (Link(mbit), Link(mbit, DELAY_MS)):
        ddp = replace(ddp, link=link)
        post_local = tuning.post_local(crews, baseline, ddp, warmup, tau=32)
        trials = [ddp, replace(ddp, method=BF16_DDP)]
        trials += [power_sgd] * (not link.delay_ms)  # its three rounds a step suit no delay
        trials += [tuning.fitted(crews, baseline, post_local)]
        trials += [replace(ddp, method=way) for way in WAYS]
        trials += [replace(ddp, method=ELASTIC, python=other_python)] * bool(other_python)
        outcomes = _in_turns(crews, trials)
        rows = [_row(crews, baseline, each, outcomes[ddp][0]) for each in outcomes.values()]
        pace = _pace(outcomes[ddp][0]) / _pace(unlimited)
        yield f"{link}, which leaves DDP {pace:.2f} of its pace\n\n{table(HEAD, rows)}"


def shapes(crews: Crews) -> str:
    """Four workers share the cores, so their timing means nothing."""
    baseline, rows = ddp_at(crews, Trial(GPT, BIG_BATCH, 4, GPT.eta)), []
    for machines in (2, 4):
        ddp = replace(baseline.trial, method=DDP, machines=machines, link=Link(mbit=70))
        theirs = _bytes_a_step(crews.run(replace(ddp, stretch=SHORT)))
        short = crews.run(replace(ddp, method=EQUAL, stretch=SHORT, settings=(("sync.bits", 8),)))
        rows.append([f"{machines}", f"{4 // machines}", "8 bits", "", _bytes([short], theirs)])
        for way in (ELASTIC, "auto"):
            outcomes = [crews.run(replace(ddp, method=way, seed=seed)) for seed in SEEDS]
            figures = f"{_examples(crews, baseline, outcomes):.2f}", _bytes(outcomes, theirs)
            rows.append([f"{machines}", f"{4 // machines}", way, *figures])
    return table(SHAPES_HEAD, rows)


def _in_turns(crews: Crews, trials: list[Trial]) -> dict[Trial, list[Outcome]]:
    """Where the link sets the time and the arithmetic is known, one seed is enough."""
    outcomes: dict[Trial, list[Outcome]] = {trial: [] for trial in trials}
    for seed in SEEDS:
        for trial, own in outcomes.items():
            is_known = trial.method == DDP or (trial.link.delay_ms and trial.method in ON_TIME)
            if not (own and is_known):
                own.append(crews.run(replace(trial, seed=seed)))
    return outcomes


def _row(crews: Crews, baseline: Baseline, outcomes: list[Outcome], ddp: Outcome) -> list[str]:
    """Bytes are after the warm-up. Seconds are corrected for a budget that misses."""
    trial, examples = outcomes[0].trial, _examples(crews, baseline, outcomes)
    seconds = [outcome.seconds * examples / trial.stretch for outcome in outcomes]
    return [
        *(trial.name, f"{examples:.2f}", _bytes(outcomes, _bytes_a_step(ddp))),
        f"{statistics.median(seconds):.1f}",
        spread((own / ddp.seconds for own in seconds), ".2f"),
    ]


def _examples(crews: Crews, baseline: Baseline, outcomes: list[Outcome]) -> float:
    theirs = (crews.run(replace(baseline.trial, seed=o.trial.seed)) for o in outcomes)
    return outcomes[0].trial.stretch * baseline.stretch(mean_loss(outcomes) - mean_loss(theirs))


def _bytes(outcomes: list[Outcome], theirs: float) -> str:
    return f"{statistics.mean(map(_bytes_a_step, outcomes)) / theirs:.2g}"


def _bytes_a_step(outcome: Outcome) -> float:
    steps, _, link_bytes = _after_the_warmup(outcome)
    return link_bytes / steps


def _pace(outcome: Outcome) -> float:
    steps, seconds, _ = _after_the_warmup(outcome)
    return steps / seconds


def _after_the_warmup(outcome: Outcome) -> tuple[int, float, int]:
    """Its steps, seconds and bytes, from the first mark after the switch."""
    first, *_, last = (
        mark for mark in outcome.marks if mark.steps >= (outcome.switched_at or SETTLED)
    )
    return (
        last.steps - first.steps,
        last.seconds - first.seconds,
        last.link_bytes - first.link_bytes,
    )
