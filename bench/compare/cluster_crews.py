"""Trials on several machines, which are network namespaces with a torchrun agent each."""

from crews import RUNNER, Crew, Crews, flags_for, outcome_of, torchrun_for
from link import DEVICE, Network, address_of
from msgspec.structs import replace
from trials import OURS, PEERS, UNCHANGED, Order, Outcome, Trial

from platoon_like.run.directory import RunDir


class ClusterCrew(Crew):
    def run(self, trial: Trial, pause: float) -> Outcome:
        if trial.method in UNCHANGED:
            return super().run(trial, pause)
        outcome = outcome_of(trial, self._ask(Order(trial, pause, "")))
        if trial.method in PEERS:
            return replace(outcome, switched_at=trial.local_from or None)
        switched_at = RunDir(f"{self._folder}/0").read_summary().sync.switched_at
        return replace(outcome, switched_at=switched_at)

    def _launch(self, trial: Trial, count: int, post: str, env: dict[str, str]) -> None:
        network = self.enter_context(Network(trial.machines, trial.link))
        own = count // trial.machines
        for machine in range(trial.machines):
            agent = f"""--nnodes={trial.machines} --node-rank={machine} --monitor-interval=1
                --master-addr={address_of(0)} --master-port=29400""".split()
            job = [f"--nproc-per-node={own}", RUNNER, post]
            if trial.method in OURS:
                job = ["--nproc-per-node=1", "-m", "platoon_like", "run", RUNNER, f"-n{own}"]
                job += [f"--run-dir={self._folder}/0", *flags_for(trial), "--", post]
            torchrun = torchrun_for(trial, f"{self._folder}/{machine}")
            command = [*network.entering(machine), *torchrun, *agent, *job]
            self._start(command, env | {"GLOO_SOCKET_IFNAME": DEVICE, "FIRST": str(machine * own)})


class ClusterCrews(Crews):
    """Ours are started anew for each trial, since they would talk while they wait."""

    def _try(self, trial: Trial, pause: float) -> Outcome:
        if trial.machines == 1:
            return super()._try(trial, pause)
        if trial.method not in PEERS:
            with ClusterCrew(trial, self._devices, self._data) as crew:
                return crew.run(trial, pause)
        if (kind := (trial.machines, trial.link)) not in self._crews:
            self._crews[kind] = self.enter_context(ClusterCrew(trial, self._devices, self._data))
        return self._crews[kind].run(trial, pause)
