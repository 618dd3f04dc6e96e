"""What a run does to a PyTorch optimizer's step, through its hooks.

Each change lasts for that step only, so schedulers and the script work as they would without it.
"""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import torch

from platoon_like.errors import Error
from platoon_like.worker.adapters.torch import moments, nesterov, scaling
from platoon_like.worker.adapters.torch.library import checksum, is_dense, without_gradients

untraced: Callable[..., Any] = torch.compiler.disable  # a script may compile its optimizer's step

Group = dict[str, Any]
Closure = Callable[[], Any]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class HookedOptimizer:
    """One optimizer, with the hooks that adjust its steps and average its gradients."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise Error(f"the optimizer is a {type(optimizer).__name__}, not a torch optimizer")
        self.outermost, optimizer = optimizer, innermost(optimizer)
        self.user_optimizer = optimizer
        self.rate = _default_rate(optimizer)
        self.name = type(optimizer).__name__
        self.measured: scaling.Scaling | None = None
        self.shared_rates: list[float] | None = None
        self.steps = 0  # that the hooks have seen
        self.own_steps = 0
        self._earlier_steps: int | None = None  # the optimizer's steps before `own_steps`
        self._eta_scale = 1.0
        self._rate_factor: Callable[[float], float] | None = None
        self._average: Callable[[bool], bool] | None = None
        self._undo = contextlib.ExitStack()  # undoes the changes for the step under way
        self._with_nesterov: list[Group] = []  # the groups that have it in the step under way
        self._hooked = False
        self._at_start: list[int] | None = None

    @property
    def normalised(self) -> bool:
        """Whether the optimizer's steps, like Adam's, are independent of the gradient's size.

        If that could not be measured, it is guessed from the optimizer's settings.
        """
        if self.measured:
            return self.measured.normalised
        return scaling.moment_decay(self.user_optimizer.defaults) is not None

    def rates(self) -> list[float]:
        return [float(group.get("lr") or 0) for group in self.user_optimizer.param_groups]

    def scale(self, scale: float) -> None:
        """Multiply each group's rate by `scale` during every step, to apply η."""
        self._eta_scale = scale
        self._hook()

    def set_rate_factor(self, rate_factor: Callable[[float], float] | None) -> None:
        """Adjust the steps for training apart or, with None, stop doing so."""
        self._rate_factor = rate_factor
        if rate_factor:
            self._hook()

    def forget_own_steps(self) -> None:
        """Take out of the state the noise that the rate factor makes up for, and count anew."""
        if self._rate_factor and self.own_steps:
            for group in self.user_optimizer.param_groups:
                noise = self._rate_factor(self._own_share(group)) / self._rate_factor(0)
                for tensor in group["params"]:
                    moments.shrink(self.user_optimizer.state.get(tensor, {}), noise)
        self.own_steps, self._earlier_steps = 0, None

    def before_each_step(self, average: Callable[[bool], bool] | None) -> None:
        self._average = average
        if average:
            self._hook()

    def before_first_step(self) -> None:
        self._at_start = self._checksums() if self._hooked else None

    def after_first_step(self) -> None:
        if self._at_start and not self.steps and self._checksums() != self._at_start:
            first = self.user_optimizer.param_groups[0]["params"][0]
            if first.grad is not None:
                raise self._out_of_reach("has stepped without running its Python hooks")

    def _checksums(self) -> list[int]:
        first = self.user_optimizer.param_groups[0]["params"][:1]
        states = (self.user_optimizer.state.get(tensor, {}).values() for tensor in first)
        return [checksum(t) for t in itertools.chain(first, *states) if is_dense(t)]

    def _out_of_reach(self, why: str) -> Error:
        return Error(
            f"the {self.name} optimizer {why}, so eta, auto and allreduce cannot act on it; "
            "leave its step out of any CUDA graph, or use none of those"
        )

    def _hook(self) -> None:
        if not self._hooked:
            self._hooked, optimizer = True, self.user_optimizer
            optimizer.register_step_pre_hook(untraced(self._before))
            after: Any = optimizer.register_step_post_hook(untraced(self._after))
            # The script's own hooks may read the settings, or clear the gradients.
            after.hooks_dict_ref().move_to_end(after.id, last=False)
            optimizer.register_state_dict_pre_hook(lambda _: self._restore())  # a step may raise

    def _before(self, _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        self._restore()  # the step before may have raised
        self.steps += 1
        on_gpu = any(t.is_cuda for t in self.user_optimizer.param_groups[0]["params"][:1])
        if on_gpu and torch.cuda.is_current_stream_capturing():
            raise self._out_of_reach("is being captured in a CUDA graph")
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._prepare()
            return None
        own = self._evaluated(closure) if self._average else self._deferred(closure)
        return args[:1], kwargs | {"closure": untraced(own)}

    def _after(self, *_: Any) -> None:
        self._restore()
        for group in self._with_nesterov:
            nesterov.correct_momentum(self.user_optimizer, group)

    def _evaluated(self, closure: Closure) -> Closure:
        """Run the closure now, so that its gradients are averaged before the optimizer uses them.

        Returns a closure that gives the same loss again.
        """
        with torch.enable_grad():
            losses = [closure()]
        self._prepare()

        def evaluated() -> Any:
            if not losses:
                raise Error(
                    f"{self.name} evaluates the loss several times in a step, so its "
                    "gradients cannot be averaged; use a rule that has no allreduce and no warm-up"
                )
            return losses.pop()

        return evaluated

    def _deferred(self, closure: Closure) -> Closure:
        """Wrap the closure so that it sees the script's own settings, and not the step's."""
        self._prepare()

        def deferred() -> Any:
            self._restore()
            loss = closure()
            self._adjust_groups()
            return loss

        return deferred

    def _prepare(self) -> None:
        groups = self.user_optimizer.param_groups
        if self._average and not self._average(self._unscale()):
            # With no gradients, the optimizer's step does nothing.
            self._undo.enter_context(without_gradients(t for g in groups for t in g["params"]))
        shared, self.shared_rates = self.shared_rates, None
        for group, rate, own in zip(groups, shared, self.rates(), strict=False) if shared else ():
            if rate != own:
                self._replace(group, "lr", rate)
        if self._rate_factor:
            self._count_own_step()
        self._adjust_groups()

    def _adjust_groups(self) -> None:
        """Apply η and, while training apart, the rate factor and Nesterov's momentum."""
        self._with_nesterov = []
        for group in self.user_optimizer.param_groups:
            rate_factor = self._rate_factor(self._own_share(group)) if self._rate_factor else 1.0
            if self._rate_factor and nesterov.applies(self.user_optimizer, group):
                self._with_nesterov.append(group)
                rate_factor *= nesterov.bias_factor(group, self._all_steps)
                self._replace(group, "betas", nesterov.betas(group))
            capped = rate_factor != 1 and self.measured and self.measured.caps_rate
            scale = self._eta_scale * (1.0 if capped else rate_factor)
            if scale != 1 and group.get("lr") is not None:
                self._replace(group, "lr", group["lr"] * scale)
            if capped:
                self._lengthen_step(group, rate_factor)
            if rate_factor != 1 and self._decays_apart(group):  # the decay must stay as it was
                self._replace(group, "weight_decay", group["weight_decay"] / rate_factor)

    def _lengthen_step(self, group: Group, rate_factor: float) -> None:
        """Stretch the coming step by the rate factor, for an optimizer that caps its rate.

        That takes a copy of the weights until the step ends.
        """
        if weights := [tensor.detach() for tensor in group["params"] if tensor.grad is not None]:
            before = [tensor.clone() for tensor in weights]
            self._undo.callback(torch._foreach_lerp_, weights, before, 1 - rate_factor)

    def _unscale(self) -> bool:
        """Unscale a fused optimizer's gradients, and return whether the scaler found an overflow.

        A GradScaler leaves the unscaling to such an optimizer. It must come before the averaging,
        since each worker has a scale of its own.
        """
        optimizer: Any = self.user_optimizer
        if (scale := getattr(optimizer, "grad_scale", None)) is not None:
            tensors = (tensor for group in optimizer.param_groups for tensor in group["params"])
            torch._foreach_div_([t.grad for t in tensors if t.grad is not None], float(scale))
            optimizer.grad_scale = None
        return bool(getattr(optimizer, "found_inf", False))

    def _count_own_step(self) -> None:
        if self._earlier_steps is None:  # read once, since it may lie on a GPU
            states = self.user_optimizer.state.values()
            counts = (int(state.get("step", 0)) for state in states if isinstance(state, dict))
            self._earlier_steps = max(max(counts, default=0) - self.own_steps, 0)
        self.own_steps += 1

    @property
    def _all_steps(self) -> int:
        return self.own_steps + (self._earlier_steps or 0)

    def _own_share(self, group: Group) -> float:
        return scaling.own_share(group, self.own_steps, self._all_steps) if self.normalised else 0.0

    def _decays_apart(self, group: Group) -> bool:
        """Whether weight decay is decoupled, and so is no part of the gradient."""
        tried = self.measured.decays_apart if self.measured else "AdamW" in self.name
        return bool(group.get("decoupled_weight_decay", tried) and group.get("weight_decay"))

    def _replace(self, group: Group, key: str, value: Any) -> None:
        self._undo.callback(group.__setitem__, key, group[key])
        group[key] = value

    def _restore(self) -> None:
        self._undo.close()


def innermost(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """The optimizer that runs the hooks, inside any wrappers such as Accelerate's."""
    for value in vars(optimizer).values():
        wrapped = isinstance(value, torch.optim.Optimizer) and value is not optimizer
        if wrapped and value.param_groups is optimizer.param_groups:
            return innermost(value)
    return optimizer


def _default_rate(optimizer: torch.optim.Optimizer) -> float | None:
    rate = optimizer.defaults.get("lr")
    for group in optimizer.param_groups:
        if isinstance(rate, torch.Tensor) and group["lr"] is rate:  # a scheduler writes into it
            rate = group.get("initial_lr", rate)
    return (rate is not None and float(rate)) or None
