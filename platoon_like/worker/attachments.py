"""The arguments of `attach`, checked before the run hears of them."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from platoon_like.errors import Error
from platoon_like.worker import results
from platoon_like.worker.adapters import frameworks
from platoon_like.worker.adapters.model import Model
from platoon_like.worker.checkpoint import checked_state, named_objects
from platoon_like.worker.connection import Connection
from platoon_like.worker.data.epochs import Epochs
from platoon_like.worker.exchange.user_rule import UserRule
from platoon_like.worker.schedules import Schedule, schedule_for
from platoon_like.worker.validation import Validate


@dataclass(frozen=True)
class Attachments:
    """What the script gave to `attach`, in the form that the worker uses."""

    model: Model
    schedules: list[Schedule]
    objects: dict[str, Any]  # to checkpoint
    followers: list[Callable[[], None]]  # to call after each step
    validate: Validate | None
    rule: UserRule | None


class Arguments(NamedTuple):
    """What the script gave to `attach`, not yet checked."""

    model: Any
    optimizer: Any = None
    validate: Any = None
    state: Any = None
    scheduler: Any = None
    on_validation: Any = None
    local: Any = ()
    rule: Any = None

    def checked(self, connection: Connection, epochs: Epochs) -> Attachments:
        model, optimizer, validate, state, scheduler, on_validation, local, rule = self
        if isinstance(rule, str):
            raise Error(f"rule must be a function; for a built-in one, run with --rule {rule}")
        functions = {"validate": validate, "on_validation": on_validation, "rule": rule}
        for name, function in functions.items():
            if function is not None and not callable(function):
                raise Error(f"{name} must be a function, not a {type(function).__name__}")
        if on_validation is not None and validate is None:
            raise Error("on_validation would never be called; pass validate=function too")
        optimizers, schedulers = _listed(optimizer), _listed(scheduler)
        state = checked_state(state, schedulers)
        adapted = frameworks.adapt(model, optimizers, state.values(), _checked_local(local))
        schedules = [
            schedule_for(given, optimizers, validate is not None, connection, epochs)
            for given in schedulers
        ]
        followers: list[Callable[[], None]] = [schedule.catch_up for schedule in schedules]
        if on_validation is not None:
            followers.append(functools.partial(results.deliver, connection, on_validation))
        objects = named_objects(state, optimizers, schedules)
        return Attachments(adapted, schedules, objects, followers, validate, rule)


def _checked_local(local: Any) -> list[str]:
    if not all(isinstance(name, str) for name in _listed(local)):
        raise Error(f'local must be a list of names, like ["queue"], not {local!r:.80}')
    return _listed(local)


def _listed(value: Any) -> list[Any]:
    if isinstance(value, list | tuple | set):
        return list(value)
    return [] if value is None else [value]
