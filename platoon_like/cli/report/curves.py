"""Which curves a report shows, and how they are cut down to a page's worth of points."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from platoon_like.cli.report.history import History
from platoon_like.run.summary import WorkerSummary

COLOURS = ("#0b69c7", "#e8710a", "#1a9850", "#d1304b", "#8656c9", "#12a5b8", "#8c564b", "#d960b4")
GREY = "#b9c0c9"
MOST_METRICS = 6  # plotted for training, and as many again for validation
LARGEST = 1e30  # what a diverging run reports beyond this overflows an axis

Row = tuple[int, float, float | None]  # examples, seconds and a value
Series = tuple[str, str, list[Row]]  # a label, a colour and their rows


@dataclass(frozen=True)
class Curve:
    """One line of a plot. Each row of `points` has examples, seconds and a value, or NaN for a gap.

    A curve that is not `highlighted` is drawn grey, and may run off the chart.
    """

    label: str
    colour: str
    points: NDArray[np.float64]

    @property
    def highlighted(self) -> bool:
        return self.colour != GREY


@dataclass(frozen=True)
class Plot:
    title: str
    curves: list[Curve]
    target: float | None = None


def colours(runs: Sequence[History]) -> list[str]:
    """A colour for each run. The worst are grey, as are failed ones, whose values may be wild."""
    failed = [run.summary.state == "failed" for run in runs]
    palette = iter(COLOURS)
    return [GREY if bad and not all(failed) else next(palette, GREY) for bad in failed]


def plots(runs: Sequence[History], target: float | None) -> tuple[list[Plot], list[str]]:
    """The plots that have something to show, and the metrics that there was no room for."""
    metric = runs[0].metric
    scored = _names(point.metrics for run in runs for point in run.validations)
    scored.sort(key=lambda name: name != metric)
    trained = _names(w.metrics for run in runs for point in run.progress for w in point.workers)
    every = [
        _plot(f"Validation {name}", _scores(runs, name), target if name == metric else None)
        for name in scored[:MOST_METRICS]
    ]
    every += [_plot(f"Training {name}", _readings(runs, name)) for name in trained[:MOST_METRICS]]
    every.append(_plot("Distance from the center", _readings(runs, None)))
    return [plot for plot in every if plot.curves], scored[MOST_METRICS:] + trained[MOST_METRICS:]


def thin(points: NDArray[np.float64], most: int) -> NDArray[np.float64]:
    """Cut a curve down to `most` points.

    Both ends and each stretch's extremes are kept, so the best score and any spike survive.
    """
    if len(points) <= most:
        return points
    values = points[:, 2]
    lows, highs = np.nan_to_num(values, nan=math.inf), np.nan_to_num(values, nan=-math.inf)
    kept = {0, len(points) - 1}
    for stretch in np.array_split(np.arange(len(points)), max(1, most // 2 - 1)):
        kept |= {stretch[lows[stretch].argmin()], stretch[highs[stretch].argmax()]}
    return points[sorted(kept)]


def _names(metrics: Iterable[Iterable[str]]) -> list[str]:
    return list(dict.fromkeys(name for names in metrics for name in names))


def _scores(runs: Sequence[History], name: str) -> Iterator[Series]:
    for run, colour in zip(runs, colours(runs), strict=True):
        scores = (v for v in run.validations if name in v.metrics)
        label = run.name if len(runs) > 1 else "the center"
        yield label, colour, [(v.examples, v.seconds, v.metrics[name]) for v in scores]


def _readings(runs: Sequence[History], name: str | None) -> Iterator[Series]:
    """The series of the training metric `name`, or of the distance if it is None.

    One run gives a series for each worker. Several give one each, of their workers' mean.
    """

    def read(worker: WorkerSummary) -> float | None:
        if worker.dead:
            return None
        return worker.distance if name is None else worker.metrics.get(name)

    if len(runs) > 1:
        for run, colour in zip(runs, colours(runs), strict=True):
            rows = [(p.examples, p.seconds, _mean(map(read, p.workers))) for p in run.progress]
            yield run.name, colour, rows
        return
    by_rank: dict[int, list[Row]] = {}
    for point in runs[0].progress:
        for w in point.workers:
            by_rank.setdefault(w.rank, []).append((point.examples, point.seconds, read(w)))
    for rank, rows in sorted(by_rank.items()):
        yield f"worker {rank}", COLOURS[rank % len(COLOURS)], rows


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None and abs(value) < LARGEST]
    return fmean(known) if known else None


def _plot(title: str, series: Iterable[Series], target: float | None = None) -> Plot:
    """Make a plot of the series, leaving out any that has no value to show."""
    curves = []
    for label, colour, rows in series:
        points = np.array(rows, np.float64).reshape(-1, 3)
        points[np.abs(points) > LARGEST] = math.nan
        if np.isfinite(points[:, 2]).any():
            curves.append(Curve(label, colour, points))
    return Plot(title, curves, target)
