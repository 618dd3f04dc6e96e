"""Combine checked entries into a whole config that this machine can run."""

import os
import tomllib
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
import tomli_w
from msgspec.structs import asdict

from platoon_like.config import entries, recipe, settings
from platoon_like.config.entries import Entry
from platoon_like.config.schema import SCHEDULED, Config, Sync
from platoon_like.errors import UsageError
from platoon_like.hardware import devices, driver, topology
from platoon_like.hardware.machine import format_ranges, parse_ranges
from platoon_like.hardware.reader import read_machine
from platoon_like.system import extras

STRENGTHS = ("sync.alpha", "sync.beta", "sync.rho")
_HEADCOUNTS = ("run.workers", "run.devices")


def resolve(
    *layers: Iterable[Entry], earlier: Config | None = None, for_ddp: bool = False
) -> Config:
    """Build a config from layers of entries. A later layer, such as the flags, overrides.

    `earlier` is the config that the run had before, if it is being resumed.
    """
    chosen = _merge(*layers)
    defaults = _defaults(chosen, earlier, for_ddp)
    chosen = {key: Entry(key, value, key) for key, value in defaults.items()} | chosen
    chosen["run.devices"] = _devices(chosen.pop("run.workers", None), chosen)
    config = msgspec.convert(_tables(chosen.values()), Config)
    if not for_ddp:
        _require_a_meaning_for_workers(config)
    if config.validation.device:
        devices.require(config.validation.device, chosen["validation.device"].typed)
    if config.sync.shards:
        _require_shards(config.sync.shards, chosen["sync.center"].typed)
    _require_cpus(config)
    require_repeatable(config.sync, config.run.deterministic)
    if config.run.tensorboard:
        extras.require("tensorboard", "run.tensorboard")
    settings.check(config.sync, len(config.run.devices), typed=_typed_strength(chosen))
    return config


def change(sync: Sync, changes: Mapping[str, Any], workers: int, rate: float | None) -> Sync:
    """A copy of `sync` with changes made during the run. A key is like "tau" or "sync.tau"."""
    layer = [
        entries.checked(key if "." in key else f"sync.{key}", value, key)
        for key, value in changes.items()
    ]
    for entry in layer:
        if entry.key not in SCHEDULED or entry.value is None:
            raise UsageError(
                f"{entry.typed} cannot be set during a run; "
                "give a value for alpha, beta, rho, tau or eta"
            )
        if sync.rule == "allreduce" and entry.key != "sync.eta":
            raise UsageError(f"{entry.typed} has no meaning under allreduce; only eta has")
        if entry.key in STRENGTHS and not sync.kind.elastic:
            raise UsageError(f"{entry.typed} has no meaning under {sync.rule}; set tau or eta")
    now = [Entry(f"sync.{k}", v, f"sync.{k}") for k, v in asdict(sync).items() if v is not None]
    chosen = _merge(now, layer)
    changed = msgspec.convert(_tables(chosen.values())["sync"], Sync)
    settings.check(changed, workers, rate, _typed_strength(chosen))
    return changed


def require_repeatable(sync: Sync, deterministic: bool) -> None:
    if deterministic and sync.measures_tau:
        raise UsageError('tau = "auto" depends on timing; give a deterministic run a number')


def dump(config: Config) -> str:
    """Write the config as TOML that `load` and `platoon-like run -c` read back unchanged."""
    try:
        return tomli_w.dumps(as_tables(config))
    except TypeError as error:
        raise UsageError(f"[user] may hold only what TOML can: {error}") from None


def as_tables(config: Config) -> dict[str, Any]:
    tables = {
        name: {key: value for key, value in asdict(section).items() if value is not None}
        for name, section in asdict(config).items()
        if name != "user"
    }
    return {**tables, "user": config.user}


def load(text: str) -> Config:
    return msgspec.convert(tomllib.loads(text), Config)


def _defaults(chosen: Mapping[str, Entry], earlier: Config | None, for_ddp: bool) -> dict[str, Any]:
    """The defaults that depend on what the user chose for other keys."""
    values = {key: entry.value for key, entry in chosen.items()}
    strength: dict[str, Any] = {"sync.beta": settings.DEFAULT_BETA}
    others: dict[str, Any] = {}
    if values.get("sync.rule") == "auto":
        strength = {"sync.alpha": recipe.ALPHA}
        tau = 1 if values.get("run.deterministic") else "auto"
        warmup = earlier.sync.warmup if earlier and earlier.sync.rule == "auto" else "auto"
        others = {"sync.tau": tau, "sync.warmup": warmup, "cluster.bits": "auto"}
        if not for_ddp:
            others["sync.overlap"] = "auto"
    if (others | values).get("cluster.bits", 32) != 32:
        others["cluster.every"] = 1
    return others if chosen.keys() & STRENGTHS else others | strength


