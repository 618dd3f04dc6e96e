"""The results of the run's validations, for the script's `on_validation`."""

from collections.abc import Callable
from typing import Any

from platoon_like.ipc import messages
from platoon_like.ipc.scores import Result
from platoon_like.worker.connection import Connection

OnValidation = Callable[[dict[str, Any]], object]


def results_from(connection: Connection, first: int) -> list[Result]:
    """Return the validations' results from number `first` on, asking only if there are any."""
    if connection.block.results <= first:
        return []
    return list(connection.ask(messages.GetResults(connection.rank, first), list[Result]))


def deliver(connection: Connection, function: OnValidation) -> None:
    """Call `function` with each new result. A rank gets each once, even across a restart."""
    for result in results_from(connection, connection.slot.results_seen):
        connection.slot.results_seen += 1
        examples, metrics = result.score.examples, result.score.metrics
        function(
            {"examples": examples, "metrics": metrics, "step": result.step, "best": result.best}
        )
