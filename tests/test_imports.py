"""Imports run one way: tui, gateway, engine. Nothing that serves needs torch."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = {"moe_tui": "tui", "moe_gateway": "gateway", "moe_engine": "engine"}  # from the top
REFERENCE = {
    "moe_engine.backends.reference.ops",
    "moe_engine.backends.reference.kv",
    "moe_engine.backends.reference.attention",
    "moe_engine.backends.reference.entries",
    "moe_engine.backends.reference.indexer",
    "moe_engine.backends.reference.streams",
    "moe_engine.backends.reference.views",
    "moe_engine.backends.reference.vision",
    "moe_engine.backends.reference.latent",
    "moe_engine.layer_check",
}
# Each folder or module imports only those after it.
ORDER = {
    "moe_engine": """
        layer_check
        worker scheduler sandbox planning backends checkpoints runner models ops experts sampling
        cache_folder text model_file memory protocol host arithmetic errors
        _native
    """,
    "moe_gateway": """
        __main__ cli daemon ctl control api chat_page systemd relay serving request_log client
        sessions prompts replies status images workers library config conversation json_input
        terminal version
    """,
}
OPEN_TO_THE_GATEWAY = """
    planning.forecast cache_folder text model_file protocol host arithmetic errors experts.suite
"""
ALSO_OPEN_TO = {
    "ctl.doctor": """
        backends.bandwidth backends.cuda.probe backends.cuda.driver.CudaError
        backends.card_memory backends.cuda.pin_cap
        backends.cuda.card_traits backends.cuda.self_test.verdict.known_complaints
        memory.arena.OutOfMemory sandbox.landlock _native
    """,  # it tries the card, the disk and the sandbox as the engine would
    "ctl.plan.report": "memory.base.mebibytes",
    "ctl.suite": "experts.simulation",
    "images.decoder_process": "sandbox.landlock sandbox.policy sandbox.seccomp",
    "systemd.__main__": "sandbox.cuda",
    "systemd.suspend": "sandbox.cuda",
    "systemd.exposure": "_native",  # for the path of its file
    "systemd.other_home": "sandbox.landlock",
    "relay.reply": "sampling.constraints",  # it takes the worker's place
    "serving.model": "models.check_supported",
    "library.hub": "models.build_model",
    "library.entry": "models.build_model",
}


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
    assert uses(package, ["tests", "benchmarks", "standins", *above]) == set()


def folder_of(name):
    return name.split(".")[1]


@pytest.mark.parametrize("package", ORDER)
def test_each_folder_imports_only_those_below_it(package):
    order = ORDER[package].split()
    found = {name: path for name, path in modules(package).items() if folder_of(name) != "__init__"}
    assert set(map(folder_of, found)) <= set(order)
    upward = [
        f"{module} imports {name}"
        for module, path in found.items()
        for name in imported(path)
        if name.startswith(f"{package}.")
        and order.index(folder_of(name)) < order.index(folder_of(module))
    ]
    assert upward == []


@pytest.mark.parametrize("package", ["moe_gateway", "moe_tui"])
def test_the_gateway_imports_only_what_the_engine_opens_to_it(package):
    def is_open(name, module):
        parts = OPEN_TO_THE_GATEWAY.split()
        for importer, more in ALSO_OPEN_TO.items():
            if f"{module}.".startswith(f"moe_gateway.{importer}."):
                parts += more.split()
        return f"{name}.".startswith(tuple(f"moe_engine.{part}." for part in parts))

    closed = [
        f"{module} imports {name}"
        for module, path in modules(package).items()
        for name in imported(path)
        if name.startswith("moe_engine.") and not is_open(name, module)
    ]
    assert closed == []


def test_benchmarks_use_the_tests_rigs_and_never_the_reverse():
    def tops(folder):
        paths = (ROOT / folder).rglob("*.py")
        return {name.partition(".")[0] for path in paths for name in imported(path)}

    assert "benchmarks" not in tops("tests")
    assert not tops("standins") & {"benchmarks", "tests"}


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
