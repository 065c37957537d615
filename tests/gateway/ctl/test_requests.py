"""`moe-ctl requests`, on a gateway that says what it is told to."""

import io
import json
import signal
import subprocess
import sys

import pytest

from moe_engine.errors import UserError
from moe_gateway.config import folders
from moe_gateway.sessions.dropping import Drop
from moe_gateway.sessions.files import CacheFolder
from tests.support.fixtures.watched_gateways import running
from tests.support.gateway.harness import (
    CHAT,
    HELLO,
    MESSAGES,
    RESPONSES,
    THOUGHT,
    WRITE_SCHEMA,
    clean_environment,
    eventually,
    xml_call,
)

TOOLS = [{"type": "function", "function": {"name": "write", "parameters": WRITE_SCHEMA}}]
TRICKY = "\x1b]0;x\x07\x9b2J\r\u202e\x7f"
TRICKY_SHOWN = r"\x1b]0;x\x07\x9b2J\r\u202e\x7f"


@pytest.fixture(scope="module")
def keyed(text_model, tmp_path_factory):
    flags = ("--model", text_model, "--set=server.api_key=one,two")
    with running(tmp_path_factory.mktemp("requests"), *flags) as gateway:
        gateway.http.headers["x-api-key"] = "one"
        yield gateway


@pytest.fixture
def gateway(keyed, ctl, monkeypatch):
    monkeypatch.setenv("HOME", str(keyed.folder))
    keyed.will_say(THOUGHT + "Hello!")
    return keyed


@pytest.fixture
def shown(ctl):
    return lambda id="last": json.loads(ctl("requests", "show", id, "--json"))


@pytest.fixture
def listed(ctl):
    return lambda: json.loads(ctl("requests", "--json"))["requests"]


def is_text(printed):
    return printed.replace("\n", "").replace("\t", "").isprintable()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", [CHAT, MESSAGES, RESPONSES])
def test_it_shows_what_the_model_was_given_and_what_it_wrote(gateway, shown, route, stream):
    gateway.will_say(THOUGHT + "Grüße 🦊")
    gateway.post(route, stream=stream, headers={"user-agent": "agent/1.0 (x)"})
    prompt = gateway.prompt  # whose /detokenize is not listed
    request = shown()
    assert (request["prompt"], request["output"]) == (prompt, THOUGHT + "Grüße 🦊")
    reply = {"reasoning": "Hmm.", "content": "Grüße 🦊", "tool_calls": [], "finish_reason": "stop"}
    assert request["reply"] == reply
    assert [request[key] for key in ("route", "client", "status")] == [route, "agent/1.0", 200]
    assert request["prompt_tokens"] == len(gateway.request["prompt"])
    assert request["session"] == gateway.request["owner"]["session"]
    assert 0 < request["first_token_seconds"] <= request["seconds"]
    assert shown(request["id"]) == request


@pytest.mark.parametrize(
    ("output", "fields", "calls"),
    [
        (THOUGHT + "So.\n" + xml_call("write", path="é.py", lines=10**30) * 2, {}, 2),
        (THOUGHT + xml_call("write", path="a.py"), {"max_tokens": 40}, 0),
        (THOUGHT + xml_call("write", path="a.py"), {"tool_choice": "none"}, 0),
        (THOUGHT + "é one STOP two", {"stop": ["STOP"]}, 0),
        ("No thought.", {"chat_template_kwargs": {"enable_thinking": False}}, 0),
        (
            " there.",
            {
                "messages": [*HELLO, {"role": "assistant", "content": "Hello"}],
                "continue_final_message": True,
                "add_generation_prompt": False,
            },
            0,
        ),
    ],
)
def test_its_line_for_parse_gives_the_same_reply(
    gateway, ctl, shown, monkeypatch, output, fields, calls
):
    gateway.will_say(output)
    gateway.ask(CHAT, tools=TOOLS, **fields)
    line = ctl("requests", "show", "last", "--parse")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(line.encode())))
    reply = shown()["reply"]
    assert json.loads(ctl("parse")) == reply and len(reply["tool_calls"]) == calls


