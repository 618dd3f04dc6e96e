"""Reading a script's sources, to tell before it starts whether it can make a Worker."""

import ast
import importlib.machinery
import importlib.util
import re
import sys
from collections.abc import Iterator
from pathlib import Path

FOR_TORCHRUN = re.compile(rb"init_process_group|DistributedDataParallel|[\"'](LOCAL_)?RANK[\"']")
HIDDEN_IMPORTS = re.compile(rb"sys\.path|importlib|runpy|__import__|hydra|from \.")


def main_file(name: str, module: bool) -> Path | None:
    if not module:
        return Path(name)
    top, *rest = name.split(".")
    places = (place.joinpath(*rest) for place in _places(top, Path.cwd()))
    files = (file for place in places for file in (place.with_suffix(".py"), place / "__main__.py"))
    return next(filter(Path.is_file, files), None)


def is_for_torchrun(script: Path) -> bool:
    return bool(FOR_TORCHRUN.search(script.read_bytes()))


def names_this_package(script: Path, folder: Path) -> bool | None:
    """Whether the script, or a module that it imports, mentions platoon_like.

    Returns None if no mention was found, but some import could not be followed. `folder` is the
    first entry of the script's `sys.path`.
    """
    files, seen, sure = [script], set(sys.stdlib_module_names), True
    if (script.parent / "__init__.py").exists():
        files += {*script.parent.rglob("*.py")} - {script}
    for file in files:
        if b"platoon_like" in (source := file.read_bytes()):
            return True
        if "site-packages" not in file.parts or file == script:
            sure &= not HIDDEN_IMPORTS.search(source)
            for name in _imported(source) - seen:
                seen.add(name)
                sure &= bool(places := list(_places(name, folder)))
                files += (f for at in places for f in (at, *at.rglob("*.py")) if f.is_file())
    return False if sure else None


def _imported(source: bytes) -> set[str]:
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):  # Python reports these when it runs the script
        return set()
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module]
    return {name.partition(".")[0] for name in names}


def _places(name: str, folder: Path) -> Iterator[Path]:
    """Yield a top-level module's file, or a package's folders, without importing it."""
    beside = importlib.machinery.PathFinder.find_spec(name, [str(folder)])
    if name != "__main__" and (spec := beside or importlib.util.find_spec(name)):
        yield from map(Path, spec.submodule_search_locations or filter(None, [spec.origin]))
