"""An unchanged script on translation, whose steps are uneven, on one machine."""

from baseline import ddp_at
from crews import Crews
from msgspec.structs import replace
from race import TASKS, in_turns, results_table
from trials import BIG_BATCH, DDP, EQUAL, Trial

RANKS = 4
TASK = replace(TASKS["translation"], steps=400, eta=0.023)  # the best rate of two ranks
SLEEPS = 5  # which makes a step three times as long, so that four ranks fit on two cores


def race(crews: Crews, has_cores_enough: bool) -> str:
    baseline = ddp_at(crews, Trial(TASK, BIG_BATCH, RANKS, TASK.eta))
    ddp = replace(baseline.trial, method=DDP, sleeps=0 if has_cores_enough else SLEEPS)
    return results_table(baseline, in_turns(crews, [ddp, replace(ddp, method=EQUAL)]))
