"""An unchanged script on translation, whose steps are uneven, on one machine."""

from baseline import tuned_ddp
from crews import Crews
from msgspec.structs import replace
from race import TASKS, in_turns, results_table
from trials import DDP, EQUAL

RANKS = 4
TASK = replace(TASKS["translation"], steps=400, eta=0.023)
SLEEPS = 6  # which makes a step three times as long, so that four ranks fit on two cores


def race(crews: Crews, has_cores_enough: bool) -> str:
    baseline = tuned_ddp(crews, TASK, RANKS)
    ddp = replace(baseline.trial, method=DDP, sleeps=0 if has_cores_enough else SLEEPS)
    return results_table(baseline, in_turns(crews, [ddp, replace(ddp, method=EQUAL)]))
