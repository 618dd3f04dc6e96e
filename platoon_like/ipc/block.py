"""The control block: the words that workers and the controller share without messages."""

import ctypes
import enum
from ctypes import c_char, c_double, c_int16, c_int64
from typing import Self

from platoon_like.center import native
from platoon_like.center.locks import Counter, Locks
from platoon_like.config.schema import MAX_WORKERS, NEVER
from platoon_like.ipc.notes import SharedNote
from platoon_like.system import shared_memory

MAX_UNTRAINED = 1024  # batches that one worker may hold, and still pass on if it dies
STREAM_EPOCH = 2**40  # the data positions in an epoch of a stream, whose length is unknown

Span = tuple[int, int]  # data positions [begin, end): epoch × examples an epoch + offset


class Halt(enum.IntEnum):
    NO = 0
    STOP = 1  # loops end, and the run finishes normally
    ABORT = 2  # the run failed or was interrupted: workers exit


class Phase(enum.IntEnum):
    """How the workers now exchange. Each side of a run has a class for each, in its `phases/`."""

    ASYNCHRONOUS = 0
    ROUNDS = 1
    LOCKSTEP = 2


class Slot(ctypes.Structure):
    """One rank's counters, which only its worker writes while it lives. They outlive the worker."""

    _fields_ = (
        ("steps", c_int64),
        ("syncs", c_int64),
        ("synced_at", c_int64),  # its steps at the latest exchange
        ("unsynced_examples", c_int64),  # its examples since then
        ("synced_examples", c_int64),  # its examples before then, since the controller began
        ("synced_position", c_int64),  # its `position` at the latest exchange
        ("epoch", c_int64),  # the epoch of the data that it is in
        ("epoch_begun", c_int64),  # inside epochs(), 1 + `epoch` at that epoch's start; else 0
        ("script_epoch", c_int64),  # how many epochs of epochs() the script has finished
        ("position", c_int64),  # in a deterministic run or a stream: the end of its last batch
        ("taken", c_int64),  # batches written to `_spans`
        ("given", c_int64),  # those of them that the script has been given
        ("given_position", c_int64),  # what `position` will be once it has trained on them
        ("trained", c_int64),  # those of them that were trained on
        ("synced_batches", c_int64),  # those that were trained on before the latest exchange
        ("iterating_until", c_double),  # when it left the run's batches; infinity while in them
        ("loop_ended", c_double),  # when it was last told that there is no more to train on
        ("sync_seconds", c_double),
        ("wait_seconds", c_double),
        ("validation_seconds", c_double),
        ("staleness", c_int64),  # the others' exchanges between its latest two
        ("distance", c_double),  # from the center, at the latest exchange that measured it
        ("persistence", c_double),  # of its own moves when apart, or 0 until that is measured
        ("awaits_peers", c_int64),  # whether it has long been waiting for the others' gradients
        ("commits_at", c_int64),  # once this many passes are over, the others have its gradients
        ("saving", c_int64),  # whether it is writing its state
        ("results_seen", c_int64),  # how many results of validations the script has been given
        ("steps_irregularly", c_int64),  # as in `WorkerSummary`
        ("_padding", c_char * 24),
        ("_spans", c_int64 * 2 * MAX_UNTRAINED),  # a ring of the batches that it has taken
        ("note", SharedNote),  # what it tells the others in lockstep with its latest gradients
    )

    @property
    def examples(self) -> int:
        """The rank's examples since the controller began. This order of reads counts none twice."""
        return int(self.synced_examples + self.unsynced_examples)

    @property
    def resume_epoch(self) -> int:
        """The epoch at which this rank would resume: a script begins an unfinished epoch again."""
        return int(begun - 1 if (begun := self.epoch_begun) else self.epoch)

    def hold(self, span: Span) -> None:
        self._spans[self.taken % MAX_UNTRAINED][:] = span
        self.taken += 1

    def untrained(self) -> list[Span]:
        return self._since(self.trained)

    def unsynced(self) -> list[Span]:
        """The batches whose work has not reached the center."""
        return self._since(self.synced_batches)

    def mark_trained(self) -> None:
        self.trained = self.given
        self.position: int = max(self.given_position, self.position)

    def mark_synced(self) -> None:
        self.synced_at, self.synced_batches = self.steps, self.trained
        self.unsynced_examples, self.synced_examples = 0, self.examples
        self.synced_position = self.position

    def _since(self, first: int) -> list[Span]:
        numbers = range(max(first, (taken := self.taken) - MAX_UNTRAINED), taken)
        return [tuple(self._spans[number % MAX_UNTRAINED]) for number in numbers]


