"""Hugging Face's Trainer as a worker of a run."""

import sys
from collections.abc import Sequence
from typing import Any
from unittest import mock

from transformers import Trainer

from platoon_like.errors import UsageError
from platoon_like.huggingface.support import require_independent_workers, require_supported
from platoon_like.huggingface.training import Flow, Training, set_rank
from platoon_like.worker.api import Worker

__all__ = ["prepare"]

TIMINGS = ("runtime", "_per_second", "model_preparation_time")


def prepare(trainer: Trainer, worker: Worker, *, local: Sequence[str] = ()) -> None:
    """Make `trainer.train()` this worker's part of the run. `trainer` may be of a subclass.

    Its arguments mean what they do under torchrun. Worker 0 evaluates, logs and saves the center,
    and only it returns from `train()`. `local` is as in `Worker.attach`.
    """
    if not isinstance(trainer, Trainer) or not isinstance(worker, Worker):
        raise UsageError("prepare() takes a transformers.Trainer, and then a platoon_like.Worker")
    if isinstance(trainer, _ElasticTrainer):
        raise UsageError("prepare() was called twice for the same trainer")
    require_supported(trainer, worker.device)
    args, kind = trainer.args, type(trainer)
    run = (training := Training(trainer, worker, local)).run
    run.configure(
        metric=(args.metric_for_best_model or "loss").removeprefix("eval_"),
        goal="max" if args.greater_is_better else "min",
        seed=args.seed if args.data_seed is None else args.data_seed,
        evaluates=args.eval_strategy != "no",
    )
    require_independent_workers(trainer, run)
    trainer.__class__ = type(kind.__name__, (_ElasticTrainer, kind), {})
    trainer._elastic = training
    set_rank(trainer, 0 if run.leads else worker.rank or 1)
    if not run.leads:
        trainer.callback_handler.on_log = _ignore_log


class _ElasticTrainer(Trainer):
    """What callbacks cannot do. It goes in front of the trainer's own class."""

    _elastic: Training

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
        self.callback_handler.callbacks.append(Flow(self._elastic))
        output = super().train(**more)
        self._elastic.run.exit_unless_lead()
        return output

    def get_train_dataloader(self) -> Any:
        if self._elastic.begun or not self.is_in_train:
            return super().get_train_dataloader()
        run, rank = self._elastic.run, self.args.process_index
        set_rank(self, 0)  # of the only process, so that code which splits by rank keeps it all
        with mock.patch.object(self.accelerator, "prepare_data_loader", lambda plain, **_: plain):
            loader = super().get_train_dataloader()
        set_rank(self, rank)
        held_out = self.eval_dataset if self.args.eval_strategy != "no" else {}
        for name, data in held_out.items() if isinstance(held_out, dict) else [("", held_out)]:
            run.require_same(f"evaluation data {name}".strip(), data, loader)
        return run.make_feed(loader)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[Any, ...]:
        """A fast worker takes more steps than DDP's, so the run says where the loops end."""
        epochs, per_epoch, *sizes, _, steps = super().set_initial_training_values(args, dataloader)
        self._elastic.plan(epochs, per_epoch, steps)
        return sys.maxsize, sys.maxsize, *sizes, sys.maxsize, steps

    def get_total_train_batch_size(self, args: Any) -> int:
        return int(super().get_total_train_batch_size(args)) * self._elastic.run.size

    def get_batch_samples(self, *arguments: Any, **more: Any) -> tuple[Any, Any]:
        batches, tokens = super().get_batch_samples(*arguments, **more)
        self._elastic.tokens.count(tokens)
        return batches, tokens

    def training_step(self, *arguments: Any, **more: Any) -> Any:
        with self._elastic.run.collectives.explaining():
            loss = super().training_step(*arguments, **more)
        self._elastic.average_gradients()  # if it has made a backward pass of its own
        return loss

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


def _ignore_log(args: Any, state: Any, control: Any, logs: Any) -> Any:
    control.should_log = False
    return control
