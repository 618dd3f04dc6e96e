"""A small model, and its training by one process that has the whole batch."""

import numpy as np
import torch
from torch import nn

BATCH, EPOCHS = 4, 2
OPTIMIZERS = {
    "sgd": lambda model: torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=0.01),
    "adam": lambda model: torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.1),
    "fused": lambda model: torch.optim.AdamW(model.parameters(), 0.01, fused=True),
}


class Net(nn.Module):
    """Only examples whose number divides by 7 reach `rare`, and none reaches `never`."""

    def __init__(self, dtype=torch.float64):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))
        self.rare, self.never = nn.Linear(3, 1), nn.Linear(3, 1)
        self.x, self.y = torch.randn(100, 3, dtype=dtype), torch.randn(100, 1, dtype=dtype)
        self.to(dtype)

    def forward(self, indices):
        x, special = self.x[indices], torch.tensor(indices % 7 == 0)
        y = self.body(x)
        if special.any():
            y = y + special[:, None] * self.rare(x)
        return (y - self.y[indices]).square().mean()


def plainly(model, optimizer, indices, worker=None):
    optimizer.zero_grad()
    model(indices).backward()
    optimizer.step()


def clipping(model, optimizer, indices, worker=None):
    optimizer.zero_grad()
    model(indices).backward()
    if worker:
        worker.average_gradients()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()


def by_closure(model, optimizer, indices, worker=None):
    def closure():
        optimizer.zero_grad()
        (loss := model(indices)).backward()
        return loss

    assert optimizer.step(closure) > 0


def whole_batches(size, batch, epochs=EPOCHS):
    for epoch in range(epochs):
        order = np.random.default_rng([0, epoch]).permutation(size)
        yield from np.split(order, range(batch, size, batch))


def alone(batches, optimizer="adam", train=plainly, dtype=torch.float64):
    optimizer = OPTIMIZERS[optimizer](model := Net(dtype))
    for indices in batches:
        train(model, optimizer, indices)
    return model
