"""Kinds of PyTorch model, and EASGD written out in plain PyTorch."""

import copy

import torch
from torch import nn

ALPHA, TAU, STEPS = 0.25, 2, 6
FLAGS = (f"--alpha={ALPHA}", f"--tau={TAU}")


class Masked(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("mask", torch.full((4, 4), -torch.inf).triu(1))
        self.register_buffer("seen", torch.zeros(3, dtype=torch.bool))
        self.register_buffer("calls", torch.tensor(2**40))
        self.register_buffer("scratch", torch.ones(2), persistent=False)

    def forward(self, x):
        self.calls += 3
        self.seen[self.calls % 3] = True
        return x @ (super().forward(x[:4]) + self.mask).softmax(1)


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.transposed = nn.Parameter(torch.randn(3, 4).T)
        self.scalar, self.empty = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.ones(0, 3))
        self.wide = nn.Parameter(torch.randn(3, dtype=torch.float64))

    def forward(self, x):
        return x @ self.transposed * self.scalar + self.wide + self.empty.sum()


class Recurrent(nn.LSTM):
    def forward(self, x):
        self.flatten_parameters()
        return super().forward(x)[0]


def tied():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    return model


def channels_last():
    model = nn.Sequential(nn.Unflatten(1, (2, 2, 1)), nn.Conv2d(2, 3, 3, padding=1))
    return model.to(memory_format=torch.channels_last)


def small():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))


MODELS = {
    "batchnorm": lambda: nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Linear(5, 1)),
    "buffers": Masked,
    "tied": tied,
    "channels_last": channels_last,
    "transposed, scalar, empty and mixed": Odd,
    "lstm": lambda: Recurrent(4, 3, num_layers=2),
}


def loss_of(model, step):
    x = torch.randn(8, 4, generator=torch.Generator().manual_seed(step))
    return (model(x) - 1).square().mean()


def plain_loop(model, optimizer, after_step):
    for step in range(STEPS):
        optimizer.zero_grad()
        loss_of(model, step).backward()
        optimizer.step()
        after_step()


def tensors(model):
    return {id(t): t for t in model.state_dict(keep_vars=True).values()}.values()


def by_hand(model, optimizer, loop):
    """Train with the exchange spelled out, and return the center."""
    center, steps = copy.deepcopy(model), []

    @torch.no_grad()
    def after_step():
        steps.append(None)
        if len(steps) % TAU == 0:
            for x, c in zip(tensors(model), tensors(center), strict=True):
                if isinstance(x, nn.Parameter):  # a lone worker's buffers are taken whole
                    d = (ALPHA * (x - c)).nan_to_num(0)
                    x -= d
                    c += d
                else:
                    c.copy_(x)

    loop(model, optimizer, after_step)
    return center


def assert_same(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


def sgd(model, scale=1):
    return torch.optim.SGD(model.parameters(), lr=scale / 8, momentum=0.9)
