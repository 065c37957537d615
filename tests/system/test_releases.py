"""The files that earlier releases stored still open. If one fails, fix the reader, not the file."""

import tarfile

import pytest

from standins import qwen
from standins.variants import draft_alone
from standins.writer import write_standin
from tests.support.engine.driver import relative_error
from tests.support.engine.scheduler_rig import files_in, rig
from tests.support.engine.small_models import HYBRID
from tests.support.gateway.forced_daemon import Daemon
from tests.support.paths import SUPPORT
from tests.support.stored.release_files import (
    HEADERS,
    PROMPT,
    QUESTION,
    SETUPS,
    TOOLS,
    engine_settings,
)


def unpack(name, folder):
    with tarfile.open(SUPPORT / "stored/releases" / f"{name}.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # 3.11.4 and later
        archive.extractall(folder)
    for path in folder.rglob("*"):  # as if they had been used today
        if path.suffix in (".checkpoint", ".session"):
            path.touch()


def most_error(kv_type):
    """Of resumed logits against cold ones. Those releases rounded activations in other groups,
    which moves some codes of a coarse KV type and costs up to 0.05. Another past costs over 0.2."""
    return 0.08 if kv_type in ("q4_0", "tq3") else 0.03


@pytest.fixture(params=["version-1", "version-2"])
def stored(request, tmp_path):
    unpack(request.param, tmp_path)
    (tmp_path / "timeless").touch()
    return tmp_path


@pytest.mark.parametrize(
    ("backend", "kv_type", "drafts"),
    [*((*setup, 0) for setup in SETUPS), ("cpu", "q8_0", None), ("emulated", "q8_0", None)],
)
def test_pages_and_states_mean_what_they_meant(stored, backend, kv_type, drafts):
    settings = engine_settings(stored, kv_type) | {"draft_tokens": drafts}
    if drafts is None:
        write_standin(stored / "mtp-model.gguf", draft_alone(qwen.blueprint(HYBRID)))
    with rig(stored / "model.gguf", stored / "engine", backend, crash=True, **settings) as r:
        assert bool(r.runner.model.draft_head) == (drafts is None)
        resumed, logits = r.first_logits([*PROMPT, 5])
    with rig(stored / "model.gguf", kv_type=kv_type) as r:
        _, expected = r.first_logits([*PROMPT, 5])
    assert resumed.cached == len(PROMPT)
    assert relative_error(logits, expected) < most_error(kv_type)


def test_a_conversation_goes_on(stored):
    call = {"id": "c", "function": {"name": "write", "arguments": '{"path":"a","text":"b"}'}}
    returned = [
        {"role": "assistant", "content": "Writing.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "ok"},
    ]
    with Daemon(stored, stored / "model.gguf") as daemon:
        (before,) = daemon.sessions()
        usage = daemon.chat(QUESTION + returned, headers=HEADERS, tools=TOOLS)
        last = before["last"]
        assert usage.cached == last["prompt_tokens"] + last["output_tokens"] - 1
        assert [(s["name"], s["requests"]) for s in daemon.sessions()] == [("kept", 2)]
        assert "dropped" not in daemon.log


@pytest.mark.parametrize("drafts", [0, None])
@pytest.mark.parametrize("kv_type", ["q8_0", "tq3"], ids=["saved with drafts", "saved without"])
def test_the_first_releases_checkpoints_serve_with_the_head_and_without(tmp_path, kv_type, drafts):
    unpack("with-a-head", tmp_path)
    settings = {"kv_type": kv_type, "draft_tokens": drafts}
    with rig(tmp_path / "model.gguf", tmp_path / "engine", crash=True, **settings) as r:
        assert bool(r.runner.model.draft_head) == (drafts is None)
        resumed, logits = r.first_logits([*PROMPT, 5])
        _, expected = r.first_logits([*PROMPT, 5], scope="another key")
        r.drop("old")
        assert (resumed.cached, r.ask([*PROMPT, 6]).cached) == (len(PROMPT), 0)
    assert relative_error(logits, expected) < 0.03


WINDOW_PROMPT = list(range(100, 370))  # what the session "old" of a tiny gpt-oss left


@pytest.fixture
def paged(tmp_path):
    """Checkpoints of release 0.1.0, whose pages hold the layers with sliding windows too."""
    unpack("windows-in-pages", tmp_path)
    return tmp_path / "model.gguf", tmp_path / "engine"


@pytest.mark.parametrize("kv_type", ["q8_0", "tq3"])
@pytest.mark.parametrize("shared", [270, 192, 77])
def test_pages_that_hold_windows_still_resume_at_any_token(paged, kv_type, shared):
    prompt = [*WINDOW_PROMPT[:shared], 5]
    with rig(*paged, crash=True, kv_type=kv_type) as r:
        resumed, logits = r.first_logits(prompt)
        cold, expected = r.first_logits(prompt, scope="another key")
    assert (resumed.cached, cold.cached) == (shared, 0)
    assert relative_error(logits, expected) < most_error(kv_type)


def test_such_a_conversation_goes_on_in_todays_layout(paged):
    earlier = {path.name: path.read_bytes() for path in files_in(paged[1])}
    with rig(*paged) as r:
        first = r.ask([*WINDOW_PROMPT, 5])
    for path in files_in(paged[1]):
        if path.name in earlier:
            assert path.read_bytes() == earlier.pop(path.name)
            path.unlink()
    assert not earlier
    with rig(*paged) as r:
        assert r.ask([*first.history, 6]).cached == len(first.history) - 1


@pytest.mark.parametrize("fate", ["damaged", "deleted", "dropped"])
def test_such_pages_are_passed_over_once_they_are(paged, fate):
    with rig(*paged) as r:
        for path in files_in(paged[1], "*.blob"):
            if fate == "damaged":
                path.write_bytes(path.read_bytes()[::-1])
            elif fate == "deleted":
                path.unlink()
        if fate == "dropped":
            r.drop("old")
        reply = r.ask(WINDOW_PROMPT)
        assert (reply.cached, reply.logprobs) == (0, r.ask(WINDOW_PROMPT, scope="cold").logprobs)
        r.audit()
