"""What the machines do next. Each works it out from the same talk, and so all agree."""

import enum
from collections.abc import Sequence

from platoon_like.controller.cluster.messages import Contribution, MachineStage, MachineState
from platoon_like.controller.lifecycle import Ending

WHOLE_EVERY = 500  # joins; a resume repeats the other machines' work since the latest whole join


class ClusterAction(enum.Enum):
    NOTHING = enum.auto()
    START = enum.auto()
    SUM_GRADIENTS = enum.auto()
    JOIN = enum.auto()
    RETURN = enum.auto()
    FINISH = enum.auto()
    PART = enum.auto()


class ClusterPlan:
    def __init__(self, workers: Sequence[int], every: int) -> None:
        self._workers, self.every = workers, every
        self._started = self._finished = False
        self._steps = 0  # all machines' steps at the latest join
        self._syncs = [0] * len(workers)
        self._missed = [False] * len(workers)  # whether each took no part in the latest gradients
        self.states = [MachineState()] * len(workers)
        self._joins = self._returns = 0
        self.shares = [0.0] * len(workers)  # each machine's weight in the next mean of the centers
        # Whether the JOIN sends 32 bits. The first does, as it carries all of the warm-up's change.
        self.whole = True

    def next(self, talk: Sequence[Contribution]) -> ClusterAction:
        for machine, said in enumerate(talk):
            for message in said.messages:
                if isinstance(message, Ending):
                    return ClusterAction.PART
                if isinstance(message, MachineState):
                    self.states[machine] = message
        states, pairs = self.states, list(zip(self.states, talk, strict=True))
        if not self._started:
            self._started = all(state.stage is MachineStage.READY for state in states)
            return ClusterAction.START if self._started else ClusterAction.NOTHING
        if any(said.note for said in talk):
            if any(state.averages and not said.note for state, said in pairs):
                return ClusterAction.NOTHING
            self._missed = [not said.note for said in talk]
            self.shares = [0.0] * len(states)  # one that stops now has nothing of its own to send
            return ClusterAction.SUM_GRADIENTS
        if all(state.returns > self._returns for state in states) and not self._finished:
            self._returns, self._joins, self._missed = self._returns + 1, 0, [False] * len(states)
            self._weigh(talk)
            return ClusterAction.RETURN
        if all(state.stage is MachineStage.OVER for state in states) and not self._finished:
            self._finished = True
            self._weigh(talk)
            return ClusterAction.FINISH
        apart = all(state.stage is MachineStage.OVER or not state.lockstep for state in states)
        due = sum(said.steps for said in talk) >= self._steps + self.every * sum(self._workers)
        moved = [said.syncs for said in talk] != self._syncs
        if apart and due and moved and not self._finished:
            self._weigh(talk)
            one_bit = any(said.wants_one_bit for said in talk)
            self.whole = not one_bit or self._joins % WHOLE_EVERY == 0
            self._joins += 1
            return ClusterAction.JOIN
        return ClusterAction.NOTHING

    def _weigh(self, talk: Sequence[Contribution]) -> None:
        """Set each machine's share of the next mean.

        The shares of the machines that still train add up to 1, so one that has stopped holds
        nobody back. That one keeps its earlier share, for the change that it has yet to send.
        """
        weights = [
            workers * (state.stage is MachineStage.TRAINING or said.syncs != syncs)
            for workers, state, said, syncs in zip(
                self._workers, self.states, talk, self._syncs, strict=True
            )
        ]
        for machine, state in enumerate(self.states):
            weights[machine] *= not (state.lockstep and self._missed[machine])
        pairs = zip(weights, self.shares, strict=True)
        self.shares = [weight / sum(weights) if weight else share for weight, share in pairs]
        self._steps, self._syncs = sum(t.steps for t in talk), [t.syncs for t in talk]
