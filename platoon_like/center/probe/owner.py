"""The helper that stands in for the controller: it makes the centers, and directs the visitors."""

import contextlib
import ctypes
import sys
import time
from collections.abc import Iterator

import msgspec

from platoon_like.center.integrity import Finding, Scratch
from platoon_like.center.locks import Locks
from platoon_like.center.probe.helper import Helper
from platoon_like.center.probe.messages import Check, Outcome, Own, Race, Timing
from platoon_like.center.store import MIB, Center, stripe_bytes
from platoon_like.errors import Error
from platoon_like.hardware import nvml
from platoon_like.system import shared_memory

LONG_STRIPE_MIB = 8


def own(job: Own) -> Iterator[Outcome]:
    """Check every location and yield its outcome, then yield a second for each that is timed."""
    free = _free_memory(job)
    with contextlib.ExitStack() as held:
        visitors = [Helper(visitor, visitor.device) for visitor in job.visitors]
        for visitor in visitors:
            held.callback(visitor.close)
        checked = []
        for location in job.locations:
            findings = _check(job, visitors, location)
            contexts = {gpu: free[gpu] - left for gpu, left in _free_memory(job).items()}
            checked.append(Outcome(location, findings, contexts))
            yield checked[-1]
        timing = msgspec.json.decode(sys.stdin.readline() or "null", type=Timing | None)
        for outcome in checked:
            all_answer = not any(visitor.has_failed for visitor in visitors)
            if timing and timing.timed_bytes and all_answer and not outcome.problem:
                findings = _race(job, visitors, outcome.location, timing)
                if not any(finding.problem for finding in findings):  # else the check stands
                    yield msgspec.structs.replace(outcome, findings=findings)


def _check(job: Own, visitors: list[Helper], location: str) -> list[Finding]:
    try:
        with contextlib.ExitStack() as held:
            names = job.segments[: len(visitors)]
            scratches = [
                held.enter_context(contextlib.closing(Scratch(location, n))) for n in names
            ]
            for visitor, scratch in zip(visitors, scratches, strict=True):
                visitor.tell(Check(scratch.handle))
            visits = zip(scratches, _findings(job, visitors), job.visitors, strict=True)
            return [scratch.confirm(found, visitor.device) for scratch, found, visitor in visits]
    except (Error, RuntimeError) as error:
        return [Finding.of(error)] * len(visitors)


def _race(job: Own, visitors: list[Helper], location: str, timing: Timing) -> list[Finding]:
    """Time the exchanges of all training visitors at once, on a center at `location`.

    That center has as many stripes as the model's would, since stripes decide who waits. It has
    fewer if they would be so short that kernel launches took a larger share of the time.
    """
    *_, name, locks_name = job.segments
    size, share = timing.timed_bytes, timing.timed_bytes / timing.model_bytes
    real = stripe_bytes(location, timing.model_bytes) / MIB
    mib = max(real * share, min(real, LONG_STRIPE_MIB))
    racers = [visitor for visitor, own in zip(visitors, job.visitors, strict=True) if own.trains]
    try:
        with contextlib.ExitStack() as held:
            for segment in (name, locks_name):
                held.callback(shared_memory.remove, segment)
            locks = Locks.from_buffer(shared_memory.create(locks_name, ctypes.sizeof(Locks)))
            center = Center.create(location, size, name, locks.initialise(), 1, mib, job.nodes)
            held.callback(center.close)
            for visitor in racers:
                visitor.tell(Race(center.handle, locks_name, len(racers)))
            return _findings(job, racers)
    except (Error, RuntimeError) as error:
        return [Finding.of(error)]


def _findings(job: Own, visitors: list[Helper]) -> list[Finding]:
    deadline = time.monotonic() + job.seconds
    return [visitor.answer(Finding, deadline) for visitor in visitors]


def _free_memory(job: Own) -> dict[str, int]:
    return {name: nvml.free_memory(gpu) or 0 for name, gpu in job.gpus.items()}
