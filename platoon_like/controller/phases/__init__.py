"""The run's phase: asynchronous, in rounds or in lockstep. worker/phases has the other half."""

from platoon_like.controller.context import Context, Part
from platoon_like.controller.phases.asynchronous import Asynchronous, Parts
from platoon_like.controller.phases.lockstep import Lockstep
from platoon_like.controller.phases.rounds import Rounds
from platoon_like.run.checkpoint import Checkpoint


class Phases(Part):
    """Only this changes the phase."""

    current: Asynchronous

    def __init__(self, context: Context, parts: Parts, origin: Checkpoint | None) -> None:
        super().__init__(context)
        self._context, self._parts, self._origin = context, parts, origin
        self.follow_config()

    def follow_config(self) -> None:
        """A run resumes on the side of the switch where it was, unless its warm-up is another."""
        sync, origin = self._config.sync, self._origin
        was_over = origin and origin.manifest.warmed_up and origin.config.sync.warmup == sync.warmup
        self._enter(warmed_up=bool(was_over) and sync.rule != "allreduce")

    def _end_warmup(self) -> None:
        self._enter(warmed_up=True)
        self._parts.reporter.warmed_up()

    def _enter(self, warmed_up: bool) -> None:
        self.warmed_up, sync = warmed_up, self._config.sync
        self._parts.settings.warming_up = sync.has_warmup and not warmed_up
        if sync.rule == "allreduce" or self._parts.settings.warming_up:
            self.current = Lockstep(self._context, self._parts, self._end_warmup)
        else:
            kind = Rounds if self._config.ordered else Asynchronous
            self.current = kind(self._context, self._parts)
        self._block.phase = self.current.PHASE
