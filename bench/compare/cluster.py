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
SLOW = Link(mbit=70)
TWO_RANKS = Trial(replace(GPT, eta=0.002), BIG_BATCH, 2, 0.002)
SHORT = 0.2  # of the budget, which is enough for DDP's pace and bytes
SETTLED = 60  # steps, by when `equal` has made its first trial
HEAD = ["method", "examples", "bytes", "seconds", "over DDP's"]
SHAPES_HEAD = ["machines", "workers each", "method", "examples", "bytes"]


def race_of_workers(crews: Crews) -> Iterator[str]:
    """Each machine has one worker, so that two cores are enough."""
    baseline = ddp_at(crews, TWO_RANKS)
    ddp = replace(TWO_RANKS, method=DDP, machines=2)
    warmup = tuning.warmup_steps(crews, replace(ddp, method="auto"))
    for link in (SLOW, replace(SLOW, delay_ms=DELAY_MS)):
        ddp = replace(ddp, link=link)
        post_local = tuning.post_local(crews, baseline, ddp, warmup, tau=32)
        trials = [ddp, tuning.fitted(crews, baseline, post_local), replace(ddp, method="auto")]
        yield f"{link}\n\n{_table(crews, baseline, trials)}"


def race_of_an_unchanged_script(crews: Crews, other_python: str | None) -> str:
    """The link is sized from DDP's own pace on this host."""
    baseline = ddp_at(crews, TWO_RANKS)
    unlimited = crews.run(ddp := replace(TWO_RANKS, method=DDP, machines=2, stretch=2 * SHORT))
    mbit = round(_bytes_a_step(unlimited) / 2 * 8e-6 * _pace(unlimited) / LINK_STEPS, -1)
    ddp = replace(ddp, stretch=1.0, link=Link(mbit))
    post_local = tuning.post_local(crews, baseline, ddp, SETTLED, tau=32)
    power_sgd = tuning.power_sgd(crews, baseline, ddp, SETTLED)
    trials = [ddp, tuning.fitted(crews, baseline, post_local), replace(ddp, method=BF16_DDP)]
    trials += [tuning.fitted(crews, baseline, power_sgd)]
    trials += [replace(ddp, method=EQUAL, settings=(("sync.late", "false"),))]
    trials += [replace(ddp, method=way) for way in UNCHANGED]
    trials += [replace(ddp, method=ELASTIC, python=other_python)] * bool(other_python)
    rows = _table(crews, baseline, trials)
    pace = _pace(crews.run(replace(ddp, seed=SEEDS[0]))) / _pace(unlimited)
    return f"{ddp.link}, which leaves DDP {pace:.2f} of its pace\n\n{rows}"


def shapes(crews: Crews) -> str:
    """Four workers share the cores, so their timing means nothing."""
    baseline, rows = ddp_at(crews, Trial(GPT, BIG_BATCH, 4, GPT.eta)), []
    for machines in (2, 4):
        ddp = replace(baseline.trial, method=DDP, machines=machines, link=SLOW)
        theirs = _bytes_a_step(crews.run(replace(ddp, stretch=SHORT)))
        short = crews.run(replace(ddp, method=EQUAL, stretch=SHORT, settings=(("sync.bits", 8),)))
        rows.append([f"{machines}", f"{4 // machines}", "8 bits", "", _bytes([short], theirs)])
        for way in (ELASTIC, "auto"):
            outcomes = [crews.run(replace(ddp, method=way, seed=seed)) for seed in SEEDS]
            figures = f"{_examples(crews, baseline, outcomes):.2f}", _bytes(outcomes, theirs)
            rows.append([f"{machines}", f"{4 // machines}", way, *figures])
    return table(SHAPES_HEAD, rows)


def _table(crews: Crews, baseline: Baseline, trials: list[Trial]) -> str:
    """The first of the trials is DDP's."""
    outcomes = _in_turns(crews, trials)
    ddp = outcomes[trials[0]][0]
    return table(HEAD, (_row(crews, baseline, each, ddp) for each in outcomes.values()))


def _in_turns(crews: Crews, trials: list[Trial]) -> dict[Trial, list[Outcome]]:
    """The link sets DDP's time, and its arithmetic is known, so one seed of it is enough."""
    outcomes: dict[Trial, list[Outcome]] = {trial: [] for trial in trials}
    for seed in SEEDS:
        for trial, own in outcomes.items():
            if not (own and trial.method == DDP):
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
