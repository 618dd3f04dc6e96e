"""What a Lightning Trainer cannot do in a run."""

from typing import Any

from lightning.pytorch import callbacks

from platoon_like.errors import UsageError

UNSUPPORTED = {
    callbacks.BaseFinetuning: "it changes which weights train",
    callbacks.ModelPruning: "it changes the model's tensors",
    callbacks.StochasticWeightAveraging: "it replaces the scheduler",
    callbacks.GradientAccumulationScheduler: "it changes the steps in an epoch",
    callbacks.BatchSizeFinder: "it trains several times",
    callbacks.LearningRateFinder: "it trains several times",
}


def require_supported(trainer: Any) -> None:
    limited = trainer.limit_train_batches != 1 or isinstance(trainer.limit_train_batches, int)
    manual = not trainer.lightning_module.automatic_optimization
    for name, in_use, why in (
        ("sync_batchnorm", trainer._accelerator_connector._layer_sync, "workers do not wait"),
        ("num_nodes", trainer._accelerator_connector._num_nodes_flag > 1, "the run sets that"),
        (
            "overfit_batches" if trainer.overfit_batches else "limit_train_batches",
            limited and not trainer.fast_dev_run,
            "take a Subset, or set max_steps",
        ),
        (
            "reload_dataloaders_every_n_epochs",
            trainer.reload_dataloaders_every_n_epochs,
            "the run deals out one dataset",
        ),
        ("max_steps with manual optimization", manual and trainer.max_steps > 0, "set max_epochs"),
        *(
            (type(c).__name__, isinstance(c, kind), why)
            for c in trainer.callbacks
            for kind, why in UNSUPPORTED.items()
        ),
    ):
        if in_use:
            raise UsageError(f"{name} cannot be used in a run: {why}")
