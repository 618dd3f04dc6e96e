"""Habits of DDP scripts, for a run that switches at once, with alpha = 0.5."""

import copy
import io
import os
import time

import torch
import torch.distributed as dist
from common import DEVICE, RANK, alike, flat, gathered, loss_of, network, run, train, wrapped
from delays import late_at_the_switch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel as DDP

SEVERAL_MACHINES = os.environ["GROUP_WORLD_SIZE"] != "1"
STEPS_BACK = 45 if SEVERAL_MACHINES else 15  # by when a run that fails at step 10 is DDP again


def has_left_ddp(model):
    """And each way of looking shows all ranks the same center."""
    assert not alike(model.parameters())
    assert alike(model.state_dict().values())


def all_work_is_in_the_center():
    """Under SGD with fixed gradients, the workers and the center together move by the steps."""
    model = DDP(nn.Linear(1, 1, bias=False).double())
    optimizer = torch.optim.SGD(model.parameters(), 1.0)

    def step(x):
        optimizer.zero_grad()
        model(torch.tensor([[x]], dtype=torch.double)).sum().backward()
        optimizer.step()

    start = flat(model.parameters())
    with late_at_the_switch():
        for _ in range(3):
            step(0.0)
    for _ in range(3):
        time.sleep(0.05 * RANK)
        step(-1.0 * RANK)
    center = flat(model.state_dict().values()) if RANK == 0 else start
    dist.barrier()  # in which the other rank has waited, knowing nothing
    assert RANK or center > start + 0.5
    model(torch.zeros(1, 1, dtype=torch.double))
    mass = gathered(flat(model.parameters()) - start).sum() + center - start
    assert RANK or any(abs(mass - 3 * gain) < 1e-9 for gain in (1, 3 / 2))


def evaluation_sees_the_center_and_training_goes_on_from_its_own():
    model, optimizer = wrapped(nn.BatchNorm1d(16))
    train(model, optimizer, 9)
    assert not alike(model.parameters())
    model.module.eval()
    assert alike([model.module(torch.ones(2, 4))])
    center = flat(model.parameters())
    model.train()
    assert torch.equal(flat(model.parameters()), center)
    loss_of(model).backward()
    assert not alike(model.parameters())


def copies_are_of_the_center_and_hold_nothing_of_ours():
    model, optimizer = wrapped()
    train(model, optimizer, 9)
    assert alike(copy.deepcopy(model.module).parameters())
    train(model, optimizer, 2)
    torch.save(model.module, file := io.BytesIO())
    assert b"platoon_like" not in file.getvalue()
    assert alike(model.parameters())


def loaded_weights_win():
    model, optimizer = wrapped()
    train(model, optimizer, 5)
    best = copy.deepcopy(model.state_dict())
    train(model, optimizer, 25)
    model.load_state_dict(best)
    assert torch.equal(flat(model.eval().state_dict().values()), flat(best.values()))
    optimizer.param_groups[0]["lr"] = 0.0
    train(model, optimizer, 3)
    rounding = 1e-6 * SEVERAL_MACHINES  # of a mean between machines
    assert (flat(model.state_dict().values()) - flat(best.values())).abs().max() <= rounding


def an_ema_is_evaluated_as_it_was_swapped_in():
    model, optimizer = wrapped()
    for swap_first in (True, False):
        train(model, optimizer, 9)
        if not swap_first:
            model.eval()
        kept = [p.detach().clone() for p in model.parameters()]
        for p in model.parameters():
            p.data.fill_(0.25)
        assert (flat(model.eval().state_dict().values()) == 0.25).all()
        for p, own in zip(model.parameters(), kept, strict=True):
            p.data.copy_(own)
    train(model, optimizer, 2)
    has_left_ddp(model)


def looks_at_every_step_change_nothing_but_the_order_of_exchanges():
    model, optimizer = wrapped()
    train(model, optimizer, 4)
    for _ in range(10):
        train(model, optimizer, 1)
        assert alike(model.state_dict().values())
    train(model, optimizer, 1)
    has_left_ddp(model)


def a_look_waits_for_a_rank_that_pauses_before_its_step():
    model, optimizer = wrapped()
    train(model, optimizer, 9)
    loss_of(model).backward()
    time.sleep(0.15 * RANK)
    optimizer.step()
    assert alike(model.state_dict().values())


def accumulation_clipping_and_a_scaler_that_overflows_in_one_rank():
    model, optimizer = wrapped(gradient_as_bucket_view=True)
    scaler = torch.GradScaler(torch.device(DEVICE).type, init_scale=4.0)
    for step in range(12):
        optimizer.zero_grad()
        with model.no_sync():
            scaler.scale(loss_of(model)).backward()
        scaler.scale(loss_of(model) * (torch.inf if (step, RANK) == (6, 1) else 1)).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == (2.0 if RANK == 1 else 4.0)
    has_left_ddp(model)
    with model.join():  # which goes back to DDP
        pass
    assert scaler.get_scale() == 4.0


