"""Noticing that a script writes to its weights at every step, which private weights cannot follow.

A clamp or a mask would not hold for them. Putting earlier weights back, as SAM does, would undo
the center's moves.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

WRITES = "the script writes to its weights between its optimizer's steps"
_WORDS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Writes:
    """It watches one whole step. Call `mark` wherever the script gets control, and `check` wherever
    it gives that up. Versions show a write that changes nothing yet, and checksums one by `.data`.
    """

    def __init__(self, parameters: Sequence[Tensor], device: torch.device) -> None:
        self._parameters, self._device = parameters, device
        self._marked: tuple[list[int], Tensor] | None = None
        self._has_stepped = self._is_over = False
        self.found = torch.zeros((), dtype=torch.bool, device=device)

    def mark(self, after_optimizer: bool = False) -> None:
        if self._parameters and not self._is_over:
            self._marked, self._has_stepped = self._look(), self._has_stepped or after_optimizer

    def check(self, before_forward: bool = False) -> None:
        if self._marked:
            (versions, sums), (new_versions, new_sums) = self._marked, self._look()
            self.found |= (sums != new_sums).any() | (versions != new_versions)
            self._marked, self._is_over = None, before_forward and self._has_stepped

    def _look(self) -> tuple[list[int], Tensor]:
        return [each._version for each in self._parameters], checksums(
            self._parameters, self._device
        )


def checksums(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """The sum of each tensor's bits, which is the same on every device and in every order."""
    words = (each.detach().view(_WORDS[each.element_size()]) for each in tensors)
    return torch.stack([each.sum(dtype=each.dtype).to(device, torch.int64) for each in words])
