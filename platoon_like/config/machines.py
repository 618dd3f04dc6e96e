"""The machines of a run, and what follows from their number."""

import dataclasses
from typing import Any, Self

import msgspec

from platoon_like.center.native import Op
from platoon_like.center.rules import Rule
from platoon_like.config import entries, resolve
from platoon_like.config.schema import Config, Sync
from platoon_like.errors import UsageError
from platoon_like.text import setting

RULES = ("auto", "easgd", "allreduce")
MEETING_SECONDS = 120  # for every machine to start Python, and to import PyTorch
OWN_KEYS = (  # the keys whose values may differ between machines
    "run.devices",
    "run.cpus",
    "sync.center",
    "sync.overlap",
    "sync.stripe_mib",
    "sync.stripes_in_flight",
    "validation.device",
)


class Store(msgspec.Struct, frozen=True):
    """Where torchrun's key-value store listens, and the prefix of this attempt's keys."""

    host: str
    port: int
    prefix: str


class Machines(msgspec.Struct, frozen=True):
    """A run's machines, as seen from the one numbered `index`.

    Machine 0 is the lead: it validates, and saves the result.
    """

    workers: list[int]  # how many each machine has
    index: int = 0
    store: Store | None = None

    @classmethod
    def single(cls, config: Config) -> Self:
        return cls([len(config.run.devices)])

    @property
    def several(self) -> bool:
        return len(self.workers) > 1

    @property
    def leads(self) -> bool:
        return self.index == 0

    @property
    def size(self) -> int:
        """The number of workers on all machines together."""
        return sum(self.workers)

    @property
    def own(self) -> int:
        return self.workers[self.index]

    def rank(self, local: int, machine: int | None = None) -> int:
        """The rank in the whole run of worker `local`, on this machine or the given `machine`."""
        machine = self.index if machine is None else machine
        is_validator = local == self.workers[machine]
        return self.size if is_validator else sum(self.workers[:machine]) + local

    def shares(self, positions: int) -> list[int]:
        """How many of an epoch's `positions` each machine gets, if all workers take turns."""
        each, left = divmod(positions, self.size)
        return [
            each * workers + min(max(left - self.rank(0, machine), 0), workers)
            for machine, workers in enumerate(self.workers)
        ]

    def rule(self, sync: Sync) -> Rule:
        if self.several and sync.kind.op is Op.EXCHANGE:
            return dataclasses.replace(sync.kind, op=Op.CORRECTED_EXCHANGE)
        return sync.kind


def require_supported(config: Config) -> None:
    """Refuse a config that cannot run on several machines."""
    if config.sync.rule not in RULES:
        raise UsageError(
            f"{config.sync.rule} works on one machine only; on several, use {', '.join(RULES)}"
        )
    if config.run.deterministic:
        raise UsageError("a run on several machines depends on timing; leave run.deterministic out")


def require_same(configs: list[str]) -> None:
    if found := difference(configs):
        raise UsageError(f"{found}; give every machine the same config")


def difference(configs: list[str]) -> str | None:
    """Describe the first difference between the machines' configs, each given as TOML."""
    first, *others = (_values(resolve.load(text)) for text in configs)
    for machine, other in enumerate(others, 1):
        for key in sorted({*first, *other} - {*OWN_KEYS}):
            theirs, ours = (setting(values.get(key, "not set")) for values in (other, first))
            if theirs != ours:
                return f"{key} is {theirs} on machine {machine} and {ours} on machine 0"
    return None


def with_own_keys(config: Config, own: Config) -> Config:
    """Adapt another machine's `config` to this one, by taking the `OWN_KEYS` from `own`."""
    tables, values = resolve.as_tables(config), _values(own)
    for key in OWN_KEYS:
        section, name = key.split(".")
        tables[section][name] = values.get(key)
    return msgspec.convert(tables, Config)


def _values(config: Config) -> dict[str, Any]:
    values = {entry.key: entry.value for entry in entries.from_tables(resolve.as_tables(config))}
    return {f"user.{key}": value for key, value in values.pop("user").items()} | values
