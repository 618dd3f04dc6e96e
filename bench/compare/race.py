"""The time to DDP's final loss, beside PyTorch's own ways."""

import statistics

import tuning
from baseline import Baseline, tuned_ddp
from crews import Crews
from msgspec.structs import replace
from tables import spread, table
from trials import (
    APART,
    BF16_DDP,
    DDP,
    EQUAL,
    GPT,
    POST_LOCAL,
    SEEDS,
    Outcome,
    Task,
    Trial,
    mean_loss,
)

TASKS = {
    "GPT": replace(GPT, eta=0.002),
    "larger GPT": replace(GPT, user=(("width", 256), ("layers", 4)), steps=150, eta=0.001),
    "translation": Task(
        "translate.py",
        *(1, 200, 0.016),
        (("width", 48), ("vocabulary", 1000), ("longest", 80), ("dropout", 0.1)),
    ),
}
WITH_A_SLOW_WORKER = ("GPT",)
HEAD = ["method", "examples", "final loss", "seconds", "over DDP's", "in lockstep"]

Results = dict[Trial, list[Outcome]]


def race(crews: Crews, name: str, workers: int) -> str:
    baseline = tuned_ddp(crews, TASKS[name], workers)
    ddp = replace(baseline.trial, method=DDP)
    auto = replace(ddp, method="auto")
    post_local = tuning.post_local(crews, baseline, ddp, tuning.warmup_steps(crews, auto))
    exact = [replace(ddp, method=method) for method in (DDP, BF16_DDP, "allreduce")]
    fitted, apart = tuning.fitted(crews, baseline, post_local), replace(ddp, method=APART)
    results = in_turns(crews, [*exact, fitted, tuning.fitted(crews, baseline, auto), apart])
    report = results_table(baseline, results)
    if name in WITH_A_SLOW_WORKER:
        pause = statistics.median(outcome.seconds for outcome in results[apart]) / apart.steps
        slow = [replace(trial, slow=True) for trial in (ddp, fitted, auto)]
        slow[-1] = tuning.fitted(crews, baseline, slow[-1], pause)
        rows = results_table(baseline, in_turns(crews, slow, pause))
        report += f"\nOne worker at half speed\n\n{rows}"
    return report


def in_turns(crews: Crews, trials: list[Trial], pause: float = 0.0) -> Results:
    """So that the host's noise hits them alike."""
    results: Results = {trial: [] for trial in trials}
    for seed in SEEDS:
        for trial, outcomes in results.items():
            outcomes.append(crews.run(replace(trial, seed=seed), pause))
    return results


def results_table(baseline: Baseline, results: Results) -> str:
    """DDP comes first. A ratio is corrected for a fitted budget that misses, either way."""
    rows, ddp = [], next(iter(results.values()))
    for trial, outcomes in results.items():
        is_exact = trial.method not in (POST_LOCAL, EQUAL, "auto")
        excess = 0 if is_exact else mean_loss(outcomes) - mean_loss(ddp)
        ratios = (a.seconds / b.seconds for a, b in zip(outcomes, ddp, strict=True))
        shares = (outcome.lockstep_steps / trial.steps for outcome in outcomes)
        rows.append(
            [
                trial.name,
                f"{trial.stretch:.2f}",
                "" if trial.method == APART else f"{mean_loss(outcomes):.3f}",
                spread((outcome.seconds for outcome in outcomes), ".1f"),
                spread((ratio * baseline.stretch(excess) for ratio in ratios), ".2f"),
                spread(shares, ".0%") if trial.method == "auto" else "",
            ]
        )
    return table(HEAD, rows)
