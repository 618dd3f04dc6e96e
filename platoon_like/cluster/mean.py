"""The machines' mean of one flat tensor. Each sends its own change since the latest mean."""

from collections.abc import Sequence

import torch
from torch import Tensor

from platoon_like.cluster import bits
from platoon_like.cluster.link import CHUNK_ELEMENTS, Link


class Mean:
    """The mean is `value`, with the same bits on every machine. A machine puts its center in `own`.

    After an update, the center is to be corrected by `value - own`. Whatever it has not sent then
    remains in its difference from `value`, and so goes with a later update.
    """

    def __init__(self, link: Link, size: int, dtype: torch.dtype, device: str) -> None:
        self._link, self._size = link, size
        padded = size + -size % (bits.BLOCK * link.count)
        self.value, self.own = torch.zeros(2, padded, dtype=dtype, device=device)
        self._unsent: Tensor | None = (
            None  # what coding has left of this machine's slice of the mean
        )

    def update(self, share: float) -> None:
        """Update the mean with nothing left unsent. `share` is this machine's weight in it."""
        unsent, self._unsent = self._unsent, None
        for begin in range(0, len(self.value), CHUNK_ELEMENTS):
            span = slice(begin, begin + CHUNK_ELEMENTS)
            change = self._change(span).mul_(share)
            if unsent is not None:
                start = self._link.index * len(unsent) - begin  # of the slice, in this chunk
                part = unsent[max(-start, 0) : max(len(change) - start, 0)]
                change[max(start, 0) :][: len(part)] += part
            self.value[span] += self._link.sum(change)

    def update_buffer(self) -> None:
        """Average each element over the machines that have changed it, so a mask stays 0 or 1."""
        change = self._change(slice(None))
        changers = self._link.sum((change != 0).to(change.dtype))
        self.value += self._link.sum(change).div_(changers.clamp_(min=1))

    def update_by_bits(self, shares: Sequence[float]) -> None:
        """Update the mean by one-bit codes. `own` becomes what the other machines have decoded."""
        self.own[self._size :] = self.value[self._size :]
        code = bits.encode(self.own, self.value).cpu()
        bits.decode(code, [1], self.value, out=self.own)
        if self._link.count == 2:  # slices would save no bytes
            bits.decode(self._link.gather(code), shares, self.value, out=self.value)
        else:
            slices = self._link.gather(self._average_own_slice(code, shares))
            bits.decode(slices, [1], self.value, out=self.value)

    def _average_own_slice(self, code: Tensor, shares: Sequence[float]) -> Tensor:
        """Average one slice of all machines' codes, and return the code of that mean.

        Each machine takes one slice, so a link's bytes do not grow with the number of machines.
        """
        count = self._link.count
        if self._unsent is None:
            self._unsent = self.value.new_zeros(len(self.value) // count)
        codes = self._link.swap(code.view(count, -1))
        bits.decode(codes, shares, self._unsent, out=self._unsent)
        code = bits.encode(self._unsent).cpu()
        bits.decode(code, [-1], self._unsent, out=self._unsent)
        return code

    def _change(self, span: slice) -> Tensor:
        change = torch.sub(self.own[span], self.value[span])
        return change.nan_to_num_(0)  # a constant may be infinite
