"""Exchanges in the background, held up on purpose so that a weight read too early would show."""

import contextlib
import copy
import ctypes
import dataclasses
import os
import signal
import sys
import threading
import time
import types

import pytest
import torch
from lab import TIMEOUT, until
from models import ALPHA, FLAGS, MODELS, TAU, assert_same, by_hand, plain_loop, sgd
from safetensors.torch import load_file
from torch import nn

from platoon_like import Error
from platoon_like.center import native
from platoon_like.center.background import ENDED
from platoon_like.config import entries, resolve
from platoon_like.worker.adapters.torch import guards, streams
from platoon_like.worker.adapters.torch.module import ModuleModel
from platoon_like.worker.exchange import blocking_cost, overlap

PAGE_MIB = 1 / 256
OVERLAP = (*FLAGS, "--set=sync.overlap=true", f"--set=sync.stripe_mib={PAGE_MIB}")

pytestmark = [
    pytest.mark.filterwarnings("error:sync.overlap has no effect"),
    pytest.mark.filterwarnings("ignore:sync.overlap has no spare core"),
]


@pytest.fixture(autouse=True)
def nothing_compiled_yet():
    torch.compiler.reset()


def stripes_of(worker):
    return worker._participant.replica._pass.stripes


@contextlib.contextmanager
def holding(stripes, stripe):
    """Hold a stripe's lock, as another worker would."""
    walk = native.Walk(locks=stripes.locks, pid=os.getppid(), ticket=-1)
    while not native.take(ctypes.addressof(walk), stripe):
        pass
    try:
        yield
    finally:
        native.drop(ctypes.addressof(walk), stripe)


def step_behind_a_slow_pass(worker):
    """The exchange can go no faster than a pass that dawdles ahead of it."""
    entered, stripes = threading.Event(), stripes_of(worker)

    def dawdle():
        with contextlib.ExitStack() as behind:
            for stripe in range(stripes.count):
                with contextlib.ExitStack() as ahead:
                    ahead.enter_context(holding(stripes, stripe))
                    entered.set()
                    behind.close()
                    behind.push(ahead.pop_all())
                time.sleep(0.003)

    threading.Thread(target=dawdle).start()
    entered.wait()
    worker.step()


def deep():
    layers = (nn.Sequential(nn.Linear(32, 32), nn.Tanh()) for _ in range(4))
    return nn.Sequential(nn.Linear(4, 32), *layers)


class Backwards(nn.Sequential):
    def forward(self, x):
        x = x.repeat(1, 8)
        for layer in reversed(self):
            x = layer(x).tanh()
        return x


class NeverCalled(nn.Sequential):
    def forward(self, x):
        return x.repeat(1, 8) @ torch.cat([layer.weight for layer in self]).T + self[-1].bias[0]


class Mapped(nn.Sequential):
    def forward(self, x):
        return x.repeat(1, 8) @ torch.vmap(torch.sin)(self[-1].weight) * self[0].bias


def tied_ends():
    model = deep()
    model[1][0].weight = model[4][0].weight
    return model


CASES = MODELS | {
    "deep": deep,
    "declared backwards": lambda: Backwards(*(nn.Linear(32, 32) for _ in range(4))),
    "never called": lambda: NeverCalled(*(nn.Linear(32, 32) for _ in range(4))),
    "vmap": lambda: Mapped(*(nn.Linear(32, 32) for _ in range(4))),
    "tied ends": tied_ends,
    "attention": lambda: nn.Sequential(nn.Linear(4, 32), nn.TransformerEncoderLayer(32, 2, 32, 0)),
    "weight norm": lambda: nn.Sequential(
        deep(), nn.utils.parametrizations.weight_norm(nn.Linear(32, 32))
    ),
}


def train_beside_a_twin(lab, worker, model):
    twin = copy.deepcopy(model)
    center = by_hand(twin, sgd(twin), plain_loop)
    worker.attach(model, optimizer := sgd(model))
    plain_loop(model, optimizer, lambda: step_behind_a_slow_pass(worker))
    assert_same(model, twin)
    worker.finish()
    assert_same(model, center)


@pytest.mark.parametrize("name", CASES)
def test_the_result_is_bit_for_bit_the_blocking_exchanges(lab, join, name):
    train_beside_a_twin(lab, join(*OVERLAP), CASES[name]())


def test_without_the_guards_that_test_would_fail(lab, join, monkeypatch):
    monkeypatch.setattr(guards.Guards, "post", lambda *_: 0)
    with pytest.raises(AssertionError, match="Tensor-likes are not equal"):
        train_beside_a_twin(lab, join(*OVERLAP), deep())


