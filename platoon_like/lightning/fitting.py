"""The callback that ties a Lightning Trainer's loop to the run."""

import functools
import math
import os
from collections.abc import Sequence
from typing import Any

from lightning.pytorch import callbacks
from lightning.pytorch.utilities.data import sized_len
from lightning.pytorch.utilities.seed import isolate_rng
from torch.utils.data import DataLoader

from platoon_like.errors import UsageError
from platoon_like.lightning.state import objects_to_checkpoint
from platoon_like.lightning.support import require_supported
from platoon_like.worker.api import Worker
from platoon_like.worker.schedules import ByCount, Schedule
from platoon_like.worker.trainers.run import TrainerRun

MONITORS = (callbacks.Checkpoint, callbacks.EarlyStopping)  # which only the lead runs


class Fitting(callbacks.Callback):
    """The first callback. It takes the run's steps, and tells the others where the run is."""

    def __init__(self, worker: Worker, local: Sequence[str]) -> None:
        self.run, self._monitors = TrainerRun(worker, self, local), list[Any]()
        self.begun = self._dealt = False
        self._validated = 0  # intervals, in this epoch
        self._validated_last = False

    def progress(self) -> dict[str, Any]:
        return {monitor.state_key: monitor.state_dict() for monitor in self._monitors}

    def is_training(self) -> bool:
        return bool(self._trainer.training)

    def take_the_lead(self) -> None:
        self._trainer.strategy.set_rank(0)
        self._trainer.callbacks = self._trainer.callbacks + self._monitors
        self._recall()

    def install(self, trainer: Any) -> None:
        require_supported(trainer)
        self._trainer, self._loop = trainer, trainer.fit_loop.epoch_loop
        self._monitors = [c for c in trainer.callbacks if isinstance(c, MONITORS)]
        watching = [c for c in reversed(self._monitors) if getattr(c, "monitor", None)]
        self.run.configure(
            metric=watching[0].monitor if watching else "val_loss",
            goal=watching[0].mode if watching else "min",
            seed=int(os.environ.get("PL_GLOBAL_SEED", 0)),
            evaluates=trainer.enable_validation,
        )
        trainer.callbacks.insert(0, self)
        trainer._checkpoint_connector.resume_start = self._load_nothing
        if not self.run.leads:
            trainer.num_sanity_val_steps = 0

    def deal(self, dataloader: Any) -> Any:
        if self._dealt:
            raise UsageError("a run takes one training DataLoader; join the datasets into one")
        self._dealt, as_ddp = True, self._trainer._accelerator_connector.use_distributed_sampler
        feed = self.run.make_feed(dataloader, always_shuffle=as_ddp and self.run.size > 1)
        if sized_len(feed) is None:
            raise UsageError("under Lightning, an iterable training set needs a __len__")
        return feed

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        """All make their validation loaders now, before the lead's sanity check sets it apart."""
        if not trainer.enable_validation or self.run.size == 1:
            return
        trainer.validating, loop = True, self._loop.val_loop
        with isolate_rng(include_cuda=False):
            loop.setup_data()
        trainer.training = True
        for number, loader in enumerate(loop._combined_loader.flattened):
            if isinstance(loader, DataLoader):
                name, order = f"data of validation loader {number}", loader.batch_sampler or ()
                self.run.require_same(name, loader.dataset, loader, order)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        run, loop = self.run, self._loop
        self._per_epoch = math.ceil(len(run.feed) / trainer.accumulate_grad_batches)
        epochs, steps = (n if n > 0 else None for n in (trainer.max_epochs, trainer.max_steps))
        run.plan(self._per_epoch, epochs, steps)
        del trainer._checkpoint_connector.resume_start
        trainer._signal_connector.teardown()  # on a signal, the run writes its own checkpoint
        if not run.leads:
            trainer.callbacks = [c for c in trainer.callbacks if c not in self._monitors]
        configs = trainer.lr_scheduler_configs
        schedules = list(map(self._schedule, configs)) if module.automatic_optimization else []
        self.begun = True
        objects = objects_to_checkpoint(trainer, self._monitors)
        run.attach(module, list(trainer.optimizers), schedules, objects)
        if run.leads:
            self._recall()
        # Lightning decides these by this worker's count of batches, and has no hooks for them.
        self._due_by_lightning = loop._should_check_val_fx
        loop._should_check_val_fx = self._should_validate
        loop._num_ready_batches_reached = lambda: loop.batch_progress.is_last_batch
        loop.update_lr_schedulers = lambda *_, **__: None
        self._validated, self._trainer_class = self._intervals(), type(trainer)
        if not module.automatic_optimization:
            members = {"is_last_batch": property(self._is_last_batch)}
            trainer.__class__ = type(type(trainer).__name__, (type(trainer),), members)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self._show_step(self.run.global_step)
        self._end_if_over()
        feed, count = self.run.feed, trainer.fit_loop.epoch_progress.current
        epoch = max(self.run.global_step - 1, 0) // self._per_epoch if feed.over else feed.epoch
        count.started = count.processed = count.completed = epoch
        count.ready = epoch + 1

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        trainer.fit_loop._data_fetcher.done = False  # a fast worker gets more than its share
        completes_a_step = self._loop._accumulated_batches_reached()
        self._loop.batch_progress.is_last_batch = not (completes_a_step or self.run.feed.has_more())
        self._step_before = trainer.global_step

    def on_after_backward(self, trainer: Any, module: Any) -> None:
        if not (module.automatic_optimization and trainer.fit_loop._should_accumulate()):
            self.run.average_gradients(getattr(trainer.precision_plugin, "scaler", None))

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
        run = self.run
        if trainer.global_step != self._step_before:
            saves = [getattr(monitor, "_every_n_train_steps", 0) for monitor in self._monitors]
            loss = outputs.get("loss") if isinstance(outputs, dict) else None
            metrics = {} if loss is None else {"loss": loss * trainer.accumulate_grad_batches}
            run.step([saves, [trainer.log_every_n_steps]], **metrics)
            self._show_step(run.global_step)
            self._loop._batches_that_stepped -= 1  # Lightning counts this one afterwards
        elif not run.feed.has_more():  # the epoch's last batch was passed over
            run.advance()
        self._loop.batch_progress.is_last_batch = run.feed.epoch_ended
        self._end_if_over()

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        self.run.hold_center(to_score=True)

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        self._validated_last = not trainer.sanity_checking and self.run.feed.over
        self.run.score({k: v for k, v in trainer.callback_metrics.items() if v.numel() == 1})

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self._validated = self._validated if trainer.check_val_every_n_epoch is None else 0
        if self.run.feed.over and self._should_validate(None):  # it came back to find no batch
            trainer.validating = True
            self._loop.val_loop.run()
            trainer.training = True

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self.run.finish()
        # A new list, since Lightning is going through this one. Any exit comes after all the rest.
        others = [callback for callback in trainer.callbacks if callback is not self]
        trainer.callbacks = others if self.run.leads else [*others, self]
        trainer.__class__ = self._trainer_class
        if self.run.leads:
            trainer.strategy.world_size = 1

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        trainer.callbacks = []  # which would take the exit for a failure
        self.run.exit_unless_lead()

    def _load_nothing(self, path: Any = None, *_: Any, **__: Any) -> None:
        """A script that looks for its own checkpoints finds this run's when it comes back."""
        if path and not self.run.returning:
            raise UsageError(
                "fit(ckpt_path=...) cannot restore the workers; continue a run with "
                "`platoon-like run --resume`, or start from the weights with load_from_checkpoint()"
            )

    def _is_last_batch(self, trainer: Any) -> bool:
        """A script that optimizes by hand would step its scheduler on it, and so never."""
        if self.run.feed.in_step:
            raise UsageError(
                "trainer.is_last_batch is not known during a step, since batches go to whichever "
                "worker is ready; use on_train_epoch_end"
            )
        return bool(self._loop.batch_progress.is_last_batch)

    def _should_validate(self, fetcher: Any) -> bool:
        trainer, run = self._trainer, self.run
        run.end_step()  # Lightning asks once all have seen a batch's end
        if trainer.should_stop and trainer.fit_loop._can_stop_early:  # as at max_time
            run.stop()
        if not (run.leads and trainer.enable_validation) or run.feed.in_step:
            return False
        if run.feed.over:
            return not self._validated_last
        if trainer.val_check_batch is None:  # by the clock
            return bool(self._due_by_lightning(fetcher))
        before, self._validated = self._validated, self._intervals()
        return self._validated > before and bool(self._loop._should_check_val_epoch())

    def _intervals(self) -> int:
        """How many of val_check_interval DDP would have been through."""
        trainer, feed = self._trainer, self.run.feed
        steps, whole = feed.step, len(feed)
        if trainer.check_val_every_n_epoch is None:
            epochs, steps = divmod(steps, self._per_epoch)
            batches = epochs * whole + steps * trainer.accumulate_grad_batches
        elif self._loop.batch_progress.is_last_batch:
            batches = whole
        else:
            steps = max(steps - feed.epoch * self._per_epoch, 0)
            batches = min(steps * trainer.accumulate_grad_batches, whole - 1)
        return int(batches // (trainer.val_check_batch or whole))

    def _show_step(self, step: int) -> None:
        self._loop._batches_that_stepped = step
        self._loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step
        by_hand = self._loop.manual_optimization.optim_step_progress  # counts every optimizer's
        by_hand.total.completed = step * len(self._trainer.optimizers)

    def _end_if_over(self) -> None:
        if self.run.feed.over:
            self._trainer.should_stop = True
            self._trainer.fit_loop.min_epochs = self._loop.min_steps = 0

    def _schedule(self, config: Any) -> Schedule:
        feed, module = self.run.feed, self._trainer.lightning_module
        step = functools.partial(module.lr_scheduler_step, config.scheduler)
        if config.reduce_on_plateau:
            return self.run.by_metric(config.scheduler, config.monitor, step)

        def count() -> int:
            passed = feed.step if config.interval == "step" else feed.epoch
            return int(passed // config.frequency)

        return ByCount(config.scheduler, count, lambda: step(None))

    def _recall(self) -> None:
        progress = self.run.recall() or {}
        for monitor in self._monitors:
            if state := progress.get(monitor.state_key):
                if "dirpath" in state:  # a new process has a logger with a new version
                    monitor.dirpath = state["dirpath"]
                monitor.load_state_dict(state)
