"""The commands' results as text for people."""

from typing import Any

import msgspec

from platoon_like.config.settings import Settings
from platoon_like.ipc.scores import describe
from platoon_like.run.summary import Summary


def settings(fields: dict[str, Any]) -> str:
    return str(msgspec.convert(fields, Settings))


def stopping(fields: dict[str, Any]) -> str:
    summary = msgspec.convert(fields, Summary)
    if summary.ended:
        return f"the run has already ended: {_state(summary)}"
    return "stopping: the workers will finish, and the center will be saved"


def status(fields: dict[str, Any]) -> str:
    summary = msgspec.convert(fields, Summary)
    facts = {
        "state": _state(summary),
        "examples": f"{summary.examples:,} in {summary.seconds:.1f} s",
        "sync": f"{summary.sync.rule} {summary.sync}",
        "verdict": f"\n{'':<9}".join(summary.verdict or ()),
        "data": summary.unlike_data,
        "center": summary.center,
        "best": summary.best,
        "last": summary.last,
    }
    lines = [f"{name:<9}{fact}" for name, fact in facts.items() if fact]
    if summary.workers:
        lines += ["", _workers(summary)]
    return "\n".join(lines)


def _state(summary: Summary) -> str:
    return summary.state + (f" ({summary.reason})" if summary.reason else "")


def _workers(summary: Summary) -> str:
    from rich.console import Console  # slow to import, and only this command needs it
    from rich.table import Table

    table = Table(box=None, pad_edge=False)
    uses = (f"{use} s" for use in ("train", "sync", "wait", "valid"))
    for name in ("rank", "pid", "device", "steps", "syncs", "restarts", *uses):
        table.add_column(name, justify="right")
    table.add_column("metrics")
    for w in summary.workers:
        marked = w.dead if summary.ended else w.absent  # in the end, all have left
        metrics = f"({w.absent}) " * bool(marked) + describe(w.metrics)
        seconds = (w.train_seconds, w.sync_seconds, w.wait_seconds, w.validation_seconds)
        counts = map(str, (w.rank, w.pid, w.device, f"{w.steps:,}", f"{w.syncs:,}", w.restarts))
        table.add_row(*counts, *(f"{value:.2f}" for value in seconds), metrics)
    console = Console(markup=False, emoji=False, highlight=False, width=1000)
    with console.capture() as captured:
        console.print(table)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())
