"""Lightning's Trainer as a worker of a run."""

import contextlib
import os
import warnings
from collections.abc import Sequence
from typing import Any

from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.utilities import rank_zero_only

from platoon_like.lightning.fitting import Fitting
from platoon_like.worker.adapters import frameworks
from platoon_like.worker.api import Worker
from platoon_like.worker.trainers.collectives import called_by_a_library, refusal

__all__ = ["ElasticStrategy"]


class ElasticStrategy(SingleDeviceStrategy):
    """Makes `trainer.fit()` one worker's part of a run. It creates `worker`, unless given one.

    The trainer's arguments mean what they do under DDP. Worker 0 validates, logs and saves the
    center, and only it returns from `fit()`. `local` is as in `Worker.attach`.
    """

    strategy_name = "elastic"

    def __init__(self, worker: Worker | None = None, *, local: Sequence[str] = ()) -> None:
        seeded = "PL_GLOBAL_SEED" in os.environ  # by seed_everything(), which must hold
        with frameworks.keeping_random_state("cpu") if seeded else contextlib.nullcontext():
            self.worker = worker or Worker()
        super().__init__(self.worker.device)
        if self.root_device.type == "cpu" and CUDAAccelerator.is_available():
            # Lightning then chooses the CPU. Naming an accelerator would forbid the script to.
            self.parallel_devices = [self.root_device]
        self._fitting = Fitting(self.worker, local)
        self._run, self._preparing = self._fitting.run, contextlib.ExitStack()
        self.world_size = self.worker.size
        self.set_rank(0 if self._run.leads else self.worker.rank or 1)

    # One worker evaluates. It is then the only process, so that nothing is split by rank.

    @property
    def world_size(self) -> int:
        return 1 if self._evaluating() else self._size

    @world_size.setter
    def world_size(self, size: int) -> None:
        self._size = size

    @property
    def global_rank(self) -> int:
        return 0 if self._evaluating() else self.rank

    @global_rank.setter
    def global_rank(self, rank: int) -> None:
        self.rank = rank

    @property
    def is_global_zero(self) -> bool:
        return self.rank == 0

    @property
    def is_distributed(self) -> bool:
        """Without it, `log` would drop its sync_dist. With it, Lightning would split loaders."""
        return self._run.collectives.apply

    def set_rank(self, rank: int) -> None:
        self.global_rank = rank_zero_only.rank = rank

    def setup_environment(self) -> None:
        super().setup_environment()
        if (trainer := self.lightning_module.trainer).state.fn == "fit":
            self._fitting.install(trainer)
        if self._size > 1:  # prepare_data() comes next, where the local rank is 0
            self.local_rank = (
                0 if self._preparing.enter_context(self._run.main_first.block()) else 1
            )

    def barrier(self, *_: Any, **__: Any) -> None:
        """Before the training, the others wait for the lead. Lightning's own need no more."""
        self._preparing.close()
        self.local_rank = 0
        if self.world_size == 1 or called_by_a_library():
            return
        if self._run.collectives.apply:
            warnings.warn(f"unless it only orders a log, {refusal('barrier()')}", stacklevel=2)
        self._run.main_first.wait()

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        if self.world_size > 1 and not called_by_a_library():
            raise refusal("broadcast()")
        return obj

    def process_dataloader(self, dataloader: Any) -> Any:
        trainer = self.lightning_module.trainer
        return self._fitting.deal(dataloader) if trainer.training else dataloader

    def training_step(self, *arguments: Any, **more: Any) -> Any:
        with self._run.collectives.explaining():
            output = super().training_step(*arguments, **more)
        for logged in self.lightning_module.trainer._results.values():  # before the epoch's end
            if logged.meta.sync.should and logged.is_tensor:
                self._require_a_mean(logged.meta.sync.op)
        return output

    def all_gather(self, tensor: Any, group: Any = None, sync_grads: bool = False) -> Any:
        if self._run.collectives.apply and sync_grads and tensor.requires_grad:
            raise refusal("all_gather(sync_grads=True)")
        return self._own_values(tensor[None]) if self.worker.size > 1 else tensor

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        self._require_a_mean(reduce_op)
        return tensor if called_by_a_library() else self._own_values(tensor)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        self._run.hold_center()
        return dict(super().lightning_module_state_dict())

    def _own_values(self, tensor: Any) -> Any:
        if self.world_size > 1 and not self._fitting.begun:
            raise refusal("a gather or a reduction before the training")
        return self._run.collectives.mark(tensor)

    def _require_a_mean(self, operation: Any) -> None:
        kind = str(operation or "sum").lower().rpartition(".")[2]
        if self._run.collectives.apply and kind not in ("mean", "avg"):
            raise refusal(f"a {kind} across ranks in training, unlike a mean for the log,")

    def _evaluating(self) -> bool:
        trainer = getattr(self.lightning_module, "_trainer", None)
        return bool(trainer and (trainer.evaluating or trainer.sanity_checking))
