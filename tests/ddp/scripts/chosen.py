"""For a run that chooses its own switch. Rank 0 prints a digest of each case's final weights."""

import time
import zlib

import torch
import torch.distributed as dist
from common import RANK, alike, flat, loss_of, network, run, train, wrapped
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP

STEPS = 55  # more than the shortest warm-up


def show(model):
    assert alike(model.parameters())
    data = flat([*model.parameters(), torch.rand(1)]).cpu().numpy().tobytes()
    if RANK == 0:
        print(f"weights: {zlib.crc32(data)}")


def hooked():
    """The run then tries to leave, however the timing turns out."""
    model, optimizer = wrapped()
    model.register_comm_hook(None, allreduce_hook)
    return model, optimizer


def gradients_that_agree():
    model, optimizer = wrapped(nn.BatchNorm1d(16))
    x = torch.arange(32.0).view(8, 4).sin()
    for _ in range(260):  # so that the run comes to measure more rarely
        optimizer.zero_grad()
        (model(x + torch.randn(8, 4) / 100) - 1e4 * x[:, :1]).square().mean().backward()
        optimizer.step()
    show(model)


def zero():
    model = DDP(network())
    train(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01), STEPS)
    show(model)


def uneven_inputs():
    model, optimizer = wrapped()
    with model.join():
        train(model, optimizer, STEPS + 20 * RANK)
    show(model)


def master_weights():
    model = DDP(network())
    masters = [p.detach().double().requires_grad_() for p in model.parameters()]
    optimizer = torch.optim.Adam(masters, 0.01)
    for _ in range(STEPS):
        model.zero_grad()
        loss_of(model).backward()
        for master, p in zip(masters, model.parameters(), strict=True):
            master.grad = p.grad.double()
        optimizer.step()
        for master, p in zip(masters, model.parameters(), strict=True):
            p.data.copy_(master)
    show(model)


def weights_that_the_script_moves():
    model, optimizer = wrapped()
    for _ in range(STEPS):
        train(model, optimizer, 1)
        model.module[0].weight.data.mul_(0.99)
    show(model)


def an_unknown_gain():
    model, _ = hooked()
    train(model, torch.optim.Adadelta(model.parameters()), STEPS)
    show(model)


def a_slow_rank():
    """The other waits for it as long after a switch as before."""
    model, optimizer = wrapped(nn.BatchNorm1d(16))
    for _ in range(STEPS):
        time.sleep(0.05 * RANK)
        train(model, optimizer, 1)
    show(model)


def ranks_that_are_slow_in_turn(*middle):
    """With buffers, they wait in the forward pass."""
    model, optimizer = wrapped(*middle)
    for step in range(STEPS + 15):
        time.sleep(0.03 * (step % 2 == RANK))
        train(model, optimizer, 1)
    assert not alike(model.parameters())


def ranks_with_buffers_that_are_slow_in_turn():
    ranks_that_are_slow_in_turn(nn.BatchNorm1d(16))


def a_logged_mean():
    model, optimizer = hooked()
    for _ in range(STEPS + 60):
        train(model, optimizer, 1)
        dist.all_reduce(torch.ones(1))


def noise():
    """It leaves DDP, and times its steps."""
    model, optimizer = hooked()
    train(model, optimizer, STEPS + 15)
    assert not alike(model.parameters())
    train(model, optimizer, 60)
    state = [t for state in optimizer.state.values() for t in state.values()]
    is_back = alike(model.parameters()), alike(state)
    if RANK == 0:
        print(f"equal weights and optimizers: {is_back}")


run(globals())
