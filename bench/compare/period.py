"""What each step of the period costs `auto` in examples."""

from baseline import tuned_ddp
from crews import Crews
from msgspec.structs import replace
from parity import BY_NOISE, Case

PERIODS = (1, 2, 4, 8)
HEAD = ["workers", *(f"τ = {tau}" for tau in PERIODS)]


def row(crews: Crews, case: Case) -> list[str]:
    """The examples that each period needs, over those that the first does."""
    baseline = tuned_ddp(crews, case.task, case.workers)
    auto = replace(baseline.trial, method="auto", settings=BY_NOISE)
    losses = [crews.run(replace(auto, tau=tau)).loss for tau in PERIODS]
    return [f"{case.workers}", *(f"{baseline.stretch(loss - losses[0]):.2f}" for loss in losses)]
