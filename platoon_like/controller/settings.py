"""The live α, τ and η. Workers work out the same values for themselves, step by step."""

from collections.abc import Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from platoon_like.config import resolve, settings
from platoon_like.config.schema import Sync
from platoon_like.controller.context import Context, Part
from platoon_like.controller.period import AutoTau
from platoon_like.controller.reporting import advice
from platoon_like.errors import UsageError
from platoon_like.run.summary import WorkerSummary


class LiveSettings(Part):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        config, machines = self._config, self._machines
        # α = β / p is largest on the machine with the fewest workers, and must be valid there too.
        self._size, self._fewest = machines.own, min(machines.workers)
        self._rate: float | None = None
        self._attached = False
        self._most_training = 0
        self._deterministic, self._auto_tau = config.run.deterministic, AutoTau(config.ordered)
        self.sync = config.sync
        self.rate_is_used = True  # some weights train at that rate; otherwise ρ is not shown
        self.warming_up = False  # during the warm-up, only η is in force
        self.staying: str | None = None  # why the workers still average their gradients
        self.switched_at: int | None = None  # the step at which they stopped doing so
        self.returned_at: int | None = None  # the step at which they began to do so again
        self.holds_until = 0  # the examples at which the last round's settings go out of date

    def learn_rate(self, rate: float | None) -> None:
        """Note the default rate of an attaching worker's optimizer, or None if it has none."""
        self._rate, self._attached = self._rate or rate, True
        self._check(self.sync)

    def count(self, training: int) -> None:
        """Tell the workers how many are training, since α = β / p."""
        self._most_training = max(self._most_training, training)
        if training != self._block.training:
            self._block.training = training
            self._block.notify()

    def measure(self, training: Iterable[WorkerSummary]) -> None:
        """Choose τ, if it is "auto"."""
        block, in_force = self._block, self.sync.measures_tau and not self.warming_up
        machines = self._roster.machines
        tau = self._auto_tau.update(training if in_force else (), machines.size - machines.own)
        if tau and tau != block.measured_tau:
            block.measured_tau = tau
            block.notify()

    def dictate(self) -> settings.Settings:
        """Return the settings that all workers must use from the end of this round on."""
        self.holds_until = settings.next_change(self.sync, self._block.examples)
        return self.now()

    def change(self, changes: Mapping[str, Any]) -> list[str]:
        """Apply the user's `set`. Returns the warnings that the user should be shown."""
        sync = resolve.change(self.sync, changes, self._fewest, self._rate)
        self._check(sync)
        self._adopt(sync)
        return self.warn_if_frozen()

    def warn_if_frozen(self) -> list[str]:
        """Log and return a warning for each later part of the run in which the center is still."""
        warnings = list(advice.frozen_center(self.sync, self._block.examples, self.warming_up))
        for text in warnings:
            self._log.warn(text)
        return warnings

    def restore(self, sync: Sync) -> None:
        """Take over the live settings of a checkpoint, or those of the leading machine."""
        settings.check(sync, self._size, typed="the earlier run's `set`")
        self._adopt(sync)

    def now(self, ending: bool = False) -> settings.Settings:
        """The settings in force, for the workers that are training.

        Workers stop one by one, so for a run that is `ending`, p is the most that ever trained.
        """
        workers = (not ending and self._block.training) or self._most_training or self._size
        return self.among(workers)

    def among(self, workers: int) -> settings.Settings:
        """The settings that would be in force now with this many workers training."""
        block, sync = self._block, self.sync
        now = settings.settings_at(sync, block.examples, workers, self._rate, block.measured_tau)
        now = replace(now, warming_up=self.warming_up, switched_at=self.switched_at)
        now = replace(now, staying=self.staying, returned_at=self.returned_at)
        return now if self.rate_is_used else replace(now, rho=None)

    def _adopt(self, sync: Sync) -> None:
        self.sync, self.holds_until = sync, 0
        self._block.revision += 1
        self._block.notify()

    def _check(self, sync: Sync) -> None:
        has_rate = sync.eta is not None or self._rate or not self._attached
        if sync.kind.elastic and sync.rho is not None and not has_rate:
            raise UsageError("sync.rho needs a learning rate: set sync.eta, or attach an optimizer")
        resolve.require_repeatable(sync, self._deterministic)
        settings.check(sync, self._size, self._rate)
