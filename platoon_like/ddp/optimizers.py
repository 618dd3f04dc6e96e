"""The script's optimizers: whether each rank may step its own, and how they become equal again."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from platoon_like.ddp.peers import Peers
from platoon_like.worker import serialize
from platoon_like.worker.adapters import frameworks
from platoon_like.worker.adapters.torch import scaling
from platoon_like.worker.adapters.torch.miniature import weights_of
from platoon_like.worker.adapters.torch.optimizers import MOST_UNNORMALISED
from platoon_like.worker.adapters.torch.own_weights import undoes_exchanges

MOMENTA = ("exp_avg", "momentum_buffer")  # PyTorch's names, which most libraries have taken
NO_OPTIMIZER = "no PyTorch optimizer has stepped some of the weights that DDP averages"


class Optimizers:
    """It watches the steps of those that train the given parameters."""

    def __init__(self, peers: Peers, needs_rate_factor: bool) -> None:
        self._peers, self._needs_rate_factor = peers, needs_rate_factor
        self._communicates = weakref.WeakKeyDictionary[Optimizer, bool]()
        self._tried = weakref.WeakKeyDictionary[Optimizer, str | None]()
        self._parameters: list[nn.Parameter] = []
        self._keys: set[int] = set()
        self.recent: dict[Optimizer, int] = {}  # their steps, since this was last cleared

    def follow(self, parameters: list[nn.Parameter]) -> None:
        self._parameters, self._keys = parameters, set(map(id, parameters))

    def trains(self, optimizer: Optimizer) -> bool:
        """Whether it has any of the parameters."""
        groups = optimizer.param_groups
        return any(id(tensor) in self._keys for group in groups for tensor in group["params"])

    def knows(self, optimizer: Optimizer) -> bool:
        return optimizer in self._tried

    @property
    def rate(self) -> float | None:
        """The first one's default learning rate."""
        rates = (optimizer.defaults.get("lr") for optimizer in self._communicates)
        return next((rate for rate in rates if isinstance(rate, float)), None)

    def scale_momentum(self, factor: float) -> None:
        """Call it when gradients change their size, or the next steps would overshoot."""
        for state in (state for each in self._communicates for state in each.state.values()):
            for key in MOMENTA if isinstance(state, dict) else ():
                if isinstance(momentum := state.get(key), Tensor) and momentum.is_floating_point():
                    momentum *= factor

    @contextlib.contextmanager
    def watching_step(self, optimizer: Optimizer) -> Iterator[None]:
        self.recent[optimizer] = self.recent.get(optimizer, 0) + 1
        before = self._peers.collective_count()
        yield
        has_sent = self._peers.collective_count() != before
        self._communicates[optimizer] = self._communicates.get(optimizer, False) or has_sent

    def obstacle(self) -> str | None:
        """Why the ranks must not step on their own gradients, if they must not."""
        stepped: set[int] = set()
        for optimizer, communicates in list(self._communicates.items()):
            name, weights = type(optimizer).__name__, weights_of(optimizer)
            if communicates:
                return f"{name} communicates in its step"
            if any(each.requires_grad and id(each) not in self._keys for each in weights):
                return f"{name} also trains weights whose gradients DDP does not average"
            if len({bool(optimizer.state.get(w)) for w in weights if w.grad is not None}) > 1:
                return f"{name} has state for only some of its weights"
            if optimizer not in self._tried:
                with frameworks.keeping_random_state(str(self._peers.device.device)):
                    self._tried[optimizer] = self._try(optimizer, name)
            if obstacle := self._tried[optimizer]:
                return obstacle
            stepped.update(map(id, weights))
        if not stepped or any(p.requires_grad and id(p) not in stepped for p in self._parameters):
            return NO_OPTIMIZER
        return None

    def _try(self, optimizer: Optimizer, name: str) -> str | None:
        """What small copies of an optimizer show to be in the way, if anything."""
        kinds = (Tensor, int, float, str, type(None))
        if not all(isinstance(holder[key], kinds) for holder, key in _slots(optimizer)):
            return f"{name} has state that the ranks could not make equal again"
        if undoes_exchanges(optimizer):
            return f"{name} keeps its own copy of the weights"
        if not self._needs_rate_factor:
            return None
        if not (measured := scaling.measure(optimizer)) or measured.caps_rate:
            return (
                f"no rate factor is known to make up for {name}'s steps on a rank's own gradients"
            )
        if not measured.normalised and (size := self._peers.size) > MOST_UNNORMALISED:
            return f"{name}'s rate may be unstable on 1/{size} of the batch"
        return None


@contextlib.contextmanager
def raised_rate(optimizer: Optimizer, factor: float) -> Iterator[None]:
    """Multiply the learning rate by `factor` for a while, and keep weight decay as it was."""
    changes: dict[str, Callable[[Any], Any]] = {
        "lr": lambda rate: rate * factor,
        "weight_decay": lambda decay: decay / factor,
    }
    groups = optimizer.param_groups if factor != 1 else []
    kept = [{key: group[key] for key in changes if group.get(key) is not None} for group in groups]
    try:
        for group, values in zip(groups, kept, strict=True):
            group.update({key: changes[key](value) for key, value in values.items()})
        yield
    finally:
        for group, values in zip(groups, kept, strict=True):
            group.update(values)


def equalize(optimizers: Sequence[Optimizer], peers: Peers) -> None:
    """Give all ranks rank 0's state and rates, in place. If a rank has skipped every step, and so
    has no state to fill, or if rank 0's is not finite, all start afresh.
    """
    slots = [slot for optimizer in optimizers for slot in _slots(optimizer)]
    shapes = [tuple(getattr(holder[key], "shape", ())) for holder, key in slots]
    tensors = (holder[key] for holder, key in slots if isinstance(holder[key], Tensor))
    notes = peers.compare_now([serialize.digest(shapes), all(t.isfinite().all() for t in tensors)])
    if not notes[0][1] or any(digest != notes[0][0] for digest, _ in notes):
        for optimizer in optimizers:
            optimizer.state.clear()
        return
    for holder, key in slots:
        if isinstance(value := holder[key], Tensor):
            peers.take_rank_0s(value)
        elif isinstance(value, int | float):
            peers.take_rank_0s(sent := torch.tensor(value, dtype=torch.float64, device="cpu"))
            holder[key] = type(value)(sent.item())


def _slots(optimizer: Optimizer) -> Iterator[tuple[Any, Any]]:
    """The dict or list, and the key, of each value in its state and each number in its groups."""

    def within(holder: Any) -> Iterator[tuple[Any, Any]]:
        for key in sorted(holder, key=str) if isinstance(holder, dict) else range(len(holder)):
            yield from (
                within(holder[key]) if isinstance(holder[key], dict | list) else [(holder, key)]
            )

    for group in optimizer.param_groups:
        yield from ((group, key) for key in sorted(group) if isinstance(group[key], Tensor | float))
        for weight in group["params"]:
            yield from within(optimizer.state.get(weight, {}))
