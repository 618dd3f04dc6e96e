"""The codes, and the mean over a stand-in for the process group."""

from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from threaded_group import Network

from platoon_like.ddp import codes
from platoon_like.ddp.devices import Cpu
from platoon_like.ddp.mean import Mean

ERRORS = {32: 1e-6, 16: 0.005, 8: 0.02}  # of the mean, over the size of what was averaged
MACHINES = ["aa", "aaa", "abc", "aabb", "abab", "aab", "aaabbcc"]


def noise(size, seed=0):
    return torch.randn(size, generator=torch.Generator().manual_seed(seed))


def coded(values, bits):
    codes.encode(values, code := codes.empty(codes.blocks_of(len(values)), bits, values.device))
    return code


def decoded(code, size):
    codes.decode(code[None], out := torch.empty(size))
    return out


def means(machines, values, bits, sizes=()):
    network = Network(len(machines))

    def average(rank):
        mean = Mean(network.groups[rank], machines, device := Cpu())
        result = mean.start(values[rank].clone(), bits, sizes).wait()
        device.close()
        return result

    return network.run(average), network.bytes


@pytest.fixture(params=["native", "PyTorch"])
def coder(request):
    """A GPU uses PyTorch's operations, which a CPU can run too."""
    with mock.patch.object(codes, "_is_native", lambda _: request.param == "native"):
        yield


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_8_bits_are_the_nearest_square(coder, scale):
    code = coded(values := noise(6400) * scale, 8).numpy()
    blocks = values.double().view(-1, 64).numpy()
    scales = (code[:, 64:].copy().view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    roots = code[:, :64].view(np.int8).astype(float)
    assert np.abs(np.sign(blocks) * np.sqrt(np.abs(blocks) / scales) - roots).max() < 0.5001
    assert set(np.abs(roots).max(1)) <= {126, 127}
    expected = (roots * np.abs(roots) * scales).astype(np.float32).ravel()
    assert np.array_equal(decoded(torch.tensor(code), 6400), expected)


def test_8_bits_keep_zeros_and_a_feature_that_is_10_000_times_smaller_than_its_neighbour(coder):
    values = torch.tensor([1.0, -1e-4, 0.0] + [0.0] * 125)
    result = decoded(coded(values, 8), 128)
    assert result[1] == pytest.approx(-1e-4, rel=0.5) and not result[2:].any()


def test_a_cpu_and_a_gpus_operations_decode_to_the_same_bits():
    terms = torch.stack([coded(noise(640, seed), 8) for seed in range(3)])
    codes.decode(terms, native := torch.empty(640), 1 / 3)
    with mock.patch.object(codes, "_is_native", lambda _: False):
        codes.decode(terms, other := torch.empty(640), 1 / 3)
    assert torch.equal(native, other)


@pytest.mark.parametrize("bits", [32, 16, 8, 1])
def test_chunks_change_nothing(bits):
    whole = coded(values := noise(1000), bits)
    with mock.patch.object(codes, "CHUNK_BLOCKS", 4):
        assert torch.equal(coded(values, bits), whole)
        in_chunks = decoded(whole, 1000)
    assert torch.equal(in_chunks, decoded(whole, 1000))


@given(
    st.sampled_from(MACHINES),
    st.sampled_from(list(ERRORS)),
    st.lists(st.sampled_from([1, 63, 64, 100, 640]), min_size=1, max_size=4),
)
def test_all_ranks_get_the_same_bits_and_nearly_numpys_mean(machines, bits, sizes):
    values = [noise(sum(sizes), rank) for rank in range(len(machines))]
    (first, *others), _ = means(machines, values, bits, sizes)
    assert all(torch.equal(first, other) for other in others)
    assert np.abs(first.numpy() - np.mean(values, axis=0)).max() < 2.5 * ERRORS[bits]


@pytest.mark.parametrize("machines", MACHINES)
def test_a_gpus_all_to_all_gives_what_a_cpus_sends_do(machines):
    values = [noise(1000, rank) for rank in range(len(machines))]
    expected, _ = means(machines, values, 16)
    with mock.patch.object(torch.Tensor, "is_cpu", False):
        assert all(map(torch.equal, means(machines, values, 16)[0], expected))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_gradients_are_summed_in_float32(dtype):
    values = [torch.full((100,), value, dtype=dtype) for value in (60_000, 60_000, 0)]
    (first, *_), _ = means("aaa", values, 8)
    assert first.dtype == dtype and first.tolist() == pytest.approx([40_000] * 100, rel=0.02)


def test_a_small_tensor_is_not_drowned_by_its_neighbour():
    values = torch.cat([torch.full((10,), 1e6), torch.full((3,), 1e-6)])
    (first, _), _ = means("aa", [values, values], 8, sizes=[10, 3])
    assert first.tolist() == pytest.approx(values.tolist(), rel=0.02)


@pytest.mark.parametrize("bits", [32, 16, 8, 1])
@pytest.mark.parametrize("machines", ["aa", "aaa", "aabb"])
@pytest.mark.parametrize("poison", [torch.inf, -torch.inf, torch.nan])
def test_an_overflow_in_one_rank_reaches_all(coder, machines, bits, poison):
    values = [noise(1000, rank) for rank in range(len(machines))]
    values[-1][700] = poison
    for result in means(machines, values, bits)[0]:
        assert not result[700].isfinite() and result[:640].isfinite().all()


@pytest.mark.parametrize("machines", ["aa", "aaaa", "aabb", "aaaabbbb", "aabbccdd"])
def test_8_bits_send_a_quarter_of_a_rings_bytes_and_a_link_carries_no_more_for_more_ranks(machines):
    size, count = len(machines), len(set(machines))
    _, sent = means(machines, [noise(64 * 64)] * size, 8)
    code, ring = 64 * 66, 2 * (size - 1) * 64 * 64 * 4
    assert count > 1 or sum(sent.values()) < 0.26 * ring
    leaving = sum(n for (a, b), n in sent.items() if machines[a] == "a" != machines[b])
    assert leaving == 2 * (count - 1) / count * code


@pytest.mark.parametrize("machines", MACHINES)
@pytest.mark.parametrize("bits", [8, 1])
def test_with_feedback_all_that_was_sent_arrives_in_the_end(machines, bits):
    network = Network(len(machines))

    def send(rank):
        mean = Mean(network.groups[rank], machines, device := Cpu(), feedback=True)
        sent = arrived = 0
        for turn, own_bits in enumerate([bits] * 3 + [32]):
            arrived += mean.start(noise(640, 10 * rank + turn), own_bits).wait()
            sent += decoded(mean.sent, 640)
        device.close()
        return sent, arrived

    sent, arrived = zip(*network.run(send), strict=True)
    np.testing.assert_allclose(arrived[0], np.mean(sent, axis=0), atol=1e-5)


def test_a_failure_in_the_background_is_raised_where_the_mean_is_awaited():
    group = mock.Mock(rank=lambda: 0, recv=mock.Mock(side_effect=OSError("peer is gone")))
    future = Mean(group, "aa", device := Cpu()).start(noise(64), 8)
    with pytest.raises(RuntimeError, match="peer is gone"):
        future.wait()
    device.close()
