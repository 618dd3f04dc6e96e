"""A script that starts its own ranks, by the launcher that the command line names."""

import sys

import torch
import torch.distributed as dist
from torch import nn


def train(model, backward=torch.Tensor.backward):
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(30):
        optimizer.zero_grad()
        backward(model(torch.randn(8, 4)).square().mean())
        optimizer.step()


def spawned(rank):
    dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
    train(nn.parallel.DistributedDataParallel(nn.Linear(4, 1)))
    dist.barrier()


def accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    train(accelerator.prepare(nn.Linear(4, 1)), accelerator.backward)
    dist.barrier()


def lightning():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 1)

        def training_step(self, x):
            return self.layer(x).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "barebones": True}
    data = torch.utils.data.DataLoader(torch.randn(2 * 30 * 8, 4), 8)
    lightning.Trainer(max_epochs=1, **options).fit(Model(), data)


def spawn():
    torch.multiprocessing.spawn(spawned, nprocs=2)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
