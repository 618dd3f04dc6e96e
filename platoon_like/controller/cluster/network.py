"""The thread that talks to the other machines, so that neither the loop nor a worker has to."""

import queue
import threading
import time
from collections.abc import Sequence

from msgspec.structs import replace

from platoon_like.center import native
from platoon_like.cluster.timer import JoinTimer
from platoon_like.config.machines import require_same
from platoon_like.controller.center import CenterOwner
from platoon_like.controller.cluster.counts import Counts
from platoon_like.controller.cluster.messages import (
    AnyMessage,
    Contribution,
    MachineStage,
    ModelDescription,
    News,
)
from platoon_like.controller.cluster.plan import ClusterAction, ClusterPlan
from platoon_like.controller.context import Context, Part
from platoon_like.controller.lifecycle import Ending
from platoon_like.errors import UsageError
from platoon_like.hardware import location
from platoon_like.ipc.messages import Problem
from platoon_like.ipc.notes import LockstepNote, combine

TALK_SECONDS = 0.1  # at most, between two talks
POLL_SECONDS = 0.002


class Network(Part):
    """Holds talks, in which every machine sends its contribution to all, and acts on each one."""

    def __init__(self, context: Context, center: CenterOwner) -> None:
        super().__init__(context)
        self._center, self._counts = center, Counts(self._block, self._machines)
        config, own = self._config.cluster, self._machines.own
        self._plan = ClusterPlan(self._machines.workers, config.every)
        self._timer = JoinTimer(config, lambda: self._counts.steps / own)
        self._models: dict[int, ModelDescription] = {}
        self._summing_at = 1  # the value of `block.summing` at which workers next wait
        self._talked_at = 0  # this machine's steps at the latest talk
        self.outbox = queue.SimpleQueue[AnyMessage]()
        self.inbox = queue.SimpleQueue[News]()
        self.awaited = False  # other machines have gradients, and this one has none yet
        self.sends_one_bit = False
        self.parted = threading.Event()
        threading.Thread(target=self._serve, name="network", daemon=True).start()

    def _serve(self) -> None:
        try:
            from platoon_like.cluster.link import Link  # PyTorch is slow to import

            seconds = self._config.cluster.timeout_seconds
            self._link = Link.between_controllers(self._machines, seconds)
            while self._talk():
                self._pause()
        except Exception as error:
            problem = Problem.of(error)
            self.inbox.put(News(failure=Ending("failed", problem.message, problem.exit_status)))
        self.parted.set()
        while True:  # workers in lockstep end their step alone, and go to a round to save
            if self._block.summing.wait_for(self._summing_at):
                self._answer([], replace(combine(self._notes()), round_at=0), 0)

    def _pause(self) -> None:
        """Wait until the next talk is due.

        A machine with nothing to do goes straight to the talk and waits there, to delay nobody.
        """
        states, deadline = self._plan.states, time.monotonic() + TALK_SECONDS
        own, due = states[self._machines.index], self._plan.every * self._machines.own
        if own.averages:
            self._block.summing.wait_for(self._summing_at)
        elif own.stage is MachineStage.TRAINING or all(
            s.stage is not MachineStage.TRAINING for s in states
        ):
            while time.monotonic() < deadline and self._counts.steps < self._talked_at + due:
                time.sleep(POLL_SECONDS)

    def _talk(self) -> bool:
        """Hold one talk, and act on it. Returns whether there will be another."""
        counts, notes = self._counts, self._notes()
        note, messages = combine(notes) if notes else None, list[AnyMessage]()
        while not self.outbox.empty():
            messages.append(self.outbox.get())
        examples, self._talked_at = counts.examples + (note.batch if note else 0), counts.steps
        counted = examples, self._talked_at, counts.syncs
        talk = self._link.talk(Contribution(messages, *counted, note, self._timer.wants_one_bit))
        news = News([(j, message) for j, said in enumerate(talk) for message in said.messages])
        self._models |= {
            j: message for j, message in news.messages if isinstance(message, ModelDescription)
        }
        action, self.awaited = self._plan.next(talk), not note and any(t.note for t in talk)
        # Workers in lockstep count the examples themselves, from the notes.
        if (
            not self._block.in_rounds
            or self._plan.states[self._machines.index].stage is MachineStage.OVER
        ):
            counts.add_examples(talk)
            counts.add_steps(talk)
        self._act(action, talk, notes, news)
        if news.messages or news.joined:
            self.inbox.put(news)
        return action is not ClusterAction.PART

    def _act(
        self, action: ClusterAction, talk: list[Contribution], notes: list[LockstepNote], news: News
    ) -> None:
        plan, index, everyone = self._plan, self._machines.index, list(range(len(talk)))
        match action:
            case ClusterAction.START:
                self._start([self._models[machine] for machine in everyone])
                news.started, news.joined = True, everyone
            case ClusterAction.SUM_GRADIENTS:
                self._centers.sum_gradients(any(not n.skips for n in notes), takes=bool(notes))
                if own := talk[index].note:
                    self._counts.add_steps(talk)
                    self._answer([t.note for t in talk], own, self._counts.new_examples(talk))
                    news.joined = [machine for machine in everyone if talk[machine].note]
            case ClusterAction.JOIN:
                with self._timer.timing():
                    self._centers.join(plan.shares, plan.whole)
                native.add(self._block.address_of("all_syncs"), 1)  # the center has moved
                news.joined = everyone if plan.whole else []
                self.sends_one_bit |= not plan.whole
            case ClusterAction.RETURN:
                self._centers.finish(plan.shares)
                news.returned, news.joined = True, everyone
                news.donor = next((j for j in everyone if plan.states[j].has_state), None)
            case ClusterAction.FINISH:
                self._centers.finish(plan.shares)
                news.finished, news.joined = True, everyone

    def _start(self, models: list[ModelDescription]) -> None:
        from platoon_like.cluster.centers import Centers

        require_same([model.config for model in models])
        for machine, model in enumerate(models):
            if difference := model.layout.difference(models[0].layout):
                raise UsageError(
                    f"machine {machine}'s model differs from machine 0's: {difference}"
                )
        center = self._center
        device = location.nearest_device(center.handle.location)
        self._centers = Centers(center.layout, self._link, center.run, device)
        self._centers.start()

    def _notes(self) -> list[LockstepNote]:
        """The notes of this machine's workers, if they wait for the other machines' gradients."""
        block = self._block
        if block.summing.current != self._summing_at % 2**32:
            return []
        return [block.slots[rank].note.read() for rank in block.group[: block.group_size]]

    def _answer(
        self, notes: Sequence[LockstepNote | None], own: LockstepNote, examples: int
    ) -> None:
        """Let the waiting workers go on, with all other machines' lockstep notes combined in one.

        It has the first machine's learning rates, so that all machines take the same step.
        """
        index, first = self._machines.index, next(filter(None, notes), own)
        others = [note for machine, note in enumerate(notes) if note and machine != index]
        note = combine(others or [replace(own, weight=0, evidence=None)])
        note = replace(note, examples=examples, rates=first.rates, eta=first.eta)
        self._block.others_note.write(note)
        self._block.summing.advance(self._summing_at)
        self._summing_at += 2
