import contextlib

import pytest

from moe_gateway.control.client import Control
from tests.gateway.harness import Gateway
from tests.gateway.text_model import write_text_model


@pytest.fixture(scope="package")
def text_model(tmp_path_factory):
    path = tmp_path_factory.mktemp("text-model") / "scripted.gguf"
    return write_text_model(path, temp=0.7, top_p=0.95, top_k=20)


@contextlib.contextmanager
def running(folder, *flags, **options):
    with Gateway(folder, *flags, **options) as gateway:
        gateway.control = Control(folder=folder / ".local/state/moe-gateway/run")
        yield gateway.wait_until_ready()
        assert "Traceback" not in gateway.log


@pytest.fixture(scope="package")
def scripted(text_model, tmp_path_factory):
    """A gateway that says what it is told to."""
    with running(tmp_path_factory.mktemp("scripted"), "--model", text_model) as gateway:
        yield gateway


@pytest.fixture(scope="package")
def real(tiny_model, tmp_path_factory):
    """A gateway with the real engine."""
    flags = ("--model", tiny_model(), "--device", "cpu", "--set", "engine.threads=1")
    with running(tmp_path_factory.mktemp("real"), *flags, scripted=False) as gateway:
        yield gateway
