"""The models, data, optimizers and scores of the scripts in workers/, taken from the scripts."""

import abc
import importlib.util
import math
import random
import sys
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from trials import Task

Indices = NDArray[np.int64]
SCRIPTS = Path(__file__).parents[2] / "workers"


def load(task: Task, device: str, data: str | None) -> ModuleType:
    """Run a script with a stand-in for its worker, which gives it nothing to train."""
    user = dict(task.user) | ({"data": data} if data else {})
    stand_in = mock.Mock(user=user, device=device, rank=None)
    stand_in.epochs.return_value = stand_in.iterations.return_value = []
    stand_in.finish.return_value = False
    spec = importlib.util.spec_from_file_location("script", SCRIPTS / task.script)
    assert spec and spec.loader
    script = importlib.util.module_from_spec(spec)
    random.seed(0)  # every process holds out the same pairs
    with (
        mock.patch("platoon_like.Worker", return_value=stand_in),
        mock.patch.object(sys, "argv", [task.script, data]),
    ):
        spec.loader.exec_module(script)
    return script


class Learner(nn.Module, abc.ABC):
    """A new model. Calling it gives a batch's loss, so that a wrapper sees all of its layers."""

    model: nn.Module
    size: int  # of the training set

    def __init__(self, script: ModuleType) -> None:
        super().__init__()
        self.script = script

    @abc.abstractmethod
    def forward(self, indices: Indices) -> Tensor: ...

    @abc.abstractmethod
    def optimizers(self, eta: float, task: Task) -> list[torch.optim.Optimizer]: ...

    def schedule(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2

    def clip(self) -> None:
        """Called between the backward pass and the optimizer's step."""

    def score(self, weights: dict[str, Tensor]) -> dict[str, float | None]:
        self.load_state_dict(weights)
        return {k: float(v) for k, v in self.script.validate(self.model.eval()).items()}


class Fashion(Learner):
    def __init__(self, script: ModuleType) -> None:
        super().__init__(script)
        self.model, self.size = script.networks[script.network](), len(script.train_labels)

    def forward(self, indices: Indices) -> Tensor:
        logits = self.model(self.script.train_images[indices])
        return cross_entropy(logits, self.script.train_labels[indices])

    def optimizers(self, eta: float, task: Task) -> list[torch.optim.Optimizer]:
        return [torch.optim.SGD(self.parameters(), eta, momentum=0.9, nesterov=True, fused=True)]


class Translation(Learner):
    """An example is a batch of sentences of like length, so that steps differ in length."""

    SENTENCES = 32

    def __init__(self, script: ModuleType) -> None:
        super().__init__(script)
        words = len(script.source_vocabulary.words), len(script.target_vocabulary.words)
        self._pairs = sorted(script.training, key=lambda pair: len(pair[1]))
        self.model, self.size = script.Translator(*words), len(self._pairs) // self.SENTENCES

    def forward(self, indices: Indices) -> Any:
        batches = (
            self._pairs[start : start + self.SENTENCES] for start in indices * self.SENTENCES
        )
        losses = [self.script.word_losses(self.model, pairs).mean() for pairs in batches]
        return torch.stack(losses).mean()

    def score(self, weights: dict[str, Tensor]) -> dict[str, float | None]:
        return {"loss": math.log(super().score(weights)["perplexity"] or math.nan)}

    def optimizers(self, eta: float, task: Task) -> list[torch.optim.Optimizer]:
        return [torch.optim.Adam(self.parameters(), eta, fused=True)]

    def clip(self) -> None:
        nn.utils.clip_grad_norm_(self.parameters(), 1.0)


class Text(Learner):
    def __init__(self, script: ModuleType) -> None:
        super().__init__(script)
        self.model, self.size = script.GPT(), len(script.training)

    def forward(self, indices: Indices) -> Any:
        return self.model(self.script.training[indices])

    def optimizers(self, eta: float, task: Task) -> list[torch.optim.Optimizer]:
        kind = dict(task.user).get("optimizer")
        if kind == "Adafactor":
            return [torch.optim.Adafactor(self.parameters(), eta)]
        inner = (w for name, w in self.named_parameters() if "blocks" in name and w.dim() == 2)
        hidden = dict.fromkeys(inner if kind == "Muon" else [])
        rest = [weight for weight in self.parameters() if weight not in hidden]
        adam = torch.optim.AdamW(rest, eta, (0.9, 0.95), weight_decay=0.1, fused=True)
        if not hidden:
            return [adam]
        return [torch.optim.Muon(list(hidden), eta, adjust_lr_fn="match_rms_adamw"), adam]

    def schedule(self, progress: float) -> float:
        return float(self.script.schedule(progress))

    def clip(self) -> None:
        nn.utils.clip_grad_norm_(self.parameters(), 1.0)


LEARNERS: dict[str, type[Learner]] = {
    "fashion.py": Fashion,
    "translate.py": Translation,
    "gpt.py": Text,
}
