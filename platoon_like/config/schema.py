"""The config's sections and keys. A key's description completes the words "it must be"."""

import dataclasses
import functools
import math
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from platoon_like.center.passes import IN_FLIGHT
from platoon_like.center.rules import RULES, Rule
from platoon_like.config.warmup import WORTH

MAX_WORKERS, MAX_SHARDS = 256, 64
NEVER = 2**63 - 1  # a count that no run reaches
RULE_NAMES = (*RULES, "auto", "equal")
# The keys that may have a schedule, and that `set` may change during a run.
SCHEDULED = ("sync.alpha", "sync.beta", "sync.rho", "sync.tau", "sync.eta")

_HUGE = 2**62
_GPU = r"cuda:(0|[1-9][0-9]{0,3})"
_SPAN = r"[0-9]{1,4}(-[0-9]{1,4})?"
_OR_SCHEDULE = ", or a schedule of [examples, value] pairs"

_Examples = Annotated[int, Meta(ge=0, le=_HUGE)]
_Count = Annotated[int, Meta(ge=1, le=_HUGE)]
_Share = Annotated[float, Meta(ge=0, le=1)]
_Shard = Annotated[str, Meta(pattern=rf"^(host|{_GPU})\Z")]
_Size = Annotated[float, Meta(ge=0, le=_HUGE)]

Count = Annotated[_Count | None, Meta(description="a whole number, at least 1")]
Size = Annotated[
    _Size | list[tuple[_Examples, _Size]] | None,
    Meta(description="a number, at least 0" + _OR_SCHEDULE),
]
Seconds = Annotated[float, Meta(gt=0, le=_HUGE, description="a number of seconds above 0")]
Switch = Annotated[bool, Meta(description="true or false")]
Device = Annotated[str, Meta(pattern=rf"^(cpu|{_GPU})\Z")]


class Run(Struct, frozen=True):
    workers: Annotated[
        Annotated[int, Meta(ge=1, le=MAX_WORKERS)] | None,
        Meta(description=f"a whole number from 1 to {MAX_WORKERS}"),
    ] = None
    devices: Annotated[
        list[Device],
        Meta(
            min_length=1,
            max_length=MAX_WORKERS,
            description=f'a list of 1 to {MAX_WORKERS} devices, each "cpu" or like "cuda:0"',
        ),
    ] = []
    cpus: Annotated[
        Literal["auto", "off"] | list[Annotated[str, Meta(pattern=rf"^{_SPAN}(,{_SPAN})*\Z")]],
        Meta(description='"auto", "off" or the CPUs of each worker, like ["0-3", "4-6,9"]'),
    ] = "auto"
    seed: Annotated[int, Meta(ge=0, lt=2**32, description="a whole number from 0 to 2^32 - 1")] = 0
    deterministic: Switch = False
    max_restarts: Annotated[_Examples, Meta(description="a whole number, at least 0")] = 3
    freeze_seconds: Seconds = 10.0
    hang_seconds: Seconds = 60.0
    tensorboard: Switch = False
    trace: Switch = False


class Sync(Struct, frozen=True):
    rule: Annotated[
        str,
        Meta(
            pattern=rf"^({'|'.join(RULE_NAMES)})\Z", description=f"one of {', '.join(RULE_NAMES)}"
        ),
    ] = "easgd"
    alpha: Annotated[
        _Share | list[tuple[_Examples, _Share]] | None,
        Meta(description="a number from 0 to 1" + _OR_SCHEDULE),
    ] = None
    beta: Size = None
    rho: Size = None
    tau: Annotated[
        _Count | Literal["auto"] | list[tuple[_Examples, _Count]],
        Meta(description='a whole number, at least 1, or "auto"' + _OR_SCHEDULE),
    ] = 10
    eta: Size = None
    center: Annotated[
        Annotated[str, Meta(pattern=rf"^(auto|spread|host|{_GPU})\Z")]
        | Annotated[list[_Shard], Meta(min_length=1, max_length=MAX_SHARDS)],
        Meta(
            description='"auto", "spread", "host", like "cuda:0", or a list of up to '
            f'{MAX_SHARDS} shards, each "host" or like "cuda:0"'
        ),
    ] = "auto"
    overlap: Annotated[bool | Literal["auto"], Meta(description='true, false or "auto"')] = False
    stripe_mib: Annotated[
        Annotated[float, Meta(gt=0, le=2**20)] | None, Meta(description="a number of MiB above 0")
    ] = None
    stripes_in_flight: Annotated[
        int, Meta(ge=2, le=16, description="a whole number from 2 to 16")
    ] = IN_FLIGHT
    outer_lr: Annotated[_Size | None, Meta(description="a number, at least 0")] = None
    outer_momentum: Annotated[
        Annotated[float, Meta(ge=0, lt=1)] | None, Meta(description="a number from 0 to below 1")
    ] = None
    warmup: Annotated[
        _Size | Literal["auto"] | None,
        Meta(description='a share of the budget from 0 to below 1, a number of examples or "auto"'),
    ] = None
    worth: Annotated[_Share | None, Meta(description="a share of a step, from 0 to 1")] = None
    bits: Annotated[Literal[32, 16, 8, "auto"] | None, Meta(description='32, 16, 8 or "auto"')] = (
        None
    )
    late: Annotated[bool | Literal["auto"] | None, Meta(description='true, false or "auto"')] = None

    @property
    def fixed_bits(self) -> int | None:
        """The bits that a DDP script's gradients are sent in, unless the run chooses them."""
        return None if self.bits == "auto" else self.bits

    @property
    def kind(self) -> Rule:
        """The rule that holds after any warm-up."""
        return _rule(self.rule, bool(self.warmup))

    @property
    def shards(self) -> list[str]:
        """The device of each shard that `center` names. "auto" and "spread" name none."""
        if isinstance(self.center, list):
            return self.center
        return [] if self.center in ("auto", "spread") else [self.center]

    @property
    def has_warmup(self) -> bool:
        return bool(self.warmup) and self.rule != "allreduce"

    @property
    def fixed_warmup(self) -> float:
        """The warm-up's length if it is given as a number, and otherwise 0."""
        return self.warmup if self.has_warmup and isinstance(self.warmup, int | float) else 0

    @property
    def measures_warmup(self) -> bool:
        return self.has_warmup and self.warmup == "auto"

    @property
    def measures_tau(self) -> bool:
        return self.tau == "auto" and self.rule != "allreduce"

    @property
    def warmup_share(self) -> float:
        """The share of the budget at which the warm-up ends, or infinity if it is not a share."""
        return self.fixed_warmup if 0 < self.fixed_warmup < 1 else math.inf

    @property
    def outer(self) -> tuple[float, float]:
        """The rate and the momentum of the center's own optimizer."""
        if self.kind.outer is None:
            return 1.0, 0.0
        rate, momentum = self.kind.outer
        return (
            rate if self.outer_lr is None else self.outer_lr,
            momentum if self.outer_momentum is None else self.outer_momentum,
        )