def _merge(*layers: Iterable[Entry]) -> dict[str, Entry]:
    """Merge layers of entries by key, so that a later layer overrides an earlier one.

    Setting one of α, β and ρ replaces an earlier layer's choice among them. The same holds for
    `run.workers` and `run.devices`.
    """
    merged: dict[str, Entry] = {}
    for entries_of_layer in layers:
        layer = {entry.key: entry for entry in entries_of_layer}
        if len(strengths := [layer[key].typed for key in STRENGTHS if key in layer]) > 1:
            raise UsageError(f"{' and '.join(strengths)} set the same thing; keep one of them")
        for group in (STRENGTHS, _HEADCOUNTS):
            if layer.keys() & group:
                merged = {key: entry for key, entry in merged.items() if key not in group}
        merged |= layer
    return merged


def _devices(workers: Entry | None, chosen: Mapping[str, Entry]) -> Entry:
    listed = chosen.get("run.devices")
    if workers and listed and workers.value != len(listed.value):
        raise UsageError(
            f"{workers.typed} is {workers.value} but {listed.typed} lists {len(listed.value)}; "
            "keep one of them"
        )
    if listed is None:
        center, validator = (
            chosen[key].value if key in chosen else None
            for key in ("sync.center", "validation.device")
        )
        center = center[0] if isinstance(center, list) else center
        names = _choose_devices(workers.value if workers else None, center, validator)
        listed = Entry("run.devices", names, workers.typed if workers else "the default")
    for device in listed.value:
        devices.require(device, listed.typed)
    return listed


def _typed_strength(chosen: Mapping[str, Entry]) -> str:
    return next(chosen[key].typed for key in STRENGTHS if key in chosen)


def _tables(chosen: Iterable[Entry]) -> dict[str, Any]:
    tables: dict[str, Any] = {}
    for entry in chosen:
        *parents, name = entry.key.split(".")
        table = tables
        for parent in parents:
            table = table.setdefault(parent, {})
            if not isinstance(table, dict):
                raise UsageError(f"{entry.typed} cannot be set: {parent} is not a table")
        table[name] = entry.value
    return tables


def _choose_devices(workers: int | None, center: str | None, validator: str | None) -> list[str]:
    if workers and workers < driver.gpu_count():
        return topology.best_devices(read_machine(gpus=True), workers, center, validator)
    return devices.default_devices(workers)


def _require_a_meaning_for_workers(config: Config) -> None:
    only_for_ddp = {
        "the rule equal": (config.sync.rule == "equal", "use the rule allreduce"),
        "sync.bits": (config.sync.bits, "leave it out"),
        "sync.late": (config.sync.late is not None, "leave it out"),
        "cluster.bits = 8": (config.cluster.bits == 8, "use 1 or 32"),
    }
    for given, (is_given, advice) in only_for_ddp.items():
        if is_given:
            raise UsageError(f"{given} is for `platoon-like torchrun`; with Workers, {advice}")


def _require_shards(shards: list[str], typed: str) -> None:
    if set(shards) == {"host"}:
        return
    if "host" in shards:
        raise UsageError(f"{typed} mixes the host with GPUs; its shards must be of one kind")
    for gpu in shards:
        devices.require(gpu, typed)


def _require_cpus(config: Config) -> None:
    """Refuse a list of CPUs that cannot be followed."""
    if isinstance(listed := config.run.cpus, str):
        return
    if len(listed) != len(config.devices):
        last = ", and the last for the validator" if config.validation.device else ""
        raise UsageError(
            f"run.cpus lists {len(listed)} and needs {len(config.devices)}: "
            f"one for each worker{last}"
        )
    allowed = os.sched_getaffinity(0)
    for text in listed:
        if not all(map(parse_ranges, text.split(","))):
            raise UsageError(f'run.cpus has "{text}", but a range must rise, as in "0-3"')
        if barred := parse_ranges(text) - allowed:
            raise UsageError(
                f"run.cpus names {format_ranges(barred)}, "
                f"and this process may use only CPUs {format_ranges(allowed)}"
            )
