"""A PyTorch module as a model."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from platoon_like.center.layout import FLOATS, Frozen
from platoon_like.center.native import Role
from platoon_like.errors import Error
from platoon_like.worker.adapters.model import Gradients, Survey, View, local_names
from platoon_like.worker.adapters.torch import gradients, streams
from platoon_like.worker.adapters.torch.library import checksum, sample
from platoon_like.worker.adapters.torch.moves import Moves
from platoon_like.worker.adapters.torch.optimizers import Optimizers


class ModuleModel:
    def __init__(
        self, module: torch.nn.Module, optimizers: list[Any], state: Iterable[Any], local: list[str]
    ) -> None:
        self.user_model = module
        self.optimizers = Optimizers(optimizers, state) if optimizers else None
        self._has_moved = False  # once something has moved, check the whole model each time
        self._groups_checked = [0] * len(optimizers)
        tensors = self.tensors()
        named = local_names(map(_plain, local), tensors)
        shared = {id(tensor) for name, tensor in tensors.items() if name not in named}
        self._local = {name for name in named if id(tensors[name]) not in shared}
        # Decided once, so that a parameter frozen later keeps its place in the center.
        self._frozen_versions = {
            name: tensor._version
            for name, tensor in tensors.items()
            if isinstance(tensor, torch.nn.Parameter)
            and not (tensor.requires_grad or name in self._local)
        }

    @property
    def unoptimized(self) -> str | None:
        return next((name for name, tensor in self._strays if tensor.requires_grad), None)

    def tensors(self) -> dict[str, torch.Tensor]:
        return named_tensors(self.user_model)

    def survey(self) -> Survey:
        tensors = self.tensors()
        frozen = {
            name: tensors.pop(name) for name in list(tensors) if name in self._frozen_versions
        }
        for name, tensor in frozen.items():
            stepped = tensor.grad is not None and tensor._version != self._frozen_versions[name]
            if tensor.requires_grad or stepped:
                raise Error(
                    f"{name!r} was frozen at attach() and is not in the center, but now trains; "
                    "leave it trainable until training has begun, and freeze it then"
                )
        self._require_optimized_in_model()
        owners = {
            id(tensor): index
            for index, groups in enumerate(self._groups())
            for group in groups
            for tensor in group["params"]
        }
        _realign(tensors.values())
        survey = Survey.of(
            (_view(name, tensor, name in self._local) for name, tensor in tensors.items()),
            (Frozen(name, checksum(tensor)) for name, tensor in frozen.items()),
        )
        places = enumerate(survey.layout.tensors)
        self._trained = [(i, t.name, tensors[t.name]) for i, t in places if t.trained]
        self._tensors, listed = len(survey.views), {id(t) for *_, t in self._trained}
        trainable = (n for n, t in tensors.items() if t.requires_grad and id(t) not in listed)
        self._within = [name for name in trainable if name not in self._local]
        self._owners = {
            name: owners[id(tensor)] for _, name, tensor in self._trained if id(tensor) in owners
        }
        self._strays = [(n, t) for _, n, t in self._trained if n not in self._owners]
        self._tables = {  # the buffers that may be queues
            t.name: tensors[t.name]
            for t in survey.layout.tensors
            if t.role is Role.BUFFER and t.dtype in FLOATS and len(t.shape) > 1
        }
        self._moves = Moves(self.user_model, list(frozen.values()))
        return survey

    def moved(self, steps: int | None = None) -> bool:
        found = self._moves.found(None if self._has_moved else steps)
        self._has_moved |= found
        return found or list(map(len, self._groups())) != self._groups_checked

    def stream(self, device: str) -> int | None:
        return streams.only(device) if self.optimizers else None

    def gradients(self, given: Any, optimizer: int | None) -> Gradients:
        if given is not None:
            raise Error("average_gradients() takes no gradients for a module, which has its own")
        if self._within:
            raise Error(
                f"{self._within[0]!r} shares its memory with another parameter, so its gradient "
                "cannot be averaged; tie them by using one Parameter in both places"
            )
        trained = self._trained
        if optimizer is not None:
            trained = [entry for entry in trained if self.optimizer_of(entry[1]) == optimizer]
        return gradients.gather(trained, self._tensors)

    def optimizer_of(self, name: str) -> int:
        return self._owners.get(name, 0)

    def own_state(self) -> dict[str, Any]:
        modules = {
            _plain(f"{name}."): module
            for name, module in self.user_model.named_modules()
            if type(module).get_extra_state is not torch.nn.Module.get_extra_state
        }
        return {"the model's extra state": _ExtraState(modules)} if modules else {}

    def before_first_step(self) -> None:
        self._samples = {name: sample(tensor) for name, tensor in self._tables.items()}
        if self.optimizers:
            self.optimizers.before_first_step()

    def after_first_step(self) -> list[str]:
        if self.optimizers:
            self.optimizers.after_first_step()
        samples, self._samples = self._samples.items(), {}
        return [name for name, was in samples if _partly_replaced(was, sample(self._tables[name]))]

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        modes = [(module, module.training) for module in self.user_model.modules()]
        self.user_model.eval()
        torch.clear_autocast_cache()  # it holds casts of the weights that were here before
        try:
            yield
        finally:
            torch.clear_autocast_cache()
            for module, training in modes:  # parents first; some do more than set the flag
                if module.training != training:
                    module.train(training)

    def _require_optimized_in_model(self) -> None:
        """Refuse an optimizer that trains a tensor outside the model.

        Each group is checked only once, since a parameter that is replaced later may stay in it.
        """
        known, each = set(self.user_model.parameters()), self._groups()
        new = (groups[seen:] for groups, seen in zip(each, self._groups_checked, strict=True))
        for group in itertools.chain.from_iterable(new):
            for tensor in group["params"]:
                if tensor.requires_grad and tensor not in known:
                    raise Error(
                        f"the optimizer trains a tensor of shape {list(tensor.shape)} that is not "
                        "a parameter of the model, and would never be averaged; attach a module "
                        "that holds them all, such as a torch.nn.ModuleDict"
                    )
        self._groups_checked = list(map(len, each))

    def _groups(self) -> list[list[dict[str, Any]]]:
        """The parameter groups of each optimizer."""
        return self.optimizers.groups() if self.optimizers else []


class _ExtraState:
    """What modules return from `get_extra_state`, as one object to checkpoint."""

    def __init__(self, modules: dict[str, torch.nn.Module]) -> None:
        self._modules = modules

    def state_dict(self) -> dict[str, Any]:
        return {name: module.get_extra_state() for name, module in self._modules.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, module in self._modules.items():
            module.set_extra_state(state[name])


def _plain(name: str) -> str:
    """A tensor's name without the prefix that torch.compile adds."""
    return name.replace("_orig_mod.", "")


