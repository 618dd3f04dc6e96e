"""Kinds of model and of loop, each against EASGD written out in plain PyTorch."""

import copy
import shutil

import pytest
import torch
from lab import until
from models import (
    FLAGS,
    MODELS,
    STEPS,
    assert_same,
    by_hand,
    loss_of,
    plain_loop,
    sgd,
    small,
)
from safetensors.torch import load_file, load_model
from torch import nn

from platoon_like import Error


def compare(lab, worker, build, loop=plain_loop, optimize=sgd, scale=1):
    model = build()
    twin = copy.deepcopy(model)
    center = by_hand(twin, optimize(twin, scale), loop)
    optimizer = optimize(model)
    worker.attach(model, optimizer)
    loop(model, optimizer, worker.step)
    assert_same(model, twin)
    worker.finish()
    assert_same(model, center)
    fresh = build().to(memory_format=torch.contiguous_format)
    load_model(fresh, lab.dir / "center.safetensors")
    assert_same(fresh, center)


def at_an_odd_address(tensor):
    memory = bytearray(1) + tensor.detach().numpy().tobytes()
    return torch.frombuffer(memory, dtype=tensor.dtype, offset=1).view(tensor.shape)


def test_weights_mapped_from_a_file_at_odd_addresses_train(lab, join):
    def build():
        model = MODELS["tied"]()
        for weight in model.parameters():
            weight.data = at_an_odd_address(weight)
        return model

    compare(lab, join(*FLAGS), build)


def test_weights_that_share_an_odd_address_are_refused_and_not_untied(join):
    shared = at_an_odd_address(torch.ones(4))
    model = torch.nn.ParameterList([shared, shared[:2]])
    with pytest.raises(Error, match="unaligned"):
        join(*FLAGS).attach(model)


@pytest.mark.parametrize("kind", MODELS)
def test_a_model_trains_and_is_saved_as_plain_arithmetic_says(lab, join, kind):
    compare(lab, join(*FLAGS), MODELS[kind])
    if kind == "tied":
        assert len(load_file(lab.dir / "center.safetensors")) == 3
        assert lab.events("center")[0]["bytes"] == 3 * 64


def mixed_precision(model, optimizer, after_step):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**18)  # so high that it skips steps
    for step in range(2 * STEPS):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(model, step)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        after_step()
    assert scaler.get_scale() < 2.0**18


def accumulating(model, optimizer, after_step):
    for step in range(3 * STEPS):
        (loss_of(model, step) / 3).backward()
        if step % 3 == 2:
            optimizer.step()
            optimizer.zero_grad()
            after_step()


def scheduled(model, optimizer, after_step):
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for _ in range(3):
        plain_loop(model, optimizer, after_step)
        scheduler.step()


def setting_its_own_rate(model, optimizer, after_step):
    for divisor in (1, 2, 4):
        for group in optimizer.param_groups:
            group["lr"] = optimizer.defaults["lr"] / divisor
        plain_loop(model, optimizer, after_step)


def replacing_tensors(model, optimizer, after_step):
    plain_loop(model, optimizer, after_step)
    model.double().float()
    plain_loop(model, optimizer, after_step)
    model[0].bias = nn.Parameter(model[0].bias.detach() + 1)
    model[2] = copy.deepcopy(model[2])
    plain_loop(model, optimizer, after_step)


def two_groups(model, scale=1):
    groups = [
        {"params": model[0].parameters(), "lr": scale / 64},
        {"params": model[2].parameters()},
    ]
    return torch.optim.SGD(groups, lr=scale / 8)


@pytest.mark.parametrize(
    "loop", [mixed_precision, accumulating, scheduled, setting_its_own_rate, replacing_tensors]
)
def test_a_loop_trains_as_it_would_with_every_rate_scaled_by_eta(lab, join, loop):
    compare(lab, join(*FLAGS, "--eta=0.0625"), small, loop, two_groups, scale=0.5)


def test_bfloat16_training_follows_float32(lab, join):
    worker, model = join(*FLAGS), small().bfloat16()
    twin, optimizer = copy.deepcopy(model).float(), sgd(model)
    center = by_hand(twin, sgd(twin), plain_loop)
    worker.attach(model, optimizer)
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        plain_loop(model, optimizer, worker.step)
    worker.finish()
    saved = load_file(lab.dir / "center.safetensors")
    assert {tensor.dtype for tensor in saved.values()} == {torch.bfloat16}
    torch.testing.assert_close(saved, center.state_dict(), atol=0.02, rtol=0, check_dtype=False)


