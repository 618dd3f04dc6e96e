"""What the scripts share. They are plain DDP scripts, which know nothing of platoon_like."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

RANK = int(os.environ["RANK"])
DEVICE = "cpu"
if os.environ.get("ON_GPU"):
    DEVICE = f"cuda:{RANK % torch.cuda.device_count()}"
    torch.cuda.set_device(DEVICE)
    torch.set_default_device(DEVICE)


def network(*middle):
    return nn.Sequential(nn.Linear(4, 16), *middle, nn.Tanh(), nn.Linear(16, 1))


def wrapped(*middle, **options):
    model = DDP(network(*middle), **options)
    return model, torch.optim.AdamW(model.parameters(), 0.01)


def loss_of(model):
    """Mostly noise, so that the ranks' gradients do not agree."""
    x = torch.randn(8, 4)
    return (model(x).squeeze(1) - x[:, 0] / 10 - torch.randn(8)).square().mean()


def train(model, optimizer, steps):
    model.train()
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()


def flat(tensors):
    return torch.cat([tensor.detach().flatten().double().to(DEVICE) for tensor in tensors])


def gathered(tensor):
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor)
    return torch.stack(parts)


def alike(tensors):
    """In all ranks, bit for bit."""
    each = gathered(flat(tensors))
    return bool((each == each[0]).all())


def run(cases):
    """Those that the command line names. Each wraps a new model, which starts the rule afresh."""
    has_gpus_enough = DEVICE != "cpu" and torch.cuda.device_count() >= int(os.environ["WORLD_SIZE"])
    dist.init_process_group("nccl" if has_gpus_enough else "gloo")
    for name in sys.argv[1:]:
        torch.manual_seed(RANK)
        cases[name]()
        dist.barrier()
        if RANK == 0:
            print(f"passed: {name}")
    dist.destroy_process_group()
