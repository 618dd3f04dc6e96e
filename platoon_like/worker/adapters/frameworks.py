"""Seeds, threads and models, for Python, NumPy and whichever of PyTorch and CuPy is in use."""

import contextlib
import random
import sys
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from platoon_like.errors import Error
from platoon_like.worker.adapters.arrays import ArrayModel
from platoon_like.worker.adapters.model import Model


def adapt(model: Any, optimizers: list[Any], state: Iterable[Any], local: list[str]) -> Model:
    """Wrap the script's model. `state` has its other objects, which may include optimizers."""
    if isinstance(model, Mapping):
        if optimizers:
            raise Error("a dict of arrays takes no optimizer; read worker.eta in the loop")
        return ArrayModel(model, local)
    if if_pytorch() and isinstance(model, sys.modules["torch"].nn.Module):
        from platoon_like.worker.adapters.torch.module import ModuleModel

        return ModuleModel(model, optimizers, state, local)
    raise Error(
        f"attach() takes a torch.nn.Module or a dict of arrays, not a {type(model).__name__}"
    )


def select(device: str) -> None:
    if device != "cpu":
        from platoon_like.center import cuda

        cuda.select(device)
    if (pytorch := if_pytorch()) and pytorch.has_gpus():
        pytorch.select(device)


def drop_state(thing: Any) -> None:
    """Free an optimizer's tensors, before others are loaded in their place."""
    if _is_optimizer(thing):
        from platoon_like.worker.adapters.torch.optimizer import innermost

        innermost(thing).state.clear()


def load_state(thing: Any, state: Any) -> None:
    if _is_optimizer(thing):
        from platoon_like.worker.adapters.torch import late_groups

        late_groups.load(thing, state)
    else:
        thing.load_state_dict(state)


def _is_optimizer(thing: Any) -> bool:
    return bool(if_pytorch()) and isinstance(thing, sys.modules["torch"].optim.Optimizer)


def limit_threads(count: int) -> None:
    if pytorch := if_pytorch():
        pytorch.limit_threads(count)


def seed(value: int) -> None:
    random.seed(value)
    np.random.seed(value)
    if pytorch := if_pytorch():
        pytorch.seed(value)


def generator_digests() -> dict[str, int]:
    """A digest of each random generator, which is equal in two workers that seeded it alike."""
    numpy_state: Any = np.random.get_state(legacy=False)
    digests = {
        "random": hash(random.getstate()[1][:-1]),
        "numpy.random": zlib.crc32(repr(numpy_state["state"].get("key", numpy_state)).encode()),
    }
    if pytorch := if_pytorch():
        digests["torch"] = pytorch.generator_digest()
    return digests


def random_state(device: str) -> dict[str, Any]:
    state = {"random": random.getstate(), "numpy": np.random.get_state(legacy=False)}
    return state | ({"torch": module.random_state(device)} if (module := if_pytorch()) else {})


def set_random_state(state: Mapping[str, Any], device: str) -> None:
    random.setstate(state["random"])
    np.random.set_state(state["numpy"])
    if "torch" in state and (pytorch := if_pytorch()):
        pytorch.set_random_state(state["torch"], device)


@contextlib.contextmanager
def keeping_random_state(device: str) -> Iterator[None]:
    state = random_state(device)
    try:
        yield
    finally:
        set_random_state(state, device)


def if_pytorch() -> Any:
    """Return our module torch/library.py if the script has imported PyTorch, and else None."""
    if "torch" not in sys.modules:
        return None
    from platoon_like.worker.adapters.torch import library as pytorch

    return pytorch
