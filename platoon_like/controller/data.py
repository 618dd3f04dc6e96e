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
    """A batch is owed if it was handed out and not trained on. Workers draw owed batches first."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._owed: dict[Span, Member | None] = {}  # in order, each with the member that had it
        self._data_ends: dict[Member, int] = {}  # the data's end, as each waiting worker sees it
        self.fingerprints: dict[str, int] = {}
        self.budget_in_steps = False
        self._offered: dict[Member, int] = {}  # up to where each has asked for owed batches
        self.epoch_examples: int | None = None  # an epoch's examples on all machines
        self._others: dict[int, Place] = {}
        self._others_examples: dict[int, int] = {}

    @property
    def epochs(self) -> int:
        """How many epochs the worker that is furthest ahead has finished."""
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
        """Take back a departed worker's batches. Returns its lost steps and the batches' number."""
        slot = self._block.slots[member.rank]
        steps, spans = slot.steps - slot.synced_at, _taken(slot.untrained(), self._block.cursor)
        self._owe(self._owed | dict.fromkeys(spans, member))
        slot.trained, slot.iterating_until, slot.loop_ended = slot.taken, 0, 0
        slot.given, slot.given_position = slot.taken, 0
        slot.awaits_peers = slot.epoch_begun = slot.commits_at = slot.saving = 0
        slot.mark_synced()
        return steps, len(spans)

    def rewind(self, member: Member, spans: list[Span], position: int) -> None:
        """Owe batches again that a worker has trained on, but that will never reach the center."""
        self._owe(self._owed | dict.fromkeys(spans, member))
        slot = self._block.slots[member.rank]
        slot.position = slot.synced_position = min(position, slot.position)

    def claim(self, member: Member, before: int, batch_size: int) -> Span | None:
        """Hand a worker the oldest owed batch, if that begins before the position `before`."""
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
        """Raise Error if the run may not say that it has been through its data.

        A script may choose to leave some data out, unless the config counts the epochs. Returns
        a remark on each part that it has left out.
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
        """The run's place in its data, for a checkpoint.

        Workers may be drawing meanwhile. The cursor is read before their slots, so that no batch
        is missed.
        """
        block, size = self._block, self._roster.size
        examples, cursor = self._examples(), block.cursor
        held = [s for slot in block.slots[:size] for s in slot.untrained()]
        owed, steps = _taken([*self._owed, *held], cursor), self._steps()
        order = self.budget_in_steps, bool(block.whole_permutation)
        streams = [slot.synced_position for slot in block.slots[: size * block.streams]]
        spans = self.epoch_size, cursor, owed
        return Position(examples, *spans, steps, *order, dict(self._others), streams)

    def place(self, workers: list[WorkerSummary], every_step: bool) -> tuple[Place, int]:
        """This machine's place in its data and its examples, as the next join will carry them.

        A join carries only the steps that workers have exchanged. With `every_step`, as in
        lockstep, the other machines have had all the steps already, as gradients.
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
        """Note that this center now holds another machine's work up to `place`."""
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
                    "no worker has trained on them; resume with a script that loops over the "
                    f"run's batches, in at least {self.epochs} of worker.epochs()"
                )

    def _examples(self) -> int:
        """The examples whose work this center holds. The run's own count may be ahead of that."""
        if not self._machines.several:
            return int(self._block.examples)
        own = sum(slot.examples for slot in self._block.slots[: self._roster.size])
        return int(self._block.earlier_examples + own + sum(self._others_examples.values()))

    def _steps(self) -> int:
        """This machine's share of the steps whose work this center holds."""
        machines, block = self._machines, self._block
        if not machines.several or block.in_rounds:
            return block.steps_taken
        steps = [slot.steps for slot in block.slots[: machines.own]]
        steps += [worker.steps for place in self._others.values() for worker in place.workers]
        return int(sum(steps) * machines.own // machines.size)

    def _machines_behind(self) -> list[int]:
        """The machines that have ended with fewer epochs than another machine."""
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
    """The spans that were really taken. A worker notes a batch before it moves the cursor."""
    return sorted({span for span in spans if span[0] < cursor})
