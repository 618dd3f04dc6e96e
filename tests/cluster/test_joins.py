"""The arithmetic of joins. The machines are threads, and the link between them is real gloo."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from platoon_like import Error
from platoon_like.center.layout import Layout, Tensor
from platoon_like.center.locks import Locks
from platoon_like.center.native import Op
from platoon_like.center.store import Center
from platoon_like.cluster import bits, link, mean
from platoon_like.cluster.centers import BUFFERS_EVERY, Centers
from platoon_like.cluster.timer import JoinTimer
from platoon_like.config.machines import Machines
from platoon_like.config.schema import Cluster, Sync
from platoon_like.system import shared_memory

SIZES = {"still": 128, "w": 1000, "statistic": 3}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(mean, "CHUNK_ELEMENTS", 300)
    monkeypatch.setattr(bits, "CHUNK_BLOCKS", 2)


def on_machines(count, work):
    """What `work` gives on each, from its link."""
    store, machines = dist.HashStore(), [Machines([1] * count, index) for index in range(count)]
    with ThreadPoolExecutor(count) as threads:
        links = list(threads.map(lambda own: link.Link(store, own, 60), machines))
        return list(threads.map(work, links))


def coded(values):
    """What arrives of them, in plain NumPy."""
    blocks = np.nan_to_num(values, posinf=0, neginf=0).reshape(-1, 64)
    return np.copysign(np.abs(blocks).mean(1, keepdims=True), blocks).ravel()


def decoded(codes, factors, base):
    bits.decode(codes, factors, base, out := torch.empty_like(base))
    return out


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@given(seed=st.integers(0, 999), blocks=st.integers(1, 5), power=st.integers(-20, 20))
def test_a_code_has_the_signs_and_each_blocks_mean_size(dtype, seed, blocks, power):
    values, base = np.random.default_rng(seed).normal(size=(2, 64 * blocks)) * 10.0**power
    values[:3], base[0] = (np.inf, -np.inf, np.nan), np.inf
    values, base = torch.tensor(values, dtype=dtype), torch.tensor(base, dtype=dtype)
    code = bits.encode(values, base)
    assert code.numel() == 10 * blocks
    expected = coded((values - base).nan_to_num(0, 0, 0).numpy())
    np.testing.assert_allclose(decoded(code, [1], torch.zeros_like(base)), expected, rtol=2**-7)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_pytorch_decodes_to_the_same_bits_as_the_native_loop(device, monkeypatch):
    base, *changes = torch.randn(4, 64 * 7, generator=torch.Generator().manual_seed(0))
    codes, factors = torch.stack(list(map(bits.encode, changes))), [1 / 3, 0.1, -2]
    expected = decoded(codes, factors, base)
    monkeypatch.setattr(bits, "_is_native", lambda _: False)
    assert torch.equal(decoded(codes, factors, base.to(device)).cpu(), expected)
    assert torch.equal(bits.encode(changes[0].to(device))[:, :8], codes[0, :, :8])


class Machine:
    """A real center, of a weight `w`, a row `still` that nobody changes, and a buffer."""

    def __init__(self, own_link, dtype):
        tensors = (Tensor(k, dtype, (n,), (0,), k == "statistic") for k, n in SIZES.items())
        self._layout, self._locks = Layout(tuple(tensors)), Locks().initialise()
        name = f"/joins-{os.getpid()}-{own_link.index}"
        self._center = Center.create("host", 2 * self._layout.size, name, self._locks, 2)
        shared_memory.remove(name)
        self._walk = self._center.make_pass("cpu", int)
        self._walk.configure(Machines([1, 1]).rule(Sync()), 1, 0)
        self._arrays = {name: np.full(size, 0.1, dtype) for name, size in SIZES.items()}
        self._pass(Op.PUSH)
        self.centers = Centers(self._layout, own_link, self._run, "cpu")
        self.centers.start()

    def add(self, name, change):
        self.read()
        self._arrays[name] += change
        self._pass(Op.PUSH)

    def read(self):
        self._pass(Op.PULL)
        return {name: array.copy() for name, array in self._arrays.items()}

    def _pass(self, op):
        self._run(op, self._layout.rows([a.ctypes.data for a in self._arrays.values()]), 0, "cpu")

    def _run(self, op, rows, plane, _):
        self._walk.bind(rows)
        self._walk.run(op, plane=plane)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shares", [[0.75, 0.25], [0.5, 0.25, 0.25], [0.2] * 5])
def test_one_bit_stays_near_the_mean_and_a_whole_join_loses_nothing(dtype, shares):
    changes = np.random.default_rng(0).normal(0.3, 1, (len(shares), 3 * BUFFERS_EVERY, 1000))

    def work(own_link):
        machine = Machine(own_link, dtype)
        machine.add("statistic", [own_link.index + 1, 2 * (own_link.index == 0), 0])
        for change in changes[own_link.index]:
            machine.add("w", change)
            machine.centers.join(shares, whole=False)
        before = machine.read()
        machine.centers.join(shares, whole=True)
        return before, machine.read()

    expected = 0.1 + np.average(changes.sum(1), 0, shares)
    statistic = 0.1 + np.array([(len(shares) + 1) / 2, 2, 0])
    results = on_machines(len(shares), work)
    for before, after in results:
        assert 0.1 < np.std(before["w"] - expected) < 2  # where machines alone would differ by 6
        np.testing.assert_allclose(before["statistic"], statistic, rtol=1e-6)
        np.testing.assert_allclose(after["w"], expected, atol=1e-4)
        np.testing.assert_array_equal(before["still"], np.array(0.1, dtype))
        np.testing.assert_equal(after, results[0][1])


@pytest.mark.parametrize("count", [2, 3, 8])
def test_a_links_bytes_are_a_25th_of_a_rings_whatever_the_machines(count):
    size = 64 * 24 * 10

    def work(own_link):
        swap, sent = own_link.swap, []
        own_link.swap = lambda parts: (sent.append(parts[1:].nbytes), swap(parts))[1]
        mean.Mean(own_link, size, torch.float32, "cpu").update_by_bits([1 / count] * count)
        return sum(sent)

    ring = 4 * size * 2 * (count - 1) / count
    assert on_machines(count, work) == [pytest.approx(ring / 25.6)] * count


def test_a_talk_carries_structs_of_any_length():
    texts = ["", "é" * 1000, "short"]
    assert on_machines(3, lambda own_link: own_link.talk(texts[own_link.index])) == [texts] * 3


def test_a_machine_that_is_silent_fails_the_others_wait():
    first, silent = on_machines(2, lambda own_link: own_link)
    first._timeout /= 600
    with pytest.raises(Error, match="another machine is gone or silent"):
        first.sum(torch.ones(3))
    silent.close()


@pytest.mark.parametrize(
    ("setting", "steps", "expected"),
    [
        ("auto", [0, 1, 0, 2, 1], False),
        ("auto", [1, 2, 0, 0, 0], True),
        (32, [9], False),
        (1, [0], True),
    ],
)
def test_auto_takes_one_bit_once_whole_joins_have_outlasted_a_step(setting, steps, expected):
    taken = []
    timer = JoinTimer(Cluster(bits=setting), lambda: sum(taken))
    for during in steps:
        taken.append(5)
        with timer.timing():
            taken.append(during)
    assert timer.wants_one_bit == expected
