"""The run's phase: asynchronous, in rounds or in lockstep. worker/phases has the other half."""

from platoon_like.controller.lifecycle import Lifecycle
from platoon_like.controller.members.admission import Admission
from platoon_like.controller.parts import Coordinator, Parts
from platoon_like.controller.phases.asynchronous import Asynchronous
from platoon_like.controller.phases.lockstep import Lockstep
from platoon_like.controller.phases.rounds import Rounds
from platoon_like.run.checkpoint import Checkpoint


class Phases(Coordinator):
    """Holds the run's current phase, and is the only class that changes it."""

    current: Asynchronous

    def __init__(
        self, parts: Parts, lifecycle: Lifecycle, admission: Admission, origin: Checkpoint | None
    ) -> None:
        super().__init__(parts)
        self._arguments, sync = (parts, lifecycle, admission), self._config.sync
        # A resumed run does not repeat a warm-up that was over, unless sync.warmup has changed.
        was_over = origin and origin.manifest.warmed_up and origin.config.sync.warmup == sync.warmup
        self._enter(warmed_up=bool(was_over) and sync.rule != "allreduce")
        if origin and self.warmed_up:
            self._settings.switched_at = origin.manifest.switched_at

    def _end_warmup(self, why: str | None) -> None:
        self._settings.staying = None
        self._settings.switched_at = self._block.steps() // self._block.workers
        self._enter(warmed_up=True)
        self._reporter.warmed_up(why)

    def _enter(self, warmed_up: bool) -> None:
        self.warmed_up, sync = warmed_up, self._config.sync
        self._settings.warming_up = sync.has_warmup and not warmed_up
        if sync.rule == "allreduce" or self._settings.warming_up:
            self.current = Lockstep(*self._arguments, end_warmup=self._end_warmup)
        else:
            self.current = (Rounds if self._config.ordered else Asynchronous)(*self._arguments)
        self._block.phase = self.current.PHASE
