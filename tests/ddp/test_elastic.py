"""Private weights and elastic exchanges, over ranks that are threads."""

import copy
import math
import signal
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from simulated_ranks import MODULE, ElasticRank, with_peers
from torch import nn

from platoon_like.ddp import signals
from platoon_like.ddp.agreement import Meter
from platoon_like.ddp.elastic import NOT_FINITE, UNEQUAL, Elastic
from platoon_like.ddp.exchange import Exchange
from platoon_like.ddp.mean import Mean
from platoon_like.ddp.optimizers import NO_OPTIMIZER, Optimizers, equalize
from platoon_like.ddp.private import OffsetWeights, pieces_of
from platoon_like.ddp.readiness import Readiness
from platoon_like.ddp.timer import Step
from platoon_like.ddp.warmup import WarmupNote
from platoon_like.ddp.writes import WRITES, Writes

SHAPES = [(9, 10), (3,)]
ACTIONS = """
    step step step accumulate skip_in_one_rank forward_alone_in_one_rank save load write_a_row
    raise_in_forward raise_in_backward raise_in_step write_in_forward
""".split()  # noqa: SIM905


def zeros():
    return [nn.Parameter(torch.zeros(shape)) for shape in SHAPES]


def noise(*seed):
    random = np.random.default_rng(seed)
    return [torch.tensor(random.standard_normal(shape), dtype=torch.float32) for shape in SHAPES]


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def act(own, action, rank, turn, saved):
    """Returns how far it should have moved this rank's weights, under SGD at a rate of 1."""
    parameters, gradients = own.parameters, noise(rank, turn)
    if action in ("step", "accumulate", "skip_in_one_rank", "raise_in_step"):
        for _ in range(passes := 3 if action == "accumulate" else 1):
            own.backward(gradients, ends_step=action != "accumulate" or _ > 0)
        if action == "raise_in_step" or (action, rank) == ("skip_in_one_rank", 0):
            own.raise_in(own.rule.optimizer_step(own.optimizer))
            own.optimizer.zero_grad()
            return 0
        own.step()
        return -passes * flat(gradients)
    if action == "write_in_forward":
        with own.rule.forward(MODULE, trains=True):
            parameters[0].data += gradients[0]
            parameters[1].data = parameters[1].data + gradients[1]
        return flat(gradients)
    if action == "save":
        saved[:] = copy.deepcopy(parameters)
    elif action == "load":
        for parameter, values in zip(parameters, saved, strict=True):
            parameter.data.copy_(values + 0.1 * (turn + 1))  # so that every element changes
    elif action == "write_a_row":
        parameters[0].data[turn % 9] = 7 + turn
    elif action == "raise_in_backward":
        own.raise_in(own.rule.backward(accumulates=True))
    elif action == "raise_in_forward" or rank == 0:
        own.raise_in(own.rule.forward(MODULE, trains=True))
    return 0


@given(
    machines=st.sampled_from(["aa", "aaa", "aabb"]),
    rule=st.sampled_from(["auto", "easgd"]),
    bits=st.sampled_from([1, 8, 32]),
    alpha=st.sampled_from([0.1, 0.5, 1.0]),
    tau=st.integers(1, 3),
    actions=st.lists(st.sampled_from(ACTIONS), min_size=10, max_size=30),
)
def test_whatever_a_script_does_its_ranks_are_equal_and_no_step_is_lost(
    machines, rule, bits, alpha, tau, actions
):
    settings = {"sync__rule": rule, "sync__alpha": alpha, "sync__tau": tau, "cluster__bits": bits}

    def script(rank, peers):
        optimizer = torch.optim.SGD(parameters := zeros(), lr=1.0)
        own = ElasticRank(peers, parameters, optimizer, **settings)
        saved, seen, moved = zeros(), [], torch.zeros(93)
        for turn, action in enumerate(actions):
            before = flat(parameters)
            moved += act(own, action, rank, turn, saved)
            if action in ("load", "write_a_row"):  # which replace all earlier steps
                moved = torch.where(flat(parameters) == before, moved, flat(parameters))
            seen.append(flat(parameters))
            assert optimizer.param_groups[0]["lr"] == 1
        own.rule.stop()
        return torch.stack([*seen, flat(parameters)]), moved

    with mock.patch.object(Writes, "check"):  # so that the ranks stay apart
        seen, moved = zip(*with_peers(machines, script), strict=True)
    assert all(torch.equal(seen[0], other) for other in seen)
    np.testing.assert_allclose(seen[0][-1], np.mean(moved, axis=0), atol=1e-4)


