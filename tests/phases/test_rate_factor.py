"""The rate factor under `auto`, and what it finds out about an optimizer for that."""

import math

import numpy as np
import pytest
import torch
from torch import nn, optim

from platoon_like.worker.adapters.torch import scaling
from platoon_like.worker.adapters.torch.optimizer import HookedOptimizer
from platoon_like.worker.adapters.torch.scaling import Scaling


def rates_in_force(sim, make, **settings):
    """The rate and the decay inside each of the first worker's steps."""
    seen = []

    def script(worker, script):
        optimizer = make((model := nn.Linear(2, 1)).parameters())
        worker.attach(model, optimizer)
        group = optimizer.param_groups[0]
        if worker.rank == 0:
            optimizer.register_step_pre_hook(
                lambda *_: seen.append((group["lr"], group["weight_decay"]))
            )
        while worker.running:
            script.pause("training")
            model(torch.ones(2)).backward()
            optimizer.step()
            assert group["lr"] == 0.1
            worker.step(1)
        worker.finish()

    sim.script, sim.pytorch = script, True
    sim.start(4, stop__examples=40, run__deterministic=True, **settings)
    return seen


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adam])
def test_adams_rate_follows_its_second_moment_across_a_resume(sim, kind):
    def make(weights):
        return kind(weights, 0.1, (0.9, 0.8), weight_decay=0.5)

    seen = rates_in_force(sim, make, sync__rule="auto", sync__tau=1, sync__warmup=16)
    assert sim.until(lambda: sim.block.examples >= 24)
    sim.interrupt()
    assert sim.end().examples < 40
    sim.start(4, sync__tau=1).end()
    shares = [(1 - 0.8**k) / (1 - 0.8 ** (k + 4)) for k in range(1, 7)]
    factors = [1] * 4 + [5 / 4 * math.sqrt(1 + 3 * share) for share in shares]
    if kind is torch.optim.AdamW:  # Nesterov's momentum has another correction for bias
        factors[4:] = [f * (1 - 0.81**t) / (1 - 0.9 * 0.9**t) for t, f in enumerate(factors[4:], 5)]
    decays = [0.5 / factor if kind is torch.optim.AdamW else 0.5 for factor in factors]
    np.testing.assert_allclose(seen, np.transpose([0.1 * np.array(factors), decays]))
    assert f"{kind.__name__}'s learning rate raised by up to 2.50 times" in sim.log


def test_a_warm_up_alone_leaves_the_rate_as_it_is(sim):
    seen = rates_in_force(sim, lambda w: torch.optim.AdamW(w, 0.1), sync__warmup=16)
    sim.end()
    assert set(seen) == {(0.1, 0.01)} and "hint" not in sim.log


@pytest.mark.parametrize(("kind", "hints"), [(torch.optim.Adam, 1), (torch.optim.SGD, 0)])
def test_the_default_rule_with_an_adaptive_optimizer_gets_one_hint(sim, kind, hints):
    rates_in_force(sim, lambda weights: kind(weights, 0.1), sync__tau=10)
    sim.end()
    assert sim.log.count("--rule auto") == hints


class Signs(torch.optim.Optimizer):
    """With Adam's settings, as bitsandbytes gives them to all its optimizers."""

    def __init__(self, weights, signs=True):
        super().__init__(weights, {"lr": 0.1, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0})
        self.signs = signs

    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                step = weight.grad.sign() if self.signs else weight.grad
                weight.data -= group["lr"] * (step + group["weight_decay"] * weight.data)


def stepped(optimizer):
    (weight,) = optimizer.param_groups[0]["params"]
    for _ in range(30):
        weight.grad = torch.ones_like(weight)
        optimizer.step()
    return optimizer


def test_adafactor_gets_its_rate_factor_when_its_rate_is_at_its_cap():
    def last_move(factor):
        optimizer = stepped(optim.Adafactor([weight := torch.ones(4, 4)], 0.5, weight_decay=0.01))
        hooked, before = HookedOptimizer(optimizer), weight.clone()
        hooked.measured = scaling.measure(optimizer)
        hooked.set_rate_factor(lambda _: factor)
        optimizer.step()
        return weight - before * (1 - 0.5 * 0.01)

    torch.testing.assert_close(last_move(3), 3 * last_move(1), rtol=0.01, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("make", "expected"),
    [
        *(
            (k, Scaling(True, False))
            for k in (optim.Adam, optim.RAdam, optim.RMSprop, optim.Adagrad)
        ),
        *((kind, Scaling(True, True)) for kind in (optim.AdamW, optim.Muon, Signs)),
        (optim.Adafactor, Scaling(True, True, caps_rate=True)),
        (lambda w: optim.Adagrad(w, fused=True), Scaling(True, False)),
        (lambda w: stepped(optim.AdamW(w)), Scaling(True, True)),
        (lambda w: optim.NAdam(w, decoupled_weight_decay=True), Scaling(True, True)),
        (lambda w: optim.SGD(w, momentum=0.9), Scaling(False, False)),
        (lambda w: Signs(w, signs=False), Scaling(False, False)),
        (lambda w: optim.Adagrad(w, initial_accumulator_value=0.1), None),
        (optim.Adadelta, None),
        (optim.Rprop, None),
        (optim.LBFGS, None),
    ],
)
def test_an_optimizer_is_known_by_what_it_does(make, expected, dtype):
    assert scaling.measure(make([nn.Parameter(torch.ones(40, 8, dtype=dtype))])) == expected


@pytest.mark.parametrize(
    ("kind", "key"),
    [(optim.Adagrad, "sum"), (optim.Adafactor, "variance"), (optim.RMSprop, "square_avg")],
)
def test_the_own_share_is_that_in_the_optimizers_own_state(kind, key):
    def state_after(earlier_gradient):
        optimizer = kind([weight := torch.ones(1)])
        for step in range(90):
            weight.grad = torch.tensor([earlier_gradient if step < 70 else 1.0])
            optimizer.step()
        return optimizer.state[weight][key].item()

    share = scaling.own_share(kind([torch.ones(1)]).param_groups[0], 20, 90)
    assert share == pytest.approx(state_after(0.0) / state_after(1.0), rel=0.02)
