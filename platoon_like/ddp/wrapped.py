"""One DDP module of the script's, and the communication hook that it may be given."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel as DDP

from platoon_like.ddp import internals

CODED_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
OWN_HOOK = "the script has a communication hook of its own"

Hook = Callable[["Wrapped", dist.GradBucket], Future[Tensor]]


class Wrapped:
    """It holds no tensor and no module, so that the script can free them."""

    def __init__(self, ddp: DDP) -> None:
        self._ddp, self.group = weakref.ref(ddp), ddp.process_group
        averaged = [  # DDP decides that once, whatever is frozen later
            tensor
            for name, tensor in ddp.module.named_parameters()
            if tensor.requires_grad and name not in ddp.parameters_to_ignore
        ]
        self._averaged = list(map(id, averaged))
        self.device = ddp.device
        self.bits = 8 * max((tensor.element_size() for tensor in averaged), default=0)
        sizes = [tensor.numel() for tensor in averaged]
        most_in_a_bucket = ddp.bucket_bytes_cap // 2 + max(sizes, default=0)
        self.elements, self.bucket_elements = sum(sizes), min(sum(sizes), most_in_a_bucket)
        self._obstacle = _obstacle(ddp, averaged)
        self.is_hooked = False
        self.scripts_hook: Callable[[dist.GradBucket], Future[Tensor]] | None = None
        self.was_training = True  # its mode, in the latest forward pass that had gradients
        self.trains_in_eval_mode = False

    @property
    def ddp(self) -> DDP | None:
        return self._ddp()

    def obstacle(self) -> str | None:
        """Why its gradients must be left to DDP, if they must."""
        if self.scripts_hook or (self.ddp is not None and internals.has_hook(self.ddp)):
            self._obstacle = OWN_HOOK
        return self._obstacle

    def parameters(self) -> list[nn.Parameter]:
        """Those whose gradients DDP averages, in the same order in all ranks."""
        found = {} if self.ddp is None else {id(each): each for each in self.ddp.parameters()}
        return [found[key] for key in self._averaged if key in found]

    def frozen_parameters(self) -> list[nn.Parameter]:
        """Those of plain floats on its device that have no gradients."""
        return [
            each
            for each in (() if self.ddp is None else self.ddp.parameters())
            if not each.requires_grad
            and type(each) is nn.Parameter
            and each.dtype in CODED_DTYPES
            and each.device == self.device
        ]

    def is_in_backward(self) -> bool:
        """Whether the backward pass under way is known to reach any of its parameters."""
        parameters = () if self.ddp is None else self.ddp.parameters()
        return any(p.requires_grad and internals.will_get_gradient(p) for p in parameters)

    def hook(self, average: Hook) -> None:
        """From now on DDP gives each bucket to `average`. PyTorch has no way to undo that."""
        if not self.is_hooked and self.ddp is not None and not self.obstacle():
            self.is_hooked = True
            internals.register_hook(self.ddp, lambda _, bucket: average(self, bucket))

    def as_ddp(self, bucket: dist.GradBucket) -> Future[Tensor]:
        """Average a bucket as DDP would have, without our hook."""
        if self.scripts_hook:
            return self.scripts_hook(bucket)
        gradients, share = bucket.buffer(), 1 / self.group.size()
        if self.ddp is not None and internals.counts_ranks(self.ddp):
            training = torch.full((1,), float(internals.is_in_backward()), device=self.device)
            dist.all_reduce(training, group=self.group)
            share = 1 / training.item()
        work: Any = dist.all_reduce(gradients.mul_(share), group=self.group, async_op=True)
        mean: Future[Tensor] = work.get_future().then(lambda done: done.value()[0])
        return mean


def _obstacle(ddp: DDP, averaged: list[nn.Parameter]) -> str | None:
    embeddings = (m for m in ddp.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    if any(each.sparse and each.weight.requires_grad for each in embeddings):
        return "the model has sparse gradients"
    if others := {tensor.dtype for tensor in averaged}.difference(CODED_DTYPES):
        return f"the model has weights of {min(map(str, others))}"
    if {tensor.device for tensor in averaged} != {ddp.device}:
        return "the model does not lie on one device"
    if any(type(tensor) is not nn.Parameter for tensor in averaged):
        return "the model trains a subclass of Parameter"
    if internals.uses_python_reducer(ddp):
        return "the script has torch.compile average the gradients"
    return None
