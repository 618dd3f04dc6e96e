"""A dict of NumPy or CuPy arrays as a model."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np

from platoon_like.errors import Error
from platoon_like.worker.adapters.model import Gradients, Survey, View, local_names


class ArrayModel:
    optimizers = None
    unoptimized: str | None = None

    def __init__(self, arrays: Mapping[str, Any], local: Iterable[str] = ()) -> None:
        self.user_model, self._local = arrays, local_names(local, list(map(str, arrays)))
        self._surveyed: list[Any] = []  # held, so that their ids are not reused
        self._ids: list[int] = []

    def survey(self) -> Survey:
        self._surveyed = list(self.user_model.values())
        self._ids = list(map(id, self._surveyed))
        arrays = self.user_model.items()
        self._survey = Survey.of(_view(name, array, name in self._local) for name, array in arrays)
        return self._survey

    def moved(self, steps: int | None = None) -> bool:
        return list(map(id, self.user_model.values())) != self._ids

    def stream(self, device: str) -> None:
        return None

    def gradients(self, given: Any, optimizer: int | None) -> Gradients:
        if not isinstance(given, MutableMapping):
            raise Error(
                "average_gradients() needs a dict of gradients, named as the model's arrays"
            )
        views = self._survey.views
        if strays := given.keys() - {view.tensor.name for view in views if view.tensor.trained}:
            raise Error(
                f"there is a gradient for {min(map(repr, strays))}, which is not a floating-point "
                "array of the model with memory of its own"
            )
        addresses, unused = [0] * len(views), 0
        for index, view in enumerate(views):
            if view.tensor.trained:
                unused |= ((name := view.tensor.name) not in given) << index
                given[name] = _laid_out_as(view, given.get(name))
                addresses[index] = _address(given[name])

        def forget(bits: int) -> None:
            for index, view in enumerate(views):
                if bits >> index & 1:
                    del given[view.tensor.name]

        @contextlib.contextmanager
        def set_aside() -> Iterator[None]:
            kept = {name: (array, array.copy()) for name, array in given.items()}
            yield
            for name, (array, values) in kept.items():
                given[name], array[...] = array, values

        return Gradients(addresses, unused, forget, set_aside, may_overflow=False)

    def optimizer_of(self, name: str) -> int:
        return 0

    def own_state(self) -> dict[str, Any]:
        return {}

    def before_first_step(self) -> None:
        """Arrays have neither an optimizer nor buffers to watch."""

    def after_first_step(self) -> list[str]:
        return []

    def evaluating(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


def _laid_out_as(view: View, gradient: Any) -> Any:
    weights = view.owner
    if gradient is not None and (shape := np.shape(gradient)) != weights.shape:
        raise Error(
            f"{view.tensor.name!r} has shape {list(weights.shape)}, and its gradient {list(shape)}"
        )
    same_kind = type(gradient) is type(weights) and gradient.dtype == weights.dtype
    read_only = isinstance(gradient, np.ndarray) and not gradient.flags.writeable
    if same_kind and gradient.strides == weights.strides and not read_only:
        return gradient
    copy = np.zeros_like(weights)  # CuPy answers this call for its own arrays
    if gradient is not None:
        copy[...] = gradient
    return copy


def _address(array: Any) -> int:
    return int(array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr)


def _view(name: str, array: Any, local: bool) -> View:
    if not isinstance(name, str):
        raise Error(f"the model's keys must be strings, not {name!r}")
    if isinstance(array, np.ndarray):
        if not (array.flags.writeable and array.dtype.isnative):
            raise Error(f"{name!r} is read-only or byte-swapped; attach a plain copy of it")
        device = "cpu"
    elif type(array).__module__.partition(".")[0] == "cupy":
        device = f"cuda:{array.device.id}"
    else:
        raise Error(
            f"{name!r} is a {type(array).__name__}; attach a torch.nn.Module itself, "
            "or a dict of NumPy or CuPy arrays"
        )
    strides = [stride / max(array.itemsize, 1) for stride in array.strides]
    dtype, address = array.dtype.name, _address(array)
    return View.of(name, dtype, array.shape, strides, address, device, array, local=local)
