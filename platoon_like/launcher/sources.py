"""What a script's sources tell before it is started."""

import ast
import importlib.machinery
import importlib.util
import re
import sys
from collections.abc import Iterator
from pathlib import Path

FOR_TORCHRUN = re.compile(rb"init_process_group|DistributedDataParallel|[\"'](LOCAL_)?RANK[\"']")


def main_file(name: str, module: bool) -> Path | None:
    if not module:
        return Path(name)
    top, *rest = name.split(".")
    places = (place.joinpath(*rest) for place in _places(top, Path.cwd()))
    files = (file for place in places for file in (place.with_suffix(".py"), place / "__main__.py"))
    return next(filter(Path.is_file, files), None)


def is_for_torchrun(script: Path) -> bool:
    return bool(FOR_TORCHRUN.search(script.read_bytes()))


def may_make_a_worker(script: Path, folder: Path) -> bool:
    """Whether it names this package, or something does that it imports. `folder` is on its path."""
    files, seen = [script], set(sys.stdlib_module_names)
    for file in files:
        if b"platoon_like" in (source := file.read_bytes()):
            return True
        if "site-packages" not in file.parts or file == script:
            for name in _imported(source) - seen:
                seen.add(name)
                for place in _places(name, folder):
                    files += filter(Path.is_file, [place, *place.rglob("*.py")])
    return False


def _imported(source: bytes) -> set[str]:
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):  # which Python will show
        return set()
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module]
    return {name.partition(".")[0] for name in names}


def _places(name: str, folder: Path) -> Iterator[Path]:
    """A top-level module's file, or a package's folders. Nothing is imported."""
    beside = importlib.machinery.PathFinder.find_spec(name, [str(folder)])
    if name != "__main__" and (spec := beside or importlib.util.find_spec(name)):
        yield from map(Path, spec.submodule_search_locations or filter(None, [spec.origin]))