class Block(ctypes.Structure):
    """The shared memory in which a run keeps its locks, counters and flags.

    The controller counts its writes in `changes`, so a step need only watch that one word.
    """

    _fields_ = (
        ("locks", Locks),
        # Advanced by every worker, atomically.
        ("asynchronous_examples", c_int64),
        ("cursor", c_int64),  # the next data position to hand out
        ("all_syncs", c_int64),
        ("lockstep_examples", c_int64),  # every worker in lockstep writes the same number here
        ("streams", c_int64),  # whether the data is a stream, of which each rank has its own share
        ("_padding", c_char * 24),
        # Written by the controller.
        ("changes", c_int64),
        ("halt", c_int64),
        ("training", c_int64),  # p, the number of workers now training
        ("revision", c_int64),  # counts live changes to the settings
        ("validate_at", c_int64),  # the examples at which a worker should offer to validate
        ("checkpoint", c_int64),  # counts the checkpoints that workers were asked for
        ("owed_from", c_int64),  # the first data position that waits for another worker
        ("interrupted", c_int64),  # whether a signal is ending the run
        ("started", c_double),  # time.monotonic() less the seconds trained so far
        ("measured_tau", c_int64),
        ("phase", c_int64),
        ("workers", c_int64),  # on this machine
        ("lead", c_int64),  # the rank that does what only one worker may, such as going first
        ("earlier_examples", c_int64),  # the examples of the checkpoint that the run resumes from
        ("round_examples", c_int64),
        ("others_examples", c_int64),  # other machines' examples, apart from those in lockstep
        ("round_at", c_int64),  # the examples at which workers in lockstep should come to a round
        ("group_size", c_int64),
        ("results", c_int64),  # counts the validations
        ("earlier_steps", c_int64),  # the run's steps that no slot counts
        ("round_steps", c_int64),  # all steps, as of the latest round
        ("round_workers", c_int64),  # how many workers took part in that round
        ("whole_permutation", c_int64),  # whether even a huge epoch is shuffled in memory
        ("epoch_size", c_int64),  # this machine's positions in an epoch, or 0 until that is known
        ("recalled", c_int64),  # whether workers that train apart must come back to lockstep
        ("apart_seconds", c_double),  # `Timings.apart_seconds`, for the workers' evidence
        # For lockstep on several machines. While `summing` is odd, the controller is adding the
        # other machines' gradients.
        ("summing", Counter),
        ("others_note", SharedNote),
        ("_note_padding", c_char * 24),
        ("group", c_int16 * MAX_WORKERS),  # the ranks in lockstep, longest-serving first
        ("slots", Slot * (MAX_WORKERS + 1)),  # the last is a dedicated validator's
    )

    @classmethod
    def create(cls, name: str, workers: int = 1) -> Self:
        block = cls.from_buffer(shared_memory.create(name, ctypes.sizeof(cls)))
        block.locks.initialise()
        block.validate_at = block.owed_from = NEVER
        block.measured_tau, block.workers, block.round_workers = 1, workers, workers
        return block

    @classmethod
    def attach(cls, name: str) -> Self:
        return cls.from_buffer(shared_memory.attach(name))

    def address_of(self, field: str) -> int:
        offset: int = getattr(Block, field).offset
        return ctypes.addressof(self) + offset

    @property
    def in_rounds(self) -> bool:
        return bool(self.phase != Phase.ASYNCHRONOUS)

    @property
    def examples(self) -> int:
        """All the run's examples. Each phase counts its own, so that each word has one writer."""
        return int(self.asynchronous_examples + self.examples_elsewhere)

    @property
    def examples_elsewhere(self) -> int:
        """The run's examples outside this machine's asynchronous phase.

        If they change during that phase, the controller calls `notify`.
        """
        in_rounds = self.round_examples + self.lockstep_examples
        return int(self.earlier_examples + in_rounds + self.others_examples)

    @property
    def steps_taken(self) -> int:
        """The steps of all workers, whether or not a round has counted them."""
        return int(self.earlier_steps + sum(slot.steps for slot in self.slots[: self.workers]))

    def steps(self, own: Slot | None = None) -> int:
        """The steps of all workers, as schedules and budgets count them.

        Between two rounds a worker assumes that the others keep the pace of its `own` slot, so
        that all workers meet the same numbers, whatever their timing.
        """
        if not self.in_rounds:
            return self.steps_taken
        since = own.steps - own.synced_at if own else 0
        return int(self.round_steps + since * self.round_workers)

    def notify(self) -> None:
        """Make every worker look at the block again at its next step."""
        native.add(self.address_of("changes"), 1)
