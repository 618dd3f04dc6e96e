"""Adding the other machines' examples and steps to this one's control block."""

from collections.abc import Sequence

from platoon_like.config.machines import Machines
from platoon_like.controller.cluster.messages import Contribution
from platoon_like.ipc.block import Block


class Counts:
    """This machine's counts since the attempt began, and the adding of the other machines'.

    Each machine begins an attempt with the whole run's counts, so only what is new is added.
    """

    def __init__(self, block: Block, machines: Machines) -> None:
        self._block, self._machines = block, machines
        self._slots = block.slots[: machines.own]
        self._earlier_steps, self._others_examples = block.earlier_steps, 0
        self._first_steps = sum(slot.steps for slot in self._slots)
        self._first_syncs = sum(slot.syncs for slot in self._slots)

    @property
    def examples(self) -> int:
        return sum(slot.examples for slot in self._slots)

    @property
    def steps(self) -> int:
        return int(sum(slot.steps for slot in self._slots) - self._first_steps)

    @property
    def syncs(self) -> int:
        return int(sum(slot.syncs for slot in self._slots) - self._first_syncs)

    def new_examples(self, talk: Sequence[Contribution]) -> int:
        """The examples that the other machines have trained on since the last call."""
        total = sum(said.examples for said in talk) - talk[self._machines.index].examples
        new, self._others_examples = total - self._others_examples, total
        return new

    def add_examples(self, talk: Sequence[Contribution]) -> None:
        if new := self.new_examples(talk):
            self._block.others_examples += new
            self._block.notify()  # something may have fallen due

    def add_steps(self, talk: Sequence[Contribution]) -> None:
        """Bring this machine's count of steps to an even share of all machines' steps.

        Workers read the run's step as that count divided by this machine's workers. So between two
        talks, they take the other machines to be at this one's pace.
        """
        machines = self._machines
        share = sum(said.steps for said in talk) * machines.own // machines.size
        self._block.earlier_steps = self._earlier_steps + share - talk[machines.index].steps
