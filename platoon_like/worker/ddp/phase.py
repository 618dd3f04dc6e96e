"""A rank's events, and the phase in which it does nothing about them: plain DDP.

A **pass** here is a backward pass in which DDP would average the gradients. All ranks make the
same ones, whereas after the switch one of them may skip an optimizer step alone. So passes are
what the ranks count, and the end of one is where they may talk, since DDP itself would.
"""

from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import Optimizer

from platoon_like.worker.ddp.collectives import Collectives
from platoon_like.worker.ddp.model import Wrapped


class Phase:
    follows_passes = False

    def holds(self, ddp: DDP) -> bool:
        """Whether DDP is kept from averaging, as by `no_sync()`."""
        return False

    def shares(self, module: Module) -> bool:
        """Whether some of its weights are in the center."""
        return False

    def begin_forward(self) -> None:
        """One that trains."""

    def end_forward(self) -> None:
        """One that has gradients."""

    def begin_backward(self, ddp: DDP, wrapped: Wrapped) -> None:
        """It is a pass if `wrapped.syncs`."""

    def begin_wait(self) -> None:
        """For DDP's collectives, with nothing else to do."""

    def end_wait(self) -> None:
        """They are over."""

    def end_pass(self, ddp: DDP) -> "Phase":
        """Returns the phase that follows."""
        return self

    def begin_step(self, optimizer: Optimizer) -> None:
        """Of any optimizer."""

    def end_step(self, optimizer: Optimizer) -> None:
        """Of any optimizer."""

    def look(self) -> None:
        """The script is about to evaluate, save, copy or load the model."""

    def give_way(self, reason: str, collectives: Collectives | None = None) -> "Phase":
        """Be plain DDP from here. All ranks call it together, after a look."""
        return self

    def capture(self) -> "Phase":
        """A CUDA graph is being captured, whose replays have no events."""
        return self

    def close(self) -> None:
        """The script has ended."""
