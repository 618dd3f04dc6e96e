"""Each rule against an independent answer."""

import numpy as np
import pytest
from safetensors.numpy import load_file
from scenarios import ON_GPU, ON_HOST

from platoon_like import Client
from platoon_like.center.rules import RULES

P, TAU, ROUNDS, ALPHA, SIZE = 3, 2, 4, 0.25, 300_001

# Weights decay towards a target that depends on the rank and the step.
DECAY = f"""
    worker = platoon_like.Worker()
    model = {{"w": put(np.linspace(-1, 1, {SIZE}) + worker.rank)}}
    worker.attach(model)
    for step in range({TAU * ROUNDS}):
        fill(model["w"], 0.9 * get(model["w"]) + np.sin(worker.rank + step))
        worker.step()
    np.save(f"x-{{worker.rank}}.npy", get(model["w"]))
    worker.finish()
"""


def replay(rule, lr, momentum):
    c = np.linspace(-1, 1, SIZE)
    x, pulled, m = np.tile(c, (P, 1)), np.tile(c, (P, 1)), np.zeros(SIZE)

    def nesterov(gradient):
        m[:] = momentum * m + gradient
        return c - lr * (gradient + momentum * m)

    for step in range(TAU * ROUNDS):
        x = 0.9 * x + np.sin(np.arange(P) + step)[:, None]
        if (step + 1) % TAU:
            continue
        if rule == "easgd":
            for own in x:
                d = ALPHA * (own - c)
                own -= d
                c = c + d
        elif rule == "asgd":
            for rank in range(P):
                x[rank] = pulled[rank] = c = nesterov(pulled[rank] - x[rank])
        elif rule == "easgd-sync":
            d = ALPHA * (x - c)
            x, c = x - d, c + d.sum(axis=0)
        else:
            x[:] = c = x.mean(axis=0) if rule == "local-sgd" else nesterov((c - x).mean(axis=0))
    return x, c


def check_against_replay(lab, where, device, rule, outer, **settings):
    lr, momentum = outer or {"diloco": (0.7, 0.9)}.get(rule, (1, 0))
    if outer:
        settings |= {"sync__outer_lr": lr, "sync__outer_momentum": momentum}
    flags = [f"--devices={','.join([device] * P)}", f"--tau={TAU}", f"--alpha={ALPHA}"]
    lab.run((where, DECAY), *flags, n=None, sync__rule=rule, run__deterministic=True, **settings)
    x, c = replay(rule, lr, momentum)
    np.testing.assert_allclose(load_file(lab.dir / "center.safetensors")["w"], c, atol=1e-12)
    np.testing.assert_allclose(
        [np.load(lab.folder / f"x-{r}.npy") for r in range(P)], x, atol=1e-12
    )


@pytest.mark.parametrize(
    ("rule", "outer", "planes"),
    [
        ("easgd", None, 1),
        ("asgd", None, 1),
        ("asgd", (0.5, 0.6), 2),
        ("easgd-sync", None, 2),
        ("local-sgd", None, 2),
        ("diloco", None, 4),
    ],
)
def test_a_rule_matches_a_numpy_replay_with_only_its_own_buffers(lab, rule, outer, planes):
    check_against_replay(lab, ON_HOST, "cpu", rule, outer)
    assert lab.events("center")[0]["bytes"] // (8 * SIZE) == planes


@pytest.mark.parametrize(
    ("rule", "center"),
    [("asgd", "cuda:0"), ("easgd-sync", "host"), ("diloco", "cuda:0")],
)
@pytest.mark.slow
def test_the_cuda_path_matches_the_replay(cuda_lab, rule, center):
    check_against_replay(cuda_lab, ON_GPU, "cuda:0", rule, None, sync__center=center)


@pytest.mark.slow
def test_the_variance_under_easgd_sync_is_the_closed_forms(lab):
    p, eta, beta, tau = 4, 0.1, 0.9, 10
    script = f"""
        worker = platoon_like.Worker()
        model = {{"x": np.zeros(40_000)}}
        worker.attach(model)
        for _ in range(200):
            model["x"] -= {eta} * (model["x"] + np.random.standard_normal(40_000))
            worker.step()
        worker.finish()
    """
    lab.run(script, n=p, sync__rule="easgd-sync", sync__beta=beta, sync__tau=tau)
    alpha, r = beta / p, (1 - eta) ** tau
    s2 = eta**2 / p * (1 - r**2) / (1 - (1 - eta) ** 2)
    t, d = (1 - alpha) * r + 1 - beta, r * (1 - alpha - beta)
    variance = beta**2 * s2 * (1 + d) / ((1 - d) * ((1 + d) ** 2 - t**2))
    assert load_file(lab.dir / "center.safetensors")["x"].var() == pytest.approx(variance, rel=0.03)


