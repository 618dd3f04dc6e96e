"""The config of a script that owns its loop, its data, its rate and its checkpoints."""

from collections.abc import Sequence

from platoon_like.config import entries, resolve
from platoon_like.config.entries import Entry
from platoon_like.config.schema import Config
from platoon_like.errors import UsageError

RULES = ("auto", "easgd", "allreduce")
SYNC = ("rule", "alpha", "beta", "rho", "tau", "warmup", "worth", "center", "stripe_mib")
CLUSTER = ("cluster.bits", "cluster.every", "cluster.timeout_seconds")
KEYS = (*(f"sync.{key}" for key in (*SYNC, "stripes_in_flight")), *CLUSTER, "run.tensorboard")


def config_for(ranks: int, file: Sequence[Entry], flags: Sequence[Entry]) -> Config:
    """Each rank's device is the script's to choose, so here they all count as CPUs."""
    fixed = {"sync.rule": "auto", "run.devices": ["cpu"] * ranks, "run.cpus": "off"}
    base = [entries.checked(key, value) for key, value in fixed.items()]
    config = resolve.resolve(
        base, *([e for e in layer if e.key in KEYS] for layer in (file, flags))
    )
    in_force = {e.key: e.value for e in entries.from_tables(resolve.as_tables(config))}
    for entry in (*file, *flags):
        if entry.key not in KEYS and entry.value != in_force.get(entry.key):
            raise UsageError(
                f"{entry.typed} has no meaning under torchrun, where that is the script's own "
                f"business; the keys here are {', '.join(KEYS)}"
            )
    if config.sync.rule not in RULES:
        raise UsageError(
            f"the rule {config.sync.rule} needs `platoon-like run`; "
            f"under torchrun it is one of {', '.join(RULES)}"
        )
    if config.sync.warmup_share < 1:
        raise UsageError(
            'under torchrun the budget is not known, so sync.warmup must be "auto" or a number '
            "of examples"
        )
    return config
