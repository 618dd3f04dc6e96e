"""The center's variance and the edge of stability on a quadratic, beside their closed forms."""

import math
from typing import Any

import numpy as np
from launching import BETA, PERIODS, WORKERS, finished
from matplotlib.figure import Figure
from safetensors.numpy import load_file

NOISY_RATES, COPIES = [0.02, 0.05, 0.1, 0.2, 0.5, 1.0], 20_000
FINE_RATES = np.geomspace(0.002, 4, 1500)  # half a percent apart
ALPHAS = (0.05, 0.1, 0.2, 0.3, 0.35, 0.39)
ROUNDS = 2000


def recurrence(k: Any, alpha: float, tau: int) -> tuple[Any, Any, Any]:
    """Under easgd-sync: what τ steps leave of x, and the trace and determinant of a round."""
    r, beta = (1 - k) ** tau, WORKERS * alpha
    return r, (1 - alpha) * r + 1 - beta, r * (1 - alpha - beta)


def variance(k: Any, tau: int) -> Any:
    r, t, d = recurrence(k, BETA / WORKERS, tau)
    s2 = k**2 / WORKERS * (1 - r**2) / (1 - (1 - k) ** 2)
    return BETA**2 * s2 * (1 + d) / ((1 - d) * ((1 + d) ** 2 - t**2))


def synchronous_edge(alpha: float) -> float:
    """The largest rate at which easgd-sync is stable, for τ = 1.

    The last condition is for the workers' differences, which the center never sees.
    """
    k = np.linspace(0.001, 4, 40_000)
    r, t, d = recurrence(k, alpha, 1)
    return float(k[np.argmin((abs(d) < 1) & (abs(t) < 1 + d) & (abs((1 - alpha) * r) < 1))])


def downpour_edge(tau: Any) -> Any:
    return 1 - (1 - 2 * math.sin(math.pi / (4 * WORKERS - 2))) ** (1 / tau)


def measured_variances(tau: int) -> Any:
    user = {"rates": NOISY_RATES, "copies": COPIES, "noise": True, "steps": 600}
    sync = {"rule": "easgd-sync", "beta": BETA, "tau": tau}
    with finished("quadratic_worker.py", user=user, sync=sync) as run:
        assert run
        return load_file(run.center)["x"].reshape(-1, COPIES).var(1)


def measured_edge(**sync: Any) -> float:
    user = {"rates": FINE_RATES.tolist(), "copies": 1, "noise": False}
    with finished(
        "quadratic_worker.py", user=user | {"steps": ROUNDS * sync["tau"]}, sync=sync
    ) as run:
        assert run
        return min(worker.metrics["edge"] or math.nan for worker in run.read_summary().workers)


def measure() -> tuple[Figure, str]:
    """Run the experiments, and return their figure and table.

    In the figure, lines are closed forms and dots are measured.
    """
    figure, rows = Figure(figsize=(9, 3), layout="constrained"), []
    left, middle, right = figure.subplots(1, 3)

    def compare(axes: Any, name: str, at: Any, measured: Any, form: Any) -> None:
        smooth = np.geomspace(min(at), max(at))
        (line,) = axes.plot(smooth, list(map(form, smooth)), label=name)
        axes.plot(at, measured, "o", color=line.get_color(), markersize=4)
        rows.append(
            (axes.get_title(), name, max(abs(np.divide(measured, list(map(form, at))) - 1)))
        )

    left.set(title="The center's variance", xlabel="η", xscale="log", yscale="log")
    for tau in (1, 10):
        measured = measured_variances(tau)
        compare(left, f"τ = {tau}", NOISY_RATES, measured, lambda k, tau=tau: variance(k, tau))
    middle.set(title="The largest stable η, by α", xlabel="α")
    edges = [measured_edge(rule="easgd-sync", alpha=alpha, tau=1) for alpha in ALPHAS]
    compare(middle, "easgd-sync, τ = 1", ALPHAS, edges, synchronous_edge)
    right.set(title="The largest stable η, by τ", xlabel="τ", xscale="log", yscale="log")
    for rule, form in ("easgd", lambda _: 2), ("asgd", downpour_edge):  # easgd's is only a floor
        compare(right, rule, PERIODS, [measured_edge(rule=rule, tau=t) for t in PERIODS], form)
    right.set_xticks(PERIODS, map(str, PERIODS))
    for axes in figure.axes:
        axes.legend(frameon=False, fontsize=8)
        axes.title.set_fontsize(10)
    lines = [f"| {title} | {name} | {gap:.1%} |\n" for title, name, gap in rows]
    return figure, "| | | Largest gap |\n|---|---|--:|\n" + "".join(lines)