def test_its_line_for_parse_keeps_a_tools_bare_name(gateway, ctl, shown, monkeypatch):
    function = {"type": "function", "name": "write", "parameters": WRITE_SCHEMA}
    gateway.will_say(THOUGHT + xml_call("write", path=42))
    gateway.ask(RESPONSES, tools=[{"type": "namespace", "name": "files", "tools": [function]}])
    line = ctl("requests", "show", "--parse")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(line.encode())))
    reply = shown()["reply"]
    assert json.loads(ctl("parse")) == reply
    assert reply["tool_calls"][0]["arguments"] == {"path": "42"}


def test_a_text_completion_has_no_line_for_parse(gateway, ctl, shown):
    gateway.will_say("a b c")
    gateway.ask("/v1/completions", prompt="x", stop=[" c"])
    request = shown()
    assert (request["prompt"], request["output"]) == ("x", "a b c")
    assert request["reply"]["content"] == "a b"
    assert "is not parsed" in ctl("requests", "show", "--parse", fails=True)


def test_a_failure_keeps_its_cause_and_the_call_that_was_never_sent(gateway, shown):
    gateway.will_say(THOUGHT + "<tool_call>\n<function=write>", then="error")
    gateway.post(CHAT, tools=TOOLS)
    request = shown()
    assert [request[k] for k in ("status", "state", "cause")] == [503, "failed", "the disk failed"]
    assert request["output"].endswith("<function=write>") and request["reply"]["tool_calls"] == []


def test_refusals_are_listed_logged_and_counted_without_their_text(gateway, ctl, listed, shown):
    def counts():
        views = (gateway.http.get("/status", headers={"x-api-key": k}) for k in ("one", "two"))
        views = [gateway.control.ask("GET", "/status"), *(view.json() for view in views)]
        return [view["activity"]["totals"]["refused"] for view in views]

    before = counts()
    seen = len(gateway.log)
    responses = [
        gateway.post(CHAT, messages=[{"role": "secret", "content": "secret"}]),
        gateway.post(MESSAGES, headers={"x-api-key": "secret"}),
        gateway.post(CHAT, headers={"origin": "http://secret.example"}),
        gateway.http.get("/secret"),
        gateway.http.post(CHAT, content="secret", headers={"content-encoding": "gzip"}),
        gateway.post("/tokenize", content=7),
    ]
    refused = listed()[:6][::-1]
    assert [r["status"] for r in refused] == [400, 401, 403, 404, 415, 400]
    assert [r["cause"] for r in refused] == [r.json()["error"]["message"] for r in responses]
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [6, 4, 0]
    assert f"moe_refused_requests_total {before[0] + 6}.0" in gateway.http.get("/metrics").text
    logged = gateway.log[seen:]
    assert logged.count("refused with") == 6 and "secret" not in logged
    assert f"{MESSAGES}: refused with 401" in logged
    assert shown()["prompt"] is None and "refused before" in ctl("requests", "show")
    assert "refused: the API key is missing" in ctl("requests")
    assert f"{before[0] + 6} refused" in ctl("status")


def test_only_the_control_socket_has_it(gateway):
    for route in ("/requests", "/requests/show?id=last", "/requests/output?id=last"):
        assert gateway.http.get(route).status_code == 404


def test_a_models_or_a_clients_text_stays_text(gateway, ctl, shown):
    gateway.http.get("/%1b[2J%0a", headers={"user-agent": b"\x9b2J"})
    assert r"/\x1b[2J\n" in ctl("requests", "show") and r"\x9b2J" in ctl("requests")
    gateway.will_say(TRICKY + THOUGHT + TRICKY + "\n" + xml_call("write", path=TRICKY))
    gateway.ask(CHAT, tools=TOOLS, messages=[{"role": "user", "content": TRICKY}])
    for flags in (
        [],
        ["--json"],
        ["show"],
        ["show", "--json"],
        ["show", "--parse"],
        ["show", "-f"],
    ):
        assert is_text(ctl("requests", *flags)), flags
    assert ctl("requests", "show").count(TRICKY_SHOWN) >= 6
    assert shown()["reply"]["tool_calls"][0]["arguments"] == {"path": TRICKY}


