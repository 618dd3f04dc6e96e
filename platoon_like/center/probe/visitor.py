"""A helper that stands in for a worker."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator

import msgspec

from platoon_like.center import integrity
from platoon_like.center.integrity import Finding
from platoon_like.center.locks import Locks
from platoon_like.center.native import Op
from platoon_like.center.probe.messages import Check, Race, Visitor
from platoon_like.center.store import Center
from platoon_like.errors import Error
from platoon_like.system import shared_memory

RACE_SECONDS = 0.2


def visit(job: Visitor) -> Iterator[Finding]:
    if job.cpus:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, job.cpus)
    for line in sys.stdin:
        match msgspec.json.decode(line, type=Check | Race):
            case Check(handle):
                yield integrity.visit(handle, job.device, job.device)
            case race:
                yield _race(race, job.device)


def _race(race: Race, device: str) -> Finding:
    locks, size = Locks.from_buffer(shared_memory.attach(race.locks)), race.handle.size
    try:
        with contextlib.ExitStack() as held:
            center = held.enter_context(contextlib.closing(Center.open(race.handle, locks, device)))
            walk = held.enter_context(contextlib.closing(center.make_pass(device, lambda: None)))
            walk.bind(integrity.flat_rows(walk.allocate(size), size))
            walk.run(Op.PULL)
            locks.count_pass()
            while locks.await_passes(race.visitors) is None:
                continue
            began, exchanges = time.perf_counter(), 0
            while (seconds := time.perf_counter() - began) < RACE_SECONDS:
                walk.run(Op.EXCHANGE, 0.5)
                exchanges += 1
            return Finding(None, exchanges * size / seconds)
    except (Error, RuntimeError) as error:
        locks.cancel_passes()
        return Finding.of(error)
