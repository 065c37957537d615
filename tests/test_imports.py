"""Imports run one way: tui, gateway, engine. Nothing that serves needs torch."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = {"moe_tui": "tui", "moe_gateway": "gateway", "moe_engine": "engine"}  # from the top
REFERENCE = {"moe_engine.ops.reference", "moe_engine.ops.reference_kv"}


def modules(package):
    folder = ROOT / FOLDERS[package]
    paths = sorted((folder / package).rglob("*.py"))
    assert paths
    return {".".join(path.relative_to(folder).with_suffix("").parts): path for path in paths}


def imported(path):
    """Those inside functions too. `from a import b` gives a.b, since b may be a module."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def uses(package, forbidden):
    prefixes = tuple(f"{name}." for name in forbidden)
    return {
        module
        for module, path in modules(package).items()
        if any(f"{name}.".startswith(prefixes) for name in imported(path))
    }


@pytest.mark.parametrize("package", FOLDERS)
def test_no_package_imports_one_above_it(package):
    above = list(FOLDERS)[: list(FOLDERS).index(package)]
    assert uses(package, ["tests", "benchmarks", *above]) == set()


def test_only_the_reference_ops_import_torch():
    forbidden = ["torch", "transformers", *REFERENCE]
    assert set().union(*(uses(package, forbidden) for package in FOLDERS)) == REFERENCE


def test_no_dependency_brings_torch_in():
    """The source shows neither what a library imports nor what is imported by name."""
    names = {name.removesuffix(".__init__") for package in FOLDERS for name in modules(package)}
    names = sorted(name for name in names - REFERENCE if not name.endswith(".__main__"))
    code = "import sys; list(map(__import__, sys.argv[1:])); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code, *names], text=True).split()
    assert set(loaded) >= set(names) and "torch" not in loaded