def moved_model(worker):
    """Its weights are 1 and the center's are 0, so the next exchange leaves 1 − α."""
    model = deep().requires_grad_(False)
    for parameter in model.parameters():
        parameter.zero_().requires_grad_()
    worker.attach(model)
    for parameter in model.parameters():
        parameter.data.fill_(1)
    worker.step()
    return model


def test_a_layer_waits_only_for_its_own_stripes(join):
    worker = join(*OVERLAP)
    model = moved_model(worker)
    last = model[4][0].bias
    with holding(stripes_of(worker), stripes_of(worker).count - 1):
        worker.step()
        assert (model[0](torch.zeros(4)) == 1 - ALPHA).all()
        assert type(last) is not nn.Parameter
    assert (last == 1 - ALPHA).all()
    assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}


READS = {
    "state_dict": lambda model: model.state_dict()["4.0.bias"],
    "data": lambda model: model[4][0].bias.data,
    "deepcopy": lambda model: copy.deepcopy(model)[4][0].bias,
    "foreach": lambda model: torch._foreach_mul(list(model.parameters()), 1)[-1],
    "keyword": lambda model: torch.add(torch.zeros(32), other=model[4][0].bias),
    "torch.tensor": lambda model: torch.asarray(model[4][0].bias, copy=True, requires_grad=False),
    "parameters": lambda model: nn.Parameter(list(model.parameters())[-1]),
    "tolist": lambda model: torch.tensor(model[4][0].bias.tolist()),
}


def test_the_script_reads_exchanged_weights_straight_after_a_step(join):
    worker = join(*OVERLAP)
    model, x, c = moved_model(worker), 1, 0
    for name, read in READS.items():
        step_behind_a_slow_pass(worker)
        x, c = x - ALPHA * (x - c), c + ALPHA * (x - c)
        assert (read(model) == x).all(), name
        worker.step()


def test_an_exchange_does_not_wait_for_the_whole_device(join, monkeypatch):
    worker = join(*OVERLAP)
    moved_model(worker)
    calls, walk = [], worker._participant.replica._pass
    monkeypatch.setattr(walk, "settle", lambda stream=None: stream == 0 or calls.append("device"))
    monkeypatch.setattr(walk, "follow", lambda stream: calls.append("stream"))
    for _ in range(4):
        worker.step()
    assert calls == ["stream"] * 2


def test_a_wait_for_the_scripts_own_queued_work_is_not_the_exchanges_time(join, monkeypatch):
    worker = join(*OVERLAP)
    model, replica = moved_model(worker), worker._participant.replica
    clock = types.SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(overlap, "time", clock)
    before = replica._slot.sync_seconds

    with contextlib.ExitStack() as held:

        def finish_queued_work(stream):
            clock.monotonic = lambda: 1000
            held.close()

        held.enter_context(holding(stripes_of(worker), 0))
        monkeypatch.setattr(replica._pass, "settle", finish_queued_work)
        worker.step()
        model(torch.zeros(4))
    assert (clock.monotonic(), replica._slot.sync_seconds) == (1000, before)


def test_the_pass_goes_on_while_the_script_holds_the_gil(join):
    worker = join(*OVERLAP)
    moved_model(worker)
    job, interval = worker._participant.replica._background._job, sys.getswitchinterval()
    sys.setswitchinterval(2 * TIMEOUT)  # no other thread can ask for the GIL any more
    try:
        with holding(stripes_of(worker), 1):
            worker.step()
        deadline = time.monotonic() + TIMEOUT
        while job.done != ENDED:
            assert time.monotonic() < deadline
    finally:
        sys.setswitchinterval(interval)


def test_divergence_is_reported_at_the_next_step_and_spares_the_center(join):
    worker = join(*OVERLAP)
    model = moved_model(worker)
    model[2][0].bias.data[3] = torch.nan
    worker.step()
    with pytest.raises(Error, match=r"'2\.0\.bias' holds NaN"):
        worker.step()
    worker.pull()
    assert model[2][0].bias[3] == 0


@pytest.mark.slow
def test_a_compiled_model_blocks_and_says_so(lab, join):
    with pytest.warns(UserWarning, match="exchanges block: the script uses torch.compile"):
        worker, model = join(*OVERLAP), deep()
        twin = copy.deepcopy(model)
        by_hand(twin, sgd(twin), plain_loop)
        worker.attach(compiled := torch.compile(model, backend="eager"), optimizer := sgd(model))
        plain_loop(compiled, optimizer, lambda: step_behind_a_slow_pass(worker))
    assert_same(model, twin)


