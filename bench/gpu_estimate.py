"""What to expect on GPUs, calculated and not measured: python bench/gpu_estimate.py

It prints the tables of docs/auto.md and docs/machines.md. The times come from bandwidths that
others have measured. The product's own code chooses τ and overlap, and prices the examples.
"""

from collections import Counter
from typing import NamedTuple

from platoon_like.center.store import stripe_bytes
from platoon_like.config import price
from platoon_like.controller.period import EXCHANGES, AutoTau
from platoon_like.run.summary import WorkerSummary
from platoon_like.worker.exchange.blocking_cost import overlap_pays

GPUS, MODEL_BYTES, TENSORS = 8, 4 * 124_000_000, 148
STEP, FORWARD, BACKWARD = 0.030, 0.010, 0.020  # seconds
STEPS, LOCKSTEP_STEPS = 10_000, 150
CODING = 0.007  # the seconds that a GPU spends on each join's one-bit codes
CODE_BYTES = MODEL_BYTES * 10 / 256
SPREAD = ",".join(f"cuda:{index}" for index in range(GPUS))


class Place(NamedTuple):
    name: str
    location: str
    gigabytes: float  # a second, each way
    own: float  # the models that one exchange moves over its worker's link
    busiest: float  # the models that cross the busiest link when every worker exchanges once
    ddp_gigabytes: float  # a second, in NCCL's all-reduce

    def seconds(self, models: float) -> float:
        return models * MODEL_BYTES / (self.gigabytes * 1e9)


OTHERS = (GPUS - 1) / GPUS  # the share of the shards that lie on other GPUs
NVLINK = Place("On a GPU, over NVLink", "cuda:0", 370, 1, GPUS - 1, 370)
PLACES = [
    NVLINK,
    Place("On a GPU, over PCIe", "cuda:0", 26, 1, GPUS - 1, 28),
    Place("In shards, over PCIe", SPREAD, 26, OTHERS, 2 * OTHERS, 28),
    Place("On the host", "host", 22, 1, 1, 28),
    Place("In shards, across NUMA nodes", SPREAD, 9.7, OTHERS, 2 * OTHERS, 28),
]


def lost_seconds(place: Place, tau: int, overlap: bool) -> float:
    """What a worker loses to each exchange. It waits for the others only if a link is full."""
    lost = place.seconds(place.own)
    if overlap:  # the forward pass cannot begin before the first stripe, nor end before the last
        stripe = stripe_bytes(place.location, MODEL_BYTES) / MODEL_BYTES
        lost = max(lost * stripe, lost - FORWARD * (1 - stripe))
    return max(lost, place.seconds(place.busiest) - tau * STEP)


def apart(place: Place, may_overlap: bool, machines: int = 1) -> tuple[float, Counter[int]]:
    """The seconds to learn as much as in DDP's steps after the warm-up, and each τ's steps."""
    auto_tau, workers, periods = AutoTau(in_rounds=False), GPUS * machines, Counter[int]()
    tau, syncs, lost, learned, overlap = 1, 0, 0.0, float(LOCKSTEP_STEPS), False
    while learned < STEPS:
        each = lost_seconds(place, tau, overlap)
        overlap |= may_overlap and overlap_pays(each, each + tau * STEP, TENSORS)
        periods[tau] += EXCHANGES * tau
        learned += EXCHANGES * tau / price.examples(price.Method.NESTEROV, workers, tau)
        syncs, lost, steps = syncs + EXCHANGES, lost + EXCHANGES * each, periods.total()
        worker = WorkerSummary(0, 0, "", steps, syncs, 0, steps * STEP, lost, 0, 0, None, 0, {})
        tau = auto_tau.update([worker], elsewhere=workers - 1) or tau
    return periods.total() * STEP + lost, periods


def ddp_step(ranks: int, bytes_per_second: float, hidden: float) -> float:
    """A step's seconds under DDP, whose ring is `hidden` behind that much of the computing."""
    return STEP + max(ring_seconds(MODEL_BYTES, ranks, bytes_per_second) - hidden, 0)


def ring_seconds(size: float, ranks: int, bytes_per_second: float) -> float:
    return 2 * (ranks - 1) / ranks * size / bytes_per_second


def one_machine(place: Place) -> list[str]:
    lockstep = STEP + 2 * place.seconds(place.busiest)  # gradients take two passes
    cells = [place.name, f"{place.gigabytes:g}", f"{lockstep / STEP:.1f}"]
    for may_overlap in (False, True):
        seconds, periods = apart(place, may_overlap)
        usual = sorted(tau for tau, steps in periods.items() if steps > periods.total() / 10)
        total = (LOCKSTEP_STEPS * lockstep + seconds) / (STEPS * STEP)
        cells.append(f"{total:.2f} at τ = {' or '.join(map(str, usual))}")
    ddp = (ddp_step(GPUS, place.ddp_gigabytes * 1e9, hidden) / STEP for hidden in (BACKWARD, 0))
    return [*cells, " to ".join(f"{time:.2f}" for time in ddp)]


def several_machines(machines: int) -> list[str]:
    seconds, periods = apart(NVLINK, may_overlap=True, machines=machines)
    seconds += CODING * periods.total()
    cells = [str(machines), f"{1000 * ring_seconds(CODE_BYTES, machines, 10e9 / 8):.0f} ms"]
    for gigabits in (10, 100):
        ddp = ddp_step(machines, gigabits * 1e9 / 8, BACKWARD)
        cells += [f"{ddp / STEP:.1f}", f"{(LOCKSTEP_STEPS * ddp + seconds) / (STEPS * STEP):.1f}"]
    return cells


def tables() -> dict[str, str]:
    """Each page's table, in Markdown."""
    places = ["The center", "GB/s", "Lockstep", "`auto`, blocking", "With overlap", "DDP"]
    links = ["Machines", "A join", "DDP at 10 Gbit/s", "`auto`", "DDP at 100 Gbit/s", "`auto`"]
    return {
        "auto.md": _markdown(places, [one_machine(place) for place in PLACES]),
        "machines.md": _markdown(links, [several_machines(count) for count in (2, 8, 64)]),
    }


def _markdown(head: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (head, *rows)]
    return "\n".join([lines[0], "|---" + "|--:" * (len(head) - 1) + "|", *lines[1:]])


if __name__ == "__main__":
    print(*tables().values(), sep="\n\n")
