"""What a worker does before it trains: take its affinity, check its path, and take the center."""

import functools
import sys
import time
from collections.abc import Callable

from platoon_like.center import integrity
from platoon_like.center.native import Op
from platoon_like.center.store import Center
from platoon_like.hardware import pinning
from platoon_like.ipc import messages
from platoon_like.worker.adapters import frameworks
from platoon_like.worker.adapters.model import Survey
from platoon_like.worker.attachments import Attachments
from platoon_like.worker.connection import Connection
from platoon_like.worker.exchange import overlap, user_rule
from platoon_like.worker.exchange.replica import Replica, require_device
from platoon_like.worker.settings import LiveSettings

RETRY_SECONDS = 0.05


def apply_affinity(connection: Connection) -> None:
    """For a worker that was started by hand. A launched one is born in its own."""
    if shortfall := pinning.move_process(connection.affinity):
        print(f"platoon-like: {shortfall}", file=sys.stderr)
    if not pinning.user_set_threads():
        frameworks.limit_threads(connection.affinity.threads)
        pinning.limit_threads(connection.affinity.threads)


def attach(
    connection: Connection, settings: LiveSettings, given: Attachments
) -> tuple[Replica, messages.SavedState | None]:
    """Make the model hold the center, or the center the model if it is the first."""
    model, optimizers, kind = given.model, given.model.optimizers, _replica_kind(connection, given)
    require_device(survey := model.survey(), connection.device)
    check_path(connection, survey)
    rate = optimizers.rate if optimizers else None
    request = messages.Attach(connection.rank, survey.layout, given.validate is not None, rate)
    attached: messages.Attached = connection.ask(request, messages.Attached)
    center = Center.open(attached.handle, connection.block.locks, connection.device)
    replica = kind(connection, settings, model, survey, center)
    replica.transfer(Op.PUSH if attached.provide else Op.PULL)
    return replica, attached.saved_state


def _replica_kind(connection: Connection, given: Attachments) -> Callable[..., Replica]:
    if given.rule and not connection.is_validator:
        user_rule.require_served(given.rule, connection)
        return functools.partial(user_rule.UserRuleReplica, given.rule)
    return overlap.OverlappingReplica if overlap.applies(connection, given.model) else Replica


def check_path(connection: Connection, survey: Survey) -> None:
    """Raises the controller's reason, if it turns this worker away."""
    request = messages.CheckPath(connection.rank, survey.layout, survey.device)
    while (check := connection.ask(request, messages.PathCheck)).pending:
        time.sleep(RETRY_SECONDS)
    if check.handle:
        finding = integrity.visit(check.handle, connection.device, survey.device)
        connection.ask(messages.PathChecked(connection.rank, finding))