def test_a_first_compilation_in_mid_exchange_sees_no_guard(join):
    worker = join(*OVERLAP)
    model = moved_model(worker)
    step_behind_a_slow_pass(worker)
    compiled = torch.compile(model[4][0], backend="eager", fullgraph=True)
    assert (compiled(torch.zeros(32)) == 1 - ALPHA).all()
    with pytest.warns(UserWarning, match="torch.compile"):
        worker.sync()


@pytest.mark.parametrize(
    ("flag", "model", "reason"),
    [
        ("sync.rule=local-sgd", deep, "in rounds"),
        ("run.deterministic=true", deep, "in rounds"),
        ("sync.rule=asgd", lambda: {"w": torch.ones(3).numpy()}, "dict of arrays"),
    ],
)
def test_where_it_cannot_apply_it_says_so(join, flag, model, reason):
    worker = join(*OVERLAP, f"--set={flag}")
    with pytest.warns(UserWarning, match=f"exchanges block: .*{reason}"):
        worker.attach(model())


@pytest.mark.parametrize("kind", streams.GRAPHS, ids=lambda kind: kind.__name__)
def test_a_graphs_capture_is_noticed_before_it_begins(monkeypatch, kind):
    calls = []
    for each in streams.GRAPHS:
        monkeypatch.setattr(each, "capture_begin", lambda _: calls.append("capture"))
    monkeypatch.setattr(torch.cuda.Stream, "__new__", torch.cuda.Stream.__new__)
    watch = streams.Watch()
    watch.before_a_capture.append(lambda: calls.append("wait"))
    kind.capture_begin(None)
    assert watch.has_graphs and calls == ["wait", "capture"]


@pytest.mark.parametrize(
    ("given", "for_ddp", "expected"),
    [
        ({"sync.rule": "auto"}, False, "auto"),
        ({"sync.rule": "auto", "sync.overlap": False}, False, False),
        ({"sync.rule": "auto"}, True, False),
        ({"sync.rule": "easgd"}, False, False),
    ],
)
def test_only_a_workers_auto_rule_chooses_overlap_by_default(given, for_ddp, expected):
    layer = [entries.checked(key, value) for key, value in given.items()]
    assert resolve.resolve(layer, for_ddp=for_ddp).sync.overlap == expected


def verdicts(exchange_ms, step_ms, tensors=10):
    """What is decided before each of these exchanges."""
    cost, now, exchanging = blocking_cost.BlockingCost(tensors), 0, 0
    for ms in exchange_ms:
        yield cost.is_worth_hiding(now / 1000, exchanging / 1000)
        now, exchanging = now + ms + step_ms, exchanging + ms


def test_costly_exchanges_are_hidden_for_good_once_eight_have_been_timed():
    assert list(verdicts([1] * 8 + [3] * 8 + [0] * 20, step_ms=100)) == [False] * 16 + [True] * 20


@pytest.mark.parametrize(
    ("exchange_ms", "step_ms", "tensors"),
    [([2] * 20, 100, 10), ([3] * 20, 10, 200), ([1, 1, 1, 900] * 5, 100, 10)],
    ids=["a small share", "many small tensors", "stalls"],
)
def test_other_exchanges_go_on_blocking(exchange_ms, step_ms, tensors):
    assert not any(verdicts(exchange_ms, step_ms, tensors))


@pytest.fixture
def choosing(join, monkeypatch):
    """A worker that has a spare core, and finds every exchange worth hiding."""
    monkeypatch.setattr(blocking_cost.BlockingCost, "is_worth_hiding", lambda *_: True)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 0)
    return lambda *flags: join(*OVERLAP, "--set=sync.overlap=auto", *flags)


def overlaps(worker):
    """Take a period's steps, and tell whether their exchange was left to run in the background."""
    worker.sync()
    for _ in range(TAU):
        worker.step()
    return worker._participant.replica.in_flight


@pytest.mark.parametrize("name", CASES)
def test_auto_overlaps_a_plain_loop(choosing, name):
    worker, model, flights = choosing(), CASES[name](), []
    worker.attach(model, optimizer := sgd(model))
    plain_loop(model, optimizer, lambda: flights.append(overlaps(worker)))
    assert all(flights)


KEPT = {
    "data": lambda model: model[4][0].bias.data,
    "state_dict": lambda model: model.state_dict(),
    "array": lambda model: model[0].weight.detach().numpy(),
    "slice": lambda model: model[0].weight[0],
    "graph": lambda model: model(torch.zeros(1, 4)),
}


