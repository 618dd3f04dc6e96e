"""For a run that makes its own choices. Rank 0 prints a digest of each case's final weights."""

import zlib

import torch
import torch.distributed as dist
from common import RANK, alike, flat, network, run, train, wrapped
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel as DDP

STEPS = 60


def show(model):
    assert alike(model.parameters())
    data = flat([*model.parameters(), torch.rand(1)]).cpu().numpy().tobytes()
    if RANK == 0:
        print(f"weights: {zlib.crc32(data)}")


def uneven_inputs():
    model, optimizer = wrapped()
    with model.join():
        train(model, optimizer, STEPS + 20 * RANK)
    show(model)


def a_hook_of_its_own():
    model, optimizer = wrapped()
    model.register_comm_hook(None, fp16_compress_hook)
    train(model, optimizer, STEPS)
    show(model)


def a_built_in_hook():
    model, optimizer = wrapped()
    model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    train(model, optimizer, STEPS)
    show(model)


def a_private_member_that_is_missing():
    kept = torch._C._will_engine_execute_node
    del torch._C._will_engine_execute_node
    plain()
    torch._C._will_engine_execute_node = kept


def sparse_gradients():
    model = DDP(nn.Embedding(9, 4, sparse=True))
    optimizer = torch.optim.SparseAdam(model.parameters())
    for _ in range(STEPS):
        optimizer.zero_grad()
        model(torch.randint(9, (3,))).square().sum().backward()
        optimizer.step()
    show(model)


def plain():
    model, optimizer = wrapped(nn.BatchNorm1d(16))
    train(model, optimizer, STEPS)
    show(model)


def unlike_data():
    model = DDP(network())
    optimizer = torch.optim.AdamW(model.parameters(), 0.001)
    for _ in range(2 * STEPS):
        optimizer.zero_grad()
        (model(torch.randn(32, 4)) - 6 * RANK + 3).square().mean().backward()
        optimizer.step()
        assert alike(p.grad for p in model.parameters())


def noise():
    model, optimizer = wrapped()
    train(model, optimizer, 3 * STEPS)
    assert alike(model.parameters()) and not alike(p.grad for p in model.parameters())


def a_large_model_with_a_small_batch():
    """With the default settings, the ranks may well try fewer bits."""
    model = DDP(nn.Sequential(nn.Linear(4, 1000), nn.Linear(1000, 1000), nn.Linear(1000, 1)))
    train(model, torch.optim.SGD(model.parameters(), 0.001), 200)
    assert alike(model.parameters()) and flat(model.parameters()).isfinite().all()


run(globals())
