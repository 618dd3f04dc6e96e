"""The native loops against plain NumPy, through a real pass on real shared memory."""

import ctypes
import secrets

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ml_dtypes import bfloat16

from platoon_like.center.native import Op
from platoon_like.center.passes import Pass, Stripes
from platoon_like.errors import Error
from platoon_like.ipc.block import Block
from platoon_like.system import shared_memory
from platoon_like.worker.adapters.arrays import ArrayModel

NARROW = [np.float16, bfloat16]


class Pair:
    """Weights and a center that the test can see, cut into many small stripes."""

    def __init__(self, weights, centers):
        name = f"/platoon-like-test-{secrets.token_hex(8)}"
        self._block = Block.create(name)
        shared_memory.remove(name)
        survey = ArrayModel({f"t{i}": x for i, x in enumerate(weights)}).survey()
        rows, size = survey.layout.rows(survey.addresses), survey.layout.size
        self.memory = np.zeros(size, np.uint8)
        self.centers = [
            self.memory[b:e].view(c.dtype) for (_, b, e, *_), c in zip(rows, centers, strict=True)
        ]
        for view, center in zip(self.centers, centers, strict=True):
            view[:] = center
        stripe = 64 * (size // 64 // 50 + 1)
        walk = Pass(
            Stripes(
                [self.memory.ctypes.data], size, stripe, ctypes.addressof(self._block.locks), int
            )
        )
        walk.bind(rows)
        self._walk = walk

    def run(self, op, alpha=0.0, key=0):
        return self._walk.run(op, alpha, key)


def every_value(dtype):
    return np.arange(2**16, dtype=np.uint16).view(dtype)


@given(
    tensors=st.lists(
        st.tuples(st.sampled_from([np.float32, np.float64]), st.integers(1, 700)),
        min_size=1,
        max_size=6,
    ),
    alpha=st.floats(0, 1),
)
def test_wide_floats_match_numpy_bit_for_bit(tensors, alpha):
    rng = np.random.default_rng(0)
    xs, cs = ([rng.normal(size=n).astype(t) for t, n in tensors] for _ in range(2))
    ds = [x.dtype.type(alpha) * (x - c) for x, c in zip(xs, cs, strict=True)]
    expected = [(x - d, c + d) for x, c, d in zip(xs, cs, ds, strict=True)]
    pair = Pair(xs, cs)
    assert pair.run(Op.EXCHANGE, alpha) is None
    for x, c, (want_x, want_c) in zip(xs, pair.centers, expected, strict=True):
        assert x.tobytes() == want_x.tobytes() and c.tobytes() == want_c.tobytes()


@pytest.mark.parametrize("dtype", NARROW)
@given(n=st.integers(1, 999), alpha=st.floats(0, 1), scale=st.sampled_from([1e-7, 1e-4, 1, 1e4]))
def test_narrow_floats_round_to_a_neighbour_and_the_center_takes_what_they_lost(
    dtype, n, alpha, scale
):
    rng = np.random.default_rng(n)
    x = (scale * rng.normal(size=n)).astype(dtype)
    c = (scale * rng.normal(size=n)).astype(np.float32)
    before = x.astype(np.float32)
    exact = before - np.float32(alpha) * (before - c)
    pair = Pair([x], [c])
    pair.run(Op.EXCHANGE, alpha, key=n)
    with np.errstate(invalid="ignore"):
        grid = every_value(dtype).astype(np.float32)
    grid = np.unique(grid[np.isfinite(grid)])
    below, above = (
        grid[np.searchsorted(grid, exact, "right") - 1],
        grid[np.searchsorted(grid, exact)],
    )
    after = x.astype(np.float32)
    assert np.all((after == below) | (after == above))
    np.testing.assert_array_equal(pair.centers[0], c + (before - after))


@pytest.mark.parametrize(("dtype", "start"), [(bfloat16, 1), (np.float16, 1), (np.float16, 2**-20)])
def test_a_small_alpha_still_moves_narrow_weights_by_the_right_amount(dtype, start):
    x = np.full(400_000, start, dtype)
    Pair([x], [np.full(len(x), 1.1 * start, np.float32)]).run(Op.EXCHANGE, 0.002, key=7)
    assert x.astype(np.float64).mean() - start == pytest.approx(0.002 * 0.1 * start, rel=0.1)


def test_rounding_repeats_for_a_key_and_is_independent_between_keys():
    def rounded_up(key):
        x = np.ones(100_000, bfloat16)
        Pair([x], [np.full(len(x), 1 + 2**-7, np.float32)]).run(Op.EXCHANGE, 0.5, key)
        return x > 1

    assert np.array_equal(rounded_up(1), rounded_up(1))
    for key in (2, 1 + 0x2C9277B5, 2**31):
        assert (rounded_up(1) == rounded_up(key)).mean() == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("dtype", NARROW)
def test_every_narrow_value_survives_the_center_and_alpha_zero(dtype):
    x = every_value(dtype)
    pair = Pair([x], [np.zeros(len(x), np.float32)])
    pair.run(Op.PUSH)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(pair.centers[0], x.astype(np.float32))
    assert pair.run(Op.EXCHANGE, 0.0) is None
    assert x.tobytes() == every_value(dtype).tobytes()


@pytest.mark.parametrize("dtype", NARROW)
def test_a_pull_rounds_to_nearest_even(dtype):
    with np.errstate(invalid="ignore"):
        grid = every_value(dtype).astype(np.float64)
    grid = np.unique(grid[np.isfinite(grid)])
    ties = ((grid[1:] + grid[:-1]) / 2).astype(np.float32)
    c = np.concatenate(
        [grid, ties, np.nextafter(ties, 9e9), np.nextafter(ties, -9e9), [np.inf, -np.inf]]
    )
    c = c.astype(np.float32)
    x = np.zeros(len(c), dtype)
    Pair([x], [c]).run(Op.PULL)
    assert x.tobytes() == c.astype(dtype).tobytes()


@pytest.mark.parametrize("dtype", [*NARROW, np.float32, np.float64])
@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_divergence_is_reported_and_kept_out_of_the_center(dtype, poison):
    wide = np.float64 if dtype is np.float64 else np.float32
    xs = [np.ones(301, dtype) for _ in range(3)]
    xs[1][200] = xs[2][0] = poison
    pair = Pair(xs, [np.zeros(301, wide)] * 3)
    assert pair.run(Op.EXCHANGE, 0.5) == 1
    assert pair.centers[1].tolist() == [0.5] * 200 + [0] + [0.5] * 100


def test_integers_are_copied_and_never_interpolated():
    counts = np.array([7, 2**40])
    pair = Pair([np.ones(1, np.float32), counts], [np.ones(1, np.float32), np.zeros(2, np.int64)])
    pair.run(Op.EXCHANGE, 0.5)
    assert counts.tolist() == pair.centers[1].tolist() == [7, 2**40]


def test_too_little_shared_memory_is_a_message():
    name = f"/platoon-like-test-{secrets.token_hex(8)}"
    with pytest.raises(Error, match="shm-size"):
        shared_memory.create(name, 2**50)
    with pytest.raises(Error, match="is gone"):
        shared_memory.attach(name)


def test_float16_rounds_alike_in_whole_blocks_and_one_by_one():
    """The processor converts a whole block of finite weights, and portable code any other."""
    rng, values = np.random.default_rng(0), every_value(np.float16)
    quick = np.resize(rng.permutation(values[np.isfinite(values)]), 2**18)
    center = quick * rng.choice([0, 0.5, 1.001, -3, 1e4], len(quick)).astype(np.float32)
    portable = quick.copy()
    portable[::64] = np.inf
    pairs = [Pair([x], [center]) for x in (quick, portable)]
    for pair in pairs:
        pair.run(Op.EXCHANGE, 0.3, key=5)
    same = np.arange(len(quick)) % 64 > 0
    assert quick[same].tobytes() == portable[same].tobytes()
    assert pairs[0].centers[0][same].tobytes() == pairs[1].centers[0][same].tobytes()