@pytest.mark.parametrize("name", KEPT)
def test_auto_blocks_while_the_script_keeps_a_view_of_a_weight(choosing, name):
    worker = choosing()
    worker.attach(model := deep())
    assert overlaps(worker)
    kept = KEPT[name](model)
    assert not overlaps(worker)
    del kept
    assert overlaps(worker)


def test_auto_blocks_until_overlap_pays_and_without_a_spare_core(choosing, monkeypatch):
    worker = choosing()
    worker.attach(deep())
    with monkeypatch.context() as patch:
        patch.setattr(blocking_cost.BlockingCost, "is_worth_hiding", lambda *_: False)
        assert not overlaps(worker)
    assert overlaps(worker)
    monkeypatch.setattr(torch, "get_num_threads", lambda: os.cpu_count())
    assert not overlaps(worker)


class Tagged(nn.Parameter):
    pass


def with_a_subclass():
    model = deep()
    model[0].bias = Tagged(torch.zeros(32))
    return model


@pytest.mark.filterwarnings("error:sync.overlap")
@pytest.mark.parametrize(
    ("flag", "model"),
    [
        ("run.deterministic=true", deep),
        ("sync.rule=easgd", with_a_subclass),
        ("sync.rule=easgd", lambda: {"w": torch.ones(3).numpy()}),
    ],
)
def test_where_it_cannot_apply_auto_blocks_in_silence(choosing, flag, model):
    worker = choosing(f"--set={flag}")
    worker.attach(model())
    assert not overlaps(worker)


def test_auto_blocks_if_the_script_has_cuda_streams_of_its_own(monkeypatch):
    """The survey is of a model on the CPU, relabelled."""
    model = deep()
    survey = dataclasses.replace(ModuleModel(model, [], [], []).survey(), device="cuda:0")
    monkeypatch.setattr(streams, "current", lambda _: 0)
    for has_streams in (False, True):
        monkeypatch.setattr(streams.watch(), "has_streams", has_streams)
        assert guards.Guards(model, int).see_everything(survey) != has_streams


# One process works in four runs, with validations on the way.
WITH_AND_WITHOUT = """
    import torch
    for name in sys.argv[1:]:
        os.environ["PLATOON_LIKE_RUN"] = name
        with platoon_like.Worker() as worker:
            layers = (torch.nn.Linear(256, 256) for _ in range(8))
            model = torch.nn.Sequential(*layers).to(worker.device, torch.bfloat16)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
            x = torch.randn(2, 256).to(worker.device, torch.bfloat16)
            loss = lambda model: (model(x) - 1).square().mean()
            worker.attach(model, optimizer, validate=lambda model: {"loss": loss(model).item()})
            for step in range(12):
                optimizer.zero_grad()
                loss(model).backward()
                optimizer.step()
                worker.step()
            worker.finish()
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_both_rules_save_the_same_bytes_with_and_without_it_and_shards(request, device):
    lab = request.getfixturevalue("lab" if device == "cpu" else "gpu_lab")
    runs = [f"{rule}-{overlap}" for rule in ("easgd", "asgd") for overlap in ("true", "false")]
    for name in runs:
        rule, overlap = name.split("-")
        flags = [f"--set=sync.rule={rule}", f"--set=sync.overlap={overlap}", "--tau=1"]
        flags += ["--set=sync.stripe_mib=0.1", "--set=validation.every=5", f"--devices={device}"]
        shards = ["host" if device == "cpu" else device] * (3 if overlap == "true" else 1)
        flags += [f"--set=sync.center={shards}"]
        lab.cli("controller", "--run-dir", name, *flags)
    assert "no effect" not in lab.python(lab.script(WITH_AND_WITHOUT), *runs).ends().err
    centers = [(lab.folder / name / "center.safetensors").read_bytes() for name in runs]
    assert centers[0] == centers[1] != centers[2] == centers[3]


@pytest.mark.slow
def test_a_worker_killed_in_a_background_pass_stops_nobody(lab):
    script = """
        import torch
        worker = platoon_like.Worker()
        model = torch.nn.ParameterList(torch.ones(1_000_000) for _ in range(8))
        worker.attach(model)
        while worker.running:
            worker.step()
        worker.finish()
    """
    settings = {"sync__overlap": True, "sync__tau": 1, "run__max_restarts": 0}
    process = lab.launch(script, **settings)
    os.kill(lab.training(2)["workers"][0]["pid"], signal.SIGKILL)
    syncs = lab.client.status()["workers"][1]["syncs"]
    until(lambda: lab.client.status()["workers"][1]["syncs"] > syncs + 20)
    lab.client.stop()
    process.ends()
    assert all((t == 1).all() for t in load_file(lab.dir / "center.safetensors").values())
