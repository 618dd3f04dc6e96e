"""Optimizers of every kind: η reaches them or they are refused, and none undoes an exchange."""

import copy
import inspect

import pytest
import torch
from safetensors.torch import load_file
from torch import nn, optim

from platoon_like.worker import serialize
from platoon_like.worker.adapters.torch.own_weights import undoes_exchanges


class Master(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        self.masters = [p.detach().float().clone() for p in self.param_groups[0]["params"]]

    @torch.no_grad()
    def step(self):
        for p, master in zip(self.param_groups[0]["params"], self.masters, strict=False):
            p.copy_(master.sub_(p.grad, alpha=self.param_groups[0]["lr"]))


class Wrapper(optim.Optimizer):
    """Like Accelerate's, it has no hooks of its own."""

    def __init__(self, inner):
        self.inner, self.defaults, self.state = inner, inner.defaults, inner.state
        self.state_dict, self.load_state_dict = inner.state_dict, inner.load_state_dict

    @property
    def param_groups(self):
        return self.inner.param_groups

    def step(self):
        self.inner.step()


class Lookahead(Wrapper):
    steps = 0

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.steps += 1
        for p in self.param_groups[0]["params"] if self.steps % 20 == 0 else []:
            p.copy_(self.state[p].setdefault("slow", p.clone()).lerp_(p, 0.8))


class Averaging(optim.SGD):
    """As in schedule-free methods, the weights are a running mean of a sequence of its own."""

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            state = self.state[p]
            state["t"], z = state.get("t", 0) + 1, state.setdefault("z", p.clone())
            z -= self.param_groups[0]["lr"] * p.grad
            p.lerp_(z, 1 / state["t"])


class RememberingItsStart(optim.SGD):
    """Like Prodigy, it steps further the further the weights are from a copy of the first ones."""

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            p -= p.grad * (1e-3 + (p - self.state[p].setdefault("start", p.clone())).abs().mean())


class Constrained(optim.SGD):
    """It adds noise, and then masks and clamps."""

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            p.add_(torch.randn_like(p), alpha=1e-3).clamp_(-0.1, 0.1)[::2] = 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("make", "undoes"),
    [
        (Master, True),
        (lambda weights: Lookahead(optim.SGD(weights)), True),
        (Averaging, True),
        (RememberingItsStart, False),
        (Constrained, False),
        (lambda weights: Wrapper(optim.AdamW(weights, 1.0, weight_decay=0.5)), False),
    ],
)
def test_an_own_copy_is_found_by_what_it_does_and_the_original_is_untouched(make, undoes, dtype):
    model = nn.Linear(50, 40, dtype=dtype)
    optimizer, before = make(model.parameters()), copy.deepcopy(model.state_dict())
    assert undoes_exchanges(optimizer) == undoes
    assert not optimizer.state and model.weight.grad is None
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_none_of_pytorchs_own_is_taken_for_one_or_stepped_through_its_scheduler():
    kinds = [k for _, k in inspect.getmembers(optim, inspect.isclass) if k is not optim.Optimizer]
    assert len(kinds) > 12
    for kind in kinds:
        optimizer = kind([weights := nn.Parameter(torch.ones(5, 3))], 0.5)
        optim.lr_scheduler.StepLR(optimizer, 1)
        optimizer.register_step_post_hook(lambda *_: pytest.exit("the script's hook has run"))
        assert not undoes_exchanges(optimizer) and not hasattr(optimizer, "_opt_called"), kind
        assert (weights == 1).all()


def moves(sim, make, step=None, steps=3, **settings):
    """How far each of two weights goes with a gradient of 1. `make` gives attach()'s arguments."""
    moved = []

    def script(worker, _):
        model = nn.ParameterList([torch.zeros(1), torch.zeros(1)])
        optimizers, arguments = make(*model)
        worker.attach(model, **arguments)
        for _ in range(steps):
            for weight in model:
                weight.grad = torch.ones(1)
            for optimizer in optimizers:
                step(optimizer) if step else optimizer.step()
            worker.step()
        moved.extend(-weight.item() for weight in model)
        worker.finish()

    sim.script, sim.pytorch = script, True
    sim.start(1, **{"sync__tau": 99, "sync__eta": 0.5} | settings).end()
    return moved


def one(optimizer, **others):
    return [optimizer], {"optimizer": optimizer, **others}


