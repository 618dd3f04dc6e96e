"""Trying out places for the center, in helpers that stand in for the controller and the workers.

A broken path can hang, or spoil a CUDA context for good. Only a helper is lost that way, and the
run can still take another path.
"""

import os
import secrets
import signal
import time
from collections.abc import Mapping, Sequence

from platoon_like.center.probe.helper import Helper
from platoon_like.center.probe.messages import Outcome, Own, Timing, Visitor
from platoon_like.hardware.machine import Gpu
from platoon_like.system import shared_memory
from platoon_like.system.process import Process

VISIT_SECONDS = 60  # a first kernel is compiled, perhaps by a CuPy that is read over NFS
TIMED_BYTES = 128 << 20


class Probe:
    """Checks the path from each visitor to each of `locations`, in the background and in order.

    A visitor that hangs or crashes fails at all later locations, so the safest should come first.
    """

    def __init__(
        self,
        locations: Sequence[str],
        visitors: Sequence[Visitor],
        nodes: Sequence[int] = (),
        gpus: Mapping[str, Gpu] | None = None,
        seconds: float = VISIT_SECONDS,
    ) -> None:
        """Start the probe. A host center goes on the NUMA `nodes`.

        The memory that the helpers' CUDA contexts take is measured on `gpus`.
        """
        prefix = f"/platoon-like-{os.getpid()}-{secrets.token_hex(8)}"
        self._job = Own([*locations], [*visitors], [*nodes], dict(gpus or {}), prefix, seconds)
        self._owner = Helper(self._job, locations[-1], leads_a_session=True)
        self._process, self._deadline = Process.of(self._owner.pid), 0.0
        self._found: dict[str, Outcome] = {}

    def finish(self, model_bytes: int, most: int = TIMED_BYTES) -> None:
        """Have the working locations timed for a model of `model_bytes`, or not timed if it is 0.

        It does not wait for the result, and later calls do nothing.
        """
        if not self._deadline:
            rounds = 2 * len(self._job.locations)
            self._deadline = time.monotonic() + rounds * self._job.seconds + VISIT_SECONDS
            self._owner.tell(Timing(model_bytes, min(model_bytes, most)))

    def done(self) -> bool:
        return self._owner.has_ended or 0 < self._deadline < time.monotonic()

    def outcomes(self) -> dict[str, Outcome]:
        """Wait until the probe is done, and return each location's outcome. Call `finish` first."""
        job, found = self._job, self._found
        while isinstance(answer := self._owner.answer(Outcome, self._deadline), Outcome):
            found[answer.location] = answer
        failed = [answer] * len(job.visitors)
        return {place: found.get(place, Outcome(place, failed)) for place in job.locations}

    def close(self) -> None:
        self._process.signal_group(signal.SIGKILL)
        self._owner.close()
        for name in self._job.segments:
            shared_memory.remove(name)
