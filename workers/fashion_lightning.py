"""The convolutional network of fashion.py, under Lightning's Trainer.

platoon-like torchrun --nproc-per-node 2 workers/fashion_lightning.py [FOLDER]

FOLDER has the four gzipped IDX files. On Debian and Ubuntu, `apt install dataset-fashion-mnist`
puts them in the default one. This is a plain DDP script, so torchrun itself runs it too.
"""

import gzip
import os
import sys
from pathlib import Path
from typing import Any

import lightning
import numpy as np
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

folder = Path(sys.argv[1] if sys.argv[1:] else "/usr/share/datasets/fashion-mnist")


def load(part: str) -> TensorDataset:
    arrays = []
    for kind, header_bytes in (("images-idx3", 16), ("labels-idx1", 8)):
        if not (path := folder / f"{part}-{kind}-ubyte.gz").is_file():
            sys.exit(f"{path} is missing; name a folder with the Fashion-MNIST files")
        arrays.append(np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8)[header_bytes:])
    images, labels = map(torch.tensor, arrays)
    return TensorDataset((images.view(-1, 1, 28, 28) / 255 - 0.286) / 0.353, labels.long())


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for channels_in, channels in ((1, 32), (32, 64)):  # to (batch, 64, 7, 7)
            convolution = nn.Conv2d(channels_in, channels, 3, padding=1, bias=False)
            self.layers.extend([convolution, nn.MaxPool2d(2), nn.BatchNorm2d(channels), nn.ReLU()])
        self.layers.extend([nn.Flatten(), nn.Dropout(0.25), nn.Linear(64 * 7 * 7, 128)])
        self.layers.extend([nn.ReLU(), nn.Linear(128, 10)])
        self.to(memory_format=torch.channels_last)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        images, labels = batch
        return cross_entropy(self.layers(images), labels)

    def validation_step(self, batch: list[Tensor]) -> None:
        images, labels = batch
        right = self.layers(images).argmax(1) == labels
        self.log("accuracy", right.float().mean(), sync_dist=True)

    def configure_optimizers(self) -> dict[str, Any]:
        optimizer = torch.optim.SGD(self.parameters(), 0.03, momentum=0.9, nesterov=True)
        steps = self.trainer.estimated_stepping_batches
        cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": cosine, "interval": "step"}}


best = ModelCheckpoint(monitor="accuracy", mode="max")
trainer = lightning.Trainer(
    strategy="ddp",
    devices=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),  # torchrun sets both variables
    num_nodes=int(os.environ.get("GROUP_WORLD_SIZE", 1)),
    max_epochs=6,
    callbacks=[best],
    default_root_dir="runs",
    enable_progress_bar=False,
)
trainer.fit(Classifier(), DataLoader(load("train"), 64, True), DataLoader(load("t10k"), 250))
if trainer.is_global_zero:
    print(f"test accuracy {best.best_model_score:.2%}, saved in {best.best_model_path}")
