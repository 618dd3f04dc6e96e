"""What workers in lockstep tell each other with their gradients, so that all decide alike."""

import ctypes
import functools
import operator
from collections.abc import Iterable, Sequence

import msgspec

from platoon_like.config.warmup import Evidence, pooled
from platoon_like.errors import Error

NOTE_BYTES = 12288


class LockstepNote(msgspec.Struct, array_like=True):
    weight: int  # of this worker's gradients in the mean
    examples: int  # the worker's examples that the run has yet to count
    batch: int  # the examples of the step under way, as far as they are known
    round_at: int  # the run's examples at which it wants a round with the controller
    rates: list[float]
    eta: float | None
    skips: bool = False  # it has no gradients to give
    not_finite: str | None = None  # the name of its first gradient that is not finite
    unused: bytes = b""  # a bit for each tensor that has no gradient
    optimizer: int | None = None  # the optimizer whose gradients it gives, or None for all
    evidence: Evidence | None = None
    squares: list[float] = []  # its own gradients' squared norms, if their agreement is due

    @property
    def gives(self) -> bool:
        return bool(self.weight) and not self.skips


_DECODER = msgspec.msgpack.Decoder(LockstepNote)


class SharedNote(ctypes.Structure):
    """Room for one LockstepNote in shared memory."""

    _fields_ = (("_size", ctypes.c_int64), ("_data", ctypes.c_uint8 * NOTE_BYTES))

    def write(self, note: LockstepNote) -> None:
        if len(data := msgspec.msgpack.encode(note)) > NOTE_BYTES:
            raise Error("allreduce takes at most 600 parameter groups and 16,000 tensors")
        ctypes.memmove(self._data, data, len(data))
        self._size = len(data)

    def read(self) -> LockstepNote:
        return _DECODER.decode(ctypes.string_at(self._data, self._size))


def as_bytes(bits: int) -> bytes:
    return bits.to_bytes(-(-bits.bit_length() // 8))


def unused_by_all(notes: Iterable[LockstepNote]) -> int:
    bits = [int.from_bytes(note.unused) for note in notes if note.gives]
    return functools.reduce(operator.and_, bits) if bits else 0


def pooled_evidence(notes: Iterable[LockstepNote]) -> Evidence | None:
    return pooled(each) if (each := [note.evidence for note in notes if note.evidence]) else None


def summed_squares(notes: Sequence[LockstepNote]) -> list[float]:
    """Sum the notes' squared norms. The result is empty unless every worker has measured them."""
    return [sum(each) for each in zip(*(note.squares for note in notes), strict=False)]


def combine(notes: Sequence[LockstepNote]) -> LockstepNote:
    """Merge several workers' notes into one that has the same effect."""
    return msgspec.structs.replace(
        notes[0],
        weight=sum(note.weight for note in notes),
        examples=sum(note.examples for note in notes),
        batch=sum(note.batch for note in notes),
        round_at=min(note.round_at for note in notes),
        skips=any(note.skips for note in notes),
        not_finite=next((note.not_finite for note in notes if note.not_finite), None),
        unused=as_bytes(unused_by_all(notes)),
        evidence=pooled_evidence(notes),
        squares=summed_squares(notes),
    )
