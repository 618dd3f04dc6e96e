"""A rule of the script's own, beside the built-in ones. Most runs are simulated."""

import re
import shutil

import numpy as np
import pytest
from lab import ROOT
from ml_dtypes import bfloat16
from safetensors.numpy import load_file
from scenarios import PATHS

from platoon_like import Error

SIZES = {"a": 1, "b": 50_001, "c": 777}  # b spans several stripes and stretches
SMALL_STRIPES = {"sync__stripe_mib": 0.2}


def elastic(x, c, exchange):
    d = exchange.alpha * (x - c)
    x -= d
    c += d


def downpour(x, c, exchange):
    c += x - exchange.memory
    x[...] = c
    exchange.memory = c


def lagging(x, c, exchange):
    """Its memory is not the weights, and so a resume cannot do without it."""
    exchange.memory += 0.1 * (x - exchange.memory)
    d = exchange.alpha * (exchange.memory - c)
    x -= d
    c += d


def train(sim, rule, steps=12, **settings):
    def script(worker, script):
        model = {name: np.zeros(size) for name, size in SIZES.items()}
        worker.attach(model, rule=rule, validate=lambda model: {"loss": model["a"][0]})
        for step in worker.iterations():
            script.pause("training")
            for array in model.values():
                array += np.sin(np.arange(len(array)) + step + worker.rank) - 0.1 * array
            worker.step(1)
        worker.finish()

    sim.script = script
    sim.start(3, run__deterministic=True, stop__steps=steps, **SMALL_STRIPES, **settings)
    assert sim.end().state == "finished", sim.log
    center = load_file(sim.run.center)
    return np.concatenate([center[name] for name in SIZES])


@pytest.mark.parametrize(("rule", "built_in"), [(elastic, "easgd"), (downpour, "asgd")])
def test_a_built_in_rule_written_as_a_function_gives_its_result(sim, rule, built_in):
    own = train(sim, rule)
    assert f"the script's rule {rule.__name__}" in sim.log
    distances = [worker.distance for worker in sim.summary.workers]
    shutil.rmtree(sim.run.path)
    np.testing.assert_allclose(own, train(sim, None, sync__rule=built_in), rtol=0, atol=1e-14)
    assert abs(own).max() > 0.1
    assert distances == pytest.approx([worker.distance for worker in sim.summary.workers], rel=1e-3)


def test_a_resume_has_the_memory_and_repeats_the_uninterrupted_run(sim):
    whole = train(sim, lagging)
    shutil.rmtree(sim.run.path)
    assert not np.array_equal(train(sim, lagging, steps=6), whole)
    np.testing.assert_array_equal(train(sim, lagging), whole)


def test_a_run_under_a_built_in_rule_resumes_under_a_function(sim):
    whole = train(sim, None)
    shutil.rmtree(sim.run.path)
    train(sim, None, steps=6)
    np.testing.assert_array_equal(train(sim, elastic), whole)


def rebinding_c(x, c, exchange):
    x -= (d := exchange.alpha * (x - c))
    c = c + d


def rebinding_x(x, c, exchange):
    c += (d := exchange.alpha * (x - c))
    x = x - d


@pytest.mark.parametrize("rule", [rebinding_c, rebinding_x])
def test_a_rule_that_rebinds_an_array_gets_a_warning(join, rule):
    worker, model = join(), {"w": np.zeros(3)}
    worker.attach(model, rule=rule)
    with pytest.warns(UserWarning, match=f"has not changed {rule.__name__[-1]} so far"):
        for _ in range(10):
            model["w"] += 1
            worker.sync()


def test_it_sees_each_trained_element_once_and_the_settings(join):
    import torch

    seen, model = {}, torch.nn.Sequential(torch.nn.Linear(300, 300), torch.nn.BatchNorm1d(300))

    def note(x, c, exchange):
        assert x.dtype == c.dtype == np.float32 and np.array_equal(x, exchange.memory)
        seen[exchange.name] = seen.get(exchange.name, 0) + len(x)
        seen["told"] = [
            getattr(exchange, k) for k in ("alpha", "tau", "eta", "workers", "examples")
        ]

    worker = join("--alpha=0.25", "--tau=2")
    worker.attach(model, torch.optim.SGD(model.parameters(), 0.125), rule=note)
    model(torch.randn(8, 300))
    statistics = model[1].running_mean.clone()
    worker.step(8)
    worker.step(8)
    assert seen.pop("told") == [0.25, 2, 0.125, 1, 16]
    assert seen == {name: weight.numel() for name, weight in model.named_parameters()}
    model[1].reset_running_stats()
    worker.pull()
    assert model[1].num_batches_tracked == 1 and torch.equal(model[1].running_mean, statistics)


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_sixteen_bit_weights_come_as_float32_and_a_small_pull_is_not_rounded_away(join, dtype):
    def nudge(x, c, exchange):
        assert x.dtype == c.dtype == exchange.memory.dtype == np.float32
        x += 1e-4
        c += 1

    worker, model = join(), {"wide": np.ones(5, "float32"), "narrow": np.ones(200_000, dtype)}
    worker.attach(model, rule=nudge)
    worker.sync()
    assert model["narrow"].astype(float).mean() - 1 == pytest.approx(1e-4, rel=0.1)
    worker.pull()
    assert np.all(model["narrow"] == 2) and np.all(model["wide"] == 2)


