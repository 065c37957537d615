import contextlib
import shutil

import pytest

from tests.engine.backends import why_no_gpu
from tests.gateway.conftest import start_gateway, text_model  # noqa: F401


@pytest.fixture(scope="module", params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and why_no_gpu():
        pytest.skip(why_no_gpu())
    return request.param


@pytest.fixture(scope="session")
def share_kernels(tmp_path_factory):
    """Gives a cache folder the kernels that earlier tests have compiled, and keeps new ones."""
    kept = tmp_path_factory.mktemp("kernels")

    @contextlib.contextmanager
    def sharing(cache):
        shutil.copytree(kept, cache / "kernels", dirs_exist_ok=True)
        yield
        shutil.copytree(cache / "kernels", kept, dirs_exist_ok=True)

    return sharing