def unused_parameters_and_a_hook_of_its_own():
    class Branches(nn.ModuleList):
        def forward(self, x):
            return self[RANK](x)

    model, calls = DDP(Branches(network() for _ in range(3)), find_unused_parameters=True), []

    def counting(group, bucket):
        calls.append(bucket.index())
        return allreduce_hook(group, bucket)

    model.register_comm_hook(None, counting)
    train(model, torch.optim.AdamW(model.parameters(), 0.01), 9)
    assert len(calls) == 3
    has_left_ddp(model)


def a_gan():
    generator = DDP(nn.Linear(2, 4))
    critic, critics = wrapped()
    generators = torch.optim.Adam(generator.parameters(), 0.01)
    for _ in range(9):
        fake = generator(torch.randn(8, 2))
        critics.zero_grad()
        (critic(fake.detach()) - critic(torch.randn(8, 4))).mean().backward()
        critics.step()
        generators.zero_grad()
        (-critic(fake).mean()).backward()
        generators.step()
    assert not alike(generator.parameters())
    has_left_ddp(critic)
    assert alike(generator.parameters())


def a_model_that_trains_in_evaluation_mode_with_a_static_graph():
    model, optimizer = wrapped(static_graph=True)
    model.eval()
    for _ in range(9):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()
    assert not alike(model.parameters())
    with torch.no_grad():
        assert alike([model(torch.ones(2, 4))])


def compiled_on_either_side():
    graphs = []

    class Net(nn.Sequential):
        def forward(self, x):
            return self[0](x)

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    for compiled_first in (True, False):
        torch.compiler.reset()
        graphs.clear()
        model = torch.compile(Net(network()), backend=backend) if compiled_first else Net(network())
        model = DDP(model) if compiled_first else torch.compile(DDP(model), backend=backend)
        train(model, torch.optim.AdamW(model.parameters(), 0.01), 12)
        assert len(graphs) == 1, graphs
        has_left_ddp(model)


def no_rank_runs_far_ahead():
    model, optimizer = wrapped()
    train(model, optimizer, 3)
    time.sleep(0.5 * RANK)
    began = time.time()
    train(model, optimizer, 6)
    times = gathered(torch.tensor([began, time.time()], dtype=torch.double))
    assert times[0, 1] > times[1, 0]


def what_cannot_go_on_goes_back_to_ddp():
    def another_optimizer(model, _):
        return torch.optim.SGD(model.parameters(), 0.01, 0.9)

    def another_dtype(model, optimizer):
        model.module.count = model.module.count.double()
        model.eval()
        return optimizer

    for change in (another_optimizer, another_dtype):
        inner = network()
        inner.register_buffer("count", torch.zeros(1))
        model = DDP(inner)
        train(model, optimizer := torch.optim.AdamW(model.parameters(), 0.01), 9)
        assert not alike(model.parameters())
        train(model, optimizer := change(model, optimizer), STEPS_BACK)
        assert alike(model.parameters())
        assert alike(t for state in optimizer.state.values() for t in state.values())


def writes_win_after_leftover_batches_and_in_one_row():
    model, optimizer = wrapped()
    train(model, optimizer, 9)
    time.sleep(0.5 * (RANK == 0))  # the other must not put its write into what this one sees
    model.eval()
    model.module[0].weight.data[-1, -1] = 7  # which no sample has
    loss_of(model.train()).backward()
    assert model.module[0].weight[-1, -1] == 7
    for p in model.parameters():
        p.data.fill_(0.25)
    assert (flat(model.state_dict().values()) == 0.25).all()


def one_rank_takes_an_input_gradient_and_saves_during_an_accumulation():
    model, optimizer = wrapped()
    for steps in (2, 9):
        train(model, optimizer, steps)
        if RANK == 0:
            torch.autograd.grad(model(x := torch.ones(2, 4, requires_grad=True)).sum(), x)
    loss_of(model).backward()
    if RANK == 0:
        model.state_dict()
    dist.barrier()
    train(model, optimizer, 2)
    has_left_ddp(model)


def a_rollback_after_nan():
    model, optimizer = wrapped()
    train(model, optimizer, 9)
    good = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
    (loss_of(model) * torch.nan).backward()
    optimizer.step()
    model.load_state_dict(good[0])
    optimizer.load_state_dict(good[1])
    train(model, optimizer, STEPS_BACK)
    assert flat(model.parameters()).isfinite().all()
    assert alike(model.parameters())


def synchronised_batch_norm():
    model, optimizer = wrapped(nn.SyncBatchNorm(16))
    train(model, optimizer, 9)
    has_left_ddp(model)


if __name__ == "__main__":
    run(globals())
