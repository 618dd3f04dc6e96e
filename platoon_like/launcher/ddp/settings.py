"""The config of a script that owns its loop, its data, its rate and its checkpoints."""

from collections.abc import Sequence

from platoon_like.config import entries, resolve
from platoon_like.config.entries import Entry
from platoon_like.config.schema import Config
from platoon_like.errors import UsageError

RULES = ("equal", "auto", "easgd", "allreduce")
DDP_RULES_HELP = "equal, which is the default, auto, easgd or allreduce."
EQUAL_KEYS = ("sync.rule", "sync.bits", "sync.late", "sync.worth", "run.tensorboard")
ELASTIC_KEYS = (*resolve.STRENGTHS, "sync.tau", "sync.warmup", "cluster.bits", "cluster.every")
KEYS = EQUAL_KEYS + ELASTIC_KEYS


def config_for(ranks: int, file: Sequence[Entry], flags: Sequence[Entry]) -> Config:
    """Each rank's device is the script's to choose, so here they all count as CPUs."""
    given = {entry.key: entry for entry in (*file, *flags)}
    implied = "auto" if given.keys() & ELASTIC_KEYS else "equal"
    if (rule := given["sync.rule"].value if "sync.rule" in given else implied) not in RULES:
        raise UsageError(
            f"the rule {rule} needs `platoon-like run`; "
            f"for a DDP script it is one of {', '.join(RULES)}"
        )
    base = {"sync.rule": rule, "run.devices": ["cpu"] * ranks, "run.cpus": "off"}
    if rule == "auto":
        base["sync.alpha"] = 1.0  # a rank takes the mean whole, which mixes them best
    keys = EQUAL_KEYS if rule == "equal" else KEYS
    layers = ([entry for entry in layer if entry.key in keys] for layer in (file, flags))
    config = resolve.resolve(map(entries.checked, base, base.values()), *layers, for_ddp=True)
    in_force = {e.key: e.value for e in entries.from_tables(resolve.as_tables(config))}
    for key, entry in given.items():
        if key in keys or entry.value == in_force.get(key):  # as in a run's resolved.toml
            continue
        if key in KEYS:
            raise UsageError(f"{entry.typed} has no meaning under equal; it needs --rule auto")
        raise UsageError(
            f"{entry.typed} has no meaning for a DDP script; the keys here are {', '.join(KEYS)}"
        )
    if rule == "allreduce" and config.sync.fixed_bits not in (None, 32):
        raise UsageError("allreduce is DDP bit for bit, so sync.bits needs the rule equal")
    if rule != "equal" and config.sync.late is True:
        raise UsageError(f"sync.late needs the rule equal, and the rule is {rule}")
    if config.sync.warmup_share < 1:
        raise UsageError(
            'a DDP script\'s budget is not known, so sync.warmup must be "auto" or a number of '
            "examples"
        )
    return config
