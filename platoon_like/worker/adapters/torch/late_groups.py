"""Loading an optimizer's state before the script has added all of its parameter groups again."""

from typing import Any

from torch.optim import Optimizer

from platoon_like.errors import UsageError
from platoon_like.worker.adapters.torch.optimizer import innermost

STEPS = 2  # allowed before the groups are added, since a script may add them after a step

State = dict[str, Any]


def load(optimizer: Optimizer, saved: State) -> None:
    inner = innermost(optimizer)
    if isinstance(earlier := getattr(inner.add_param_group, "__self__", None), LateGroups):
        earlier.close()
    if len(saved.get("param_groups", ())) > (groups := len(inner.param_groups)):
        LateGroups(inner, saved)
        saved = _first(saved, groups)
    _load_in_place(optimizer, saved)


class LateGroups:
    """Gives each missing parameter group its saved state when the script adds the group.

    Until then, that state stays in the optimizer's state_dict.
    """

    def __init__(self, optimizer: Optimizer, saved: State) -> None:
        self._optimizer, self._saved, self._steps = optimizer, saved, 0
        self._add_group, vars(optimizer)["add_param_group"] = optimizer.add_param_group, self._add
        self._hooks = [
            optimizer.register_state_dict_post_hook(self._complete),
            optimizer.register_step_post_hook(self._count_step),
        ]

    def close(self) -> None:
        del vars(self._optimizer)["add_param_group"]
        for hook in self._hooks:
            hook.remove()

    def _add(self, group: State) -> None:
        whole, optimizer = self._optimizer.state_dict(), self._optimizer
        self._add_group(group)
        _load_in_place(optimizer, _first(whole, len(optimizer.param_groups)))
        if len(optimizer.param_groups) == len(self._saved["param_groups"]):
            self.close()

    def _complete(self, _: object, own: State) -> State:
        late = self._saved["param_groups"][len(own["param_groups"]) :]
        state = own["state"] | _state_of(self._saved, late)
        return own | {"state": state, "param_groups": own["param_groups"] + late}

    def _count_step(self, *_: object) -> None:
        self._steps += 1
        if self._steps > STEPS:
            saved, now = len(self._saved["param_groups"]), len(self._optimizer.param_groups)
            raise UsageError(
                f"the saved {type(self._optimizer).__name__} optimizer has {saved} parameter "
                f"groups, and the script's has {now}. A script that adds one as it trains must "
                "add it again when it comes back later than that: test `epoch >= n`, not `== n`"
            )


def _load_in_place(optimizer: Optimizer, saved: State) -> None:
    """Load into the groups' present dicts, through which the script may be setting its rates."""
    groups = list(optimizer.param_groups)
    optimizer.load_state_dict(saved)
    for group, loaded in zip(groups, list(map(dict, optimizer.param_groups)), strict=True):
        group.clear()
        group.update(loaded)
    optimizer.param_groups[:] = groups


def _first(saved: State, count: int) -> State:
    groups = saved["param_groups"][:count]
    return saved | {"state": _state_of(saved, groups), "param_groups": groups}


def _state_of(saved: State, groups: list[State]) -> State:
    numbers = {number for group in groups for number in group["params"]}
    return {number: state for number, state in saved["state"].items() if number in numbers}
