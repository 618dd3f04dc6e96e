"""Habits of DDP scripts. With APART set, the run is expected to leave DDP at once.

Otherwise it is expected to send 8 bits. Each case checks what a script relies on under DDP.
"""

import copy
import io
import os
import signal
import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from common import DEVICE, RANK, alike, flat, gathered, loss_of, network, run, train, wrapped
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

APART = bool(os.environ.get("APART"))
SETTLED = 18  # steps, by when the run sends 8 bits or has left DDP
BACK = 90  # steps, by when ranks that cannot go on apart are equal again


def gradients(model):
    return [p.grad for p in model.parameters() if p.grad is not None]


def state_of(optimizer):
    return [tensor for state in optimizer.state.values() for tensor in state.values()]


def is_under_way(model):
    assert alike(model.parameters())
    assert alike(gradients(model)) != APART


def is_equal(model, optimizer):
    assert alike([*model.parameters(), *gradients(model), *state_of(optimizer)])


def gradients_are_the_mean_in_8_bits_or_the_ranks_own_over_the_root():
    model = DDP(nn.Linear(100, 1, bias=False))
    optimizer, x = torch.optim.Adam(model.parameters()), torch.randn(1, 100)
    for _ in range(SETTLED):
        optimizer.zero_grad()
        model(x).backward()
        optimizer.step()
    expected = x[0] / dist.get_world_size() ** 0.5 if APART else gathered(x[0]).mean(0)
    error = (flat(gradients(model)) - expected).abs().max()
    assert error < 1e-6 if APART else 1e-4 < error < 0.05


def copies_saves_and_evaluations_are_alike_and_hold_nothing_of_ours():
    model, optimizer = wrapped(nn.BatchNorm1d(16))
    train(model, optimizer, SETTLED)
    is_under_way(model)
    assert alike(copy.deepcopy(model).parameters())
    torch.save(model, file := io.BytesIO())
    assert b"platoon_like" not in file.getvalue()
    assert alike([model.eval()(torch.ones(2, 4))])


def a_save_from_a_signal_handler_or_after_an_exception_has_the_center():
    model, optimizer = wrapped()
    train(model, optimizer, SETTLED)
    center, saved = flat(model.parameters()), []
    signal.signal(signal.SIGUSR2, lambda *_: saved.append(flat(model.parameters())))
    with model.module.register_forward_hook(lambda *_: signal.raise_signal(signal.SIGUSR2)):
        loss = loss_of(model)
    assert torch.equal(saved[0], center)
    loss.backward()
    optimizer.param_groups[0]["betas"] = None
    try:
        optimizer.step()
    except TypeError:
        assert alike(model.parameters()) and optimizer.param_groups[0]["lr"] == 0.01
    else:
        raise AssertionError("the step should have raised")


def a_rollback_leaves_nothing_of_a_bad_step():
    model, optimizer = wrapped()
    best = copy.deepcopy(model.state_dict())
    train(model, optimizer, SETTLED)
    optimizer.param_groups[0]["lr"] = 100.0
    train(model, optimizer, 1)
    model.load_state_dict(best)
    assert loss_of(model) < 20
    DDP(model.module)
    assert torch.equal(flat(model.parameters()), flat(best.values()))


def a_clamp_holds_in_the_forward_pass():
    model, optimizer = wrapped()
    bias = model.module[2].bias
    model.module.register_forward_hook(lambda _, x, y: y + bias.sqrt() + 9)
    for _ in range(BACK):
        with torch.no_grad():
            bias.clamp_(min=0.01)
        train(model, optimizer, 1)
    assert flat(model.parameters()).isfinite().all()
    is_equal(model, optimizer)


def the_bare_model_trains_on_and_has_true_input_gradients():
    model = DDP(nn.Sequential(nn.Unflatten(1, (4, 1)), nn.Conv1d(4, 1, 1), nn.Flatten()))
    train(model, torch.optim.AdamW(model.parameters(), 0.01), SETTLED)
    is_under_way(model)
    bare, x = model.module.double(), torch.ones(1, 4, dtype=torch.double, requires_grad=True)
    assert torch.equal(flat(torch.autograd.grad(bare(x), x)), flat([bare[1].weight]))
    before, optimizer = flat([bare[1].bias]), torch.optim.SGD(bare.parameters(), 1.0)
    optimizer.zero_grad()
    bare(x).backward()
    optimizer.step()
    assert torch.equal(flat([bare[1].bias]), before - 1)


def accumulation_clipping_and_a_scaler_that_overflows_in_one_rank():
    model, optimizer = wrapped(gradient_as_bucket_view=True)
    scaler = torch.GradScaler(torch.device(DEVICE).type, init_scale=4.0)
    for step in range(SETTLED + 5):
        optimizer.zero_grad()
        with model.no_sync():
            scaler.scale(loss_of(model)).backward()
        scaler.scale(loss_of(model) * (torch.inf if (step, RANK) == (SETTLED, 1) else 1)).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2.0 and state_of(optimizer)[0] == SETTLED + 4
    is_under_way(model)


