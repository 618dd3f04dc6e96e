"""The run's phase: asynchronous, in rounds or in lockstep. worker/phases has the other half.

- Asynchronous workers never wait.
- Rounds are opened by the controller, which knows who is alive. Workers sum into a spare center,
  and one word commits that.
- Lockstep averages gradients by two passes. Each worker leaves a note in shared memory, and all
  read all the notes, and so decide alike. Anything else happens in a round. After a death, the
  frozen count of passes tells whether the others have that worker's gradients.
- To return to lockstep, workers exchange once more and wait. On several machines, a whole join then
  makes the centers equal.
"""

from collections.abc import Iterable
from pathlib import Path

from platoon_like.config import warmup
from platoon_like.config.warmup import Evidence, Timings
from platoon_like.controller.lifecycle import Lifecycle, Stage
from platoon_like.controller.members.admission import Admission
from platoon_like.controller.parts import Coordinator, Parts
from platoon_like.controller.phases.asynchronous import Asynchronous
from platoon_like.controller.phases.lockstep import Lockstep
from platoon_like.controller.phases.payoff import Payoff
from platoon_like.controller.phases.returning import Returning
from platoon_like.controller.phases.rounds import Rounds
from platoon_like.run.checkpoint import Checkpoint
from platoon_like.run.summary import WorkerSummary


class Phases(Coordinator):
    """Holds the run's current phase, and is the only class that changes it."""

    current: Asynchronous

    def __init__(
        self, parts: Parts, lifecycle: Lifecycle, admission: Admission, origin: Checkpoint | None
    ) -> None:
        super().__init__(parts)
        self._lifecycle = lifecycle
        self._arguments, sync = (parts, lifecycle, admission), self._config.sync
        self._may_return = sync.rule == "auto" and sync.measures_warmup and self._config.worth > 0
        self.timings: Timings | None = None
        self._payoff: Payoff | None = None  # while this machine may call the workers back
        # A resumed run does not repeat a warm-up that was over, unless sync.warmup has changed.
        saved = origin.manifest if origin and origin.config.sync.warmup == sync.warmup else None
        if saved and saved.timings and saved.timings.workers == self._machines.size:
            self.timings = saved.timings if self._may_return else None
        self._enter(warmed_up=bool(saved and saved.warmed_up) and sync.rule != "allreduce")
        if saved and self.warmed_up:
            self._settings.switched_at = saved.switched_at
        elif saved and self._settings.warming_up:
            self._settings.returned_at = saved.returned_at

    @property
    def returning(self) -> Returning | None:
        """The current phase, if the run is on its way back to lockstep."""
        return self.current if isinstance(self.current, Returning) else None

    def advance(self) -> None:
        self.current.advance()
        if (phase := self.returning) and phase.is_gathered and not self._machines.several:
            self.end_return(self._run.checkpoints.common_state if phase.has_state else None)

    def review(self, workers: Iterable[WorkerSummary]) -> None:
        """Go back to lockstep if that was quicker. `workers` are those of all machines."""
        if not self._payoff or self._lifecycle.stage is not Stage.TRAINING:
            return
        if timings := self._payoff.update(workers, self._settings.now().tau):
            self.begin_return(timings)

    def begin_return(self, timings: Timings) -> None:
        """Call the workers back to lockstep, because of these timings."""
        self.timings, self._payoff = timings, None
        self.current, self._block.recalled = Returning(*self._arguments), True
        self._block.notify()

    def end_return(self, state: Path | None) -> None:
        """Begin lockstep, with the optimizer's state in the file `state`.

        Call it once all machines are gathered and have the same center. It does nothing while a
        worker is writing a checkpoint, so call it until `returning` is None.
        """
        assert self.returning and self.timings
        if not self.returning.is_still:
            return
        why = warmup.timed(self.timings.lockstep_seconds, self.timings.apart_seconds)
        self._settings.switched_at, self._settings.returned_at = None, self._step()
        self._settings.staying, self._block.recalled = why, False
        self._enter(warmed_up=False)
        assert isinstance(self.current, Lockstep)
        self.current.take_in(state)
        self._reporter.returned(why)

    def _end_warmup(self, why: str | None, evidence: Evidence | None) -> None:
        if self._may_return and evidence and evidence.step_seconds and evidence.method:
            returns, workers = self.timings.returns if self.timings else 0, self._machines.size
            self.timings = Timings(workers, evidence.step_seconds, 0.0, returns, evidence.method)
        self._settings.staying = self._settings.returned_at = None
        self._settings.switched_at = self._step()
        self._enter(warmed_up=True)
        self._reporter.warmed_up(why)

    def _enter(self, warmed_up: bool) -> None:
        self.warmed_up, sync, timings = warmed_up, self._config.sync, self.timings
        self._settings.warming_up = sync.has_warmup and not warmed_up
        if sync.rule == "allreduce" or self._settings.warming_up:
            self.current = Lockstep(*self._arguments, end_warmup=self._end_warmup)
        else:
            self.current = (Rounds if self._config.ordered else Asynchronous)(*self._arguments)
        self._payoff = Payoff(timings) if timings and warmed_up and self._machines.leads else None
        self._block.apart_seconds = timings.apart_seconds if timings else 0.0
        self._block.phase = self.current.PHASE

    def _step(self) -> int:
        return int(self._block.steps() // self._block.workers)
