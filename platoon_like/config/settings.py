"""α, β, τ, η and ρ at one moment of a run: β = pα for p workers, and ρ = α / (τη)."""

from typing import TypeVar

import msgspec

from platoon_like.config.schema import NEVER, SCHEDULED, Sync
from platoon_like.errors import UsageError

DEFAULT_BETA = 0.9
STALE_EXCHANGES = 4  # how many a worker may miss, for each worker in the run

T = TypeVar("T", int, float)


class Settings(msgspec.Struct, frozen=True, omit_defaults=True):
    """The rule and its numbers that are in force at one moment.

    α, β and ρ are None under a rule that is not elastic, or while the learning rate that they
    follow from is unknown.
    """

    rule: str
    alpha: float | None
    beta: float | None
    tau: int
    eta: float | None
    rho: float | None
    auto_tau: bool = False  # τ follows what exchanges cost
    warming_up: bool = False  # gradients are averaged, and only η is in force yet
    staying: str | None = None  # why the run stays in lockstep, if it decides that itself
    switched_at: int | msgspec.UnsetType | None = msgspec.UNSET  # the step that ended lockstep
    returned_at: int | None = None  # the step at which the run went back to lockstep, if it has
    bits: int | None = None  # that a DDP script's gradients are sent in, if fewer than DDP's
    late: bool = False  # a DDP script's mean comes one step late

    @property
    def rate(self) -> float | None:
        """The learning rate: η if it is set, or else the optimizer's own, worked out from ρ."""
        if self.eta is None and self.alpha and self.rho:
            return float(f"{self.alpha / (self.tau * self.rho):.9g}")
        return self.eta

    def __str__(self) -> str:
        numbers = {key: getattr(self, key) for key in ("alpha", "beta", "tau", "eta", "rho")}
        texts = {key: f"{value:.6g}" for key, value in numbers.items() if value is not None}
        if self.auto_tau:
            texts["tau"] += " (auto)"
        text = " ".join(f"{key}={value}" for key, value in texts.items())
        why = f" ({self.staying})" if self.staying else ""
        if self.warming_up and self.returned_at:
            return f"back in lockstep since step {self.returned_at:,}{why}"
        if self.warming_up:
            return f"warming up by allreduce{why}, then {text}"
        if self.late:
            return "with the mean one step late" + f", in {self.bits} bits" * bool(self.bits)
        if self.bits or self.staying:
            return f"with gradients in {self.bits} bits{why}" if self.bits else f"with DDP{why}"
        return f"{text}; left lockstep at step {self.switched_at:,}" if self.switched_at else text


def settings_at(
    sync: Sync, examples: int, workers: int, rate: float | None, measured_tau: int = 1
) -> Settings:
    """The settings that are in force after this many examples.

    `rate` is the optimizer's own learning rate, which stands in for an η that is not set.
    """
    tau = _tau(sync, examples, measured_tau)
    eta = None if sync.eta is None else _value_at(sync.eta, examples)
    rate = rate if eta is None else eta
    alpha = _alpha(sync, examples, workers, rate, tau) if sync.kind.elastic else None
    beta = rho = None
    if alpha is not None:
        alpha = min(alpha, 1.0)  # β / p can exceed 1 once workers have left the run
        if sync.kind.synchronous and alpha >= _bound(workers):
            alpha = DEFAULT_BETA * _bound(workers)
        beta, rho = _neat(alpha * workers), _neat(alpha / (tau * rate)) if rate else None
    elif sync.kind.elastic:
        rho = _value_at(sync.rho or 0.0, examples)
    return Settings(sync.rule, alpha, beta, tau, eta, rho, sync.measures_tau)


def next_change(sync: Sync, examples: int) -> int:
    """The number of examples at which a schedule next moves on."""
    return min((start for start in _starts(sync) if start > examples), default=NEVER)


def is_stale(exchanges: int, workers: int) -> bool:
    """Whether weights that have missed this many exchanges would drag the center back."""
    return exchanges > STALE_EXCHANGES * max(workers, 1)


def check(sync: Sync, workers: int, rate: float | None = None, typed: str | None = None) -> None:
    """Refuse an α at which the rule is unstable. `typed` is its key as the user wrote it."""
    for examples in _starts(sync):
        eta = rate if sync.eta is None else _value_at(sync.eta, examples)
        alpha = _alpha(sync, examples, workers, eta, _tau(sync, examples, 1))
        if alpha is None or not sync.kind.elastic:
            continue
        if sync.kind.synchronous and _neat(alpha) >= _neat(_bound(workers)):
            raise UsageError(
                f"{typed or 'sync.rho'} gives alpha = {alpha:g}, and {sync.rule} is stable only "
                f"for alpha below 2 / (workers + 1) = {_bound(workers):g}"
            )
        if _neat(alpha) > 1:
            how = f"beta / {workers} workers" if sync.rho is None else "rho * tau * eta"
            raise UsageError(
                f"{typed or 'sync.rho'} gives alpha = {how} = {alpha:.12g}; "
                "alpha must be from 0 to 1"
            )


def _bound(workers: int) -> float:
    return 2 / (workers + 1)


def _tau(sync: Sync, examples: int, measured: int) -> int:
    if sync.rule in ("allreduce", "equal"):
        return 1
    return measured if sync.tau == "auto" else _value_at(sync.tau, examples)


def _alpha(sync: Sync, examples: int, workers: int, eta: float | None, tau: int) -> float | None:
    if sync.alpha is not None:
        return _value_at(sync.alpha, examples)
    if sync.beta is not None:
        return _value_at(sync.beta, examples) / workers
    if sync.rho is None or eta is None:
        return None
    return _value_at(sync.rho, examples) * tau * eta


def _value_at(setting: T | list[tuple[int, T]], examples: int) -> T:
    if not isinstance(setting, list):
        return setting
    return next(value for start, value in reversed(setting) if start <= examples)


def _starts(sync: Sync) -> set[int]:
    values = (getattr(sync, key.removeprefix("sync.")) for key in SCHEDULED)
    schedules = (value for value in values if isinstance(value, list))
    return {0, *(start for schedule in schedules for start, _ in schedule)}


def _neat(number: float) -> float:
    """Drop the rounding noise, so that β = 0.9 is not reported as 0.8999999999999999."""
    return float(f"{number:.12g}")
