"""A run's status as a panel for a terminal, and as one line for a pipe."""

import io
import math
from collections.abc import Iterator

from rich.console import Console, Group
from rich.progress_bar import ProgressBar
from rich.segment import SegmentLines
from rich.table import Table
from rich.text import Text

from platoon_like.cli.live.pace import Pace
from platoon_like.ipc.scores import Metrics
from platoon_like.run.summary import Summary, WorkerSummary
from platoon_like.text import duration, number, printable

BAR_COLUMNS = 24
AMPLE_COLUMNS = 1000
COSTLY = 0.1  # a share of syncing or waiting that stands out
_USES = {"training": "train", "syncing": "sync", "waiting": "wait", "validating": "valid"}


def line(summary: Summary, pace: Pace) -> str:
    parts = [_pace(summary, pace)]
    parts += [f"{name} {score}" for name, score in _scores(summary)]
    shown = (w for w in summary.workers if w.absent or w.metrics)
    parts += [f"[{w.rank}] {w.absent or _metrics(w.metrics)}" for w in shown]
    return f"{summary.state}: " + "; ".join(parts)


def panel(summary: Summary, pace: Pace, columns: int, rows: int, encoding: str) -> list[str]:
    """Draw the run's status as styled lines that fit in `columns` and `rows`."""
    facts = Table.grid(padding=(0, 1))
    facts.add_column(style="bold", width=8, no_wrap=True)
    facts.add_column(no_wrap=True)
    facts.add_row(summary.state, _pace(summary, pace))
    if summary.progress is not None:
        facts.add_row("progress", _progress(summary.progress, pace))
    facts.add_row("sync", f"{summary.sync.rule} {summary.sync}")
    if summary.verdict and not summary.sync.staying:  # else it says the same as the line above
        facts.add_row("verdict", summary.verdict[0])
    if summary.unlike_data:
        facts.add_row("data", summary.unlike_data, style="yellow")
    for name, score in _scores(summary):
        facts.add_row(name, score, style="green" if name == "best" else None)
    room = rows - facts.row_count - 1
    workers = [_workers(summary.workers, room)] if summary.workers and room > 1 else []
    console = Console(
        file=io.TextIOWrapper(io.BytesIO(), encoding),  # rich picks its glyphs by the encoding
        width=columns,
        height=rows,
        force_terminal=True,
        markup=False,
        emoji=False,
        highlight=False,
    )
    # Laid out with room to spare and then cut, since squeezed columns would show wrong numbers.
    lines = console.render_lines(
        Group(facts, *workers), console.options.update_width(AMPLE_COLUMNS), pad=False
    )
    with console.capture() as captured:
        console.print(SegmentLines(lines[:rows], new_lines=True))
    return captured.get().splitlines()


def _pace(summary: Summary, pace: Pace) -> str:
    text = f"{summary.examples:,} examples in {duration(summary.seconds)}"
    return text + (f", {number(rate)} a second" if (rate := pace.examples_a_second) else "")


def _progress(share: float, pace: Pace) -> Table:
    left = "" if pace.seconds_left is None else f", {duration(pace.seconds_left)} left"
    bar = ProgressBar(1, share, width=BAR_COLUMNS, complete_style="cyan", finished_style="cyan")
    grid = Table.grid(padding=(0, 1))
    grid.add_row(bar, f"{share:.0%}{left}")
    return grid


def _scores(summary: Summary) -> Iterator[tuple[str, str]]:
    for name, score in (("latest", summary.last), ("best", summary.best)):
        if score:
            yield name, f"{_metrics(score.metrics)} at {score.examples:,} examples"


def _metrics(metrics: Metrics) -> str:
    return " ".join(
        f"{printable(name)}={number(math.nan if value is None else value)}"
        for name, value in metrics.items()
    )


def _workers(workers: list[WorkerSummary], rows: int) -> Table:
    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0), header_style="dim")
    for name in ("worker", "device", "steps", *_USES.values(), "distance", "stale"):
        table.add_column(name, justify="right")
    table.add_column(" metrics", no_wrap=True, max_width=AMPLE_COLUMNS // 2)
    shown = workers if len(workers) <= rows else workers[: rows - 1]
    for worker in shown:
        table.add_row(
            str(worker.rank),
            printable(worker.device),
            f"{worker.steps:,}",
            *(_share(use, worker.shares[use]) for use in _USES),
            "" if worker.distance is None else number(worker.distance),
            str(worker.staleness),
            f" {worker.absent or _metrics(worker.metrics)}",
            style="red" if worker.dead else None,
        )
    if hidden := len(workers) - len(shown):
        table.add_row(f"+{hidden}", "more", style="dim")
    return table


def _share(use: str, share: float) -> Text:
    costly = use in ("syncing", "waiting") and share > COSTLY
    return Text(f"{share:.0%}", "yellow" if costly else "")
