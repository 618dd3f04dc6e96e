"""Imports point one way: each layer uses only those below it."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import platoon_like

PACKAGE = Path(platoon_like.__file__).parent
LAYERS = [
    {"__main__"},
    {"cli"},
    {"__init__"},
    {"client"},
    {"launcher"},
    {"ddp"},
    {"controller", "worker"},
    {"cluster"},
    {"run"},
    {"ipc"},
    {"config"},
    {"center"},
    {"hardware"},
    {"system"},
    {"errors", "text"},
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer}


def imported(source):
    """The names that a module imports, anywhere in its text."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return names


def imported_parts(source):
    parts = [name.split(".")[1] for name in imported(source) if name.startswith("platoon_like.")]
    return {part if part in DEPTH else "__init__" for part in parts}


@pytest.mark.parametrize("part", sorted(DEPTH))
def test_a_layer_imports_only_from_those_below_it(part):
    paths = [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]
    assert paths
    for path in paths:
        others = imported_parts(path.read_text()) - {part}
        assert not {other for other in others if DEPTH[other] <= DEPTH[part]}, path


def test_every_part_of_the_package_has_a_layer():
    parts = {path.relative_to(PACKAGE).parts[0] for path in PACKAGE.rglob("*.py")}
    assert {part.removesuffix(".py") for part in parts} == set(DEPTH)


def test_importing_the_package_does_not_import_pytorch():
    code = "import sys, platoon_like; print(*sys.modules)"
    assert "torch" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()


def test_no_modules_import_each_other():
    modules = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path
        for path in PACKAGE.rglob("*.py")
    }
    graph = {
        name: {n if n in modules else n.rpartition(".")[0] for n in imported(path.read_text())}
        for name, path in modules.items()
    }
    assert "platoon_like.center.cuda" in graph["platoon_like.center.store"]
    graphlib.TopologicalSorter(graph).prepare()  # which raises with the cycle
