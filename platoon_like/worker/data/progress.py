"""`worker.progress`, and what a script is told when that cannot follow its training."""

import warnings

from platoon_like.config.schema import NEVER
from platoon_like.errors import UsageError
from platoon_like.worker.connection import Connection
from platoon_like.worker.data.epochs import Epochs

BUDGETS = "loop over worker.iterations(n), or set stop.steps or stop.examples"


class Progress:
    def __init__(self, connection: Connection, epochs: Epochs) -> None:
        self._slot, self._epochs = connection.slot, epochs
        self._read_at = -1, 0  # the epoch and the worker's steps at the latest reading

    def read(self, training: bool) -> float:
        if training and not self._epochs.progress_is_smooth:
            self._complain()
        return self._epochs.progress

    def _complain(self) -> None:
        """Tell the script that progress does not move, unless it reads it only once an epoch."""
        (epoch, steps), self._read_at = self._read_at, (self._slot.epoch, self._slot.steps)
        within_an_epoch = epoch == self._slot.epoch and steps != self._slot.steps
        unknown = f"only worker.loader() on an indexed dataset knows an epoch's length; {BUDGETS}"
        if self._epochs.planned == NEVER:
            text = f"worker.progress stays 0, because the run has no budget; {BUDGETS}"
            warnings.warn(text, stacklevel=4)
        elif within_an_epoch and self._epochs.planned == 1:
            raise UsageError(f"worker.progress would stay 0, because {unknown}")
        elif within_an_epoch:
            text = f"worker.progress moves only as an epoch ends, because {unknown}"
            warnings.warn(text, stacklevel=4)