def raising(x, c, exchange):
    c[...] = np.nan
    raise KeyError("mine")


def poisoning(target):
    def poison(x, c, exchange):
        c += 1
        {"x": x, "c": c, "memory": exchange.memory}[target][-1] = np.inf

    return poison


@pytest.mark.parametrize(
    ("rule", "error", "words"),
    [
        (raising, KeyError, "mine"),
        (lambda x, c, exchange: setattr(exchange, "memroy", c), AttributeError, "memroy"),
        (lambda x, c, exchange: (x, c + 1), Error, "returns a value"),
        *((poisoning(t), Error, "'w' holds NaN.*the rule poison") for t in ("x", "c", "memory")),
    ],
)
def test_a_faulty_rule_leaves_no_lock_held_and_the_center_as_it_was(join, rule, error, words):
    worker, model = join("--set=sync.stripe_mib=0.2"), {"w": np.ones(100_000)}
    worker.attach(model, rule=rule)
    with pytest.raises(error, match=words):
        worker.sync()
    assert not any(lock.holder for lock in worker._participant.connection.block.locks.stripes)
    worker.pull()
    assert np.all(model["w"] == 1)


@pytest.mark.parametrize(
    ("flag", "rule", "words"),
    [
        ("--rule=local-sgd", elastic, "the run uses local-sgd"),
        ("--rule=allreduce", elastic, "the run uses allreduce"),
        ("--set=sync.overlap=true", elastic, "leave sync.overlap out"),
        ("--tau=1", "asgd", "run with --rule asgd"),
        ("--tau=1", 3, "rule must be a function"),
        ("--tau=1", lambda x, c: None, re.escape("take (x, c, exchange)")),
    ],
)
def test_what_it_cannot_serve_is_refused_at_the_start(join, flag, rule, words):
    with pytest.raises(Error, match=words):
        join(flag).attach({"w": np.ones(3)}, rule=rule)


def test_the_user_sees_their_traceback_and_the_others_go_on(lab):
    script = """
        worker, model = platoon_like.Worker(), {"w": np.zeros(5)}
        def mine(x, c, exchange):
            c += 1 / (worker.rank or int(marked("failed")) or mark("failed") or 0)
        worker.attach(model, rule=mine)
        worker.step(1)
        worker.sync()
        worker.finish()
    """
    process = lab.run(script)
    assert "in mine" in process.out + process.err and "ZeroDivisionError" in process.err
    assert load_file(lab.dir / "center.safetensors")["w"].tolist() == [2] * 5


@pytest.mark.parametrize("path", PATHS)
def test_the_cuda_path_gives_the_built_in_result(cuda_lab, path):
    where, center = PATHS[path]
    script = """
        worker = platoon_like.Worker()
        locked = []
        def elastic(x, c, exchange):
            locks = worker._participant.replica._connection.block.locks.stripes
            locked.append(any(lock.holder == os.getpid() for lock in locks))
            d = exchange.alpha * (x - c)
            x -= d
            c += d
        ramp = np.arange(200_001) % 512
        model = {dtype: put(np.zeros(len(ramp), dtype)) for dtype in ("float16", "float32")}
        worker.attach(model, rule=elastic)
        for array in model.values():
            fill(array, ramp)
        worker.sync()
        assert all(np.array_equal(get(array), 0.75 * ramp) for array in model.values())
        assert locked[-1] and locked[0] == (put is np.array)  # on a GPU, it first compiles
        worker.finish()
    """
    settings = {"sync__center": [center] * 3, "sync__alpha": 0.25, **SMALL_STRIPES}
    cuda_lab.run((where, script), "--devices=cuda:0", n=None, **settings)
    for array in load_file(cuda_lab.dir / "center.safetensors").values():
        np.testing.assert_array_equal(array, 0.25 * (np.arange(200_001) % 512))


def test_the_manuals_example_is_the_published_update(sim):
    manual = (ROOT / "docs/rules.md").read_text()
    exec(re.search(r"def delay_compensated.*?\n\n", manual, re.DOTALL)[0], found := {})
    eta, start = 0.1, np.linspace(1, 9, 5)

    def script(worker, script):
        worker.attach(model := {"w": start.copy()}, rule=found["delay_compensated"])
        for _ in worker.iterations(6):
            model["w"] -= worker.eta * (model["w"] - worker.rank)
            worker.step()
        worker.finish()

    sim.script = script
    sim.start(2, run__deterministic=True, sync__tau=1, sync__eta=eta).end()
    center, pulled = start, [start, start]
    for rank in [0, 1] * 6:
        g = pulled[rank] - rank
        center = pulled[rank] = center - eta * (g + 0.04 * g * g * (center - pulled[rank]))
    np.testing.assert_allclose(sim.center, center, rtol=1e-12)
