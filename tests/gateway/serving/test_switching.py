"""Several models behind one gateway, over the scripted worker."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anthropic
import openai
import pytest

from moe_gateway.client.control import Refusal
from moe_gateway.client.public_api import PublicApi
from moe_gateway.ctl.chat.dialogue import Dialogue
from tests.support.appliance.appliance import moe_ctl
from tests.support.engine.small_models import write_hybrid
from tests.support.gateway.harness import (
    BODIES,
    CHAT,
    HELLO,
    MESSAGES,
    RESPONSES,
    Gateway,
    control_of,
    eventually,
    frames,
)
from tests.support.gateway.text_model import STRICT_TEMPLATE

pytestmark = pytest.mark.slow

CONFIG = """
[models.second]
model.context = 512
sampling.temperature = 0.25
[models.secnod]
model.context = 64
"""
LONG = [{"role": "user", "content": "marmot " * 40}]  # long enough for its session to get a file


class Switching(Gateway):
    def status(self):
        return self.http.get("/status").json()

    def control(self, method, route, body=None):
        return control_of(self.folder).ask(method, route, body, seconds=60)

    @property
    def loads(self):
        return [Path(load["settings"]["model_path"]).stem for load in self.commands("Load")]


@pytest.fixture(scope="module")
def running(tmp_path_factory, talker):
    home = tmp_path_factory.mktemp("switching")
    models = home / ".local/share/moe-gateway/models"
    models.mkdir(parents=True)
    write_hybrid(models / "second.gguf", template="SECOND" + STRICT_TEMPLATE)
    (models / "another.gguf").write_bytes(talker.read_bytes())
    (models / "damaged.gguf").write_bytes(talker.read_bytes()[:-100])
    (models / "latin\udce9.gguf").write_bytes(talker.read_bytes())
    (home / "config.toml").write_text(CONFIG)
    flags = ["--model", talker, "--config", home / "config.toml"]
    with Switching(home, *flags, environment={"HEARTBEAT_SECONDS": "0.05"}) as gateway:
        yield gateway.wait_until_ready()


@pytest.fixture
def gateway(running):
    """With the default model loaded."""
    running.script()
    running.control("POST", "/models/use?name=talker")
    running.forget_commands()
    return running


def test_the_list_has_the_default_first_and_only_what_can_be_served(gateway):
    listed = gateway.http.get("/v1/models").json()["data"]
    assert [model["id"] for model in listed] == ["talker", "another", "second"]
    assert gateway.http.get("/v1/models/second").json()["context_length"] == 512
    assert gateway.http.get("/v1/models/gpt-5").json()["id"] == "talker"


def test_chat_and_connect_take_the_short_name_that_pull_took(gateway, talker):
    pulled = gateway.folder / ".local/share/moe-gateway/models/gpt-oss-20b-MXFP4.gguf"
    pulled.write_bytes(talker.read_bytes())
    try:
        setup = moe_ctl(gateway.folder, "connect", "claude", "--model", "gpt-oss-20b").stdout
        assert "ANTHROPIC_MODEL=gpt-oss-20b-MXFP4 " in setup
        dialogue = Dialogue(PublicApi(gateway.url))
        dialogue.choose("GPT-OSS-20b")
        assert dialogue.model == "gpt-oss-20b-MXFP4"
    finally:
        pulled.unlink()


def test_a_table_for_no_model_is_pointed_out(running):
    assert "settings for 'secnod', but no model has that name" in running.log


def test_a_name_that_is_not_installed_gets_the_default(gateway):
    path = gateway.folder / ".local/share/moe-gateway/models/second.gguf"
    for name in ("claude-sonnet-4-5", str(path), "../models/second.gguf", "sec*", "x" * 9999):
        assert gateway.ask(CHAT, model=name)["model"] == "talker"
    assert gateway.loads == []


def test_a_model_is_served_with_its_own_template_and_settings(gateway):
    assert gateway.ask(CHAT, model="Second:latest")["model"] == "second"
    request = gateway.request
    text = gateway.ask("/detokenize", model="second", tokens=request["prompt"])["content"]
    assert text.startswith("SECOND") and request["sampling"]["temperature"] == 0.25
    assert gateway.status()["context"] == 512
    with pytest.raises(Refusal, match="second has its own sampling"):
        gateway.control("POST", "/settings", {"set": {"sampling.temperature": "1"}})
    assert gateway.ask(CHAT)["model"] == "talker"
    assert not gateway.prompt.startswith("SECOND")
    assert gateway.request["sampling"]["temperature"] != 0.25
    assert gateway.loads == ["second", "talker"]


def test_a_request_that_waits_for_its_model_is_listed_and_can_be_cancelled(gateway):
    gateway.will_say("", then="hang")
    with ThreadPoolExecutor(1) as thread, gateway.open_stream("/completion"):
        reply = thread.submit(gateway.post, CHAT, {"x-session-id": "patient"}, model="second")
        (waiting,) = eventually(lambda: gateway.control("GET", "/requests")["waiting"])
        listed = moe_ctl(gateway.folder, "requests").stdout
        assert listed.endswith(f"waiting: for second, in session {waiting['session']}\n")
        assert gateway.control("POST", "/sessions/cancel?id=patient") == {"cancelled": 1}
        assert "was cancelled" in reply.result().json()["error"]["message"]
    assert gateway.control("GET", "/requests")["waiting"] == gateway.loads == []


def test_streams_of_every_api_get_heartbeats_while_a_reply_in_flight_finishes(gateway):
    def stream(path):
        with gateway.open_stream(path, model="second") as response:
            events = []
            for event in frames(response.iter_lines()):
                events.append(event)
                beats[path] = len(events)
            return events

    def with_openai():
        client = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="-", max_retries=0)
        with client.responses.stream(model="second", input="Hi") as response:
            return response.get_final_response().output_text

    def with_anthropic():
        client = anthropic.Anthropic(base_url=gateway.url, api_key="-", max_retries=0)
        with client.messages.stream(model="second", messages=HELLO, max_tokens=9) as response:
            message = response.get_final_message()
        return "".join(block.text for block in message.content), message.usage

    beats = dict.fromkeys(BODIES, 0)
    gateway.script(replies=[{"when": "endless", "text": "", "then": "hang"}, {"text": "OK"}])
    with ThreadPoolExecutor(8) as threads:
        with gateway.open_stream("/completion", prompt="endless"):
            eventually(lambda: gateway.commands("Generate"))
            streams = {path: threads.submit(stream, path) for path in BODIES}
            whole = threads.submit(gateway.post, CHAT, model="second")
            sdks = [threads.submit(with_openai), threads.submit(with_anthropic)]
            eventually(lambda: gateway.status()["waiting_for_model"] == 8)
            before = min(beats.values())
            eventually(lambda: min(beats.values()) > before + 30)
            assert gateway.loads == [] and gateway.status()["requests"] == 1
        events = {path: stream.result() for path, stream in streams.items()}
    assert gateway.loads == ["second"]
    assert whole.result().text.startswith(" ") and whole.result().json()["model"] == "second"

    for path in (CHAT, "/v1/completions"):
        assert len({(event["id"], event["model"]) for event in events[path]}) == 1
        assert events[path][-1]["choices"][0]["finish_reason"] == "stop"
    assert sum("role" in event["choices"][0]["delta"] for event in events[CHAT]) == 1
    kinds = [event["type"] for event in events[MESSAGES]]
    assert kinds.count("message_start") == 1 and kinds[-1] == "message_stop"
    assert kinds.count("content_block_start") == kinds.count("content_block_stop")
    numbers = [event["sequence_number"] for event in events[RESPONSES]]
    assert numbers == list(range(len(numbers)))
    assert len({e["response"]["id"] for e in events[RESPONSES] if "response" in e}) == 1
    assert "".join(event["content"] for event in events["/completion"]) == "OK"
    assert sdks[0].exception() is None
    text, usage = sdks[1].result()
    assert text == "OK" and usage.input_tokens + usage.cache_read_input_tokens > 0


def test_a_refusal_after_the_heartbeats_comes_in_the_body(gateway):
    too_long = [{"role": "user", "content": "marmot " * 600}]
    gateway.script(hold_load=True)
    with (
        gateway.open_stream(CHAT, model="second", messages=too_long) as chat,
        gateway.open_stream(RESPONSES, model="second", input=too_long) as responses,
        gateway.open_stream(CHAT, model="second", messages=too_long, stream=False) as whole,
    ):
        status = gateway.status()
        assert (status["state"], status["model"]["name"]) == ("loading", "second")
        assert gateway.http.get("/health").status_code == 200
        gateway.script()
        errors = [
            list(frames(chat.iter_lines()))[-1]["error"],
            list(frames(responses.iter_lines()))[-1]["response"]["error"],
            json.loads(whole.read())["error"],
        ]
    assert [error["code"] for error in errors] == ["context_length_exceeded"] * 3


def test_a_client_that_leaves_the_queue_causes_no_load(gateway):
    gateway.will_say("", then="hang")
    with gateway.open_stream(CHAT):
        with gateway.open_stream(CHAT, model="second"):
            assert gateway.status()["waiting_for_model"] == 1
        eventually(lambda: gateway.status()["waiting_for_model"] == 0)
    gateway.script()
    gateway.ask(CHAT)
    assert gateway.loads == []


@pytest.mark.parametrize(("name", "why"), [("damaged", "is cut short"), ("latin\ufffd", "UTF-8")])
def test_a_damaged_file_is_refused_without_unloading_anything(gateway, name, why):
    pid = gateway.status()["worker_pid"]
    response = gateway.post(CHAT, model=name)
    assert response.status_code == 400 and why in response.text
    assert gateway.status()["worker_pid"] == pid


def test_a_model_that_fails_to_load_fails_only_its_own_requests(gateway):
    gateway.script(fatal="too little memory", fatal_for="another", hold_load=True)
    with gateway.open_stream(CHAT, model="another") as failing, gateway.open_stream(CHAT) as other:
        gateway.script(fatal="too little memory", fatal_for="another")
        error = list(frames(failing.iter_lines()))[-1]["error"]
        assert error["message"] == "another could not be loaded: too little memory"
        assert list(frames(other.iter_lines()))[-1]["choices"][0]["finish_reason"] == "stop"
    assert "error" in gateway.stream(CHAT, model="another")[-1]
    eventually(lambda: gateway.status()["state"] == "asleep")
    assert gateway.status()["model"]["name"] == "talker"
    assert gateway.http.get("/health").status_code == 200
    assert gateway.post(CHAT, model="another").status_code == 503
    assert gateway.loads == ["another", "talker", "another"]
    with pytest.raises(Refusal, match="too little memory"):
        gateway.control("POST", "/models/use?name=another")
    assert gateway.ask(CHAT)["model"] == "talker"


def test_use_changes_the_default_and_stop_frees_the_engine(gateway):
    assert "no model is named 'third'" in moe_ctl(gateway.folder, "use", "third").stderr
    assert moe_ctl(gateway.folder, "use", "second").stdout.startswith("second is loaded")
    assert gateway.http.get("/v1/models").json()["data"][0]["id"] == "second"
    pid = gateway.status()["worker_pid"]
    assert moe_ctl(gateway.folder, "stop").stdout.startswith("Unloaded second")
    assert not Path(f"/proc/{pid}").exists()
    assert gateway.ask(CHAT, model="gpt-5")["model"] == "second"

    gateway.will_say("", then="hang")
    with gateway.open_stream(CHAT):
        assert gateway.control("POST", "/models/stop") == {"model": "second", "unloaded": False}
    eventually(lambda: gateway.status()["state"] == "asleep")


def test_sessions_are_listed_and_dropped_while_their_model_is_away(gateway):
    def listed():
        sessions = gateway.control("GET", "/sessions")["sessions"]
        return {s["name"]: (s["model"], s["requests"]) for s in sessions if s["name"]}

    for name, messages in (("tiny", HELLO), ("saved", LONG), ("tiny-2", HELLO), ("saved-2", LONG)):
        gateway.ask(CHAT, model="second", messages=messages, prompt_cache_key=name)
    gateway.ask(CHAT, prompt_cache_key="first")
    away = dict.fromkeys(("tiny", "saved", "tiny-2", "saved-2"), ("second", 1))
    assert listed() == away | {"first": ("talker", 1)}
    for name in ("tiny-2", "saved-2"):
        assert len(gateway.control("POST", f"/sessions/drop?id={name}")["dropped"]) == 1
    gateway.ask(CHAT, model="second", prompt_cache_key="tiny")
    assert listed() == {"tiny": ("second", 2), "saved": ("second", 1), "first": ("talker", 1)}


def test_a_reload_brings_in_a_models_new_settings(gateway):
    (gateway.folder / "config.toml").write_text(CONFIG + "[models.talker]\nmodel.context = 256")
    notes = gateway.control("POST", "/settings", {"reload": True})["notes"]
    assert notes == ["the settings of talker have changed, from its next request on"]
    gateway.ask(CHAT)
    assert gateway.status()["context"] == 256
    (gateway.folder / "config.toml").write_text(CONFIG)
    gateway.control("POST", "/settings", {"reload": True})


def test_props_never_describes_another_model_than_the_one_named(gateway):
    gateway.ask(CHAT, model="second", messages=HELLO)
    assert gateway.http.get("/props?model=second").json()["model_alias"] == "second"
    assert "another is not loaded" in gateway.http.get("/props?model=another").text
