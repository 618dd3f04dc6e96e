"""What a Trainer cannot do in a run."""

from typing import Any

import torch

from platoon_like.errors import UsageError
from platoon_like.worker.trainers.collectives import refusal
from platoon_like.worker.trainers.run import TrainerRun


def require_supported(trainer: Any, device: str) -> None:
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


def require_independent_workers(trainer: Any, run: TrainerRun) -> None:
    """Refuse the methods that are known to depend on the other ranks."""
    if run.size > 1 and hasattr(trainer.args, "num_generations"):
        raise refusal(f"{type(trainer).__name__}, which spreads a prompt's completions over ranks,")
    losses = getattr(trainer, "loss", None)  # as sentence-transformers has them
    for loss in losses.values() if isinstance(losses, dict) else [losses]:
        parts = loss.modules() if isinstance(loss, torch.nn.Module) else []
        if run.size > 1 and any(getattr(part, "gather_across_devices", False) for part in parts):
            raise refusal("gather_across_devices")
    adapters = getattr(trainer.model, "peft_config", {}).values()
    if any(config.peft_type == "ADALORA" for config in adapters) and not run.always_averages:
        raise UsageError(
            "AdaLoRA needs all workers to prune the same ranks at the same steps; use --rule "
            "allreduce, or plain LoRA"
        )
