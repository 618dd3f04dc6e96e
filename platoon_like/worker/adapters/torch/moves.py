"""Noticing that a module's tensors or layers were replaced, or that a frozen tensor changed."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch

PART = 128  # the tensors and layers in one part, which takes some 25 µs to check


class Moves:
    """Checks a model for such changes, and a large model in parts.

    Each part has tensors from all over the model, so a move of the whole model shows in any part.
    """

    def __init__(self, model: torch.nn.Module, frozen: Sequence[torch.Tensor]) -> None:
        tables = [t for m in model.modules() for t in (m._parameters, m._buffers, m._modules)]
        entries = [(table, name) for table in tables for name, _ in table.items()]
        entries.sort(key=lambda entry: not isinstance(operator.getitem(*entry), torch.Tensor))
        n = -(-len(entries) // PART) or 1
        self._parts = [_Part(tables[k::n], entries[k::n], frozen[k::n]) for k in range(n)]
        self._in_turn = itertools.cycle(self._parts)

    def found(self, parts: int | None) -> bool:
        """Whether anything has changed in the next `parts` parts or, with None, in any."""
        if parts is None or parts >= len(self._parts):
            return any(map(_Part.has_changed, self._parts))
        return any(map(_Part.has_changed, itertools.islice(self._in_turn, parts)))


class _Part:
    def __init__(
        self, tables: list[Any], entries: list[tuple[Any, str]], frozen: Sequence[torch.Tensor]
    ) -> None:
        self._tables, self._frozen = tables, frozen
        self._owners, self._names = [table for table, _ in entries], [name for _, name in entries]
        self._values = list(map(operator.getitem, self._owners, self._names))
        self._tensors = [value for value in self._values if isinstance(value, torch.Tensor)]
        self._seen = self._glance()

    def has_changed(self) -> bool:
        values = map(operator.getitem, self._owners, self._names)
        try:
            return any(map(operator.is_not, values, self._values)) or self._glance() != self._seen
        except KeyError:
            return True

    def _glance(self) -> list[Any]:
        frozen = [(tensor.requires_grad, tensor._version) for tensor in self._frozen]
        return [*map(len, self._tables), *map(torch.Tensor.data_ptr, self._tensors), *frozen]
