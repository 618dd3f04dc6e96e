"""Nesterov's momentum, which `auto` gives Adam while the workers train apart."""

import pytest
import torch
from torch import optim

from platoon_like.worker.adapters.torch.optimizer import HookedOptimizer

RATE, BETAS = 0.1, (0.6, 0.8)
GRADIENTS = torch.randn(50, 5, generator=torch.Generator().manual_seed(0))
WARMUP = 2  # steps, which are so few that the corrections for bias still matter


def new(kind, **settings):
    return kind([torch.ones(5)], RATE, BETAS, **{"weight_decay": 0.0, **settings})


def weight_of(optimizer):
    return optimizer.param_groups[0]["params"][0]


def switched(optimizer):
    (hooked := HookedOptimizer(optimizer)).set_rate_factor(lambda _: 1.0)
    return hooked


def train(optimizer, gradients, by_closure=False):
    """Returns how far the weight has moved."""
    weight = weight_of(optimizer)
    before, betas = weight.clone(), optimizer.param_groups[0]["betas"]
    for gradient in gradients:

        def closure(gradient=gradient):
            assert optimizer.param_groups[0]["betas"] == betas
            weight.grad = gradient.clone()

        optimizer.step(closure if by_closure else closure())
    return weight - before


def nesterov_steps():
    """Each step of Adam with Nesterov's momentum, from its definition."""
    (first, second), momentum, square = BETAS, 0, 0
    for step, gradient in enumerate(GRADIENTS, 1):
        momentum = first * momentum + (1 - first) * gradient
        square = second * square + (1 - second) * gradient**2
        ahead = (first * momentum + (1 - first) * gradient) / (1 - first ** (step + 1))
        yield -RATE * ahead / (square / (1 - second**step)).sqrt()


@pytest.mark.parametrize("by_closure", [False, True])
@pytest.mark.parametrize("settings", [{}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize("kind", [optim.Adam, optim.AdamW])
def test_steps_are_nesterovs_and_the_state_stays_adams(kind, settings, by_closure):
    ours, plain = new(kind, **settings), new(kind, **settings)
    train(ours, GRADIENTS[:WARMUP])
    switched(ours)
    moved = train(ours, GRADIENTS[WARMUP:], by_closure)
    torch.testing.assert_close(moved, sum(list(nesterov_steps())[WARMUP:]))
    train(plain, GRADIENTS)
    assert ours.state_dict()["param_groups"] == plain.state_dict()["param_groups"]
    torch.testing.assert_close(ours.state_dict()["state"], plain.state_dict()["state"])


def test_steps_are_adams_again_after_a_return_to_lockstep():
    ours, plain = new(optim.AdamW), new(optim.AdamW)
    hooked = switched(ours)
    train(ours, GRADIENTS[:5]), train(plain, GRADIENTS[:5])
    hooked.set_rate_factor(None)
    torch.testing.assert_close(train(ours, GRADIENTS[5:]), train(plain, GRADIENTS[5:]))


def test_the_scripts_own_hook_finds_the_step_over():
    def hook(optimizer, *_):
        assert optimizer.param_groups[0]["betas"] == BETAS
        optimizer.zero_grad(set_to_none=False)

    ours, plain = new(optim.AdamW), new(optim.AdamW)
    ours.register_step_post_hook(hook)
    switched(ours)
    train(ours, GRADIENTS), train(plain, GRADIENTS)
    torch.testing.assert_close(ours.state_dict()["state"], plain.state_dict()["state"])


def test_a_save_after_a_step_that_raised_has_the_scripts_settings():
    settings = (optimizer := new(optim.AdamW, weight_decay=0.1)).state_dict()["param_groups"]
    HookedOptimizer(optimizer).set_rate_factor(lambda _: 2.0)
    weight_of(optimizer).grad = GRADIENTS[0].to_sparse()
    with pytest.raises(RuntimeError, match="sparse"):
        optimizer.step()
    assert optimizer.state_dict()["param_groups"] == settings


class Derived(optim.Adam):
    """It might do anything with its momentum."""


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (optim.Adam, {"weight_decay": 0.1}),
        (optim.AdamW, {"maximize": True}),
        (optim.NAdam, {}),
        (Derived, {}),
    ],
)
def test_a_momentum_that_may_not_be_the_gradients_average_is_left_alone(kind, settings):
    switched(ours := new(kind, **settings))
    assert torch.equal(train(ours, GRADIENTS), train(new(kind, **settings), GRADIENTS))


def test_adam_may_have_no_momentum_and_a_weight_no_gradient():
    groups = [{"params": [torch.ones(5)], "betas": (0.0, 0.8)}, {"params": [torch.ones(5)]}]
    switched(optimizer := optim.Adam(groups, RATE))
    torch.testing.assert_close(train(optimizer, GRADIENTS[:1]), -RATE * GRADIENTS[0].sign())


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_and_its_overflows_leave_the_state_adams(fused):
    def state_after(optimizer):
        scaler, weight = torch.amp.GradScaler("cpu"), weight_of(optimizer).requires_grad_()
        for gradient in (GRADIENTS[0], torch.full((5,), torch.inf), GRADIENTS[1]):
            optimizer.zero_grad()
            scaler.scale(weight @ gradient).backward()
            scaler.step(optimizer), scaler.update()
        return optimizer.state[weight]

    switched(ours := new(optim.AdamW, fused=fused))
    torch.testing.assert_close(state_after(ours), state_after(new(optim.AdamW, fused=fused)))
