"""Loops that must be right or on time, where the mean may come late.

Each pass gives every weight the same gradient, which is a small part for all ranks and noise that
cancels among them. That part names the pass. So a case knows whose mean it has been given.
"""

import contextlib
import copy
import gc
import math
import weakref

import torch
import torch.distributed as dist
from common import RANK, alike, flat, loss_of, run, train, wrapped
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

BY = 90  # steps, by when a plain loop is late
SIZE, PART = 256, 1e-4


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ParameterList(torch.zeros(SIZE) for _ in range(2))
        self.in_forward = lambda: None

    def forward(self, gradient, head):
        self.in_forward()
        self.seen = self.heads[0].detach().clone()
        return (self.heads[head] * gradient).sum()


class Loop:
    def __init__(self, kind=torch.optim.AdamW, **options):
        self.net = Heads()
        self.model = DDP(self.net, find_unused_parameters=True, **options)
        self.optimizer, self.number = kind(self.net.parameters(), 0.01), 0
        self.noise = torch.Generator(flat([torch.ones(1)]).device).manual_seed(0)
        self.bias = 0.0

    def loss(self, head=0):
        self.number += 1
        noise = torch.randn(dist.get_world_size(), SIZE, generator=self.noise)
        noise[0] += self.bias
        return self.model((noise - noise.mean(0))[RANK] + PART * self.number, head)

    def given(self, head=0):
        """The number of the pass whose mean the script has, or the sum of several."""
        return round(self.net.heads[head].grad.mean().item() / PART)

    def backward(self, head=0):
        """Returns by how many passes the mean is late."""
        self.optimizer.zero_grad()
        self.loss(head).backward()
        return self.number - self.given(head)

    def step(self, head=0):
        lateness = self.backward(head)
        self.optimizer.step()
        return lateness

    def until_late(self):
        assert any(self.step() for _ in range(2 * BY)), "it has stayed on time"
        assert [self.step() for _ in range(3)] == [1, 1, 1]
        return self

    def is_equal(self):
        state = (tensor for each in self.optimizer.state.values() for tensor in each.values())
        assert alike([*self.net.parameters(), *state]) and flat(self.net.heads).isfinite().all()


def a_plain_loop_is_late_once_noise_dominates_and_its_ranks_are_equal():
    loop = Loop(gradient_as_bucket_view=True)
    assert not any(loop.step() for _ in range(40))
    loop.until_late()
    center = flat(loop.net.heads)
    loss = loop.loss()
    assert not alike([loop.net.seen]) and torch.equal(flat(loop.net.heads), center)
    loss.backward()
    loop.is_equal()


def clipping_a_fixed_factor_a_schedule_and_a_closure_are_plain():
    loop, lateness = Loop(), []
    schedule = torch.optim.lr_scheduler.ExponentialLR(loop.optimizer, 0.99)

    def closure():
        lateness.append(loop.backward())
        loop.net.heads[0].grad.div_(4)
        nn.utils.clip_grad_norm_(loop.net.parameters(), 0.03)  # which acts from step 75

    for _ in range(BY + 20):
        loop.optimizer.step(closure)
        schedule.step()
    assert lateness[-30:] == [1] * 30


def a_step_that_is_skipped_for_a_nan_loss():
    loop = Loop().until_late()
    loop.optimizer.zero_grad()
    (loop.loss() * (math.nan if RANK else 1)).backward()
    assert [loop.step() for _ in range(3)] == [0, 0, 0]
    loop.until_late().is_equal()


def a_step_that_is_skipped_for_a_large_loss_is_never_taken():
    loop = Loop().until_late()
    for skip in (lambda: None, lambda: (loop.optimizer.zero_grad(False), loop.optimizer.step())):
        loop.optimizer.zero_grad()
        (loop.loss() * 1000).backward()
        skip()
        assert loop.step() == 0
        loop.until_late()


def a_step_that_is_skipped_for_a_large_norm():
    loop, skipped = Loop().until_late(), 0
    for step in range(5):
        loop.optimizer.zero_grad()
        (loop.loss() * (1000 if step == 0 else 1)).backward()
        if nn.utils.clip_grad_norm_(loop.net.parameters(), 1.0) > 1:
            skipped += 1
        else:
            assert loop.number - loop.given() in (0, 1)
            loop.optimizer.step()
    assert skipped == 1
    loop.is_equal()


def a_nan_that_the_script_mends_in_its_own_step_is_not_handed_over_later():
    loop = Loop().until_late()
    loop.optimizer.zero_grad()
    (loop.loss() * math.nan).backward()
    loop.net.heads[0].grad.nan_to_num_(0)
    loop.optimizer.step()
    assert loop.step() == 0 and loop.net.seen.isfinite().all()
    loop.is_equal()


