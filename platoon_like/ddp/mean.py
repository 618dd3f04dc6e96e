"""The mean of a flat tensor over all ranks, sent in few bits.

Each rank owns a slice. It receives the others' codes for that slice, and sends back their sum in
code. So all ranks decode the same bytes, and are equal to the bit. The ranks of one machine combine
first, so that a link's bytes grow neither with them nor with the machines.
"""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.futures import Future

from platoon_like.cluster.bits import BLOCK
from platoon_like.ddp import codes
from platoon_like.ddp.codes import blocks_of
from platoon_like.ddp.devices import Device, Mark

MACHINE_BITS = 8  # at least, among the ranks of a machine that has others to talk to


class Level(NamedTuple):
    """Ranks that sum their values, and those among them that own one slice each."""

    members: list[int]
    owners: list[int]


def levels_of(machines: Sequence[Hashable], rank: int) -> list[Level]:
    """The levels that a rank sums on, from each rank's machine.

    Every machine has as many owners as the smallest has ranks. The owners of the same slice then
    form the second level. A rank that owns nothing follows the first slice's, and sends nothing.
    """
    by_machine: dict[Hashable, list[int]] = {}
    for each, machine in enumerate(machines):
        by_machine.setdefault(machine, []).append(each)
    if len(by_machine) in (1, len(machines)):
        return [Level(everyone := list(range(len(machines))), everyone)]
    neighbours = by_machine[machines[rank]]
    owners = neighbours[: min(map(len, by_machine.values()))]
    place = owners.index(rank) if rank in owners else 0
    across = sorted(ranks[place] for ranks in by_machine.values())
    return [Level(neighbours, owners), Level(across, across)]


def room_for(elements: int, bits: int) -> int:
    """The most bytes that one mean of so many elements holds, beside the tensor itself."""
    blocks = blocks_of(elements)
    chunks = 4 * min(blocks, codes.CHUNK_BLOCKS) * codes.BLOCK_BYTES[32]
    return blocks * (8 * codes.BLOCK_BYTES[bits] + codes.BLOCK_BYTES[32]) + chunks