def test_compiled_models_are_not_compiled_again_and_keep_their_names(lab, join):
    graphs = []

    def build():
        model = small()
        model[0] = torch.compile(model[0], backend="eager")
        return torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph.forward)

    worker = join(*FLAGS, "--eta=0.125")
    model = build()
    twin = small()
    twin.load_state_dict(dict(zip(twin.state_dict(), model.state_dict().values(), strict=True)))
    center, optimizer = by_hand(twin, sgd(twin), plain_loop), sgd(model)
    worker.attach(model, optimizer)
    plain_loop(model, optimizer, worker.step)
    worker.finish()
    assert len(graphs) == 1
    torch.testing.assert_close(load_file(lab.dir / "center.safetensors"), center.state_dict())


def adapters():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(4, 5000).requires_grad_(False), nn.Linear(5000, 1, bias=False))


def test_frozen_parameters_stay_out_of_the_center(lab, join):
    worker, model, twin = join(*FLAGS), adapters(), adapters()
    center, optimizer = by_hand(twin, sgd(twin, 1e-3), plain_loop), sgd(model, 1e-3)
    worker.attach(model, optimizer)
    plain_loop(model, optimizer, worker.step)
    worker.finish()
    assert lab.events("center")[0]["bytes"] == 20_032
    missing, unexpected = load_model(fresh := adapters(), lab.dir / "center.safetensors", False)
    assert (set(missing), list(unexpected)) == ({"0.weight", "0.bias"}, [])
    assert_same(fresh, center)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m[0].requires_grad_(), "'0.weight' was frozen at attach"),
        (lambda m: m[0].bias.add_(1), "Frozen parameters must stay as they are"),
        (lambda m: m[1].half(), r"it has '1.weight' \(float16"),
        (lambda m: m.append(nn.Linear(1, 1)), "it has '2.weight'"),
    ],
)
def test_a_change_that_would_drift_is_refused_at_the_next_exchange(join, change, message):
    worker, model = join(), adapters()
    worker.attach(model)
    worker.step()
    change(model)
    with pytest.raises(Error, match=message):
        worker.sync()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: [nn.LazyLinear(3)], "run one forward pass before training"),
        (lambda: [nn.Sequential(small(), small().to("meta"))], "'1.0.weight' is a meta tensor"),
        (lambda: [small(), sgd(small())], "not a parameter of the model"),
        (lambda: [small().requires_grad_(False)], "no trainable"),
        (lambda: [nn.Linear(2, 2, dtype=torch.complex64)], "complex64"),
        (lambda: [small().state_dict()], "attach a torch.nn.Module itself"),
    ],
)
def test_what_cannot_train_is_refused_at_attach(join, build, message):
    with pytest.raises(Error, match=message):
        join().attach(*build())


def test_best_scores_exactly_what_was_reported_and_validation_leaves_no_trace(lab, join):
    def build():
        return nn.Sequential(MODELS["batchnorm"](), nn.Dropout(0.5), nn.Linear(1, 1))

    def validate(model):
        torch.rand(1)
        return {"loss": loss_of(model, 99)}

    worker, model = join(*FLAGS, "--set=validation.every=1"), build()
    model[0][1].eval()
    twin, optimizer = copy.deepcopy(model), sgd(model)
    worker.attach(model, optimizer, validate=validate)
    with torch.random.fork_rng(devices=[]):
        by_hand(twin, sgd(twin), plain_loop)
    plain_loop(model, optimizer, worker.step)
    assert_same(model, twin)
    assert [m.training for m in model.modules()] == [m.training for m in twin.modules()]
    worker.finish()
    assert len(lab.events("validation")) == STEPS + 1
    load_model(fresh := build().eval(), lab.dir / "best.safetensors")
    assert validate(fresh)["loss"].item() == lab.summary["best"]["metrics"]["loss"]


def test_a_resumed_run_ends_with_the_bits_of_one_that_never_stopped(lab, join):
    def train(examples, *flags):
        worker = join("--set=run.deterministic=true", f"--set=stop.examples={examples}", *flags)
        data = torch.utils.data.TensorDataset(torch.randn(203, 6), torch.randn(203, 1))
        model = nn.Sequential(nn.Linear(6, 9), nn.BatchNorm1d(9), nn.Dropout(), nn.Linear(9, 1))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        worker.attach(model, optimizer, state={"scheduler": scheduler})
        loader = worker.loader(data, 4)
        for _ in worker.epochs():
            for x, y in loader:
                optimizer.zero_grad()
                (model(x) - y).square().mean().backward()
                optimizer.step()
                worker.step()
            scheduler.step()
        worker.finish()
        worker.close()
        until(lambda: not (lab.dir / "controller.json").exists())
        return model

    expected = train(700)
    shutil.rmtree(lab.dir)
    assert not torch.equal(train(300)[0].weight, expected[0].weight)
    assert_same(train(700, "--resume"), expected)
    assert [event["examples"] > 0 for event in lab.events("start")] == [False, True]
