"""Hugging Face's Trainer as a worker of a run."""

import dataclasses
import sys
from typing import Any
from unittest import mock

import torch
from transformers import Trainer, TrainerCallback
from transformers.trainer_callback import ExportableState
from transformers.trainer_pt_utils import LayerWiseDummyOptimizer

from platoon_like.errors import UsageError
from platoon_like.worker.api import Worker
from platoon_like.worker.schedules import ByCount, Schedule, arguments_of_step
from platoon_like.worker.trainers.run import TrainerRun

__all__ = ["prepare"]

REMEMBERED = ("best_global_step", "best_metric", "best_model_checkpoint", "log_history")
TIMINGS = ("runtime", "_per_second", "model_preparation_time")


def prepare(trainer: Trainer, worker: Worker) -> None:
    """Make `trainer.train()` this worker's part of the run. `trainer` may be of a subclass.

    Its arguments mean what they do under torchrun. Worker 0 evaluates, logs and saves the center,
    and only it returns from `train()`.
    """
    if not isinstance(trainer, Trainer) or not isinstance(worker, Worker):
        raise UsageError("prepare() takes a transformers.Trainer, and then a platoon_like.Worker")
    if isinstance(trainer, _ElasticTrainer):
        raise UsageError("prepare() was called twice for the same trainer")
    _require_supported(trainer, worker.device)
    args, kind = trainer.args, type(trainer)
    run = TrainerRun(worker, lambda: _progress(trainer))
    run.configure(
        metric=(args.metric_for_best_model or "loss").removeprefix("eval_"),
        goal="max" if args.greater_is_better else "min",
        seed=args.seed if args.data_seed is None else args.data_seed,
        evaluates=args.eval_strategy != "no",
    )
    trainer.__class__ = type(kind.__name__, (_ElasticTrainer, kind), {})
    trainer._elastic = _Training(trainer, run)
    _set_rank(trainer, worker.rank)
    if not run.leads:
        trainer.callback_handler.on_log = _ignore_log


class _ElasticTrainer(Trainer):
    """What callbacks cannot do. It goes in front of the trainer's own class."""

    _elastic: "_Training"

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, **more: Any) -> Any:
        if self._elastic.begun or trial is not None:
            raise UsageError("a run trains once; to search for settings, use `platoon-like sweep`")
        # A script that looks for its own checkpoints finds those of this run when it comes back.
        if resume_from_checkpoint and not self._elastic.run.returning:
            raise UsageError(
                "resume_from_checkpoint cannot restore the workers; continue a run with "
                "`platoon-like run --resume`, or start from the weights with from_pretrained()"
            )
        self.callback_handler.callbacks.insert(0, self._elastic)
        self.callback_handler.callbacks.append(_Flow(self._elastic))
        output = super().train(**more)
        self._elastic.run.exit_unless_lead()
        return output

    def get_train_dataloader(self) -> Any:
        if self._elastic.begun or not self.is_in_train:
            return super().get_train_dataloader()
        with mock.patch.object(self.accelerator, "prepare_data_loader", lambda plain, **_: plain):
            return self._elastic.run.make_feed(super().get_train_dataloader())

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[Any, ...]:
        """A fast worker takes more steps than DDP's, so the run says where the loops end."""
        epochs, per_epoch, *sizes, _, steps = super().set_initial_training_values(args, dataloader)
        self._elastic.plan(epochs, per_epoch, steps)
        return sys.maxsize, sys.maxsize, *sizes, sys.maxsize, steps

    def get_total_train_batch_size(self, args: Any) -> int:
        return int(super().get_total_train_batch_size(args)) * self._elastic.run.size

    def get_batch_samples(self, *arguments: Any, **more: Any) -> tuple[Any, Any]:
        batches, self._elastic.tokens = super().get_batch_samples(*arguments, **more)
        return batches, self._elastic.tokens

    def evaluate(self, *arguments: Any, **more: Any) -> Any:
        run, own = self._elastic.run, not (arguments or more.keys() - {"ignore_keys"})
        run.hold_center(to_score=own)
        metrics = super().evaluate(*arguments, **more)
        if own:
            scores = (name for name in metrics if name.startswith("eval_"))
            run.score({n[5:]: metrics[n] for n in scores if not n.endswith(TIMINGS)})
        return metrics

    def save_model(self, *arguments: Any, **more: Any) -> None:
        self._elastic.run.hold_center()
        super().save_model(*arguments, **more)