class Validation(Struct, frozen=True):
    every: Count = None
    metric: Annotated[str, Meta(min_length=1, description="a metric's name, in quotes")] = "loss"
    goal: Annotated[Literal["min", "max"], Meta(description='"min" or "max"')] = "min"
    patience: Count = None
    device: Annotated[Device | None, Meta(description='"cpu" or like "cuda:0"')] = None

    def beats(self, value: float | None, other: float | None) -> bool:
        """Whether one value of the metric is better than another. None is the worst."""
        if value is None or other is None:
            return value is not None
        return value < other if self.goal == "min" else value > other


class Checkpoint(Struct, frozen=True):
    every_seconds: Seconds = 600.0
    wait_seconds: Seconds = 10.0


class Stop(Struct, frozen=True):
    examples: Count = None
    epochs: Count = None
    steps: Count = None
    seconds: Annotated[
        Annotated[float, Meta(gt=0, le=_HUGE)] | None, Meta(description="a number above 0")
    ] = None
    target: Annotated[
        Annotated[float, Meta(ge=-_HUGE, le=_HUGE)] | None, Meta(description="a number")
    ] = None


class Cluster(Struct, frozen=True):
    every: Annotated[_Count, Meta(description="a whole number of steps, at least 1")] = 4
    bits: Annotated[Literal[1, 8, 32, "auto"], Meta(description='1, 8, 32 or "auto"')] = 32
    timeout_seconds: Seconds = 60.0


class Config(Struct):
    """All of a run's settings.

    A script's defaults may replace its sections until a worker attaches. After that it is fixed.
    """

    run: Run = field(default_factory=Run)
    sync: Sync = field(default_factory=Sync)
    validation: Validation = field(default_factory=Validation)
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    stop: Stop = field(default_factory=Stop)
    cluster: Cluster = field(default_factory=Cluster)
    user: dict[str, Any] = {}

    @property
    def devices(self) -> list[str]:
        """Each rank's device: the workers', then the dedicated validator's."""
        return self.run.devices + ([self.validation.device] if self.validation.device else [])

    @property
    def ordered(self) -> bool:
        """Whether the workers exchange in rounds."""
        return self.run.deterministic or self.sync.kind.synchronous

    @property
    def starts_together(self) -> bool:
        return self.ordered or self.sync.has_warmup

    @property
    def warmup_examples(self) -> int:
        """The number of examples after which the warm-up ends, or `NEVER` if that is unknown."""
        if not (warmup := self.sync.fixed_warmup):
            return NEVER
        if warmup >= 1:
            return math.ceil(warmup)
        return math.ceil(warmup * self.stop.examples) if self.stop.examples else NEVER

    @property
    def worth(self) -> float:
        """The share of a step that lockstep must cost before the run leaves it.

        It is 0 in a deterministic run, whose decisions must not depend on timing.
        """
        given = self.sync.worth
        return 0 if self.run.deterministic else WORTH if given is None else given

    @property
    def stops_on_scores(self) -> bool:
        return self.validation.patience is not None or self.stop.target is not None


@functools.cache
def _rule(name: str, warmed_up: bool) -> Rule:
    name = {"auto": "easgd", "equal": "allreduce"}.get(name, name)
    return dataclasses.replace(RULES[name], warmed_up=warmed_up)