def with_a_tensor_rate(*weights):
    optimizer = optim.SGD(weights, torch.tensor(0.25))
    return one(optimizer, scheduler=optim.lr_scheduler.LambdaLR(optimizer, lambda step: step))


def as_a_list(a, b):
    return (both := [optim.SGD([a], 0.25), optim.SGD([b], 1.0)]), {"optimizer": both}


def one_in_state(a, b):
    both = optim.SGD([a], 0.25), optim.SGD([b], 1.0)
    return both, {"optimizer": both[0], "state": {"other": both[1]}}


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (with_a_tensor_rate, [1.5, 1.5]),
        (lambda *weights: one(Wrapper(optim.SGD(weights, 0.25))), [1.5, 1.5]),
        (as_a_list, [1.5, 6]),
        (one_in_state, [1.5, 6]),
    ],
)
def test_eta_scales_every_optimizer_by_one_factor(sim, make, expected):
    assert moves(sim, make) == expected, sim.log


def test_a_step_that_runs_no_hooks_is_refused_where_eta_needs_them(sim):
    def replay(optimizer):
        """As a CUDA graph does."""
        for weight in optimizer.param_groups[0]["params"]:
            weight.data -= weight.grad

    moves(sim, lambda *weights: one(optim.SGD(weights)), replay)
    assert "SGD optimizer has stepped without running its Python hooks" in sim.summary.reason


@pytest.mark.parametrize("rule", ["easgd", "allreduce"])
def test_an_own_copy_is_refused_at_attach_except_under_allreduce(sim, rule):
    def make(*weights):
        wrapper = Wrapper(Master(weights))
        wrapper.accelerator = object()  # so that only what it wraps can be tried
        return one(wrapper)

    moved = moves(sim, make, sync__rule=rule)
    assert moved == ([1.5, 1.5] if rule == "allreduce" else [])
    assert ("Master optimizer keeps its own copy" in sim.summary.reason) == (rule == "easgd")


@pytest.mark.parametrize(("rate", "rho"), [(0.25, 0.5 / (99 * 0.5)), (0.125, None)])
def test_rho_is_shown_only_if_some_group_trains_at_eta(sim, rate, rho):
    def make(*weights):
        return one(optim.SGD([{"params": weights, "lr": rate}], 0.25))

    moves(sim, make, sync__alpha=0.5)
    assert sim.summary.sync.rho == pytest.approx(rho)
    assert ("rho=" in sim.log) == bool(rho)


def rivals(model, optimizers, x, before_each=lambda: None):
    """As in a GAN, each has a backward pass of its own, which also reaches the other's weights."""
    for sign, optimizer in zip((1, -1), optimizers, strict=True):
        optimizer.zero_grad()
        (sign * model(x).tanh()).mean().backward()
        if sign == 1:
            before_each()
        optimizer.step()


def together(model, optimizers, x, before_each=lambda: None):
    model.zero_grad()
    model(x).tanh().mean().backward()
    before_each()
    for optimizer in optimizers:
        optimizer.step()


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("train", [rivals, together])
def test_two_optimizers_in_lockstep_equal_one_process_across_a_resume(sim, train, explicit):
    x = torch.randn(8, 2, 3, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    start = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)).double()

    def build():
        model = copy.deepcopy(start)
        return model, [optim.Adam(layer.parameters(), 0.1) for layer in model]

    def script(worker, _):
        worker.attach(*(built := build()))
        for step in worker.iterations(8):
            train(*built, x[step, worker.rank], worker.average_gradients if explicit else int)
            worker.step()
        worker.finish()

    sim.script, sim.pytorch = script, True
    sim.start(2, sync__rule="allreduce", stop__steps=3).end()
    assert sim.start(2, sync__rule="allreduce", stop__steps=8).end().reason == "steps", sim.log
    model, optimizers = build()
    for batch in x:
        train(model, optimizers, batch)
    torch.testing.assert_close(load_file(sim.run.center), model.state_dict(), rtol=0, atol=1e-12)


def test_workers_that_step_different_optimizers_are_told(sim):
    def script(worker, _):
        model = nn.ParameterList([torch.zeros(1), torch.zeros(1)])
        worker.attach(model, both := [optim.SGD([weight]) for weight in model])
        both[worker.rank].step()

    sim.script, sim.pytorch = script, True
    assert "different optimizers" in sim.start(2, sync__rule="allreduce").end().reason