def a_scaler():
    loop = Loop()
    scaler = torch.GradScaler(loop.net.heads[0].device.type, init_scale=1024.0)

    def step(factor=1.0):
        loop.optimizer.zero_grad()
        scaler.scale(loop.loss() * factor).backward()
        scaler.step(loop.optimizer)
        scaler.update()
        return loop.net.heads[0].grad.isfinite().all() and loop.number - loop.given()

    assert [step() for _ in range(BY)][-1] == 1
    assert [step(math.inf if RANK else 1), step()] == [1, 0]
    step(math.inf if RANK else 1)
    assert scaler.get_scale() == 512 and step() == 0
    loop.is_equal()


def a_gan_whose_passes_go_through_both_modules():
    generator, critic = Loop(), Loop()
    for _ in range(BY):
        assert critic.step() == 0
        generator.optimizer.zero_grad()
        critic.optimizer.zero_grad()
        (generator.loss() + critic.loss()).backward()
        assert (generator.given(), critic.given()) == (generator.number, critic.number)
        generator.optimizer.step()


def sharpness_aware_minimisation():
    loop = Loop()
    for _ in range(BY):
        assert loop.backward() == 0
        weight = loop.net.heads[0].data
        weight += (ascent := loop.net.heads[0].grad / 100)
        assert loop.backward() == 0
        weight -= ascent
        loop.optimizer.step()


def accumulation_under_no_sync_is_late_by_a_whole_step():
    loop = Loop()
    for _ in range(BY):
        loop.optimizer.zero_grad()
        with loop.model.no_sync():
            loop.loss().backward()
        first = loop.net.seen
        loop.loss().backward()
        assert torch.equal(loop.net.seen, first)
        loop.optimizer.step()
    assert loop.given() == (loop.number - 3) + (loop.number - 2)
    loop.is_equal()


def accumulation_without_no_sync():
    loop = Loop().until_late()
    for step in range(BY):
        loop.optimizer.zero_grad()
        for _ in range(2):
            loop.loss().backward()
        assert loop.given() == 2 * loop.number - 1 - (step == 0)
        loop.optimizer.step()


def gradients_that_are_never_zeroed():
    loop = Loop()
    for _ in range(BY):
        loop.loss().backward()
        assert abs(loop.given() - sum(range(loop.number + 1))) <= 1
        loop.optimizer.step()


def gradients_that_are_rescaled_by_the_batchs_tokens():
    loop = Loop()
    for step in range(2 * BY):
        assert loop.backward() == 0
        loop.net.heads[0].grad.div_(100 + 10 * (step % 3))
        loop.optimizer.step()


def heads_that_take_turns():
    loop = Loop().until_late()
    assert not any(loop.step(head=step % 2) for step in range(1, BY))
    assert loop.net.heads[1].grad is not None and loop.net.heads[0].grad is None


def a_load_in_one_rank_that_is_broadcast():
    loop = Loop()
    saved = copy.deepcopy(loop.net.state_dict())
    for is_after_a_forward_pass in (False, True):
        loop.until_late()
        if is_after_a_forward_pass:
            loop.loss()
        if RANK == 0:
            loop.net.load_state_dict(saved)
        dist.broadcast(loop.net.heads[0].data, 0)
        assert loop.step() == 0 and not loop.net.seen.any()
    loop.is_equal()


def one_rank_evaluates_other_weights_and_puts_the_center_back():
    loop = Loop().until_late()
    if RANK == 0:
        center = copy.deepcopy(loop.net.state_dict())
        nn.init.ones_(loop.net.heads[0])
        loop.net(torch.ones(SIZE), 0)
        loop.net.load_state_dict(center)
    assert [loop.step() for _ in range(3)] == [1, 1, 1]


def a_new_stage_and_an_unfreezing():
    loop = Loop().until_late()
    loop.optimizer = torch.optim.Adam(loop.net.parameters(), 0.001)
    assert [loop.step() for _ in range(2)] == [1, 0]
    loop.until_late().optimizer.zero_grad()
    loop.net.forward = lambda gradient, _: (sum(loop.net.heads) * gradient).sum()
    assert loop.step() == 0 and loop.given(head=1) == loop.number
    loop.until_late().is_equal()
    loop.optimizer.state.clear()
    loop.step()
    loop.is_equal()


def backward_passes_with_no_step():
    loop = Loop().until_late()
    assert [loop.backward() for _ in range(3)] == [1, 0, 0]
    loop.until_late().model.eval()
    assert [loop.backward() for _ in range(3)] == [0, 0, 0]


