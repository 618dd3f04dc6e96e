"""A worker whose exchanges go on behind its next forward pass."""

import os
import time
import warnings
from typing import Any

from platoon_like.center.background import Background
from platoon_like.center.native import Op
from platoon_like.errors import Error
from platoon_like.run.timeline import Kind
from platoon_like.worker.adapters.arrays import ArrayModel
from platoon_like.worker.adapters.model import Model
from platoon_like.worker.connection import Connection
from platoon_like.worker.exchange.replica import Replica

NOTED_WAIT_SECONDS = 20e-6  # a shorter wait had found its stripes done already


def applies(connection: Connection, model: Model) -> bool:
    """Whether this worker overlaps its exchanges. Warns if the config asks for that in vain."""
    config = connection.config
    if not config.sync.overlap or connection.is_validator:
        return False
    if config.sync.kind.synchronous:
        _say_blocking(f"under {config.sync.rule} the workers exchange in rounds")
    elif config.ordered:
        _say_blocking("in a deterministic run the workers exchange in rounds")
    elif isinstance(model, ArrayModel):
        _say_blocking("the model is a dict of arrays, whose uses cannot be seen")
    else:
        return True
    return False


class OverlappingReplica(Replica):
    """A replica whose exchange runs in the background.

    Each method that touches the weights or the center first waits for the exchange in flight.
    Guards hold back the script's own uses of the weights.
    """

    def __init__(self, *arguments: Any) -> None:
        from platoon_like.worker.adapters.torch import guards, streams

        super().__init__(*arguments)
        self._background = Background(self._connection.block.address_of("halt"))
        self._guards = guards.Guards(self.model.user_model, self._wait_for)
        self._stream = streams.current
        spare_core = len(os.sched_getaffinity(0)) > guards.compute_threads()
        if self._survey.device == "cpu" and not spare_core:
            warnings.warn(
                "sync.overlap has no spare core, and will hide only waits for locks; give each "
                "worker more cores than OMP_NUM_THREADS",
                stacklevel=1,
            )

    def start_exchange(self, op: Op, alpha: float) -> Error | None:
        self.land()
        if obstacle := self._guards.obstacle():
            _say_blocking(obstacle)
            return super().start_exchange(op, alpha)
        self._follow_the_weights(self._settings.tau)
        start = time.monotonic()
        self._pass.follow(self._stream(self._survey.device))
        self._pass.measuring, self._measuring = self._measuring, False
        self._background.start(self._pass, op, alpha, self._key())
        self.in_flight = True
        unguarded = self._guards.post(self._survey)
        self._slot.sync_seconds += time.monotonic() - start
        self._wait_for(unguarded)
        return None

    def land(self) -> None:
        if self.in_flight:
            self._wait_for(self.layout.size)
            self._guards.lift()
            self.in_flight = False
            if diverged := self._outcome(self._background.finish()):
                raise diverged

    def close(self) -> None:
        self._background.close()
        self._guards.lift()
        super().close()

    def _wait_for(self, size: int) -> int:
        """Wait until the center's first `size` bytes are done, and return how many are.

        Only this wait, which the script loses, counts as the exchange's time.
        """
        start = time.monotonic()
        done = self._background.wait_for(size)
        self._slot.sync_seconds += (waited := time.monotonic() - start)
        if self._connection.timeline and waited > NOTED_WAIT_SECONDS:
            self._connection.timeline.add(Kind.WAIT, start)
        return done


def _say_blocking(reason: str) -> None:
    warnings.warn(f"sync.overlap has no effect, and exchanges block: {reason}", stacklevel=1)