@pytest.mark.parametrize(("rule", "factor"), [("auto", 2), ("easgd", 1)])
def test_under_auto_gradients_have_ddps_size_and_the_rate_is_raised_by_the_root(rule, factor):
    def script(rank, peers):
        optimizer = torch.optim.AdamW(parameters := zeros(), lr=0.1, weight_decay=0.5)
        own = ElasticRank(peers, parameters, optimizer, sync__rule=rule, sync__tau=1)
        ones = [torch.ones(shape) for shape in SHAPES]
        own.backward(ones)
        assert flat(p.grad for p in parameters).tolist() == [1 / factor] * 93
        with own.rule.optimizer_step(optimizer):
            group = dict(optimizer.param_groups[0])
        assert (group["lr"], group["weight_decay"]) == (0.1 * factor, 0.5 / factor)
        own.step()
        own.rule.stop()
        return flat(parameters), own.run.status.incidents[0].text

    moved, line = with_peers("aaaa", script)[0]
    assert moved.tolist() == pytest.approx([-0.1 * factor] * 93, rel=1e-5)
    assert ("learning rate raised 2.00 times" in line) == (rule == "auto")


def test_with_equal_gradients_sgd_with_momentum_goes_on_across_the_switch_as_it_would_have():
    def script(rank, peers):
        optimizer = torch.optim.SGD(parameters := zeros(), 0.1, momentum=0.9, weight_decay=0.1)
        own = None
        for turn in range(6):
            if turn == 3 and peers:
                own = ElasticRank(peers, parameters, optimizer, sync__rule="auto", sync__tau=1)
            if own:
                own.backward(noise(turn))
                own.step()
            else:
                for parameter, gradient in zip(parameters, noise(turn), strict=True):
                    parameter.grad = gradient
                optimizer.step()
                optimizer.zero_grad()
        if own:
            own.rule.stop()
        return flat(parameters)

    np.testing.assert_allclose(with_peers("aa", script)[0], script(0, None), atol=1e-5)


@pytest.mark.parametrize("alpha", [0, 0.05, 0.5, 1])
def test_an_exchange_closes_alpha_of_the_gap_and_moves_the_center_by_beta(alpha):
    def exchange(rank, peers):
        mean = Mean(peers.own_group, peers.machines, peers.device, feedback=True)
        own = Exchange([weight := nn.Parameter(torch.zeros(1))], mean, ranks=4)
        own.weights.own[0] = rank
        for _ in range(3):
            own.start(32, alpha)
            own.finish()
        return weight.item(), own.weights.own[0].item()

    centers, weights = zip(*with_peers("aaaa", exchange), strict=True)
    assert centers == pytest.approx([1.5 * (1 - (1 - min(4 * alpha, 1)) ** 3)] * 4)
    assert weights == pytest.approx([1.5 + (r - 1.5) * (1 - alpha) ** 3 for r in range(4)])


@pytest.mark.parametrize("reason", [NOT_FINITE, UNEQUAL, WRITES])
def test_what_cannot_go_on_ends_with_equal_weights_gradients_and_optimizers(reason):
    def script(rank, peers):
        optimizer = torch.optim.Adam(parameters := zeros(), lr=0.1)
        own = ElasticRank(peers, parameters, optimizer, sync__rule="auto", sync__tau=1)
        for turn in range(30):
            gradients = noise(rank, turn)
            gradients[0][0, 0] *= math.nan if (reason, rank, turn) == (NOT_FINITE, 1, 1) else 1
            own.backward(gradients)
            if not isinstance(own.rule, Elastic):
                break
            parameters[1].data += reason == WRITES
            own.step()
            parameters[1].data += rank * (reason == UNEQUAL and turn == 2)
        mean = np.mean([flat(noise(each, turn)) for each in range(3)], axis=0)
        np.testing.assert_allclose(flat(p.grad for p in parameters), mean, atol=1e-6)
        assert own.run.status.incidents[1].text.endswith(reason)
        return flat([*parameters, *(t for s in optimizer.state.values() for t in s.values())])

    first, *others = with_peers("aaa", script)
    assert first.isfinite().all() and all(torch.equal(first, other) for other in others)


def test_a_set_in_one_rank_reaches_all_at_the_same_step():
    def script(rank, peers):
        optimizer = torch.optim.SGD(parameters := zeros(), lr=1.0)
        own = ElasticRank(peers, parameters, optimizer, sync__rule="easgd", sync__tau=1)
        own.run.status.changes += [{"tau": 5, "alpha": 0.25}] * rank
        for turn in range(28):
            own.backward(noise(rank, turn))
            own.step()
        return own.run.status.settings().alpha, own.run.status.exchanges

    assert with_peers("aa", script) == [(0.25, 7 + 4)] * 2


def test_optimizers_start_afresh_if_a_rank_has_no_state_to_fill():
    def script(rank, peers):
        optimizer = torch.optim.Adam(parameters := zeros())
        for parameter in parameters if rank else ():
            parameter.grad = torch.ones_like(parameter)
        optimizer.step()
        equalize([optimizer], peers)
        return len(optimizer.state)

    assert with_peers("aa", script) == [0, 0]


def test_private_weights_keep_the_parameters_memory_order_and_version():
    layer = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    weight, center = layer.weight, layer.weight.detach().clone()
    before = weight.data_ptr(), weight.stride(), weight._version
    (private := OffsetWeights(list(layer.parameters()))).own.add_(1)
    with private.in_use():
        assert torch.equal(weight, center + 1) and weight.stride() == before[1]
    assert torch.equal(weight, center)
    assert (weight.data_ptr(), weight.stride(), weight._version) == before


