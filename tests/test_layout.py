"""The tests mirror the source, and the build files name only what exists."""

import re

import pytest

from tests.support.fixtures import quick
from tests.support.lists import listed
from tests.support.paths import ROOT

SOURCES = {"engine": "engine/moe_engine", "gateway": "gateway/moe_gateway", "tui": "tui/moe_tui"}
PATH = re.compile(r"(?<![\w/])(?:tests|benchmarks|engine|gateway|tui)/[\w/.-]*\w")
MODULE = re.compile(r"\b(?:tests|benchmarks|moe_engine|moe_gateway|moe_tui)(?:\.\w+)+")
IMPORT_OF_A_TEST = re.compile(r"^\s*(?:from|import) (?:tests|benchmarks)\b.*\btest_.*", re.M)


def test_each_folder_of_tests_mirrors_a_folder_of_the_source():
    strays = []
    for path in (ROOT / "tests").glob("*/**/test_*.py"):
        top, *folders = path.parent.relative_to(ROOT / "tests").parts
        mirrors = top in SOURCES and ROOT.joinpath(SOURCES[top], *folders).is_dir()
        if top != "system" and not mirrors:
            strays.append(path)
    assert strays == []


def test_nothing_imports_a_test_module():
    """What several tests need belongs in tests/support."""
    paths = [*(ROOT / "tests").rglob("*.py"), *(ROOT / "benchmarks").rglob("*.py")]
    assert [line for path in paths for line in IMPORT_OF_A_TEST.findall(path.read_text())] == []


def module_exists(name):
    path = name.replace(".", "/")
    folders = [ROOT, *(ROOT / top for top in SOURCES)]
    return any((folder / path).is_dir() or (folder / f"{path}.py").is_file() for folder in folders)


@pytest.mark.parametrize("file", ["Makefile", ".ci/run", "pyproject.toml"])
def test_a_build_file_names_only_paths_and_modules_that_exist(file):
    text = (ROOT / file).read_text()
    paths = PATH.findall(text)
    modules = MODULE.findall(text)
    assert paths or modules
    assert [path for path in paths if not (ROOT / path).exists()] == []
    assert [name for name in modules if not module_exists(name)] == []


def test_the_lists_of_tests_name_tests_that_exist():
    def exists(entry):
        path, _, name = entry.partition("::")
        if not (ROOT / path).exists():
            return False
        return not name or f"def {name}(" in (ROOT / path).read_text()

    sanitized = [line.split()[0] for line in listed("sanitized.txt")]
    assert [
        entry for entry in (*quick.SLOW, *quick.ALWAYS_QUICK, *sanitized) if not exists(entry)
    ] == []
