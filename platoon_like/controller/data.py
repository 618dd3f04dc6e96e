"""The run's place in its data, and the batches that have come back from workers that are gone."""

import functools
import time
from collections.abc import Iterable

from msgspec.structs import replace

from platoon_like.config.schema import NEVER
from platoon_like.controller.context import Context, Part
from platoon_like.controller.members.roster import Member, Status
from platoon_like.errors import Error
from platoon_like.ipc import messages
from platoon_like.ipc.block import Span
from platoon_like.ipc.channel import Caller
from platoon_like.run.checkpoint import Place, Position
from platoon_like.run.summary import WorkerSummary

UNWINDING_SECONDS = 5  # for an exception that has ended a worker's loop to end the worker


class DataTracker(Part):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._owed: dict[Span, Member | None] = {}  # in order, each with the member that had it
        self._data_ends: dict[Member, int] = {}  # as those who wait there have it
        self.fingerprints: dict[str, int] = {}
        self.budget_in_steps = False
        self._offered: dict[Member, int] = {}  # each has drawn owed batches before that position
        self.epoch_examples: int | None = None  # on all machines
        self._others: dict[int, Place] = {}
        self._others_examples: dict[int, int] = {}

    @property
    def epochs(self) -> int:
        """How many some worker has been through."""
        return int(max(slot.epoch for slot in self._block.slots[: self._roster.size]))

    @property
    def epoch_size(self) -> int | None:
        """This machine's positions in an epoch, once a worker or a checkpoint has told it."""
        return int(self._block.epoch_size) or None

    def learn_epoch(self, positions: int, examples: int) -> None:
        if self.epoch_size not in (None, positions):
            here = " on this machine" * self._machines.several
            raise Error(
                f"the run has epochs of {self.epoch_size:,} examples{here}, not {positions:,}: "
                "every worker must bring the whole training set. Do not split it by rank, and "
                "give any other data to a plain DataLoader"
            )
        self._block.epoch_size, self.epoch_examples = positions, examples

    def compare(self, name: str, own: int) -> None:
        if own == self.fingerprints.setdefault(name, own):
            return
        raise Error(
            f"the {name} differs between the workers, and each needs the same whole, which the "
            "run deals out. Do not split it by rank, and seed whatever makes it alike in all"
        )

    def take_back(self, member: Member) -> tuple[int, int]:
        """A worker is gone. Returns its steps that are lost, and how many batches it gives back."""
        slot = self._block.slots[member.rank]
        steps, spans = slot.steps - slot.synced_at, _taken(slot.untrained(), self._block.cursor)
        self._owe(self._owed | dict.fromkeys(spans, member))
        slot.trained, slot.iterating_until, slot.loop_ended = slot.taken, 0, 0
        slot.given, slot.given_position = slot.taken, 0
        slot.awaits_peers = slot.epoch_begun = slot.commits_at = slot.saving = 0
        slot.mark_synced()
        return steps, len(spans)

    def rewind(self, member: Member, spans: list[Span], position: int) -> None:
        """Batches that a worker has trained on will never reach the center, and so come again."""
        self._owe(self._owed | dict.fromkeys(spans, member))
        slot = self._block.slots[member.rank]
        slot.position = slot.synced_position = min(position, slot.position)

    def claim(self, member: Member, before: int, batch_size: int) -> Span | None:
        """The oldest batch that is owed, if it begins before that position."""
        if self._block.owed_from >= before:
            return None
        begin, end = oldest = next(iter(self._owed))
        span, giver = (begin, min(end, begin + batch_size)), self._owed.pop(oldest)
        self._block.slots[member.rank].hold(span)
        self._offered[member] = before
        self._owe(self._owed | {(span[1], end): giver})
        return span

    def wait(self, member: Member, data_ends: int, caller: Caller) -> None:
        self._roster.move(member, Status.WAITING, caller)
        self._data_ends[member] = data_ends

    def wake(self, member: Member, proceed: messages.Proceed) -> None:
        """Let a worker that waits go on, if batches have come back or none can any more."""
        batches = self._block.owed_from < self._data_ends[member] and not proceed.stop
        if batches or proceed.stop or not any(map(self._may_give_back, self._roster.training())):
            member.answer(replace(proceed, batches=batches))
            self._roster.move(member, Status.TRAINING)

    def require_all_trained(self, epochs_promised: bool) -> list[str]:
        """For a run that is about to say that it has been through its data. A script may choose
        to leave some out, unless the config counts the epochs. Returns what it has left out.
        """
        remarks = []
        self._require_nothing_owed()
        for machine in self._machines_behind():
            remarks.append(f"machine {machine} left early, and nobody has trained on its share")
        streams = self._block.streams and not self.budget_in_steps
        for member in self._roster.workers() if self._config.run.deterministic or streams else []:
            name, slot = self._roster.name(member), self._block.slots[member.rank]
            behind, share = slot.epoch < self.epochs, "nobody has trained on its share of the data"
            if not member.done and (behind or not streams):
                raise Error(f"{name} is gone, and {share}; --resume does")
            if slot.position and behind:
                remarks.append(f"{name} left early, and {share}")
        if remarks and epochs_promised:
            raise Error(remarks[0])
        return remarks

    def position(self) -> Position:
        """Workers may be drawing meanwhile. Read in this order, no batch falls between."""
        block, size = self._block, self._roster.size
        examples, cursor = self._examples(), block.cursor
        held = [s for slot in block.slots[:size] for s in slot.untrained()]
        owed, steps = _taken([*self._owed, *held], cursor), self._steps()
        order = self.budget_in_steps, bool(block.whole_permutation)
        streams = [slot.synced_position for slot in block.slots[: size * block.streams]]
        spans = self.epoch_size, cursor, owed
        return Position(examples, *spans, steps, *order, dict(self._others), streams)

    def place(self, workers: list[WorkerSummary], every_step: bool) -> tuple[Place, int]:
        """As far as the other machines get this one's work with their next join, and its examples
        by then. They may have had `every_step` already, as its gradients.
        """
        position, slots = self.position(), self._block.slots[: self._roster.size]
        examples = sum(slot.examples for slot in slots)
        if not every_step:
            examples = sum(slot.synced_examples for slot in slots)
            position = functools.reduce(self.without_unsynced, self._roster.workers(), position)
        epoch, script_epoch = min((slot.resume_epoch, slot.script_epoch) for slot in slots)
        streamed = min(slot.synced_position for slot in slots)
        behind = messages.WorkerState(0, 0, epoch, streamed, 0, script_epoch)
        streams = [slot.position for slot in slots] if every_step else position.streams
        spans = self.epoch_size, position.cursor, position.owed
        return Place(*spans, behind, workers, self.epochs, streams * self._block.streams), examples

    def note_joined(self, machine: int, place: Place, examples: int) -> None:
        """The center holds that machine's work up to there."""
        self._others[machine], self._others_examples[machine] = place, examples

    def without_unsynced(self, position: Position, member: Member) -> Position:
        """`position`, as if the worker had made no step since its latest exchange."""
        slot = self._block.slots[member.rank]
        owed = _taken([*position.owed, *slot.unsynced()], position.cursor)
        examples = max(position.examples - slot.unsynced_examples, 0)
        steps = max((position.steps or 0) - (slot.steps - slot.synced_at), 0)
        return replace(position, examples=examples, owed=owed, steps=steps)

    def restore(self, position: Position) -> None:
        self._block.earlier_examples, self._block.cursor = position.examples, position.cursor
        self._block.epoch_size = position.epoch_size or 0
        self.budget_in_steps = position.budget_in_steps
        self._block.whole_permutation = position.whole_permutation
        self._others = dict(position.others)
        self._owe(dict.fromkeys(position.owed))

    def _require_nothing_owed(self) -> None:
        """A batch of a finished epoch may stay untrained only by the script's own choice.

        That takes a worker which was drawing owed batches, or held this one, and which then left
        its loop and ended well.
        """
        end = min(self.epochs, self._config.stop.epochs or NEVER) * (self.epoch_size or 0)
        declined = max((before for m, before in self._offered.items() if m.done), default=0)
        for (begin, _), giver in self._owed.items():
            if begin < end and giver and not giver.done:
                name = self._roster.name(giver)
                raise Error(f"nobody was left to train on {name}'s last batches; --resume does")
            if declined <= begin < end and not (giver or self.budget_in_steps):
                raise Error(
                    f"the checkpoint owes batches of epoch {begin // self._block.epoch_size}, and "
                    "no worker has trained on them; resume with a script that loops over "
                    "worker.epochs() and the run's batches"
                )

    def _examples(self) -> int:
        """The run's count has other machines' examples before the center has their work."""
        if not self._machines.several:
            return int(self._block.examples)
        own = sum(slot.examples for slot in self._block.slots[: self._roster.size])
        return int(self._block.earlier_examples + own + sum(self._others_examples.values()))

    def _steps(self) -> int:
        """This machine's share of those that the center has had."""
        machines, block = self._machines, self._block
        if not machines.several or block.in_rounds:
            return block.steps_taken
        steps = [slot.steps for slot in block.slots[: machines.own]]
        steps += [worker.steps for place in self._others.values() for worker in place.workers]
        return int(sum(steps) * machines.own // machines.size)

    def _machines_behind(self) -> list[int]:
        """Once all have ended: those that have been through fewer epochs than another."""
        if self.budget_in_steps or not self.epoch_size:  # then no machine has a share to finish
            return []
        epochs = {machine: place.epochs for machine, place in self._others.items()}
        epochs[self._machines.index] = self.epochs
        return sorted(machine for machine in epochs if epochs[machine] < max(epochs.values()))

    def _may_give_back(self, member: Member) -> bool:
        slot = self._block.slots[member.rank]
        in_loop = time.monotonic() < slot.iterating_until + UNWINDING_SECONDS
        return bool(in_loop and slot.taken > slot.trained and not slot.loop_ended)

    def _owe(self, spans: dict[Span, Member | None]) -> None:
        self._owed = {span: spans[span] for span in sorted(spans) if span[0] < span[1]}
        self._block.owed_from = next(iter(self._owed))[0] if self._owed else NEVER


def _taken(spans: Iterable[Span], cursor: int) -> list[Span]:
    """A worker notes a batch just before it moves the cursor past it."""
    return sorted({span for span in spans if span[0] < cursor})
