"""The cases of switched.py, and those that matter on several machines only."""

import time

import switched
import torch
import torch.distributed as dist
from common import RANK, flat, run, train, wrapped
from torch.nn.parallel import DistributedDataParallel as DDP

at_the_end = []


def a_forked_child_ends():
    model, optimizer = wrapped()
    train(model, optimizer, 9)
    assert len(list(torch.utils.data.DataLoader(range(3), num_workers=1, timeout=60))) == 3
    train(model, optimizer, 2)
    switched.has_left_ddp(model)


def all_work_is_in_the_center_after_the_others_have_ended():
    """Under SGD with fixed gradients, the model comes to rest where DDP's would."""
    model = DDP(torch.nn.Linear(1, 1, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    expected = flat(model.parameters()) + 3 * (dist.get_world_size() - 1) / 2
    rest = [0.0] * 100  # two ranks that take turns of eight steps still come together

    def steps(*inputs):
        for x in inputs:
            optimizer.zero_grad()
            model(torch.tensor([[x]])).sum().backward()
            optimizer.step()

    steps(*[0.0] * 5, *[-1.0 * RANK] * 3, *rest)
    assert abs(flat(model.state_dict().values()) - expected) < 1e-3
    steps(0.0)
    assert abs(flat(model.parameters()) - expected) < 1e-3  # the rank has had the correction too
    dist.barrier()  # or a rank that is ahead moves the center before that step
    steps(1.0 * RANK, *rest)
    expected -= (dist.get_world_size() - 1) / 2
    at_the_end.append(lambda: abs(flat(model.state_dict().values()) - expected))


run(vars(switched) | globals())
if RANK == 0:
    time.sleep(1)
    assert all(error() < 1e-3 for error in at_the_end), [error() for error in at_the_end]
