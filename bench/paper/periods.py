"""EASGD, EASGD with momentum and Downpour on Fashion-MNIST, as the period grows."""

import functools
import gzip
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from launching import PERIODS, WORKERS, finished
from matplotlib.figure import Figure

STEPS, BATCH, VALIDATIONS = 2048, 128, 16
TUNING_EXAMPLES = 5000
SEEDS = (1, 2, 3)
CHANCE = 0.9


class Method(NamedTuple):
    name: str
    rule: str
    momentum: float
    rate: float  # where the search starts


METHODS = (
    Method("EASGD", "easgd", 0.0, 0.16),
    Method("EASGD with momentum", "easgd", 0.99, 0.005),
    Method("Downpour", "asgd", 0.0, 0.04),
)


def unpack(source: Path, folder: str) -> None:
    """Unpack Fashion-MNIST into .npy files in `folder`, so that all workers map the same arrays."""

    def read(name: str, header_bytes: int) -> Any:
        return np.frombuffer(gzip.decompress((source / name).read_bytes()), np.uint8)[header_bytes:]

    parts = {
        "training": ("train", slice(TUNING_EXAMPLES, None)),
        "tuning": ("train", slice(TUNING_EXAMPLES)),
        "test": ("t10k", slice(None)),
    }
    for part, (prefix, rows) in parts.items():
        images = read(f"{prefix}-images-idx3-ubyte.gz", 16).reshape(-1, 784)[rows]
        np.save(f"{folder}/{part}-images", (images.astype("float32") / 255 - 0.286) / 0.353)
        np.save(f"{folder}/{part}-labels", read(f"{prefix}-labels-idx1-ubyte.gz", 8)[rows])


@functools.cache
def errors(data: str, method: Method, tau: int, rate: float, seed: int) -> Any:
    """Train once, and return the center's error on the tuning and test images: (validations, 2)."""
    with finished(
        "network_worker.py",
        seed,
        user={"data": data, "rate": rate, "momentum": method.momentum},
        sync={"rule": method.rule, "tau": tau},
        stop={"steps": STEPS},
        validation={"every": STEPS * WORKERS * BATCH // VALIDATIONS, "metric": "tuning"},
    ) as run:
        if run is None:
            return np.full((VALIDATIONS, 2), CHANCE)
        events = map(json.loads, run.events.read_text().splitlines())
        scores = [event["metrics"] for event in events if event["event"] == "validation"]
        return np.array([[score["tuning"], score["test"]] for score in scores[:VALIDATIONS]])


def best_rate(run: Callable[[float, int], Any], rate: float) -> float:
    """Halve or double the rate until neither helps, on a seed that no reported result uses."""

    def error(rate: float) -> float:
        return float(late(run(rate, 0))[0])

    while error(rate) > CHANCE / 2:
        rate /= 2
    while (better := min(rate, rate / 2, rate * 2, key=error)) != rate:
        rate = better
    return rate


def late(curve: Any) -> Any:
    """The mean over the last quarter, since a constant rate leaves the error noisy."""
    return curve[-VALIDATIONS // 4 :].mean(0)


def measure(source: Path) -> tuple[Figure, str]:
    figure = Figure(figsize=(9, 2.8), layout="constrained")
    panels = dict(zip(PERIODS, figure.subplots(1, len(PERIODS), sharey=True), strict=True))
    steps = np.arange(1, VALIDATIONS + 1) * STEPS // VALIDATIONS
    table = "| Method | τ | Best η | Test error | At the best η of τ = 1 |\n|---|--:|--:|--:|--:|\n"
    with tempfile.TemporaryDirectory() as data:
        unpack(source, data)
        for method in METHODS:
            rates: list[float] = []
            for tau, axes in panels.items():
                run = functools.partial(errors, data, method, tau)
                start = rates[-1] if rates else method.rate
                rates.append(best_rate(run, start))
                best, first = ([run(rates[i], seed)[:, 1] for seed in SEEDS] for i in (-1, 0))
                axes.plot(steps, 100 * np.mean(best, 0), label=method.name)
                axes.fill_between(steps, 100 * np.min(best, 0), 100 * np.max(best, 0), alpha=0.2)
                axes.set(title=f"τ = {tau}", xlabel="steps of each worker", yscale="log")
                cells = method.name, str(tau), f"{rates[-1]:g}", _spread(best), _spread(first)
                table += f"| {' | '.join(cells)} |\n"
    figure.axes[0].set(ylabel="the center's test error, %", ylim=(11, 40))
    figure.axes[0].set_yticks(ticks := (12, 15, 20, 30), map(str, ticks))
    figure.axes[0].minorticks_off()
    figure.axes[0].legend(frameon=False, fontsize=8)
    return figure, table


def _spread(curves: list[Any]) -> str:
    finals = [100 * late(curve) for curve in curves]
    return f"{np.mean(finals):.1f}% ({min(finals):.1f} to {max(finals):.1f})"
