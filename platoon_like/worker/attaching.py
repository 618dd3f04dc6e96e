"""What a worker does before it trains: pin itself, test its path to the center, and attach."""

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
    """Pin a worker that was started by hand to its CPUs. The launcher does so for the others."""
    if shortfall := pinning.move_process(connection.affinity):
        print(f"platoon-like: {shortfall}", file=sys.stderr)
    if not pinning.user_set_threads():
        frameworks.limit_threads(connection.affinity.threads)
        pinning.limit_threads(connection.affinity.threads)


def attach(
    connection: Connection, settings: LiveSettings, given: Attachments
) -> tuple[Replica, messages.SavedState | None]:
    """Load the center into the model or, in the first worker, fill the center from the model.

    Returns the replica, and the state to restore after a restart or a resume.
    """
    model, optimizers = given.model, given.model.optimizers
    require_device(survey := model.survey(), connection.device)
    kind = _replica_kind(connection, given, survey.device)
    check_path(connection, survey)
    rate = optimizers.rate if optimizers else None
    request = messages.Attach(connection.rank, survey.layout, given.validate is not None, rate)
    attached: messages.Attached = connection.ask(request, messages.Attached)
    center = Center.open(attached.handle, connection.block.locks, connection.device)
    replica = kind(connection, settings, model, survey, center)
    replica.transfer(Op.PUSH if attached.provide else Op.PULL)
    return replica, attached.saved_state


def _replica_kind(
    connection: Connection, given: Attachments, device: str
) -> Callable[..., Replica]:
    if given.rule and not connection.is_validator:
        user_rule.require_served(given.rule, connection)
        return functools.partial(user_rule.UserRuleReplica, given.rule)
    return overlap.replica_kind(connection, given.model, device)


def check_path(connection: Connection, survey: Survey) -> None:
    """Test that this worker can read and write the center, if the controller asks for that.

    Raises the controller's reason if it turns this worker away.
    """
    request = messages.CheckPath(connection.rank, survey.layout, survey.device)
    while (check := connection.ask(request, messages.PathCheck)).pending:
        time.sleep(RETRY_SECONDS)
    if check.handle:
        finding = integrity.visit(check.handle, connection.device, survey.device)
        connection.ask(messages.PathChecked(connection.rank, finding))
