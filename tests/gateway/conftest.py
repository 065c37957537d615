import contextlib

import pytest

from tests.gateway.harness import Gateway
from tests.gateway.text_model import write_text_model

CONTEXT = 200_000  # a token is a byte here, and the recorded prompts are long


@pytest.fixture(scope="session")
def text_model(tmp_path_factory):
    path = tmp_path_factory.mktemp("text-model") / "scripted.gguf"
    return write_text_model(path, temp=0.7, top_p=0.95, top_k=20)


@pytest.fixture(scope="session")
def shared_gateway(text_model, tmp_path_factory):
    flags = ("--model", text_model, "--set", f"model.context={CONTEXT}")
    with Gateway(tmp_path_factory.mktemp("gateway"), *flags) as gateway:
        yield gateway.wait_until_ready()


@pytest.fixture
def gateway(shared_gateway):
    """One process serves most tests. The prompt ends in an open <think>, as Qwen3.6's does."""
    shared_gateway.will_say("Hmm.\n</think>\n\nHello!")
    shared_gateway.forget_commands()
    seen = len(shared_gateway.log)
    yield shared_gateway
    assert "Traceback" not in shared_gateway.log[seen:]


@pytest.fixture
def start_gateway(text_model, tmp_path):
    with contextlib.ExitStack() as stack:

        def start(*flags, model=text_model, **options):
            return stack.enter_context(Gateway(tmp_path, "--model", model, *flags, **options))

        yield start


@pytest.fixture(scope="session")
def openai_client(shared_gateway):
    import openai

    with openai.OpenAI(base_url=f"{shared_gateway.url}/v1", api_key="-", max_retries=0) as client:
        yield client
