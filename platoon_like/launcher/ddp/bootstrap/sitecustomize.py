"""Python runs this as each rank starts, since our launcher has put it on PYTHONPATH.

So the script is started exactly as its own launcher would. It may also set variables before it
imports PyTorch, since nothing of ours is imported until it makes an optimizer or a DDP module.
"""

import atexit
import contextlib
import functools
import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

PR_SET_PDEATHSIG, SIGKILL = 1, 9

_config, _run, _launcher = (
    os.environ.get(f"_PLATOON_LIKE_DDP_{name}", "") for name in ("CONFIG", "RUN", "LAUNCHER")
)
_at_exit = contextlib.ExitStack()
atexit.register(_at_exit.close)  # now, so that it follows the script's handlers, which may save


class AfterTorch:
    """A finder that only adds to what importing PyTorch does."""

    is_searching = False

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        if name != "torch" or self.is_searching:
            return None
        self.is_searching = True
        spec: Any = importlib.util.find_spec(name)
        self.is_searching = False
        if spec and spec.loader:
            spec.loader.exec_module = functools.partial(self._execute, spec.loader.exec_module)
        found: importlib.machinery.ModuleSpec | None = spec
        return found

    def _execute(self, execute: Any, torch: ModuleType) -> None:
        execute(torch)
        _install_at_first_use([torch.optim.Optimizer, torch.nn.parallel.DistributedDataParallel])


def _install_at_first_use(classes: list[Any]) -> None:
    constructors, waiting = {each: each.__init__ for each in classes}, [True]

    def wrap(owner: Any) -> Any:
        @functools.wraps(constructors[owner])
        def construct(*args: Any, **kwargs: Any) -> None:
            if not waiting:  # another library has wrapped this in turn
                return constructors[owner](*args, **kwargs)  # type: ignore[no-any-return]
            waiting.clear()
            importlib.import_module("platoon_like.ddp.patches").install(_at_exit, _config, _run)
            return owner.__init__(*args, **kwargs)  # type: ignore[no-any-return]

        return construct

    for owner in classes:
        owner.__init__ = wrap(owner)


def _run_the_one_that_this_hides() -> None:
    sys.path.remove(str(Path(__file__).parent))
    if (spec := importlib.machinery.PathFinder.find_spec(__name__)) and spec.loader:
        sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if _launcher == str(os.getppid()):  # no rank outlives a launcher that is killed
    importlib.import_module("ctypes").CDLL(None).prctl(PR_SET_PDEATHSIG, SIGKILL)
if _config and importlib.util.find_spec("platoon_like"):  # a wrapper may start another Python
    sys.meta_path.insert(0, AfterTorch())
    if _run and "RANK" in os.environ:
        with contextlib.suppress(OSError):
            Path(_run, ".loaded").touch()
_run_the_one_that_this_hides()
