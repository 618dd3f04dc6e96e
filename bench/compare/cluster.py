"""The GPT across a slow link: a race of two machines, and the examples and bytes of more."""

import statistics
from collections.abc import Iterator

import tuning
from baseline import Baseline, tuned_ddp
from crews import Crews
from msgspec.structs import replace
from tables import spread, table
from trials import DDP, GPT, POWER_SGD, SEEDS, UNCHANGED, Link, Outcome, Trial, mean_loss

SLOW, DISTANT = Link(mbit=70), Link(mbit=70, delay_ms=20)
BOTH_WAYS = ("auto", UNCHANGED)
SHORT = 0.2  # of the budget, which is enough for DDP's pace and bytes
BY_NOISE = (("sync.worth", 0),)
HEAD = ["method", "examples", "bytes", "pace", "seconds", "over DDP's"]
SHAPES_HEAD = ["machines", "workers each", "method", "examples", "bytes"]


def race(crews: Crews) -> Iterator[str]:
    """Each machine has one worker, so that two cores are enough."""
    baseline = tuned_ddp(crews, replace(GPT, eta=0.002), 2)
    ddp = replace(baseline.trial, method=DDP, machines=2, link=SLOW)
    warmup = tuning.warmup_steps(crews, replace(ddp, method="auto", link=Link()))
    power_sgd = tuning.fitted(crews, baseline, tuning.power_sgd(crews, baseline, ddp, warmup))
    for link in (SLOW, DISTANT):
        ddp = replace(ddp, link=link)
        post_local = tuning.post_local(crews, baseline, ddp, warmup, tau=32)
        trials = [ddp, replace(power_sgd, link=link), tuning.fitted(crews, baseline, post_local)]
        trials += [replace(ddp, method=way) for way in BOTH_WAYS]
        outcomes = _in_turns(crews, trials)
        rows = [_row(crews, baseline, each, outcomes[ddp][0]) for each in outcomes.values()]
        yield f"{link}\n\n{table(HEAD, rows)}"


def shapes(crews: Crews) -> str:
    """Four workers share the cores, so their timing means nothing."""
    baseline, rows = tuned_ddp(crews, GPT, 4), []
    for machines in (2, 4):
        ddp = replace(baseline.trial, method=DDP, machines=machines, link=SLOW)
        theirs = _bytes_a_step(crews.run(replace(ddp, stretch=SHORT)))
        for way in BOTH_WAYS:
            outcomes = [crews.run(replace(ddp, method=way, seed=seed)) for seed in SEEDS]
            figures = f"{_examples(crews, baseline, outcomes):.2f}", _bytes(outcomes, theirs)
            rows.append([f"{machines}", f"{4 // machines}", way, *figures])
    return table(SHAPES_HEAD, rows)


def _in_turns(crews: Crews, trials: list[Trial]) -> dict[Trial, list[Outcome]]:
    """Where the link sets the time and the arithmetic is known, one seed is enough."""
    outcomes: dict[Trial, list[Outcome]] = {trial: [] for trial in trials}
    for seed in SEEDS:
        for trial, own in outcomes.items():
            is_known = trial.method == DDP or (trial.method, trial.link) == (POWER_SGD, DISTANT)
            if not (own and is_known):
                own.append(crews.run(replace(trial, seed=seed)))
                if trial.link == SLOW:
                    crews.run(_on_a_fast_link(own[-1].trial))
    return outcomes


def _row(crews: Crews, baseline: Baseline, outcomes: list[Outcome], ddp: Outcome) -> list[str]:
    """Bytes and pace are after the warm-up. Seconds are corrected for a budget that misses."""
    trial, examples = outcomes[0].trial, _examples(crews, baseline, outcomes)
    seconds = [outcome.seconds * examples / trial.stretch for outcome in outcomes]
    paces = (_pace(o) / _pace(crews.run(_on_a_fast_link(o.trial))) for o in outcomes)
    return [
        *(trial.name, f"{examples:.2f}", _bytes(outcomes, _bytes_a_step(ddp))),
        *(spread(paces, ".2f") if trial.link == SLOW else "", f"{statistics.median(seconds):.1f}"),
        spread((own / ddp.seconds for own in seconds), ".2f"),
    ]


def _on_a_fast_link(trial: Trial) -> Trial:
    """For the pace after its warm-up. Ours might not find it worth leaving that."""
    if trial.method in BOTH_WAYS:
        return replace(trial, link=Link(), settings=BY_NOISE)
    return replace(trial, link=Link(), stretch=2 * SHORT)


def _examples(crews: Crews, baseline: Baseline, outcomes: list[Outcome]) -> float:
    theirs = (crews.run(replace(baseline.trial, seed=o.trial.seed)) for o in outcomes)
    return outcomes[0].trial.stretch * baseline.stretch(mean_loss(outcomes) - mean_loss(theirs))


def _bytes(outcomes: list[Outcome], theirs: float) -> str:
    return f"1/{theirs / statistics.mean(map(_bytes_a_step, outcomes)):.1f}"


def _bytes_a_step(outcome: Outcome) -> float:
    steps, _, link_bytes = _after_the_warmup(outcome)
    return link_bytes / steps


def _pace(outcome: Outcome) -> float:
    steps, seconds, _ = _after_the_warmup(outcome)
    return steps / seconds


def _after_the_warmup(outcome: Outcome) -> tuple[int, float, int]:
    """Its steps, seconds and bytes, from the first mark after the switch."""
    first, *_, last = (mark for mark in outcome.marks if mark.steps >= (outcome.switched_at or 0))
    return (
        last.steps - first.steps,
        last.seconds - first.seconds,
        last.link_bytes - first.link_bytes,
    )
