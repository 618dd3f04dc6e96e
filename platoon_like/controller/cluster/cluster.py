"""What the controller's loop tells the other machines, and what it does with their news."""

from msgspec.structs import replace

from platoon_like.cluster.timer import ONE_BIT, JoinTimer
from platoon_like.config import resolve
from platoon_like.controller.cluster import messages
from platoon_like.controller.cluster.messages import (
    AnyMessage,
    MachineStage,
    MachineState,
    News,
    PlaceReport,
)
from platoon_like.controller.cluster.network import Network
from platoon_like.controller.lifecycle import Ending, Lifecycle
from platoon_like.controller.parts import Coordinator, Parts
from platoon_like.controller.phases import Phases
from platoon_like.controller.reporting.reporter import summarise
from platoon_like.errors import Error, UsageError
from platoon_like.ipc.block import Phase
from platoon_like.ipc.messages import Problem
from platoon_like.run.summary import WorkerSummary

PARTING_SECONDS = 10  # for the others to hear how this machine has ended


class Cluster(Coordinator):
    """The controller loop's side of the network. On one machine it has nothing to do."""

    def __init__(self, parts: Parts, lifecycle: Lifecycle, phases: Phases) -> None:
        super().__init__(parts)
        self._lifecycle, self._phases, self._others = lifecycle, phases, self._roster.others
        self._network = Network(parts.context, parts.center) if self._machines.several else None
        self._reports: dict[int, PlaceReport] = {}  # the latest from each other machine
        self._states: dict[int, MachineState] = {}
        self._told: dict[type, object] = {}  # what the latest message of each kind was about
        self._results_told = len(self._validations.results)
        self._returns = 0  # how often this attempt has gone back to lockstep
        self._returned: News | None = None  # of a return that the workers have yet to hear of

    @property
    def progress(self) -> float:
        """The run's progress: the mean of the machines' own, weighted by their workers."""
        machines = self._machines
        each = {machine: report.progress for machine, report in self._reports.items()}
        each[machines.index] = self._own_progress()
        return sum(share * machines.workers[j] for j, share in each.items()) / machines.size

    def own_workers(self) -> list[WorkerSummary]:
        """This machine's workers, with their ranks on this machine."""
        return [summarise(m, self._block) for m in self._roster.workers() if m.connections]

    def all_workers(self) -> list[WorkerSummary]:
        workers = {machine: report.place.workers for machine, report in self._reports.items()}
        workers[self._machines.index] = self.own_workers()
        return [
            replace(worker, rank=self._machines.rank(worker.rank, machine))
            for machine in sorted(workers)
            for worker in workers[machine]
        ]

    def tick(self) -> None:
        if self._network and not self._network.parted.is_set():
            self._report()
            chosen = self._network.sends_one_bit and self._config.cluster.bits == "auto"
            if chosen and self._is_new(JoinTimer, True):
                self._log.inform(ONE_BIT)

    def receive(self) -> None:
        self._others.await_gradients = bool(self._network and self._network.awaited)
        try:
            while self._network and not self._network.inbox.empty():
                self._hear(self._network.inbox.get())
            if self._returned:
                self._end_return(self._returned.donor)
            going_on = self._network and not (self._lifecycle.ended or self._lifecycle.interruption)
            if going_on and self._roster.training_over() and not self._others.started:
                raise Error("the script ended without calling Worker().attach()")
        except Error as error:
            self._lifecycle.fail(Problem.of(error))

    def send(self) -> None:
        """Tell the other machines whatever has changed since the last call."""
        if not self._network:
            return
        lifecycle, leads, state = self._lifecycle, self._machines.leads, self._state()
        if leads and self._is_new(messages.Validated, len(self._validations.results)):
            validated = replace(
                self._validations.state, results=self._validations.results[self._results_told :]
            )
            self._results_told = len(self._validations.results)
            self._post(messages.Validated(validated, self._validations.best))
        if leads and self._others.started and self._is_new(messages.Set, self._settings.sync):
            self._post(messages.Set(self._settings.sync))
        if lifecycle.ended or lifecycle.interruption:
            if self._is_new(Ending, True):
                ended = Ending(lifecycle.state, lifecycle.reason or "", lifecycle.exit_status)
                self._post(lifecycle.interruption or ended)
            return
        asked_at = max(lifecycle.asked_at, 0) if leads else 0  # a second stop hurries hung workers
        if lifecycle.reason and self._is_new(messages.Stop, asked_at):
            self._post(messages.Stop(lifecycle.reason, asked_at > 0))
        timings = self._phases.timings if leads and self._phases.returning else None
        if timings and self._is_new(messages.Return, self._returns):
            self._post(messages.Return(timings))
        if state.stage > MachineStage.STARTING and self._is_new(messages.ModelDescription, True):
            self._post(messages.ModelDescription(self._center.layout, resolve.dump(self._config)))
        if self._is_new(MachineState, state):
            self._report()
            self._post(state)

    def close(self) -> None:
        if self._network:
            self.send()
            self._network.parted.wait(PARTING_SECONDS)

    def _state(self) -> MachineState:
        roster, center = self._roster, self._center
        if not self._others.started:
            has_center = center.filled if self._machines.leads else center.location
            stage = MachineStage.READY if center.location and has_center else MachineStage.STARTING
        elif roster.training_over() and self._has_trained_on_all():
            stage = MachineStage.OVER
        elif self._lifecycle.state == "starting":
            stage = MachineStage.READY
        else:
            stage = MachineStage.TRAINING if roster.training() else MachineStage.PAUSED
        if (returning := self._phases.returning) and returning.is_gathered:
            return MachineState(stage, True, self._returns + 1, returning.has_state)
        return MachineState(stage, self._block.phase == Phase.LOCKSTEP, self._returns)

    def _end_return(self, donor: int | None) -> None:
        """Begin lockstep, with the optimizer's state of the machine `donor`."""
        files = self._run.lead(self._machines).of_machine(donor or 0).checkpoints
        self._phases.end_return(None if donor is None else files.common_state)
        if not self._phases.returning:
            self._returns, self._returned = self._returns + 1, None

    def _has_trained_on_all(self) -> bool:
        """Whether this machine has trained on all its data. If it has not, this fails the run.

        Machine 0 is checked later, after its last checkpoint. Any other must fail before it says
        that it is over, or machine 0 would call the run finished.
        """
        try:
            if not (self._machines.leads or self._lifecycle.reason):
                self._data.require_all_trained(epochs_promised=False)
        except Error as error:
            self._lifecycle.fail(Problem.of(error))
            return False
        return True

    def _hear(self, news: News) -> None:
        others = [machine for machine in news.joined if machine != self._machines.index]
        for machine, message in news.messages:
            if machine != self._machines.index:
                self._heed(machine, message)
        for machine in others:
            report = self._reports[machine]
            self._data.note_joined(machine, report.place, report.examples)
        if news.started:
            self._others.started = self._center.filled = True
        if news.returned:
            self._returned, self._others.warmed_up = news, False
        self._others.done |= news.finished and self._machines.leads
        waiting = MachineStage.OVER if self._others.started else MachineStage.READY
        self._others.wait = any(s.stage is waiting for s in self._states.values())
        if news.failure:
            self._give_up(news.failure)

    def _heed(self, machine: int, message: AnyMessage) -> None:
        match message:
            case MachineState():
                self._states[machine] = message
                self._others.warmed_up |= (
                    message.stage > MachineStage.READY and not message.lockstep
                )
            case PlaceReport():
                self._reports[machine] = message
                self._require_same_data(machine, message)
            case messages.Stop():
                self._lifecycle.stop(message.reason, message.asked)
            case messages.Set():
                self._settings.restore(message.sync)
            case messages.Return():
                self._phases.begin_return(message.timings)
            case messages.Validated():
                self._validations.follow(message.state)
                self._validations.best = message.best
            case Ending(state="finished"):
                self._lifecycle.stop(message.reason)
                self._others.done = True
            case Ending():
                self._give_up(replace(message, reason=f"machine {machine}: {message.reason}"))

    def _give_up(self, ending: Ending) -> None:
        if not (self._lifecycle.ended or self._lifecycle.interruption):
            self._lifecycle.save_and_end(ending)

    def _require_same_data(self, machine: int, theirs: PlaceReport) -> None:
        ours = self._data.epoch_examples
        if ours and theirs.epoch_examples and ours != theirs.epoch_examples:
            raise UsageError(
                f"an epoch has {theirs.epoch_examples:,} examples on machine {machine} and "
                f"{ours:,} on machine {self._machines.index}; each needs the whole training set"
            )
        for name, fingerprint in theirs.fingerprints.items():
            self._data.compare(name, fingerprint)

    def _report(self) -> None:
        data = self._data
        place, examples = data.place(self.own_workers(), self._block.phase == Phase.LOCKSTEP)
        same = data.epoch_examples, dict(data.fingerprints)
        self._post(PlaceReport(place, examples, self._own_progress(), *same))

    def _own_progress(self) -> float:
        return max(member.progress for member in self._roster.workers())

    def _is_new(self, kind: type, subject: object) -> bool:
        is_new, self._told[kind] = self._told.get(kind) != subject, subject
        return is_new

    def _post(self, message: AnyMessage) -> None:
        assert self._network
        self._network.outbox.put(message)