@pytest.mark.slow
def test_follow_shows_a_call_that_the_client_has_not_been_sent(gateway, tmp_path):
    call = "<tool_call>\n<function=write>\n<parameter=path>\n🦊" + TRICKY
    command = [sys.executable, "-c", "from moe_gateway.ctl import main; main()", "requests", "-f"]
    printed = tmp_path / "printed"
    gateway.will_say(THOUGHT + call, then="hang", pause=0.002)
    with (
        printed.open("w") as file,
        subprocess.Popen(command, stdout=file, env=clean_environment(gateway.folder)) as follower,
    ):
        try:
            with gateway.open_stream(CHAT, tools=TOOLS):
                eventually(lambda: "🦊" + TRICKY_SHOWN in printed.read_text())
            eventually(lambda: "cancelled: the client left" in printed.read_text())
            gateway.post(CHAT, messages=7)
            eventually(lambda: "refused: " in printed.read_text())
        finally:
            follower.send_signal(signal.SIGINT)
    assert follower.returncode == 0 and printed.read_text().count(THOUGHT) == 1


def test_dropping_a_session_erases_its_requests_and_no_others(gateway, ctl, listed):
    def send(name, parent="", **fields):
        gateway.post(CHAT, headers={"x-session-id": name, "x-parent-session-id": parent}, **fields)
        return listed()[0]["id"]

    kept = {send("task-12"), send("task-12", messages=7)}
    gone = {send("task-1"), send("task-1", messages=7), send("sub", parent="task-1")}
    gone |= {send("salted", cache_salt="s"), send("salted", messages=7), send("bad", messages=7)}
    for name in ("task-1", "salted", "bad"):
        ctl("sessions", "drop", name)
    ids = {request["id"] for request in listed()}
    assert kept <= ids and not gone & ids
    assert "no request has the id" in ctl("requests", "show", min(gone), fails=True)

    gateway.will_say("so far", then="hang")
    with gateway.open_stream(CHAT) as stream:
        ctl("sessions", "drop", "--all")
        stream.read()
    assert json.loads(ctl("requests", "--json"))["text_bytes"] == 0
    assert ctl("requests") == "No requests yet.\n"


@pytest.mark.slow
def test_a_drop_by_another_process_erases_too(gateway, listed):
    gateway.ask(CHAT)
    Drop(CacheFolder(folders.cache_dir()), None, live=()).begin()
    eventually(lambda: not listed())


@pytest.mark.slow
def test_text_outlives_a_switch_and_a_refusal_after_the_headers_is_listed(
    text_model, tiny_model, home, shown
):
    folders.models_dir().mkdir(parents=True)
    (folders.models_dir() / "other.gguf").symlink_to(tiny_model())
    environment = {"HEARTBEAT_SECONDS": "0.05"}
    with running(home, "--model", text_model, environment=environment) as gateway:
        gateway.ask("/completion", prompt="Grüße")
        gateway.script(hold_load=True)
        with gateway.open_stream("/completion", model="other", prompt=[10**6]) as stream:
            gateway.script()
            assert "outside this model's range" in stream.read().decode()
        refused = shown()
        assert (refused["status"], refused["state"]) == (200, "refused")
        assert "outside this model's range" in refused["cause"]
        assert (shown(1)["prompt"], shown(1)["model"]) == ("Grüße", "scripted")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["7"], "requests show ID"),
        (["--parse"], "go with show"),
        (["show", "--json", "--follow"], "give one of them"),
        (["show", "\x1b&x"], r"no request has the id '\x1b&x'"),
    ],
)
def test_a_bad_command_says_what_to_do(gateway, ctl, arguments, words):
    assert words in ctl("requests", *arguments, fails=True)


def test_apply_template_gives_the_prompt_without_running_it(gateway):
    fields = {"messages": [{"role": "user", "content": "Grüße"}], "tools": TOOLS}
    gateway.ask(CHAT, **fields)
    asked = len(gateway.commands("Generate"))
    assert gateway.ask("/apply-template", **fields) == {"prompt": gateway.prompt}
    assert len(gateway.commands("Generate")) == asked
    assert gateway.post("/apply-template", messages=7).status_code == 400


def test_a_gateway_that_lacks_a_field_is_to_be_restarted(scripted):
    with pytest.raises(UserError, match="restart it after an upgrade"):
        scripted.control.ask("GET", "/status")["model"]["a later release's"]
