"""What a rule is told of the script, and the plainest rule, which leaves all to DDP."""

import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future
from torch.optim import Optimizer

from platoon_like.config import resolve
from platoon_like.config.schema import Config
from platoon_like.ddp.peers import Peers
from platoon_like.ddp.status import Status
from platoon_like.ddp.timer import StepTimer
from platoon_like.ddp.wrapped import Hook, Wrapped
from platoon_like.errors import Error

Scope = contextlib.AbstractContextManager[None]


@dataclass
class Run:
    """What the rules of one rank share."""

    config: Config  # with the changes that `set` has made
    peers: Peers
    timer: StepTimer
    status: Status
    modules: list[Wrapped]
    hook: Hook  # which leads to the `average` of whichever rule holds

    def hook_modules(self) -> None:
        for wrapped in self.modules:
            wrapped.hook(self.hook)

    def adopt(self, changes: Iterable[Mapping[str, Any] | None]) -> None:
        """Apply what `platoon-like set` has told any of the ranks."""
        for change in filter(None, changes):
            with contextlib.suppress(Error):  # another machine's `set` may have ruled it out
                sync = resolve.change(self.config.sync, change, self.peers.size, self.status.rate)
                self.config.sync = sync


class Rule:
    def forward(self, wrapped: Wrapped, trains: bool) -> Scope:
        """What lasts for a DDP module's forward pass that has gradients."""
        return contextlib.nullcontext()

    def backward(self, accumulates: bool) -> Scope:
        """What lasts for any backward pass. That of `autograd.grad` accumulates no gradients."""
        return contextlib.nullcontext()

    def optimizer_step(self, optimizer: Optimizer) -> Scope:
        """What lasts for any optimizer's step, apart from its closure."""
        return contextlib.nullcontext()

    def average(self, wrapped: Wrapped, bucket: dist.GradBucket) -> Future[Tensor]:
        """Begin to turn a bucket of this rank's gradients into those that the script will see."""
        return wrapped.as_ddp(bucket)

    def begin_averaging(self) -> None:
        """A backward pass has begun in which DDP will send gradients, so all ranks will come to it.

        That cannot always be told in advance, so it may not be called, or only in some ranks.
        """

    def await_mean(self) -> None:
        """Wait for whatever else must arrive by the end of this step."""

    def end_step(self) -> "Rule":
        """Return the rule for the next step. All ranks are here together."""
        return self

    def stop(self) -> None:
        """Leave the ranks such that DDP can go on. All ranks call it together."""

    def capture(self) -> None:
        """The script has begun to capture a CUDA graph. Raise Error unless DDP can go on."""
