"""Warnings about runs that work, but probably not as their user means them to."""

import math
import re
from collections.abc import Collection, Iterator
from itertools import combinations

from platoon_like.config import price, recipe
from platoon_like.config.machines import Machines
from platoon_like.config.schema import NEVER, Config, Sync
from platoon_like.config.settings import DEFAULT_BETA, next_change, settings_at
from platoon_like.ipc.block import Block
from platoon_like.ipc.messages import FirstStep
from platoon_like.run.summary import Summary

_HIGHER_IS_BETTER = re.compile(r"(^|[^a-z])(acc|accuracy|auc|auroc|bleu|f1|iou|miou)($|[^a-z])")


def overrun(rank: int) -> str:
    return (
        f"worker {rank} still trains although the run should end; "
        "a loop with its own data must check worker.running"
    )


def opening(config: Config, machines: Machines, script: FirstStep) -> Iterator[str]:
    """Remarks for the first step: what `auto` has chosen, or a hint that it would suit."""
    sync, workers, optimizer = config.sync, machines.size, script.optimizer
    untuned = (sync.rule, sync.beta, sync.tau) == (Sync().rule, DEFAULT_BETA, Sync().tau)
    if script.rule:
        yield f"the script's rule {script.rule} takes the place of easgd's arithmetic"
        untuned = False
    if sync.rule == "auto":
        if not sync.warmup:
            start = "no warm-up"
        elif sync.warmup == "auto":
            start = "allreduce until leaving it is safe and pays"
        elif sync.warmup < 1:
            start = f"allreduce for {100 * sync.warmup:g}% of the run"
        else:
            start = f"allreduce for {sync.warmup:,.0f} examples"
        strength = next(k for k in ("alpha", "beta", "rho") if getattr(sync, k) is not None)
        rate = "the script's learning rate as it is"
        if optimizer:
            factor = recipe.rate_factor(machines.own, optimizer.normalised, workers - machines.own)
            rate = f"{optimizer.name}'s learning rate raised by up to {factor:.2f} times"
            rate += ", with Nesterov's momentum" * (optimizer.method is price.Method.NESTEROV)
        yield (
            f"auto: {start}, then easgd with {strength}={getattr(sync, strength)}, "
            f"tau={sync.tau} and {rate}"
        )
    elif untuned and not sync.warmup and workers > 1 and optimizer and optimizer.normalised:
        examples = price.examples(optimizer.method, workers)
        yield (
            f"hint: with {optimizer.name}, the default rule learns less from an example than DDP; "
            f"--rule auto needs about {examples:.2f} times DDP's examples, on DDP's own settings"
        )


def closing(config: Config, summary: Summary, block: Block) -> Iterator[str]:
    """Warnings for a run that is about to finish, such as that its weights never changed."""
    workers = summary.workers
    if not block.all_syncs and block.cursor:
        yield "no worker has called step(), so the center still holds the initial weights"
    elif workers and all(w.distance == 0 and w.metrics and w.syncs > 9 for w in workers):
        yield "the attached weights do not change; update them in place, as in `w -= step`"
    if summary.last and not summary.best:
        yield f"no validation gave a finite {config.validation.metric}, so nothing is the best"


def frozen_center(sync: Sync, examples: int, warming_up: bool) -> Iterator[str]:
    """Warn of each stretch of the run, from `examples` on, in which nothing moves the center."""
    after = " once the warm-up is over" * warming_up
    if sync.kind.outer and sync.outer[0] == 0:
        yield f"sync.outer_lr is 0, so the center does not move{after}"
    if sync.alpha is not None:
        cause = "alpha"
    else:
        cause = "alpha = beta / workers" if sync.rho is None else "alpha = rho * tau * eta"
    for begin, end in _stretches_without_alpha(sync, examples):
        if end < NEVER:
            when = f" from {begin:,} to {end:,} examples"
        else:
            when = f" from {begin:,} examples on" if begin else ""
        yield (
            f"{cause} is 0{when}, so the center does not move{after}, "
            "and the workers learn nothing from each other"
        )


def _stretches_without_alpha(sync: Sync, examples: int) -> Iterator[tuple[int, int]]:
    """Yield the [begin, end) in examples of each stretch with α = 0, whatever p and the rate."""
    begin = None
    while examples < NEVER:
        if settings_at(sync, examples, workers=1, rate=1.0).alpha == 0:
            begin = examples if begin is None else begin
        elif begin is not None:
            yield begin, examples
            begin = None
        examples = next_change(sync, examples)
    if begin is not None:
        yield begin, NEVER


def warnings(config: Config, sync: Sync, scripts: Collection[FirstStep]) -> Iterator[str]:
    """Warnings about settings that have no effect, or that do not suit the scripts.

    `sync` is the live settings, and `scripts` is what the workers said at their first steps.
    """
    metric = config.validation.metric
    if config.validation.goal == "min" and _HIGHER_IS_BETTER.search(metric.lower()):
        yield f'the lowest {metric} counts as best; for the highest, set validation.goal = "max"'
    if not sync.kind.elastic and sync.beta != DEFAULT_BETA:
        yield f"alpha, beta and rho have no effect under {sync.rule}"
    if sync.rule == "allreduce" and (sync.tau != Sync().tau or sync.warmup):
        yield "tau and warmup have no effect under allreduce"
    if sync.warmup_share < math.inf and not all(script.has_budget for script in scripts):
        yield (
            "the warm-up is a share of the budget, and without one it never ends; set "
            "stop.examples or stop.steps, or give sync.warmup in examples"
        )
    if sync.worth is not None and not sync.measures_warmup:
        yield 'sync.worth has no effect unless sync.warmup is "auto"'
    if not sync.kind.outer and (sync.outer_lr, sync.outer_momentum) != (None, None):
        yield f"sync.outer_lr and sync.outer_momentum have no effect under {sync.rule}"
    if config.run.deterministic and config.stop.seconds:
        yield "stop.seconds depends on timing: if it ends the run, the run will not repeat"
    if config.run.deterministic and sync != config.sync:
        yield "a live set depends on timing, so this run will not repeat bit for bit"
    if sync.eta is not None and not all(script.follows_eta for script in scripts):
        yield "eta is set, but the script gives attach() no optimizer and has not read worker.eta"
    if sync.rho is not None and any(s.optimizer and not s.uses_rate for s in scripts):
        yield "rho rests on the optimizer's default lr, which none of its groups has; set alpha"
    for name in sorted({name for script in scripts for name in script.queues}):
        yield (
            f"a step replaces part of the buffer {name!r}, as in a queue, and exchanges blend the "
            f"workers' entries; to keep them apart, give local=[{name!r}] to attach()"
        )
    if len(rules := {script.rule or "easgd" for script in scripts}) > 1:
        yield f"the workers have different rules: {', '.join(sorted(rules))}"
    if not all(script.counts_epochs for script in scripts):
        unknown = "the script uses none of worker.epochs(), batches() and loader()"
        if config.stop.epochs:
            yield f"stop.epochs has no effect: {unknown}"
        if config.stops_on_scores and config.validation.every is None:
            yield f"nothing is validated before the end: {unknown}; set validation.every"
    alike = {
        name
        for one, other in combinations(scripts, 2)
        for name, _ in one.generators.items() & other.generators.items()
    }
    if alike:
        yield (
            f"workers draw the same random numbers from {', '.join(sorted(alike))}, because the "
            "script seeds them alike after attach(); seed before it, or with worker.seed"
        )
