"""The optional dependencies, by the extra that installs them."""

import importlib.util

from platoon_like.errors import UsageError

_MODULES = {
    "report": ("matplotlib", "jinja2"),
    "sweep": ("matplotlib", "jinja2", "optuna"),
    "tensorboard": ("tensorboard",),
    "torch": ("torch",),
}


def require(extra: str, purpose: str) -> None:
    """Raise a UsageError that names `purpose` unless the extra is installed. Import nothing."""
    if missing := [name for name in _MODULES[extra] if importlib.util.find_spec(name) is None]:
        raise UsageError(
            f"{purpose} needs {' and '.join(missing)}: pip install 'platoon_like[{extra}]'"
        )
