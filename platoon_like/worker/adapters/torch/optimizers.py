"""A script's PyTorch optimizers, taken together."""

import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch

from platoon_like.config.price import Method
from platoon_like.errors import Error
from platoon_like.ipc.messages import OptimizerKind
from platoon_like.worker.adapters.torch import nesterov, scaling
from platoon_like.worker.adapters.torch.optimizer import Group, HookedOptimizer
from platoon_like.worker.adapters.torch.own_weights import undoes_exchanges

MOST_UNNORMALISED = 2  # workers: SGD at DDP's best rate has held with two, and diverged with eight
MOST_SKIPPED = 1 / 3  # of steps: more than a GradScaler skips, and less than any accumulation


class Optimizers:
    """The attached optimizers, each known by its index in the attached list.

    Optimizers in the script's `state` follow η, but their gradients are not averaged.
    """

    def __init__(self, attached: list[Any], state: Iterable[Any]) -> None:
        self._attached = each = [HookedOptimizer(optimizer) for optimizer in attached]
        if len(held := {id(hooked.user_optimizer) for hooked in each}) < len(each):
            raise Error("attach() was given the same optimizer twice")
        others = (HookedOptimizer(o) for o in state if isinstance(o, torch.optim.Optimizer))
        self._others = [hooked for hooked in others if id(hooked.user_optimizer) not in held]
        self.rate = each[0].rate  # the first optimizer's default learning rate
        self.shared_rates: list[float] | None = None  # rates that all workers use in the next step
        self.averaged: set[int] = set()  # the indices whose gradients are an unused mean
        self._watches: list[torch.utils.hooks.RemovableHandle] = []
        self._began_without_eta = self._has_eta = False
        self._first_sizes = list(map(len, self.groups()))

    def __len__(self) -> int:
        return len(self._attached)

    @property
    def own_steps(self) -> int:
        """The steps taken on this worker's gradients alone, under the rate factor."""
        return self._attached[0].own_steps

    @own_steps.setter
    def own_steps(self, steps: int) -> None:
        for hooked in self._attached:
            hooked.own_steps = steps

    def forget_own_steps(self) -> None:
        """Prepare the optimizers to step on the mean gradient again."""
        for hooked in self._attached:
            hooked.forget_own_steps()

    def kind(self) -> OptimizerKind:
        name = " and ".join(dict.fromkeys(hooked.name for hooked in self._attached))
        optimizers = (hooked.user_optimizer for hooked in self._attached)
        has_nesterov = all(
            nesterov.applies(o, group) for o in optimizers for group in o.param_groups
        )
        method = Method.NESTEROV if has_nesterov else Method.PLAIN
        return OptimizerKind(name, any(hooked.normalised for hooked in self._attached), method)

    def are_regular(self, steps: int) -> bool:
        """Whether the optimizers have taken the worker's `steps` together, and kept their groups.

        Otherwise the script may act on a count of its own, which differs between workers apart.
        """
        counts = {hooked.steps for hooked in self._attached}
        together = len(counts) == 1 and min(counts) >= (1 - MOST_SKIPPED) * steps
        return together and list(map(len, self.groups())) == self._first_sizes

    def momentum(self) -> float:
        """The largest share of its last direction that any group's step keeps."""
        groups = itertools.chain(*self.groups())
        found = (group.get("momentum") or (group.get("betas") or [0])[0] for group in groups)
        return max((float(each) for each in found if each and 0 < each < 1), default=0.0)

    def obstacle(self, workers: int) -> str | None:
        """Why no rate factor is known to make up for a worker's own gradients, if none is."""
        for hooked in self._attached:
            if not hooked.measured:
                return f"it is not known how {hooked.name}'s steps follow its rate and gradients"
            if not hooked.normalised and workers > MOST_UNNORMALISED:
                return (
                    f"{hooked.name}'s steps grow with the gradient, and its rate may be unstable "
                    f"on 1/{workers} of the batch"
                )
        return None

    def groups(self) -> list[list[Group]]:
        return [hooked.user_optimizer.param_groups for hooked in self._attached]

    def rates(self) -> list[float]:
        return [rate for hooked in self._attached for rate in hooked.rates()]

    def uses_rate(self) -> bool:
        """Whether some group trains at `rate`, apart from any rise and decay."""
        return any(
            math.isclose(group[key], self.rate or 0, rel_tol=1e-6)
            for group in self.groups()[0]
            for key in ("lr", "initial_lr", "max_lr")
            if group.get(key) is not None
        )

    def set_eta(self, eta: float | None, script_follows: bool) -> None:
        """Scale each group's rate by η over the first optimizer's default."""
        if eta is None:
            return
        if self.rate is None:
            raise Error("eta is set, but the optimizer has no default lr to scale; give it one")
        if self._began_without_eta and torch.cuda.graph.default_capture_stream is not None:
            warnings.warn("eta has no effect on an optimizer step in a CUDA graph", stacklevel=1)
        self._has_eta = True
        for hooked in self._attached:
            hooked.scale(eta / self.rate)
        for hooked in self._others:
            hooked.scale(1.0 if script_follows else eta / self.rate)

    def set_rate_factor(self, rate_factor: Callable[[float], float] | None) -> None:
        for hooked in self._attached:
            hooked.set_rate_factor(rate_factor)

    def before_each_step(self, average: Callable[[int, bool], bool] | None) -> None:
        """Call `average` before each optimizer's step or, with None, stop doing so.

        It gets the optimizer's index and whether its gradients have overflowed, and returns whether
        that optimizer may step.
        """
        while self._watches:
            self._watches.pop().remove()
        for index, hooked in enumerate(self._attached):
            hooked.before_each_step(average and functools.partial(self._before, average, index))
            if average and len(self) > 1:
                self._watch_gradients(index)

    def require_to_keep_exchanges(self) -> None:
        layers = ((h.user_optimizer, h.outermost) for h in (*self._attached, *self._others))
        for optimizer in dict.fromkeys(itertools.chain(*layers)):
            if undoes_exchanges(optimizer):
                raise Error(
                    f"the {type(optimizer).__name__} optimizer keeps its own copy of the "
                    "weights, and would undo each exchange; use --rule allreduce, or an optimizer "
                    "that updates the model's weights as it finds them"
                )

    def measure(self) -> None:
        """Find out how each optimizer's steps scale. Call it before any hook is added."""
        for hooked in self._attached:
            hooked.measured = scaling.measure(hooked.user_optimizer)

    def before_first_step(self) -> None:
        self._began_without_eta = not self._has_eta
        for hooked in self._attached:
            hooked.before_first_step()

    def after_first_step(self) -> None:
        for hooked in self._attached:
            hooked.after_first_step()

    def _before(self, average: Callable[[int, bool], bool], index: int, overflowed: bool) -> bool:
        may_step = average(index, overflowed)
        if self.shared_rates:
            earlier = sum(map(len, self.groups()[:index]))
            self._attached[index].shared_rates = self.shared_rates[earlier:]
        self.shared_rates = None
        return may_step

    def _watch_gradients(self, index: int) -> None:
        """Note that a backward pass has changed that optimizer's gradients since their averaging.

        In a GAN, for example, a backward pass comes between two optimizers' steps.
        """
        self._watches += [
            tensor.register_post_accumulate_grad_hook(lambda _: self.averaged.discard(index))
            for group in self.groups()[index]
            for tensor in group["params"]
            if tensor.requires_grad
        ]