class Counting(nn.Embedding):
    calls = 0

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def test_sparse_momentum_and_extra_state_are_resumed(sim):
    lives = []

    def script(worker, _):
        model = Counting(5, 2, sparse=True)
        worker.attach(model, optimizer := optim.SGD(model.parameters(), 0.1, momentum=0.5))
        for step in worker.iterations():
            optimizer.zero_grad()
            model(torch.tensor([step, step])).sum().backward()
            model.calls += 1
            optimizer.step()
            worker.step()
        momentum = optimizer.state[model.weight]["momentum_buffer"]
        lives.append((model.calls, momentum.to_dense()[:, 0].tolist()))
        worker.finish()

    sim.script, sim.pytorch = script, True
    sim.start(1, stop__steps=2).end()
    sim.start(1, stop__steps=4).end()
    assert lives == [(2, [1, 2, 0, 0, 0]), (4, [0.25, 0.5, 1, 2, 0])]


def test_a_sparse_tensor_comes_back_entry_for_entry():
    tensor = torch.sparse_coo_tensor([[2, 0, 2]], torch.randn(3, 4), (5, 4), check_invariants=True)
    saved = {name: blob.data for name, blob in serialize.pack(tensor).items()}
    back = serialize.unpack(saved, "cpu")
    assert back.shape == (5, 4) and back._indices().tolist() == [[2, 0, 2]]
    assert torch.equal(back._values(), tensor._values())


def growing(sim, adds):
    """The body joins the optimizer in epoch 1. Returns the steps that its state has counted."""

    def script(worker, script):
        model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Linear(1, 1))
        worker.attach(model, optimizer := torch.optim.Adam(model[1].parameters()))
        model[0].requires_grad_(False)
        batches = worker.batches(12, 1)
        for epoch in worker.epochs(4):
            if adds(epoch) and len(optimizer.param_groups) == 1:
                optimizer.add_param_group({"params": model[0].requires_grad_().parameters()})
            for _ in batches:
                script.pause("training")
                model(torch.ones(1)).backward()
                optimizer.step()
                counts.append(int(optimizer.state.get(model[0].bias, {}).get("step", 0)))
                worker.step()
        worker.finish()

    counts, sim.script, sim.pytorch = [], script, True
    sim.start(2, sync__rule="allreduce").until(lambda: sim.block.examples > 26)
    sim.interrupt()
    sim.end()
    return counts


def test_a_group_that_is_added_in_training_keeps_its_state_through_a_resume_and_a_restart(sim):
    counts = growing(sim, lambda epoch: epoch >= 1)
    sim.start(2).until(lambda: sim.block.examples > 36)
    sim.kill(sim.bring(sim.scripts[1], "training"))
    assert sim.end().state == "finished"
    assert counts == sorted(counts) and set(counts) == set(range(counts[-1] + 1)) >= {18}


def test_a_group_that_a_resumed_script_does_not_add_again_is_missed(sim):
    growing(sim, lambda epoch: epoch == 1)
    assert "has 2 parameter groups, and the script's has 1" in sim.start(2).end().reason


def test_a_closure_sees_the_scripts_rate_and_the_step_has_eta(join):
    worker, model = join("--eta=0.5"), torch.nn.ParameterList([torch.zeros(1)])
    worker.attach(model, optimizer := torch.optim.SGD(model.parameters(), 0.125))
    (group,) = optimizer.param_groups

    def closure():
        seen.append(group["lr"])
        group["lr"], model[0].grad = 0.25, torch.ones(1)

    seen = []
    optimizer.step(closure)
    assert (seen, group["lr"], model[0].item()) == ([0.125], 0.25, -1)


@pytest.mark.slow
def test_a_compiled_step_gets_the_rate_factor_and_is_not_compiled_again_for_it(lab):
    script = """
        import torch
        from torch._dynamo.testing import CompileCounter
        worker, counter = platoon_like.Worker(), CompileCounter()
        model = torch.nn.ParameterList([torch.zeros(1), torch.zeros(1)])
        plain, compiled = optimizers = [torch.optim.AdamW([weight], 0.01) for weight in model]
        worker.attach(model, optimizers)
        step = torch.compile(compiled.step, backend=counter)
        for _ in worker.iterations(30):
            model[0].grad, model[1].grad = torch.ones(1), torch.ones(1)
            plain.step(), step(), worker.step()
        torch.testing.assert_close(model[0], model[1])
        assert counter.frame_count <= 2, counter.frame_count  # as for any rate that changes
    """
    lab.run(script, "--rule=auto", sync__warmup=10, run__deterministic=True)
