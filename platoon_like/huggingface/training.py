"""The callbacks that tie a Trainer's loop to the run."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from accelerate.utils import operations
from transformers import ProgressCallback, TrainerCallback
from transformers.trainer_callback import ExportableState
from transformers.trainer_pt_utils import LayerWiseDummyOptimizer

from platoon_like.errors import UsageError
from platoon_like.huggingface.tokens import Tokens
from platoon_like.worker.api import Worker
from platoon_like.worker.schedules import ByCount, Schedule, arguments_of_step
from platoon_like.worker.trainers.run import TrainerRun

REMEMBERED = ("best_global_step", "best_metric", "best_model_checkpoint", "log_history")


class Training(TrainerCallback):
    """The first callback. It takes the run's steps, and tells the others where the run is."""

    def __init__(self, trainer: Any, worker: Worker, local: Sequence[str]) -> None:
        self._trainer, self.run = trainer, TrainerRun(worker, self, local)
        self._callbacks = _CallbackStates(trainer)
        self.tokens = Tokens(worker.size if trainer.args.average_tokens_across_devices else 1)
        self.begun = self.moved = self._started = False

    def progress(self) -> dict[str, Any]:
        remembered = {name: getattr(self._trainer.state, name) for name in REMEMBERED}
        return remembered | self._callbacks.state_dict()

    def is_training(self) -> bool:
        return bool(self._trainer.model.training)

    def take_the_lead(self) -> None:
        trainer, handler = self._trainer, self._trainer.callback_handler
        vars(handler).pop("on_log", None)
        set_rank(trainer, 0)
        self._callbacks.loaded_at = 0  # those that count evaluations know more in the lead
        self._recall()
        # Progress bars and loggers begin only in the lead.
        for callback in handler.callbacks if self._started else []:
            if isinstance(callback, ProgressCallback) or getattr(callback, "_initialized", False):
                callback._initialized = False
                arguments = trainer.args, trainer.state, trainer.control
                callback.on_train_begin(*arguments, model=trainer.model)

    def average_gradients(self) -> None:
        if (accelerator := self._trainer.accelerator).sync_gradients:
            self.run.average_gradients(accelerator.scaler, self.tokens.weight)

    def plan(self, epochs: int, per_epoch: int, steps: int) -> None:
        self._epochs, self._per_epoch, args = epochs, per_epoch, self._trainer.args
        if args.max_steps < 0 and args.num_train_epochs == epochs:
            self.run.plan(per_epoch, epochs, None)
        else:
            self.run.plan(per_epoch, None, steps)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer, run, self.begun = self._trainer, self.run, True
        optimizer, scheduler = trainer.optimizer, trainer.lr_scheduler
        if "lomo" in args.optim or isinstance(optimizer.optimizer, LayerWiseDummyOptimizer):
            raise UsageError(
                f"{args.optim.value} updates weights during the backward pass, before their "
                "gradients can be averaged; choose another optim"
            )
        objects = {"scaler": trainer.accelerator.scaler, "callbacks": self._callbacks}
        objects = {name: thing for name, thing in objects.items() if thing}
        run.attach(trainer.model, [optimizer], [self._schedule(scheduler)], objects)
        trainer.lr_scheduler = _Unstepped(scheduler)
        self._follow_backward_passes()
        for function in (operations.gather, operations.reduce, operations.broadcast):
            run.collectives.mark_results_of(function)
        state.num_train_epochs, state.global_step = self._epochs, run.global_step
        state.epoch = run.global_step / self._per_epoch
        trainer._initial_global_step = trainer._globalstep_last_logged = run.global_step
        args.eval_on_start &= run.leads and not run.returning
        if run.leads:
            self._recall()

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_training_stop |= self.run.feed.over

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._started, self._loss_before = True, self._trainer._tr_loss.clone()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        run, feed, before = self.run, self.run.feed, self.run.global_step
        loss = self._trainer._tr_loss - self._loss_before
        evaluations, saves, logs = (
            getattr(state, f"{kind}_steps") if getattr(args, f"{kind}_strategy") == "steps" else 0
            for kind in ("eval", "save", "logging")
        )
        run.step([(evaluations, saves), (logs,)], loss=loss)
        # The trainer divides the losses by the run's steps, so each of those needs one.
        self._trainer._tr_loss.add_(loss, alpha=run.global_step - before - 1)
        self.moved, state.global_step = run.global_step > before, run.global_step
        state.epoch = run.global_step / self._per_epoch
        control.should_epoch_stop |= feed.epoch_ended
        control.should_training_stop |= feed.over

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer = self._trainer
        self.run.finish()
        trainer.lr_scheduler = trainer.lr_scheduler.scheduler
        if self.run.leads and args.load_best_model_at_end and state.best_model_checkpoint:
            trainer._load_best_model()

    def _schedule(self, scheduler: Any) -> Schedule:
        if not arguments_of_step(scheduler):
            return ByCount(scheduler, lambda: self.run.feed.step, scheduler.step)
        metric = self._trainer.args.metric_for_best_model.removeprefix("eval_")
        return self.run.by_metric(scheduler, metric, scheduler.step)

    def _follow_backward_passes(self) -> None:
        """No callback comes between the loss and the clipping."""
        accelerator, backward = self._trainer.accelerator, self._trainer.accelerator.backward

        def weigh_and_average(loss: Any, **more: Any) -> None:
            backward(loss if self.run.averages else self.tokens.weigh(loss), **more)
            self.average_gradients()

        accelerator.backward = weigh_and_average

    def _recall(self) -> None:
        if progress := self.run.recall():
            state = self._trainer.state
            vars(state).update({name: progress[name] for name in REMEMBERED})
            state.log_history = [e for e in state.log_history if e["step"] <= state.global_step]
            if progress.get("step", math.inf) >= self._callbacks.loaded_at:
                self._callbacks.load_state_dict(progress)


