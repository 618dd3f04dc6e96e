"""What Transformers and Accelerate must know of the run before there is a trainer."""

import functools
import sys
from typing import Any
from unittest import mock

import torch

from platoon_like.worker.main_first import MainFirst


def select(device: str) -> None:
    _train_on(device)
    if device != "cpu":
        _load_onto(device)


def _load_onto(device: str) -> None:
    """`device_map="cuda"` means the GPU that LOCAL_RANK names, or else the first. That variable
    cannot be set, since Accelerate would then start a process group.
    """
    from transformers import PreTrainedModel

    load = PreTrainedModel.from_pretrained.__func__

    @functools.wraps(load)
    def load_here(model_class: type, *arguments: Any, **options: Any) -> Any:
        if options.get("device_map") == "cuda":
            options["device_map"] = device
        return load(model_class, *arguments, **options)

    PreTrainedModel.from_pretrained = classmethod(load_here)


def _train_on(device: str) -> None:
    """Left alone, every worker would take all GPUs, from cuda:0. There is no setting for this, and
    a Trainer moves the model as soon as it is made.
    """
    from transformers import TrainingArguments

    choose = TrainingArguments._setup_devices.func

    def choose_ours(arguments: Any) -> torch.device:
        with mock.patch("torch.cuda.set_device"):  # which would take memory on cuda:0
            if choose(arguments).type != "cuda":  # as under use_cpu
                return torch.device("cpu")
        arguments._n_gpu = int(device != "cpu")
        return torch.device(device)

    TrainingArguments._setup_devices = functools.cached_property(choose_ours)
    TrainingArguments._setup_devices.__set_name__(TrainingArguments, "_setup_devices")


def let_the_main_process_go_first(main_first: MainFirst) -> None:
    """To them each worker is the only process, and so would wait for nobody."""
    if "transformers" in sys.modules:
        from transformers import TrainingArguments

        def block(_: object, local: bool = True, desc: str = "") -> Any:
            return main_first.block(local)

        TrainingArguments.main_process_first = block
    if accelerate := sys.modules.get("accelerate"):
        accelerate.PartialState.main_process_first = lambda _: main_first.block(local=False)
        accelerate.PartialState.wait_for_everyone = lambda _: main_first.wait()
        accelerate.PartialState.local_main_process_first = lambda _: main_first.block(local=True)