def unused_parameters_and_a_second_optimizer():
    class Branches(nn.ModuleList):
        def forward(self, x):
            return self[RANK % 2](x)

    model = DDP(Branches(network() for _ in range(3)), find_unused_parameters=True)
    for steps in (SETTLED, BACK):
        train(model, torch.optim.AdamW(model.parameters(), 0.01), steps)
        is_under_way(model)
    assert model.module[2][0].weight.grad is None


def a_closure():
    model, optimizer = wrapped()

    def closure():
        assert alike(model.parameters()) and optimizer.param_groups[0]["lr"] == 0.01
        optimizer.zero_grad()
        loss_of(model).backward()

    for _ in range(SETTLED):
        optimizer.step(closure)
    is_under_way(model)


def a_gan():
    generator = DDP(nn.Linear(2, 4))
    critic, critics = wrapped()
    generators = torch.optim.Adam(generator.parameters(), 0.01)
    for _ in range(SETTLED):
        fake = generator(torch.randn(8, 2))
        critics.zero_grad()
        (critic(fake.detach()) - critic(torch.randn(8, 4))).mean().backward()
        critics.step()
        generators.zero_grad()
        (-critic(fake).mean()).backward()
        generators.step()
    is_under_way(generator)
    is_under_way(critic)


def evaluation_mode_a_static_graph_and_mixed_dtypes():
    class Mixed(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x.bfloat16()).float())

    model = DDP(Mixed(nn.Linear(4, 16).bfloat16(), nn.Linear(16, 1)), static_graph=True).eval()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for _ in range(SETTLED):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()
    is_under_way(model)


def a_reentrant_checkpoint():
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[0], x.requires_grad_(), use_reentrant=True)

    model = DDP(Checkpointed(network()))
    train(model, torch.optim.AdamW(model.parameters(), 0.01), SETTLED)
    is_under_way(model)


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
        train(model, torch.optim.AdamW(model.parameters(), 0.01), SETTLED)
        assert len(graphs) == 1, graphs
        is_under_way(model)


def one_rank_takes_an_input_gradient_trains_a_probe_and_pauses():
    model, optimizer = wrapped()
    probe = nn.Linear(4, 1)
    for _ in range(3):
        train(model, optimizer, SETTLED // 2)
        if RANK == 0:
            torch.autograd.grad(model(x := torch.ones(2, 4, requires_grad=True)).sum(), x)
            train(probe, torch.optim.SGD(probe.parameters(), 0.1), 3)
            time.sleep(0.1)
        dist.barrier()
    is_under_way(model)


def a_distributed_checkpoint_has_one_ranks_optimizer():
    model, optimizer = wrapped()
    train(model, optimizer, SETTLED)
    dcp.save(state := get_optimizer_state_dict(model, optimizer), checkpoint_id="dcp")
    own = flat(state_of(optimizer))
    dcp.load(state, checkpoint_id="dcp")
    loaded = flat(tensor for each in state["state"].values() for tensor in each.values())
    assert torch.equal(loaded, gathered(own)[0])


def a_hook_that_comes_late():
    (model, optimizer), calls = wrapped(), []
    train(model, optimizer, SETTLED)
    model.register_comm_hook(None, lambda _, bucket: calls.append(1) or allreduce_hook(_, bucket))
    train(model, optimizer, 3)
    assert len(calls) == 3
    is_equal(model, optimizer)


def join_that_comes_late_and_divides_by_the_ranks_that_remain():
    model = DDP(nn.Linear(4, 1))
    train(model, optimizer := torch.optim.AdamW(model.parameters(), 0.01), SETTLED)
    with model.join(divide_by_initial_world_size=False):
        for _ in range(1 + 2 * (RANK == 0)):
            optimizer.zero_grad()
            model(torch.ones(1, 4)).backward()
            assert flat(gradients(model)).tolist() == [1] * 5
    assert alike([*model.parameters(), *state_of(optimizer)])


def a_rollback_after_nan():
    model, optimizer = wrapped()
    train(model, optimizer, SETTLED)
    good = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
    (loss_of(model) * (torch.nan if RANK else 1)).backward()
    optimizer.step()
    model.load_state_dict(good[0])
    optimizer.load_state_dict(good[1])
    train(model, optimizer, BACK)
    assert flat(model.parameters()).isfinite().all()
    is_equal(model, optimizer)


def an_optimizer_that_communicates():
    class Owned(torch.optim.Adam):
        def step(self):
            super().step()
            dist.broadcast(self.param_groups[0]["params"][0].data, 0, group)

    group = dist.new_group()
    model = DDP(network())
    train(model, optimizer := Owned(model.parameters()), SETTLED)
    is_equal(model, optimizer)


def a_forked_child_ends():
    model, optimizer = wrapped()
    train(model, optimizer, SETTLED)
    assert len(list(torch.utils.data.DataLoader(range(3), num_workers=1, timeout=60))) == 3
    train(model, optimizer, 2)
    is_under_way(model)


def synchronised_batch_norm():
    model, optimizer = wrapped(nn.SyncBatchNorm(16))
    train(model, optimizer, SETTLED)
    is_under_way(model)


run(globals())
