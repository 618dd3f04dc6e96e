"""A message that compares two sizes never shows them alike when they differ."""

import errno
import os
import shutil
import types

import machines
import pytest

from platoon_like import Error
from platoon_like.hardware.room import CONTEXT_BYTES, Needs, Room
from platoon_like.ipc import channel
from platoon_like.system import shared_memory
from platoon_like.text import sizes


@pytest.mark.parametrize(
    ("one", "other", "texts"),
    [
        (412_000_000, 64_000_000, ("412 MB", "64 MB")),
        (2e9, 2e9, ("2,000 MB", "2,000 MB")),
        (67_200_000, 67_108_864, ("67,200,000 bytes", "67,108,864 bytes")),
        (300_000, 5_000_000, ("300,000 bytes", "5,000,000 bytes")),
        (5_000_000, 0, ("5 MB", "0 MB")),
    ],
)
def test_sizes_are_rounded_only_if_they_stay_apart(one, other, texts):
    assert sizes(one, other) == texts


@pytest.mark.parametrize(
    ("size", "message"),
    [
        (64 << 20, "may be 67,108,864 bytes at most, and this one is 67,108,869 bytes"),
        (65 << 20, "may be 64 MiB at most, and this one is 65 MiB"),
    ],
)
def test_an_oversized_message_is_told_by_how_much(size, message):
    with pytest.raises(Error, match=message):
        channel.Caller([], []).reply(bytes(size))


def test_shared_memory_that_just_fails_to_fit(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", full)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=67_108_864))
    with pytest.raises(Error, match="needs 67,112,960 bytes of shared memory and 67,108,864 bytes"):
        shared_memory.create(f"/platoon-like-test-{os.getpid()}", 67_112_960)


def test_a_center_that_just_fails_to_fit_on_a_gpu():
    room = Room(machines.NVSWITCH, [], lambda _: CONTEXT_BYTES + 9_000_000)
    problem = room.for_center("cuda:0", Needs(9_100_000, 9_100_000))
    assert "9,100,000 bytes on cuda:0, and would leave too little of 9,000,000 bytes" in problem