def unlike_data():
    loop = Loop()
    loop.bias = 3.0
    assert not any(loop.step() for _ in range(2 * BY))


def a_write_in_the_forward_pass_is_kept():
    loop = Loop().until_late()
    loop.net.in_forward = lambda: RANK == 1 and loop.net.heads[0].data[:3].fill_(7)
    loop.step()
    loop.net.in_forward = lambda: None
    assert loop.step() == 0 and (loop.net.heads[0][:3] - 7).abs().max() < 0.1
    loop.is_equal()


def ranks_that_disagree_are_made_equal_and_do_not_hang():
    loop = Loop().until_late()
    loop.backward()
    if RANK == 0:
        loop.optimizer.step()
    assert [loop.step() for _ in range(3)] == [int(RANK == 0), 0, 0]
    loop.until_late().is_equal()


def a_new_module_and_a_join_take_over_from_lateness():
    loop = Loop().until_late()
    with loop.model.join():
        assert loop.step() == 0
    loop = Loop().until_late()
    loop.model = DDP(loop.net, find_unused_parameters=True)
    assert loop.step() == 0
    loop.is_equal()


def a_model_that_is_deleted_is_freed():
    loop = Loop().until_late()
    weight = weakref.ref(loop.net.heads[0])
    del loop
    gc.collect()
    gc.collect()
    assert weight() is None


def a_real_network_with_buffers_and_two_groups():
    model, _ = wrapped(nn.BatchNorm1d(16))
    groups = [{"params": [p for p in model.parameters() if p.dim() == d]} for d in (1, 2)]
    seen = []
    model.module.register_forward_hook(lambda net, *_: seen.append(flat(net.parameters())))
    train(model, torch.optim.AdamW(groups, 0.01, fused=True), 2 * BY)
    assert alike(model.parameters()) and not alike(seen[-1:]) and loss_of(model) < 5


def a_compiled_model_and_optimizer():
    graphs = []
    model, optimizer = wrapped()
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    step, late = torch.compile(lambda: optimizer.step(), backend="eager"), False
    for _ in range(2 * BY):
        optimizer.zero_grad()
        x = torch.randn(8, 4)
        (y := compiled(x)).sub(torch.randn(8, 1)).square().mean().backward()
        with torch.no_grad():
            late = not torch.equal(y, model.module(x))
        step()
    assert late and len(graphs) <= 1 and alike(model.parameters())


def a_weight_that_is_listed_twice():
    loop = Loop(lambda weights, rate: torch.optim.AdamW(2 * list(weights), rate))
    assert not any(loop.step() for _ in range(BY))


def a_whole_step_inside_the_forward_pass():
    """As under Lightning's manual optimization."""
    loop, forward = Loop(), Heads.forward

    def whole_step(*inputs):
        loss = forward(loop.net, *inputs)
        loop.optimizer.zero_grad()
        loop.model.reducer.prepare_for_backward([loss])
        loss.backward()
        assert loop.given() == loop.number
        loop.optimizer.step()
        assert alike(loop.net.parameters())
        loop.model.require_backward_grad_sync = False

    loop.net.forward = whole_step
    for _ in range(BY):
        loop.model.require_backward_grad_sync = True
        loop.loss()


def a_teacher_that_the_forward_pass_updates():
    loop = Loop()
    loop.net.teacher = teacher = nn.Parameter(torch.zeros(SIZE), requires_grad=False)
    loop.net.in_forward = lambda: teacher.data.lerp_(loop.net.heads[0].data, 0.01)
    assert not any(loop.step() for _ in range(BY)) and alike([teacher])


def a_second_module_that_trains_after_the_first():
    first, second = Loop(), Loop()
    first.until_late()
    second.until_late()
    assert first.step() == 0
    first.is_equal()


def ranks_that_disagree_as_lateness_begins_and_then_write():
    loop = Loop()
    first = next(step for step in range(2 * BY) if loop.step())
    loop = Loop()
    for step in range(first + 4):
        loop.backward()
        if (step, RANK) != (first - 2, 1):
            loop.optimizer.step()
        if step == first - 1:
            loop.net.in_forward = lambda: loop.net.heads[0].data[:3].fill_(7)
    loop.is_equal()


def another_optimizer():
    loop = Loop(torch.optim.SGD)
    assert not any(loop.step() for _ in range(BY))


def cuda_graphs_rule_lateness_out():
    """It comes last, since that holds for the whole process."""
    with contextlib.suppress(Exception):
        torch.cuda.CUDAGraph.capture_begin(None)
    loop = Loop()
    assert not any(loop.step() for _ in range(BY))


run(globals())
