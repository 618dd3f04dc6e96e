"""A worker whose exchanges go on behind its next forward pass."""

import time
import warnings
from typing import Any

from platoon_like.center.background import Background
from platoon_like.center.native import Op
from platoon_like.config.schema import Config
from platoon_like.errors import Error
from platoon_like.run.timeline import Kind
from platoon_like.worker.adapters.arrays import ArrayModel
from platoon_like.worker.adapters.model import Model
from platoon_like.worker.connection import Connection
from platoon_like.worker.exchange.blocking_cost import BlockingCost
from platoon_like.worker.exchange.replica import Replica

NOTED_WAIT_SECONDS = 20e-6  # a shorter wait had found its stripes done already


def replica_kind(connection: Connection, model: Model, device: str) -> type[Replica]:
    """The replica that `sync.overlap` asks for, if the model is on `device`.

    Warns if that key is true in vain.
    """
    wish = connection.config.sync.overlap
    if not wish or connection.is_validator:
        return Replica
    if obstacle := _obstacle(connection.config, model):
        if wish is True:
            _say_blocking(obstacle)
        return Replica
    if wish is True:
        if not _runs_beside(connection, device):
            warnings.warn(
                "sync.overlap has no spare core, and will hide only waits for locks; give each "
                "worker more cores than OMP_NUM_THREADS",
                stacklevel=1,
            )
        return OverlappingReplica
    return AutoOverlappingReplica if _runs_beside(connection, connection.device) else Replica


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
        self._current_stream, self._stream = streams.current, 0

    def start_exchange(self, op: Op, alpha: float) -> Error | None:
        self.land()
        if not self._may_overlap():
            return super().start_exchange(op, alpha)
        self._follow_the_weights(self._settings.tau)
        start, self._stream = time.monotonic(), self._current_stream(self._survey.device)
        self._pass.follow(self._stream)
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

    def _may_overlap(self) -> bool:
        """Whether the coming exchange may run in the background."""
        if obstacle := self._guards.obstacle():
            _say_blocking(obstacle)
        return not obstacle

    def _wait_for(self, size: int) -> int:
        """Wait until the center's first `size` bytes are done, and return how many are.

        Only the time that the script loses counts as the exchange's. A GPU loses none while it
        still has the script's queued work to do, so the clock starts once that is done.
        """
        if not self._background.has_done(size):
            self._pass.settle(self._stream)
        start = time.monotonic()
        done = self._background.wait_for(size)
        self._slot.sync_seconds += (waited := time.monotonic() - start)
        if self._connection.timeline and waited > NOTED_WAIT_SECONDS:
            self._connection.timeline.add(Kind.WAIT, start)
        return done


class AutoOverlappingReplica(OverlappingReplica):
    """A replica that blocks until overlap would pay, and whenever the script could notice it."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._cost = BlockingCost(len(self.layout.tensors))

    def _may_overlap(self) -> bool:
        slot, device = self._slot, self._survey.device
        return (
            self._cost.is_worth_hiding(time.monotonic(), slot.sync_seconds + slot.wait_seconds)
            and _runs_beside(self._connection, device)
            and not self._guards.obstacle()
            and self._guards.see_everything(self._survey)
        )


def _obstacle(config: Config, model: Model) -> str | None:
    if config.sync.kind.synchronous:
        return f"under {config.sync.rule} the workers exchange in rounds"
    if config.ordered:
        return "in a deterministic run the workers exchange in rounds"
    if isinstance(model, ArrayModel):
        return "the model is a dict of arrays, whose uses cannot be seen"
    return None


def _runs_beside(connection: Connection, device: str) -> bool:
    """Whether a pass can run beside the script: on a GPU, or on a core that the script spares."""
    import torch

    return device != "cpu" or connection.affinity.threads > torch.get_num_threads()


def _say_blocking(reason: str) -> None:
    warnings.warn(f"sync.overlap has no effect, and exchanges block: {reason}", stacklevel=1)
