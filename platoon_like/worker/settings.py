"""The α, τ and η that one worker trains with."""

import functools
from typing import TYPE_CHECKING

from platoon_like.config import recipe
from platoon_like.config.schema import Sync
from platoon_like.config.settings import DEFAULT_BETA, Settings, next_change, settings_at
from platoon_like.ipc import messages
from platoon_like.worker.connection import Connection

if TYPE_CHECKING:
    from platoon_like.worker.adapters.torch.optimizers import Optimizers


class LiveSettings:
    """Follows the config's schedules and `platoon-like set`, and applies η to the optimizers."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._block = connection, connection.block
        self._sync = connection.config.sync
        self._revision = 0
        self._training = self._measured_tau = 0
        self._dictated = False
        self._corrects_rate = self._sync.rule == "auto"
        self._optimizers: Optimizers | None = None
        self.alpha, self.tau = 0.0, 1
        self.eta: float | None = None
        self.own_eta: float | None = None  # this machine's η, before lockstep agrees on one
        self.changes_at = 0  # the run's examples at which a schedule next moves on
        self.eta_was_read = False

    @property
    def rate(self) -> float | None:
        """The default learning rate of the first optimizer."""
        return self._optimizers.rate if self._optimizers else None

    @property
    def known_eta(self) -> float | None:
        """The run's η or, if it sets none, the first optimizer's default rate."""
        return self.rate if self.eta is None else self.eta

    def follow(self, optimizers: "Optimizers | None") -> None:
        """From now on, keep these optimizers' rates at η."""
        self._optimizers, self.changes_at = optimizers, 0
        self.refresh()

    def note_read(self) -> None:
        """Note that the script has read η, and so applies it to any other optimizers itself."""
        if not self.eta_was_read:
            self.eta_was_read = True
            self._pass_on_eta()

    def use_eta(self, eta: float | None) -> None:
        if eta != self.eta:
            self.eta = eta
            self._pass_on_eta()

    def end_rate_factor(self) -> None:
        self._corrects_rate = False
        if self._optimizers:
            self._optimizers.set_rate_factor(None)

    def close(self) -> None:
        self._optimizers = None

    def obey(self, settings: Settings) -> None:
        """Use the controller's settings until the next round, and stop working them out here."""
        self._dictated = True
        self._apply(settings)

    def decide_alone(self) -> None:
        """Work out the settings here again, after the last round."""
        if self._dictated:
            self._dictated, self.changes_at = False, 0
            self.refresh()

    def strength(self, alpha: float | None, workers: int) -> float:
        """Return α or, under a rule that has none, the α of the buffers' elastic update."""
        return DEFAULT_BETA / max(workers, 1) if alpha is None else alpha

    def refresh(self) -> None:
        """Catch up with schedules, the number of workers and `set`. Only `set` costs a message."""
        if self._dictated:
            return
        block = self._block
        revision, examples, training = block.revision, block.examples, block.training
        tau = block.measured_tau
        if revision != self._revision:
            self._sync = self._connection.ask(messages.GetSettings(self._connection.rank), Sync)
        elif examples < self.changes_at and (training, tau) == (self._training, self._measured_tau):
            return
        self._revision, self._training, self._measured_tau = revision, training, tau
        self.changes_at = next_change(self._sync, examples)
        self._apply(settings_at(self._sync, examples, max(training, 1), self.rate, tau))

    def describe(self) -> str:
        eta = self.known_eta
        strength = f"alpha={self.alpha:g}" if self._sync.kind.elastic else f"tau={self.tau}"
        return f"{strength}, eta=" + ("the script's own" if eta is None else f"{eta:g}")

    def _apply(self, now: Settings) -> None:
        self.alpha, self.tau = self.strength(now.alpha, self._training), now.tau
        self.eta = self.own_eta = now.eta
        self._pass_on_eta()
        if self._corrects_rate and self._optimizers:
            machines = self._connection.machines
            workers = machines.own if self._dictated else self._training
            rate_factor = functools.partial(
                recipe.rate_factor, workers, elsewhere=machines.size - machines.own
            )
            self._optimizers.set_rate_factor(
                rate_factor if workers and not now.warming_up else None
            )

    def _pass_on_eta(self) -> None:
        if self._optimizers:
            self._optimizers.set_eta(self.eta, self.eta_was_read)