class _Training(TrainerCallback):
    """The first callback. It takes the run's steps, and tells the others where the run is."""

    def __init__(self, trainer: Any, run: TrainerRun) -> None:
        self._trainer, self.run = trainer, run
        self.begun = self.moved = False
        self.tokens: Any = None  # that the loss of the step under way is a mean over

    def plan(self, epochs: int, per_epoch: int, steps: int) -> None:
        self._epochs, self._per_epoch, args = epochs, per_epoch, self._trainer.args
        if args.max_steps < 0 and args.num_train_epochs == epochs:
            self.run.plan(per_epoch, epochs, None)
        else:
            self.run.plan(per_epoch, None, steps)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer, run, self.begun = self._trainer, self.run, True
        optimizer, scheduler, scaler = (
            trainer.optimizer,
            trainer.lr_scheduler,
            trainer.accelerator.scaler,
        )
        if "lomo" in args.optim or isinstance(optimizer.optimizer, LayerWiseDummyOptimizer):
            raise UsageError(
                f"{args.optim.value} updates weights during the backward pass, before their "
                "gradients can be averaged; choose another optim"
            )
        objects = {"scaler": scaler} if scaler else {}
        run.attach(trainer.model, [optimizer], [self._schedule(scheduler)], objects)
        trainer.lr_scheduler = _Unstepped(scheduler)
        self._average_before_clipping()
        state.num_train_epochs, state.global_step = self._epochs, run.global_step
        state.epoch = run.global_step / self._per_epoch
        trainer._initial_global_step = trainer._globalstep_last_logged = run.global_step
        args.eval_on_start &= run.leads and not run.returning
        if run.leads:
            self._recall()

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_training_stop |= self.run.feed.over

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._loss_before = self._trainer._tr_loss.clone()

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
        trainer, led = self._trainer, self.run.leads
        self.run.finish()
        trainer.lr_scheduler = trainer.lr_scheduler.scheduler
        if self.run.leads and not led:
            self._recall()
            _set_rank(trainer, 0)
        if self.run.leads and args.load_best_model_at_end and state.best_model_checkpoint:
            trainer._load_best_model()

    def _schedule(self, scheduler: Any) -> Schedule:
        if not arguments_of_step(scheduler):
            return ByCount(scheduler, lambda: self.run.feed.step, scheduler.step)
        metric = self._trainer.args.metric_for_best_model.removeprefix("eval_")
        return self.run.by_metric(scheduler, metric, scheduler.step)

    def _average_before_clipping(self) -> None:
        """No callback comes between the backward pass and the clipping, which begins with this."""
        trainer, unscale = self._trainer, self._trainer.accelerator.unscale_gradients

        def unscale_and_average(*arguments: Any) -> None:
            unscale(*arguments)
            by_tokens = trainer.args.average_tokens_across_devices
            self.run.average_gradients(self.tokens if by_tokens else None)

        trainer.accelerator.unscale_gradients = unscale_and_average

    def _recall(self) -> None:
        if progress := self.run.recall():
            state = self._trainer.state
            vars(state).update({name: progress[name] for name in REMEMBERED})
            state.log_history = [e for e in state.log_history if e["step"] <= state.global_step]
            for callback in _stateful_callbacks(self._trainer):
                vars(callback).update(progress["callbacks"].get(type(callback).__name__, {}))


class _Flow(TrainerCallback):
    """The last callback. It has the final say on what is evaluated, saved and logged."""

    def __init__(self, training: _Training) -> None:
        self._training, self._run = training, training.run
        self._saves_at_the_end = self._evaluates_at_the_end = False

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_log &= self._training.moved
        if self._run.feed.over:  # a callback may have asked, and the epoch's end comes next
            self._saves_at_the_end = control.should_save
            self._evaluates_at_the_end = control.should_evaluate
        self._allow(control, self._training.moved and not self._run.feed.over)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._run.feed.over:
            control.should_evaluate |= self._evaluates_at_the_end or args.eval_strategy != "no"
            control.should_save |= self._saves_at_the_end or args.save_strategy in (
                "steps",
                "epoch",
            )
        elif control.should_training_stop:
            self._run.stop()
        self._allow(control, True)

    def _allow(self, control: Any, allowed: bool) -> None:
        control.should_evaluate &= allowed and self._run.leads
        control.should_save &= allowed and self._run.leads


@dataclasses.dataclass
class _Unstepped:
    """The scheduler, as the trainer sees it. The run steps it."""

    scheduler: Any

    def step(self) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return getattr(self.scheduler, name)


def _require_supported(trainer: Any, device: str) -> None:
    args = trainer.args
    sharded = "it shards the model, and every worker needs all of it"
    for name, in_use, why in (
        ("DeepSpeed", args.deepspeed or trainer.is_deepspeed_enabled, sharded),
        ("FSDP", args.fsdp or trainer.is_fsdp_enabled, sharded),
        ("parallelism_config", args.parallelism_config, sharded),
        ("a model on several devices", trainer.is_model_parallel, "a worker has one"),
        ("torchrun", args.world_size > 1, "start the script with `platoon-like run`"),
        ("auto_find_batch_size", args.auto_find_batch_size, "it begins the training again"),
        (
            "batch_rebalance",
            args.train_sampling_strategy == "batch_rebalance",
            "it gives each rank a fixed share of the data",
        ),
    ):
        if in_use:
            raise UsageError(f"{name} cannot be used in a run: {why}")
    if args.n_gpu > 1 or args.device not in (torch.device(device), torch.device("cpu")):
        raise UsageError(
            f"the trainer has taken {args.n_gpu} GPUs from {args.device}, and this worker has "
            f"{device} alone; create the Worker after importing transformers, and before the "
            "TrainingArguments"
        )


def _set_rank(trainer: Any, rank: int) -> None:
    """Loggers and saving ask for it. The trainer still takes itself for the only process."""
    for state in (trainer.args.distributed_state, trainer.accelerator.state):
        state.process_index = state.local_process_index = rank
    trainer.state.is_world_process_zero = trainer.state.is_local_process_zero = rank == 0


def _ignore_log(args: Any, state: Any, control: Any, logs: Any) -> Any:
    control.should_log = False
    return control


def _progress(trainer: Any) -> dict[str, Any]:
    callbacks = {type(c).__name__: c.state()["attributes"] for c in _stateful_callbacks(trainer)}
    return {name: getattr(trainer.state, name) for name in REMEMBERED} | {"callbacks": callbacks}


def _stateful_callbacks(trainer: Any) -> list[Any]:
    return [c for c in trainer.callback_handler.callbacks if isinstance(c, ExportableState)]