@pytest.mark.parametrize(
    ("write", "found"),
    [
        (lambda weight: None, False),
        (lambda weight: weight.detach().clamp_(min=-1), True),  # which changes nothing yet
        (lambda weight: weight.data[3, 4].fill_(1e-30), True),
    ],
)
def test_a_write_after_the_optimizers_step_is_found(write, found):
    writes = Writes(parameters := zeros(), torch.device("cpu"))
    writes.mark(after_optimizer=True)
    write(parameters[0])
    writes.check(before_forward=True)
    assert writes.found == found


def test_a_piece_has_one_dtype_and_a_bounded_size():
    kinds = [
        (2**22, torch.float32),
        (5, torch.bfloat16),
        (2**22, torch.float32),
        (1, torch.float32),
    ]
    parameters = [torch.empty(size, dtype=dtype, device="meta") for size, dtype in kinds]
    sizes = [[len(each) for each in piece] for piece in pieces_of(parameters)]
    assert sizes == [[2**22, 2**22], [1], [5]]


def test_a_signals_handler_runs_once_the_center_is_back():
    before = {number: signal.getsignal(number) for number in signals._NUMBERS}
    calls = []
    try:
        signal.signal(signal.SIGUSR2, lambda *_: calls.append("handler"))
        signals.wrap_handlers()
        with signals.held_back():
            with signals.held_back():
                signal.raise_signal(signal.SIGUSR2)
            calls.append("private")
        signal.raise_signal(signal.SIGUSR2)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    assert calls == ["private", "handler", "handler"]


class Sharded(torch.optim.SGD):
    """It has state for its first tensor alone."""

    def step(self):
        self.state[self.param_groups[0]["params"][0]]["seen"] = 1


@pytest.mark.parametrize(
    ("make", "ranks", "words"),
    [
        (torch.optim.AdamW, 8, None),
        (lambda weights: torch.optim.SGD(weights, 0.1), 2, None),
        (lambda weights: torch.optim.SGD(weights, 0.1), 3, "unstable on 1/3 of the batch"),
        (torch.optim.Adadelta, 2, "no rate factor is known"),
        (Sharded, 2, "state for only some of its weights"),
        (lambda weights: torch.optim.Adam(weights[:1]), 2, NO_OPTIMIZER),
        (lambda weights: torch.optim.Adam(weights + zeros()), 2, "DDP does not average"),
        (torch.optim.RMSprop, 2, "communicates in its step"),
    ],
)
def test_an_optimizer_that_needs_equal_gradients_is_an_obstacle(make, ranks, words):
    sent = []
    device = SimpleNamespace(device=torch.device("cpu"))
    peers = SimpleNamespace(device=device, size=ranks, collective_count=lambda: len(sent))
    (optimizers := Optimizers(peers, needs_rate_factor=True)).follow(parameters := zeros())
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    with optimizers.watching_step(optimizer := make(parameters)):
        optimizer.step()
        sent += [1] * (make is torch.optim.RMSprop)
    obstacle = optimizers.obstacle()
    assert obstacle is None if words is None else words in obstacle


@pytest.mark.parametrize(
    ("signal", "own_kind", "agreement", "persistence"),
    [(0, 0, 1 / 4, 0), (1, 0, 5 / 8, 0), (0, 1, 1 / 4, 1 / 2)],
)
def test_the_meter_tells_signal_noise_and_unlike_data_apart(
    signal, own_kind, agreement, persistence
):
    """Each rank's gradient is a shared signal, a part of its own, and noise, all of size 1."""
    random, buffer, meter = torch.Generator().manual_seed(0), torch.empty(200_000), Meter()
    bucket = SimpleNamespace(buffer=lambda: buffer, parameters=lambda: buffer.split(70_001))
    steady = signal + own_kind * torch.randn(4, len(buffer), generator=random)
    for step in range(4):
        gradients = steady + torch.randn(steady.shape, generator=random)
        buffer.copy_(gradients[0])
        meter.see_own(bucket)
        buffer.copy_(gradients.mean(0) * (math.inf if step == 3 else 1))
        meter.see_means()
    assert meter.figures("cpu").tolist() == pytest.approx([agreement, persistence], abs=0.02)


@pytest.mark.parametrize(
    ("agreement", "persistence", "wait", "words"),
    [
        (0.3, 0.0, 0.5, None),
        (0.6, 0.0, 0.5, "agree by 0.60, not under 0.50"),
        (0.3, 0.6, 0.5, "data of its own kind"),
        (0.3, 0.0, 0.05, "take 5% of a step"),
        (math.nan, 0.0, 0.5, "too few steps"),
    ],
)
def test_the_ranks_part_only_for_noise_and_where_that_pays(agreement, persistence, wait, words):
    notes = [WarmupNote(None, agreement, persistence, [Step(1, 1, wait)], 0, None, False, None)] * 4
    readiness = Readiness(ranks=4, worth=0.1)
    *early, (is_ready, why) = (readiness.decide(notes) for _ in range(3))
    assert not any(is_ready for is_ready, _ in early)
    assert is_ready if words is None else not is_ready and words in why
