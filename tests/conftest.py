import functools
from pathlib import Path

import pytest

from benchmarks.standin.variants import write_tiny

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """`tiny_model(variant)` is the path of a random model. Tests share it: copy before editing."""
    folder = tmp_path_factory.mktemp("models")

    @functools.cache
    def written(variant):
        return write_tiny(folder / f"{variant}.gguf", variant)

    yield lambda variant="default": written(variant)
    for path in folder.glob("*.gguf"):  # 700 MB in all, and pytest keeps three runs' folders
        path.unlink()


@pytest.fixture(scope="session")
def shared_folder():
    """Third-party reference files, which the repository does not hold."""
    if not (SHARED / "model").is_dir():
        pytest.skip("needs the reference files in ../shared")
    return SHARED