def in_turn(lab, script, workers, runs):
    """The same processes work in one run after another, since PyTorch is slow to import."""
    controllers = [
        lab.cli("controller", "--run-dir", name, "-n", workers, *flags)
        for name, flags in runs.items()
    ]
    loop = """
        for name in sys.argv[1:]:
            os.environ["PLATOON_LIKE_RUN"] = name
            with platoon_like.Worker() as worker:
                work(worker, name)
    """
    path = lab.script(script, loop)
    for process in controllers + [lab.python(path, *runs) for _ in range(workers)]:
        process.ends()


# Each worker trains the same model twice on the same batches: in the run, and PyTorch's own way.
TWINS = """
    import copy, torch, torch.distributed as dist
    from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
    from platoon_like.ddp.gloo import await_idle_threads

    atexit.register(await_idle_threads)

    def work(worker, peer):
        if not dist.is_initialized():
            store = f"file://{Path.cwd()}/store"
            dist.init_process_group("gloo", store, rank=worker.rank, world_size=2)
        layers = torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 1)
        model = torch.nn.Sequential(*layers).double()
        sgd = lambda m: torch.optim.SGD(m.parameters(), lr=0.05, momentum=0.9)
        worker.attach(model, optimizer := sgd(model))
        twin, center = copy.deepcopy(model), copy.deepcopy(model)
        wrapped = torch.nn.parallel.DistributedDataParallel(twin) if peer == "ddp" else twin
        pairs = (model, optimizer), (wrapped, sgd(twin))
        averager = PeriodicModelAverager(period=3, warmup_steps=2)
        outer = torch.optim.SGD(center.parameters(), lr=0.7, momentum=0.9, nesterov=True)
        for step in range(1, 13):
            x = torch.randn(8, 5, dtype=torch.double)
            for net, its_optimizer in pairs:
                its_optimizer.zero_grad()
                (net(x) - x.sum(1, keepdim=True)).square().mean().backward()
                its_optimizer.step()
            worker.step()
            if peer == "periodic":
                averager.average_parameters(twin.parameters())
            if peer == "outer" and step % 3 == 0:
                for c, own in zip(center.parameters(), twin.parameters()):
                    c.grad = (c - own).detach() / 2
                    dist.all_reduce(c.grad)
                outer.step()
                twin.load_state_dict(center.state_dict())
        torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=1e-12)
        worker.finish()
"""


@pytest.mark.slow
def test_local_sgd_and_diloco_match_pytorchs_own_ways(lab):
    lab.env["GLOO_SOCKET_IFNAME"] = "lo"
    runs = {
        "periodic": ["--set=sync.rule=local-sgd", "--tau=3"],
        "ddp": ["--set=sync.rule=local-sgd", "--tau=1"],
        "outer": ["--set=sync.rule=diloco", "--tau=3"],
    }
    in_turn(lab, TWINS, 2, runs)


BATCH_NORM = """
    import torch
    from torch import nn

    def work(worker, _):
        order = torch.randperm(1797)
        x, y = (torch.tensor(array)[order] for array in np.load("digits.npz").values())
        model = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 10))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        errors = lambda m: {"loss": (m(x[1440:]).argmax(1) != y[1440:]).float().mean()}
        worker.attach(model, optimizer, validate=errors)
        batches = worker.batches(1440, 16)
        for _ in worker.epochs(10):
            for indices in batches:
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(x[indices]), y[indices]).backward()
                optimizer.step()
                worker.step()
        worker.finish()
"""


@pytest.mark.slow
def test_four_workers_train_a_batch_norm_model_under_every_rule(lab):
    from sklearn.datasets import load_digits  # slow to import

    x, y = load_digits(return_X_y=True)
    np.savez(lab.folder / "digits.npz", x.astype("float32"), y)
    runs = {rule: [f"--set=sync.rule={rule}", "--set=run.deterministic=true"] for rule in RULES}
    runs["asgd"].append("--tau=2")
    in_turn(lab, BATCH_NORM, 4, runs)
    for rule in RULES:
        assert Client(lab.folder / rule).valid()["metrics"]["loss"] < 0.06, rule
        assert load_file(lab.folder / rule / "center.safetensors")["1.running_var"].min() > 0


def test_an_unstable_alpha_is_refused_with_the_bound(lab):
    lab.launch("", "--alpha=0.4", n=4, sync__rule="easgd-sync").refuses(2, "--alpha", "= 0.4")
