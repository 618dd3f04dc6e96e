"""Finding the tensors that a script has written to itself, as by loading or by swapping an EMA."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

SAMPLES = 16  # of each tensor, since a write through `.data` leaves no other trace
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Written(NamedTuple):
    names: frozenset[str] = frozenset()
    new_weights: bool = False  # some parameter is seen to have other values

    def __or__(self, other: "Written") -> "Written":
        return Written(self.names | other.names, self.new_weights or other.new_weights)


class Writes:
    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._names = [name for name, tensor in tensors.items() if tensor.numel()]
        self._tensors = [tensors[name] for name in self._names]
        self._parameters = {n for n in self._names if isinstance(tensors[n], torch.nn.Parameter)}
        self._addresses: list[int] = []
        self._views: list[torch.Tensor] = []
        self._mark: tuple[list[int], torch.Tensor] | None = None
        self._is_exact = False
        self._touched: set[str] = set()  # between the two steps before, as by a clamp

    def mark(self, exactly: bool = False) -> None:
        """To be exact it reads the whole model, which is too slow for every step."""
        self._is_exact = exactly
        self._mark = self._read()

    def forget(self) -> None:
        """Until the next mark, no write is the script's own."""
        self._mark = None

    def renew(self) -> None:
        """Move the mark, if there is one, past a write of ours."""
        self._mark = self._mark and self._read()

    def since_the_mark(self) -> Written:
        return self._compare()[0]

    def take(self) -> Written:
        """The same, as training goes on. It forgets the mark."""
        if not self._mark:
            return Written()
        written, self._touched = self._compare()
        self.forget()
        return written

    def _compare(self) -> tuple[Written, set[str]]:
        if not self._mark:
            return Written(), set()
        (versions, samples), (old_versions, old_samples) = self._read(), self._mark
        counts = zip(self._names, versions, old_versions, strict=True)
        touched, changed = {name for name, now, was in counts if now != was}, set[str]()
        if not torch.equal(samples, old_samples := old_samples.to(samples)):
            parts = torch.split(
                (samples != old_samples).cpu(), 1 if self._is_exact else list(map(len, self._views))
            )
            changed = {name for name, part in zip(self._names, parts, strict=True) if part.any()}
        names = changed | (touched - self._touched)
        if 2 * len(changed & self._parameters) > len(self._parameters):
            names |= self._parameters  # the samples may have missed an embedding's used rows
        return Written(frozenset(names), bool(changed & self._parameters)), touched

    def _read(self) -> tuple[list[int], torch.Tensor]:
        versions = [tensor._version for tensor in self._tensors]
        if self._is_exact:
            return versions, torch.stack(list(map(_checksum, self._tensors)))
        if (addresses := [tensor.data_ptr() for tensor in self._tensors]) != self._addresses:
            self._addresses, self._views = addresses, list(map(_spaced, self._tensors))
        return versions, torch.cat(self._views).nan_to_num()


def _spaced(tensor: torch.Tensor) -> torch.Tensor:
    """A view of evenly spaced elements. An odd stride keeps them out of one column."""
    count = min(SAMPLES, tensor.numel())
    return tensor.detach().as_strided([count], [(tensor.numel() // count - 1) | 1])


def _checksum(tensor: torch.Tensor) -> torch.Tensor:
    bits = tensor.detach().as_strided([tensor.numel()], [1]).view(INTEGERS[tensor.element_size()])
    return bits.sum(dtype=bits.dtype).long()
