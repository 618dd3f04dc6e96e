"""The late mean: its arithmetic over ranks that are threads, and its choice from made-up times."""

import copy
import math
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from simulated_ranks import with_peers
from torch import nn

from platoon_like.ddp.devices import Cpu
from platoon_like.ddp.late import choice, mean, provisional
from platoon_like.ddp.late.choice import TURN_STEPS, TURNS, LateChoice
from platoon_like.ddp.late.loop import PlainLoop, Scaling
from platoon_like.ddp.late.provisional import REACH, ProvisionalWeights
from platoon_like.ddp.late.stretch import Stretch
from platoon_like.ddp.timer import Step

SHAPES = [(9, 10), (3,)]
RATE, BETAS, EPS, CLIP = 0.05, (0.9, 0.95), 1e-8, 6.0


def flat(tensors):
    return torch.cat([tensor.detach().flatten().float() for tensor in tensors])


def target(step, rank):
    return np.random.default_rng([step, rank]).standard_normal(93) + 1


def in_numpy(ranks, steps):
    """The center, for a loss of |x - target|² / 2. Steps 0 and 1 are on time."""
    center, m, v, before, factor, root, u = np.zeros(93), 0, 0, None, 1, 1, np.zeros((ranks, 93))
    for t in range(steps):
        own = center - REACH * RATE * u - [target(t, rank) for rank in range(ranks)]
        if t:
            u = u if t > 1 else m / 0.1 / root
            u = np.clip(0.81 * u + 0.1 * factor * own / root, -1, 1)
        g, before = before if t > 1 else np.mean(own, 0), np.mean(own, 0)
        factor = min(1, CLIP / np.linalg.norm(g))
        m, v = 0.9 * m + 0.1 * factor * g, 0.95 * v + 0.05 * (factor * g) ** 2
        root = np.sqrt(v / (1 - 0.95 ** (t + 1))) + EPS
        center = center - RATE * m / (1 - 0.9 ** (t + 1)) / root
    return center


def train_late(peers, bits, steps, dtypes=(torch.float32, torch.float32)):
    rank = peers.group.rank()
    weights = [nn.Parameter(torch.zeros(s, dtype=d)) for s, d in zip(SHAPES, dtypes, strict=True)]
    optimizer = torch.optim.Adam([{"params": [each]} for each in weights], RATE, BETAS, EPS)

    def loss(step):
        x = torch.cat([each.flatten() for each in weights])
        return (x - torch.tensor(target(step, rank)).float()).square().sum() / 2

    loss(0).backward()
    for each in weights:
        peers.sum(each.grad.div_(peers.size))
    stretch = Stretch(loop := PlainLoop(weights, peers.device), peers, bits)
    optimizer.register_step_pre_hook(lambda *_: nn.utils.clip_grad_norm_(weights, CLIP) and None)
    optimizer.register_step_post_hook(lambda *_: loop.after_optimizer(optimizer))
    optimizer.step()
    for step in range(1, steps):
        optimizer.zero_grad()
        with stretch.forward():
            value = loss(step)
        loop.before_backward()
        with stretch.backward():
            value.backward()
        with torch.no_grad():
            assert stretch.hand_over(loop.fault()) == (step > 1), stretch.why_ending
            loop.begin_step()
        optimizer.step()
    return flat(weights)


@pytest.mark.parametrize("machines", ["aa", "aaa", "aabb"])
def test_late_training_is_that_of_the_equations(machines, monkeypatch):
    monkeypatch.setattr(mean, "PART_ELEMENTS", 128)
    first, *others = with_peers(machines, lambda _, peers: train_late(peers, 32, 12))
    assert all(torch.equal(first, other) for other in others)
    np.testing.assert_allclose(first, in_numpy(len(machines), 12), atol=1e-5)


@pytest.mark.parametrize("bits", [16, 8])
def test_in_fewer_bits_and_mixed_dtypes_it_is_close_and_the_ranks_are_equal(bits):
    dtypes = torch.float32, torch.bfloat16
    first, *others = with_peers("aaa", lambda _, peers: train_late(peers, bits, 12, dtypes))
    assert all(torch.equal(first, other) for other in others)
    np.testing.assert_allclose(first, in_numpy(3, 12), atol=0.02)


@pytest.mark.parametrize(
    "options",
    [{}, {"amsgrad": True}, {"maximize": True}, {"fused": True}, {"lr": torch.tensor(0.01)}],
)
def test_a_provisional_step_on_a_steady_gradient_is_along_pytorchs_own_next_step(options):
    """One weight has been unfrozen lately. The script halves its gradients."""
    weights = [nn.Parameter(torch.zeros(shape)) for shape in SHAPES]
    gradients = [torch.randn(shape, generator=torch.manual_seed(0)) for shape in SHAPES]
    optimizer = torch.optim.Adam(weights, **{"lr": 0.01, "eps": 0.5} | options)
    for step in range(20):
        for weight, gradient in list(zip(weights, gradients, strict=True))[: 1 + (step > 15)]:
            weight.grad = gradient.clone()
        optimizer.step()
    center, state = flat(weights), copy.deepcopy(optimizer.state_dict()["state"])
    torch._foreach_mul_([weight.grad for weight in weights], 2)
    offset = offset_after_a_step(weights, optimizer, factor=0.5)
    assert torch.equal(flat(weights), center)
    torch.testing.assert_close(optimizer.state_dict()["state"], state, rtol=0, atol=0)
    torch._foreach_div_([weight.grad for weight in weights], 2)
    optimizer.step()
    torch.testing.assert_close(offset, REACH * (0.81 + 0.1) * (flat(weights) - center))


