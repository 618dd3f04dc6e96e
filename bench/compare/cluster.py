"""The GPT on two machines of two workers, which are network namespaces of this host."""

import statistics
import sys

from baseline import tuned_ddp
from crews import RUNNER, Crew, Crews, flags_for, outcome_of
from link import ADDRESSES, DEVICE, Link
from msgspec.structs import replace
from tables import spread, table
from trials import DDP, GPT, SEEDS, Order, Outcome, Trial, mean_loss

from platoon_like.config.schema import Cluster

WORKERS, WARMUP = 4, 0.25
PERIODS = (1, 16, 64)  # besides the default
TASK = replace(GPT, score_every=2240)  # ten snapshots, which give the pace


class ClusterCrew(Crew):
    """For one trial, under a torchrun agent on each machine."""

    def run(self, trial: Trial, pause: float) -> Outcome:
        outcome = outcome_of(trial, self._ask(Order(trial, pause, "")))
        return replace(outcome, link_bytes=self._link.bytes_carried)

    def _launch(self, trial: Trial, count: int, post: str, env: dict[str, str]) -> None:
        self._link, own = self.enter_context(Link(trial.mbit)), count // trial.machines
        job = [f"--nproc-per-node={own}", RUNNER, post]
        if trial.method != DDP:
            job = ["--nproc-per-node=1", "-m", "platoon_like", "run", RUNNER, f"-n{own}"]
            job += [f"--run-dir={self._folder}/run", *flags_for(trial), "--", post]
        for machine, address in enumerate(ADDRESSES):
            agent = f"""-m torch.distributed.run --nnodes={trial.machines} --monitor-interval=1
                --rdzv-backend=c10d --rdzv-endpoint={ADDRESSES[0]}:29400 --local-addr={address}
                --rdzv-conf=is_host={machine == 0}"""
            command = [*self._link.entering(machine), sys.executable, *agent.split(), *job]
            self._start(command, env | {"GLOO_SOCKET_IFNAME": DEVICE})


class ClusterCrews(Crews):
    def _try(self, trial: Trial, pause: float) -> Outcome:
        if trial.machines == 1:
            return super()._try(trial, pause)
        with ClusterCrew(trial, self._devices, self._data) as crew:
            return crew.run(trial, pause)


def measure(crews: ClusterCrews) -> str:
    baseline = tuned_ddp(crews, TASK, WORKERS)
    one = replace(baseline.trial, method="auto", settings=(("sync.warmup", WARMUP),))
    ours, ddp = replace(one, machines=2), replace(one, machines=2, method=DDP)
    mbit = _halving_rate(crews, ddp)
    runs: dict[Trial, list[Outcome]] = {}
    for seed in SEEDS:  # they take turns, so that noise hits them alike
        for trial in (ddp, replace(ddp, mbit=mbit), ours, replace(ours, mbit=mbit)):
            runs.setdefault(trial, []).append(crews.run(replace(trial, seed=seed)))
    for every in PERIODS:
        trial = replace(ours, settings=(*ours.settings, ("cluster.every", every)))
        runs[trial] = [crews.run(replace(trial, seed=seed)) for seed in SEEDS]
    rows = []
    for trial, outcomes in runs.items():
        fast = runs[replace(trial, mbit=None)]
        ratios = (_pace(slow) / _pace(fast) for slow, fast in zip(outcomes, fast, strict=True))
        every = dict(trial.settings).get("cluster.every", Cluster().every)
        rows.append(
            [
                trial.method,
                "" if trial.method == DDP else f"{every}",
                f"{trial.mbit or 'no limit'}",
                f"{mean_loss(outcomes):.3f}",
                f"{_traffic(outcomes) / _traffic(runs[ddp]):.2f}",
                spread(map(_pace, outcomes), ".1f"),
                spread(ratios, ".2f") if trial.mbit else "",
                spread((outcome.seconds for outcome in outcomes), ".1f"),
            ]
        )
    head = ["method", "every", "Mbit/s", "final loss", "bytes, over DDP's", "steps a second"]
    target = mean_loss(crews.run(replace(one, seed=seed)) for seed in SEEDS)
    stretch = baseline.stretch(mean_loss(runs[ours]) - target)
    return table([*head, "over the fast link's", "seconds"], rows) + (
        f"\nDDP sends {_traffic(runs[ddp]) / 1e6:,.0f} MB. One machine ends at {target:.3f}, for "
        f"which two need {stretch:.2f} times its examples."
    )


def _halving_rate(crews: Crews, ddp: Trial) -> float:
    """The link adds to DDP's step a time that is close to inverse to its rate."""
    fast = crews.run(ddp)
    guess = round(8e-6 * fast.link_bytes / 2 / fast.seconds)
    return round(guess * (_pace(fast) / _pace(crews.run(replace(ddp, mbit=guess))) - 1))


def _pace(outcome: Outcome) -> float:
    """The run's steps a second, from the first snapshot after the warm-up to the last but one."""
    trial = outcome.trial
    begin = 1.1 * WARMUP * outcome.examples
    first, *_, last = (score for score in outcome.scores[:-1] if score.examples > begin)
    steps = (last.examples - first.examples) / (trial.workers * trial.batch_size)
    return steps / (last.seconds - first.seconds)


def _traffic(outcomes: list[Outcome]) -> float:
    return statistics.mean(outcome.link_bytes for outcome in outcomes)
