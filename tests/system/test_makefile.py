"""`make` installs again when an editable install would be out of date, and only then."""

import os
import shutil
import subprocess

import pytest

from tests.support.paths import ROOT

FILES = [
    "pyproject.toml",
    "engine/csrc/reader.cpp",
    "engine/moe_engine/include/exact.h",
    "engine/moe_engine/worker.py",
    "gateway/moe_gateway/ctl/__init__.py",
    "tui/moe_tui/cli.py",
]


def installs(checkout):
    """A `make` that runs the tests would pass on its flags, and the place of its environment."""
    command = ["make", "install", "PIP=echo pip", "MAKE=true", "DRIVER="]
    env = {"PATH": os.environ["PATH"]}
    return "pip install" in subprocess.check_output(command, cwd=checkout, env=env, text=True)


@pytest.fixture
def checkout(tmp_path):
    folder = tmp_path / "my checkout"
    (folder / ".venv").mkdir(parents=True)
    shutil.copy(ROOT / "Makefile", folder)
    for name in FILES:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    assert installs(folder)
    return folder


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("engine/moe_engine/worker.py", "engine/moe_engine/worker/__init__.py"),
        ("gateway/moe_gateway/ctl/__init__.py", "gateway/moe_gateway/ctl.py"),
        ("tui/moe_tui/cli.py", "tui/moe_tui/main.py"),
        ("engine/csrc/reader.cpp", "reader.cpp"),
    ],
)
def test_a_moved_source_is_installed_once(checkout, old, new):
    (checkout / new).parent.mkdir(exist_ok=True)
    (checkout / old).rename(checkout / new)
    assert installs(checkout) and not installs(checkout)


def test_a_moved_checkout_is_installed_once(checkout):
    moved = checkout.rename(checkout.with_name("elsewhere"))
    assert installs(moved) and not installs(moved)


def test_an_install_that_listed_no_paths_is_repeated_once(checkout):
    (checkout / ".venv/.installed").write_text("")
    assert installs(checkout) and not installs(checkout)


def test_a_new_or_edited_module_needs_no_install(checkout):
    for name in ("worker.py", "new.py"):
        (checkout / "engine/moe_engine" / name).write_text("pass\n")
    assert not installs(checkout)


@pytest.mark.parametrize("name", ["tui/moe_tui/.#cli.py", "engine/csrc/.reader.cpp.swp"])
def test_an_editors_hidden_file_may_come_and_go(checkout, name):
    (checkout / name).touch()
    (checkout / ".venv/.installed").unlink()
    assert installs(checkout)
    (checkout / name).unlink()
    assert not installs(checkout)