@torch.no_grad()
def offset_after_a_step(weights, optimizer, factor=1.0):
    (private := ProvisionalWeights(weights, [optimizer], Cpu())).advance(factor)
    private.before_forward(is_center_written=torch.tensor(False))
    with private.in_use():
        own = flat(weights)
    return own - flat(weights)


def test_a_wild_gradient_moves_the_private_weights_by_one_full_step_at_most():
    (weight := nn.Parameter(torch.zeros(4))).grad = torch.tensor([1.0, 1, 1, 0])
    (optimizer := torch.optim.AdamW([weight], 0.01)).step()
    weight.grad = torch.tensor([math.nan, math.inf, -1e30, 1e-3])
    expected = [0, 0, REACH * 0.01, -REACH * 0.01]
    assert offset_after_a_step([weight], optimizer).tolist() == pytest.approx(expected)


def test_only_pytorchs_own_adam_has_a_provisional_step():
    class Cautious(torch.optim.AdamW):
        pass

    (weight := nn.Parameter(torch.zeros(4, 4))).grad = torch.ones(4, 4)
    for kind in (Cautious, torch.optim.SGD, torch.optim.RAdam, torch.optim.Adafactor):
        (optimizer := kind([weight], 0.01)).step()
        assert kind.__name__ in provisional.obstacle(optimizer, [weight])


@pytest.mark.parametrize(
    ("scaled", "fits"),
    [
        (lambda norm, tokens: norm, True),
        (lambda norm, tokens: min(norm / 4, 0.3), True),
        (lambda norm, tokens: min(norm / tokens, 1e-4), True),  # the clip always undoes the tokens
        (lambda norm, tokens: norm / tokens, False),
        (lambda norm, tokens: min(norm / tokens, 0.015), False),
        (lambda norm, tokens: norm * (tokens > 70), False),
    ],
)
def test_gradients_may_be_scaled_by_a_fixed_factor_and_clipped(scaled, fits):
    scaling, draw = Scaling(), random.Random(0)
    steps = [(draw.uniform(0.5, 2), draw.randrange(50, 150)) for _ in range(10)]
    assert all(scaling.fits(norm, scaled(norm, tokens)) for norm, tokens in steps) == fits


def test_lateness_holds_two_copies_of_the_model():
    weights = [nn.Parameter(torch.zeros(64, n)) for n in (100, 300)]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    (optimizer := torch.optim.Adam(weights)).step()
    group = SimpleNamespace(rank=lambda: 0)
    peers = SimpleNamespace(own_group=group, machines="aa", device=Cpu())
    views = mean.LateMean(weights, peers, 8).views(weights)
    views += [piece.own for piece in ProvisionalWeights(weights, [optimizer], Cpu()).pieces]
    held = {view.untyped_storage().data_ptr(): view.untyped_storage().nbytes() for view in views}
    assert sum(held.values()) == pytest.approx(2 * sum(w.nbytes for w in weights), rel=0.01)


def trial(on_time, late, worth=0.1, noise=0.0, pause=lambda step: 0):
    """Rank 0 may `pause` before a step, as for an evaluation, and rank 1 then waits for it."""
    late_choice, draw, step = LateChoice(worth), random.Random(0), 0
    while True:
        each_rank = [[], []]
        for is_late in np.repeat(TURNS, TURN_STEPS):
            passes, idle = (late if is_late else on_time) + draw.uniform(-noise, noise), pause(step)
            each_rank[0].append(Step(0.01 + idle + passes, passes, 0, passes))
            each_rank[1].append(Step(0.01 + idle + passes, passes + idle, idle, passes + idle))
            step += 1
        if outcome := late_choice.take(each_rank):
            return outcome, late_choice.why_on_time(outcome)


def test_a_trial_counts_the_examples_that_lateness_costs():
    outcome, why = trial(on_time=0.19, late=0.09)
    assert why is None and outcome.saving == pytest.approx(1 - choice.EXAMPLES / 2)
    assert str(outcome).startswith("steps took 200 ms on time, and 100 ms late: 1.9 times as fast")
    assert trial(on_time=0.09, late=0.079)[1].startswith("in a trial, lateness saved")  # 11%
    assert choice.could_pay(0.2, worth=0.1) and not choice.could_pay(0.11, worth=0.1)


@pytest.mark.parametrize("at", range(0, 32, 3))
def test_an_evaluation_during_a_trial_favours_neither_way(at):
    for late in (0.09, 0.04):
        outcome, _ = trial(0.09, late, pause=lambda step: 30 * (step == at))
        assert outcome.on_time_seconds - outcome.late_seconds == pytest.approx(0.09 - late)
        assert outcome.steps == 12


def test_uneven_steps_are_timed_for_longer():
    outcome, why = trial(on_time=0.19, late=0.14, noise=0.08)
    assert why is None and outcome.steps > 12
    assert trial(on_time=0.19, late=0.19, noise=0.18)[1]