class Flow(TrainerCallback):
    """The last callback. It has the final say on what is evaluated, saved and logged."""

    def __init__(self, training: Training) -> None:
        self._training, self._run = training, training.run
        self._saves_at_the_end = self._evaluates_at_the_end = False

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_log &= self._training.moved
        if self._run.feed.over:  # a callback may have asked, and the epoch's end comes next
            self._saves_at_the_end = control.should_save
            self._evaluates_at_the_end = control.should_evaluate
        self._allow(control, self._training.moved and not self._run.feed.over)
        self._run.end_step()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._run.feed.over:
            control.should_evaluate |= self._evaluates_at_the_end or args.eval_strategy != "no"
            saves = args.save_strategy in ("steps", "epoch")
            control.should_save |= self._saves_at_the_end or saves
        elif control.should_training_stop:
            self._run.stop()
        self._allow(control, True)

    def _allow(self, control: Any, allowed: bool) -> None:
        control.should_evaluate &= allowed and self._run.leads
        control.should_save &= allowed and self._run.leads


class _CallbackStates:
    """Those of the callbacks that have one, as one object to checkpoint."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self.loaded_at = trainer, 0

    def __len__(self) -> int:
        return len(self._stateful())

    def state_dict(self) -> dict[str, Any]:
        states = {name: each.state()["attributes"] for name, each in self._stateful().items()}
        return {"step": self._trainer.state.global_step, "callbacks": states}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.loaded_at = state.get("step", 0)
        for name, callback in self._stateful().items():
            vars(callback).update(state["callbacks"].get(name, {}))

    def _stateful(self) -> dict[str, Any]:
        named: dict[str, Any] = {}
        for callback in self._trainer.callback_handler.callbacks:
            if isinstance(callback, ExportableState):
                name = type(callback).__name__
                named[f"{name} {len(named)}" if name in named else name] = callback
        return named


@dataclasses.dataclass
class _Unstepped:
    """The scheduler, as the trainer sees it. The run steps it."""

    scheduler: Any

    def step(self) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return getattr(self.scheduler, name)


def set_rank(trainer: Any, rank: int) -> None:
    """Loggers and saving ask for it. The trainer still takes itself for the only process."""
    for state in (trainer.args.distributed_state, trainer.accelerator.state):
        state.process_index = state.local_process_index = rank
    trainer.state.is_world_process_zero = trainer.state.is_local_process_zero = rank == 0
