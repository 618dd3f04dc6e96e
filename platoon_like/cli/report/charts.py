"""Draws a plot as SVG. Titles and legends hold users' words, so the page writes those itself."""

import io
import re
from typing import Any

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, MaxNLocator, NullLocator

from platoon_like.cli.report.curves import Plot, thin
from platoon_like.text import number

LOG_RANGE = 10  # positive values that span this factor go on a log scale
MARKED = 40  # a curve of up to this many points shows each of them

_NO_METADATA = dict.fromkeys(["Creator", "Date", "Format", "Type"])
_STYLE: Any = {
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.grid": True,
    "axes.edgecolor": "#b9c0c9",
    "axes.labelcolor": "#59636e",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "#e9ecf0",
    "lines.linewidth": 1.3,
    "lines.markersize": 3,
    "xtick.color": "#59636e",
    "ytick.color": "#59636e",
    "xtick.major.size": 0,
    "ytick.major.size": 0,
}


def draw(plot: Plot, against_time: bool, most_points: int) -> Markup:
    """An `<svg>` element, with at most `most_points` points a curve."""
    with matplotlib.rc_context():
        matplotlib.rcdefaults()  # the user's own style might ask for LaTeX
        matplotlib.rcParams.update(_STYLE)
        figure = Figure(figsize=(5.6, 2.5))
        axes = figure.add_axes((0.11, 0.17, 0.86, 0.8))
        unit = _time_axis(axes, plot) if against_time else _examples_axis(axes)
        _value_axis(axes, plot)
        for curve in reversed(plot.curves):  # so that the best run lies on top
            points = thin(curve.points, most_points)
            marked = curve.highlighted and np.isfinite(curve.points[:, 2]).sum() <= MARKED
            x = points[:, int(against_time)] / unit
            axes.plot(x, points[:, 2], color=curve.colour, marker="o" if marked else "")
        if plot.target is not None:
            axes.axhline(plot.target, color="#59636e", linewidth=0.8, linestyle="--")
        axes.set_xlim(0, 1.03 * axes.dataLim.x1 or 1)
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata=_NO_METADATA)
    svg = re.sub(r'<g id="[^"]*"', "<g", text.getvalue())  # ids would repeat on a page
    return Markup(svg[svg.index("<svg") :])


def _examples_axis(axes: Axes) -> int:
    axes.set_xlabel("examples")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.xaxis.set_major_locator(MaxNLocator(7, integer=True, steps=[1, 2, 5, 10]))
    return 1


def _time_axis(axes: Axes, plot: Plot) -> int:
    """Label the x-axis in seconds, minutes or hours, and return the seconds in that unit."""
    longest = max(curve.points[-1, 1] for curve in plot.curves)
    units = {"hours": 3600, "minutes": 60}
    name = next((name for name, unit in units.items() if longest > 5 * unit), "seconds")
    axes.set_xlabel(name)
    return units.get(name, 1)


def _value_axis(axes: Axes, plot: Plot) -> None:
    """Choose the y-axis's range and scale to suit the highlighted curves."""
    highlighted = [curve for curve in plot.curves if curve.highlighted] or plot.curves
    low = min(np.nanmin(curve.points[:, 2]) for curve in highlighted)
    high = max(np.nanmax(curve.points[:, 2]) for curve in highlighted)
    if low > 0 and high > LOG_RANGE * low:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 500 * low else (1,)))
        axes.yaxis.set_minor_locator(NullLocator())
        margin = min(2, high**0.05 / low**0.05)
        axes.set_ylim(low / margin, high * margin)
    else:
        margin = 0.05 * max(high - low, abs(high) / 20) or 1
        axes.set_ylim(low - margin, high + margin)
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: number(value)))
