"""Where a sharded center's bytes lie. Whole runs with shards are among each feature's tests."""

import contextlib
import ctypes
import mmap
import secrets

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from platoon_like.center.integrity import flat_rows
from platoon_like.center.locks import MAX_STRIPES, Locks
from platoon_like.center.native import Op
from platoon_like.center.store import MIB, Center, Handle, stripe_bytes
from platoon_like.hardware import memory
from platoon_like.system import shared_memory


def create(shards, size, planes=1, **options):
    name, location = f"/platoon-like-test-{secrets.token_hex(8)}", ",".join(["host"] * shards)
    center = Center.create(location, planes * size, name, Locks().initialise(), planes, **options)
    shared_memory.remove(name)
    return contextlib.closing(center)


@given(shards=st.integers(1, 5), lines=st.integers(1, 999), planes=st.integers(1, 4))
def test_stripe_k_lies_in_shard_k_mod_n(shards, lines, planes):
    values = np.random.default_rng(0).normal(size=(planes, 16 * lines)).astype(np.float32)
    with create(shards, values[0].nbytes, planes, stripe_mib=0.004) as center:
        walk, handle = center.make_pass("cpu", int), center.handle
        for plane, row in enumerate(values):
            walk.bind(flat_rows(row.ctypes.data, row.nbytes))
            walk.run(Op.PUSH, plane=plane)
        for shard, address in enumerate(walk.stripes.shards):
            held = np.frombuffer(ctypes.string_at(address, handle.shard_bytes), np.float32)
            is_here = np.arange(16 * lines) * 4 // handle.stripe_bytes % shards == shard
            found = held.reshape(planes, -1)[:, : is_here.sum()]
            np.testing.assert_array_equal(found, values[:, is_here])


@given(
    kind=st.sampled_from(["host", "cuda:0"]),
    shards=st.integers(1, 64),
    size=st.integers(64, 10**11),
    mib=st.none() | st.floats(0.001, 1000),
)
def test_shards_waste_at_most_a_page_a_stripe(kind, shards, size, mib):
    stripe = stripe_bytes(location := ",".join([kind] * shards), size, mib)
    assert stripe % mmap.PAGESIZE == 0 and stripe * MAX_STRIPES >= size
    taken = shards * Handle(location, size, [], 1, stripe).shard_bytes
    assert size <= taken <= size + MAX_STRIPES * (mmap.PAGESIZE + 1)


@pytest.mark.parametrize(
    ("shards", "nodes", "expected"),
    [(1, (0, 2), [[0, 2]]), (3, (0, 2), [[0], [2], [0]]), (2, (), [[], []])],
)
def test_each_host_shard_is_allocated_on_its_own_node(monkeypatch, shards, nodes, expected):
    policy, seen = [[]], []
    monkeypatch.setattr(memory, "prefer", lambda nodes: policy.append(list(nodes)))
    allocate = shared_memory.os.posix_fallocate
    monkeypatch.setattr(
        shared_memory.os, "posix_fallocate", lambda *at: (seen.append(policy[-1]), allocate(*at))
    )
    with create(shards, MIB, nodes=nodes):
        assert seen == expected and policy[-1] == []
