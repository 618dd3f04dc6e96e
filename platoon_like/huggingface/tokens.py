"""`average_tokens_across_devices`: every token of a step weighs the same, whoever has it."""

from typing import Any

MEMORY = 100  # steps


class Tokens:
    def __init__(self, workers: int) -> None:
        self._workers, self._steps = workers, 0
        self._usual: Any = 0.0
        self.weight: Any = None  # in the mean of the gradients, unless that goes by examples

    def count(self, tokens: Any) -> None:
        """Those that the loss of the coming step is a mean over, if the trainer knows."""
        self.weight = tokens if self._workers > 1 else None
        if self.weight is not None:
            self._steps += 1
            self._usual = self._usual + (tokens - self._usual) / min(self._steps, MEMORY)

    def weigh(self, loss: Any) -> Any:
        """For a worker that steps by itself. It takes the others to have the usual number."""
        if self.weight is None:
            return loss
        in_all = self.weight + (self._workers - 1) * self._usual
        return loss * (self._workers * self.weight / in_all)