def named_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and persistent buffers, under the names that a fresh model would load."""
    own = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
    named = {name: t for name, t in module.state_dict(keep_vars=True).items() if id(t) in own}
    listed = set(map(id, named.values()))
    named |= {name: t for name, t in module.named_parameters() if id(t) not in listed}
    for name, tensor in named.items():
        if torch.nn.parameter.is_lazy(tensor):
            raise Error(f"{name!r} is lazy; run one forward pass before training begins")
        if tensor.layout != torch.strided or tensor.device.type not in ("cpu", "cuda"):
            kind = tensor.device if tensor.layout == torch.strided else tensor.layout
            raise Error(f"{name!r} is a {kind} tensor; weights must be dense, on the CPU or a GPU")
    return {_plain(name): tensor for name, tensor in named.items()}


def _realign(tensors: Iterable[torch.Tensor]) -> None:
    """Copy weights that lie at odd addresses, as those mapped from a pretrained file may.

    Any that share memory stay, to be refused, since copies would untie them.
    """
    odd = {tensor for tensor in tensors if tensor.data_ptr() % tensor.element_size()}
    neighbours = itertools.pairwise(sorted(odd, key=torch.Tensor.data_ptr))
    if all(one.data_ptr() + one.nbytes <= other.data_ptr() for one, other in neighbours):
        for tensor in odd:
            tensor.data = tensor.detach().clone()


def _view(name: str, tensor: torch.Tensor, local: bool) -> View:
    dtype = str(tensor.dtype).removeprefix("torch.")
    if tensor.numel() and not tensor.data_ptr():
        raise Error(f"{name!r} has no memory of its own; sharded and wrapped weights cannot train")
    # The storage, since `module.to()` gives the same parameter a new one.
    address, owner = tensor.data_ptr(), tensor.untyped_storage()
    device, buffer = str(tensor.device), not isinstance(tensor, torch.nn.Parameter)
    shape, strides = tensor.shape, tensor.stride()
    return View.of(name, dtype, shape, strides, address, device, owner, buffer, local)


def _partly_replaced(before: torch.Tensor, after: torch.Tensor) -> bool:
    """Whether a buffer has changed as a queue would: in part, and not just to 0 or 1.

    A step changes all of a running statistic, and changes a mask only to 0 or 1.
    """
    new = after[(after != before) & after.isfinite()]
    return 2 * len(new) <= len(after) and bool(((new != 0) & (new != 1)).any())