class Mean:
    """All ranks must start their means in the same order, with the same sizes and bits.

    With `feedback`, a mean is always of the same tensor, and nothing is lost to its code: `sent`
    tells what went out for this rank, and an owner adds what it has rounded off to its next sum.
    """

    def __init__(
        self, group: Any, machines: Sequence[Hashable], device: Device, feedback: bool = False
    ) -> None:
        self._group, self._device, self._feedback = group, device, feedback
        self._rank, self._size = group.rank(), len(machines)
        self._levels = levels_of(machines, self._rank)
        self._slices = len(self._levels[0].owners) * len(self._levels[-1].owners)
        self._rounded_off: dict[int, Tensor] = {}  # by level
        self.sent: Tensor | None = None  # the code of this rank's values in the latest mean
        self.span: tuple[Mark, Mark] | None = None  # when the latest mean began and ended

    def start(self, values: Tensor, bits: int, sizes: Sequence[int] = ()) -> Future[Tensor]:
        """Begin to replace `values` by their mean. Leave them alone until the future is awaited.

        `values` may be made of tensors of those `sizes`. No two of them then share a block, in
        which the larger one's scale could drown the other.
        """
        return self._device.start(lambda: self.average(values, bits, sizes))

    def keep_feedback(self, kept: Tensor) -> None:
        """Between two means, forget what was rounded off wherever the flat `kept` is false."""
        kept = torch.nn.functional.pad(kept, (0, -len(kept) % (self._slices * BLOCK)))
        for depth, rounded_off in sorted(self._rounded_off.items()):
            owners = self._levels[depth].owners
            kept = kept.view(len(owners), -1)[
                owners.index(self._rank) if self._rank in owners else 0
            ]
            rounded_off *= kept

    def average(self, values: Tensor, bits: int, sizes: Sequence[int] = ()) -> Tensor:
        """What `start` runs in the background. Call it only from a job of the device's."""
        began = self._device.mark()
        parts = values.split_with_sizes(list(_joined(sizes or [len(values)])))
        edges = [0, *itertools.accumulate(blocks_of(len(part)) for part in parts)]
        spans = list(itertools.starmap(slice, itertools.pairwise(edges)))
        own_bits = bits if len(self._levels) == 1 else max(bits, MACHINE_BITS)
        code = codes.empty(edges[-1] + -edges[-1] % self._slices, own_bits, values.device)
        code[edges[-1] :].zero_()
        for part, span in zip(parts, spans, strict=True):
            codes.encode(part, code[span])
        terms = self._sum(code, bits)
        for part, span in zip(parts, spans, strict=True):
            codes.decode(terms[:, span], part, 1 / self._size)
        self.sent, self.span = code if self._feedback else None, (began, self._device.mark())
        return values

    def _sum(self, code: Tensor, bits: int, depth: int = 0) -> Tensor:
        """One or two codes, along a new first axis, which add up to the sum from that level up."""
        (members, owners), is_top = self._levels[depth], depth == len(self._levels) - 1
        if is_top and len(members) == 2:  # slices would save no bytes, and take a second round
            return self._send(code.expand(2, -1, -1), members, members)
        received = self._send(code.view(len(owners), -1, code.size(1)), members, owners)
        own = self._encode_sum(received, bits, depth)
        terms = own[None] if is_top else self._sum(own, bits, depth + 1)
        slices = self._send(terms.expand(len(members), -1, -1, -1), owners, members)
        return slices.transpose(0, 1).flatten(1, 2)

    def _encode_sum(self, received: Tensor, bits: int, depth: int) -> Tensor:
        total = received.new_empty(received.size(1) * BLOCK, dtype=torch.float32)
        codes.decode(received, total)
        if depth in self._rounded_off:
            total += self._rounded_off[depth]
        codes.encode(total, code := codes.empty(received.size(1), bits, total.device))
        if self._feedback:
            codes.decode(code[None], coded := torch.empty_like(total))
            self._rounded_off[depth] = total.sub_(coded).nan_to_num_(0, 0, 0)
        return code

    def _send(self, rows: Tensor, senders: list[int], receivers: list[int]) -> Tensor:
        """Each sender has a row for each receiver. Returns the senders' rows for this rank."""
        sends, receives = self._rank in senders, self._rank in receivers
        received = (rows.new_empty if receives else rows.new_zeros)((len(senders), *rows.shape[1:]))
        if rows.is_cpu:
            outgoing = dict(zip(receivers, rows, strict=True)) if sends else {}
            self._send_to_each(
                outgoing, dict(zip(senders, received, strict=True)) if receives else {}
            )
        else:
            self._group.alltoall_base(
                received if receives else received[:0],
                (rows if sends else rows[:0]).contiguous(),
                [int(receives and rank in senders) for rank in range(self._size)],
                [int(sends and rank in receivers) for rank in range(self._size)],
            ).wait()
        return received

    def _send_to_each(self, outgoing: dict[int, Tensor], incoming: dict[int, Tensor]) -> None:
        """Gloo sends only once the receiver has said that it is ready. In its all-to-all, that word
        queues behind the receiver's own data, so a link's two directions would take turns.
        """
        if self._rank in outgoing:
            incoming.pop(self._rank).copy_(outgoing.pop(self._rank))
        works = [self._group.recv([row], rank, 0) for rank, row in incoming.items()]
        works += [self._group.send([row.contiguous()], rank, 0) for rank, row in outgoing.items()]
        for work in works:
            work.wait()


def _joined(sizes: Sequence[int]) -> Iterator[int]:
    """The sizes, with each that fills whole blocks added to the next. That saves many calls."""
    total = 0
    for size in sizes:
        total += size
        if total % BLOCK:
            yield total
            total = 0
    if total:
        yield total
