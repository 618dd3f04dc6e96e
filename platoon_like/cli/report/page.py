"""The report as one HTML page, which loads nothing and runs no script."""

from functools import partial
from typing import Any

import jinja2
from markupsafe import Markup

from platoon_like import text
from platoon_like.cli.report import charts, curves
from platoon_like.cli.report.comparison import Comparison, flatten
from platoon_like.cli.report.findings import findings

PAGE_POINTS = 80_000  # the most in all of a page's curves, at some 25 bytes each
CURVE_POINTS = 500  # more than a chart has pixels across


def render(comparison: Comparison) -> str:
    runs = comparison.runs
    plots, left_out = curves.plots(runs, comparison.target)
    count = 2 * sum(len(plot.curves) for plot in plots)
    most_points = min(CURVE_POINTS, PAGE_POINTS // max(count, 1))
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        finalize=_shown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "duration": text.duration,
        "findings": findings,
        "flatten": flatten,
        "setting": text.setting,
    }
    return environment.get_template("page.html").render(
        comparison=comparison,
        runs=runs,
        colours=curves.colours(runs),
        plots=plots,
        left_out=left_out,
        chart=partial(charts.draw, most_points=most_points),
    )


def _shown(value: Any) -> str:
    """Turn a value in the template into text, before it is escaped."""
    match value:
        case Markup():
            return value
        case None:
            return "\N{EN DASH}"
        case float():
            return text.number(value)
        case int() if not isinstance(value, bool):
            return f"{value:,}"
    return text.printable(text.setting(value))
