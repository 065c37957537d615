import contextlib
import copy
import json
import subprocess
import sys

import pytest

from tests.support.gateway.harness import (
    BODIES,
    CHAT,
    MESSAGES,
    RESPONSES,
    Gateway,
    control_of,
    eventually,
)
from tests.support.gateway.samples import RICH_BODIES
from tests.support.paths import SUPPORT

KEY = {"Authorization": "Bearer first-secret"}
WRONG_VALUES_PER_PLACE = 3  # in rotation, to keep the test quick


@pytest.fixture(scope="module")
def locked(text_model, tmp_path_factory):
    settings = ["api_key=first-secret,second-secret", "max_requests=2", "max_body=1KiB"]
    settings += ["allowed_hosts=llm.example", "allowed_origins=https://app.example/"]
    flags = [part for setting in settings for part in ("--set", f"server.{setting}")]
    with Gateway(tmp_path_factory.mktemp("locked"), "--model", text_model, *flags) as gateway:
        yield gateway.wait_until_ready()


def test_every_probe_is_handled(gateway):
    probes = SUPPORT / "gateway/bad_requests.py"
    command = [sys.executable, probes, gateway.url, "--seconds", "240"]
    report = subprocess.run(command, capture_output=True, text=True).stdout
    assert report.endswith("44/44 handled\n"), report


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        (KEY, 200),
        ({"x-api-key": "second-secret", "Authorization": "Bearer other"}, 200),
        ({}, 401),
        ({"Authorization": "Bearer first-secre"}, 401),
        ({"x-api-key": "é".encode()}, 401),
        (KEY | {"Host": "LLM.example:8090"}, 200),
        (KEY | {"Host": "[::1]:8090"}, 200),
        (KEY | {"Host": "localhost.evil.example"}, 403),
        (KEY | {"Host": "203.0.113.5"}, 403),
        (KEY | {"Host": "["}, 403),
        (KEY | {"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        (KEY | {"Host": "localhost:1", "Origin": "http://localhost:2"}, 403),
        (KEY | {"Origin": "null"}, 403),
    ],
)
def test_who_may_ask(locked, headers, status):
    assert locked.post(CHAT, headers).status_code == status


def test_only_health_is_open(locked):
    statuses = [locked.http.get(path).status_code for path in ("/health", "/status", "/v1/models")]
    assert statuses == [200, 401, 401]
    assert locked.post(MESSAGES).json()["error"]["type"] == "authentication_error"


def test_a_listed_origin_gets_cors(locked):
    origin = {"Origin": "https://app.example"}
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}
    for response in (
        locked.http.options(CHAT, headers=origin | asked),
        locked.post(CHAT, KEY | origin),
    ):
        assert response.status_code == 200
        assert response.headers["Access-Control-Allow-Origin"] == "https://app.example"


def test_a_body_of_unstated_length_is_limited_too(locked):
    assert locked.http.post(CHAT, content=iter([b" " * 600] * 2), headers=KEY).status_code == 413


def test_a_body_of_countless_values_is_refused(gateway):
    assert gateway.post(CHAT, metadata=[{}] * 600_000).status_code == 413


def test_a_full_queue_refuses_and_recovers(locked):
    locked.will_say("", then="hang")
    with contextlib.ExitStack() as stack:
        for _ in range(2):
            body = BODIES[CHAT] | {"stream": True}
            stack.enter_context(locked.http.stream("POST", CHAT, json=body, headers=KEY))
        refused = locked.post(CHAT, KEY)
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "2")
        assert locked.http.get("/status", headers=KEY).status_code == 200
    locked.will_say("OK")
    eventually(lambda: locked.post(CHAT, KEY).status_code == 200)


def test_prompts_and_keys_stay_out_of_the_log(locked):
    locked.will_say("a secret reply")
    lines = locked.log.count("\n")
    locked.post(f"{CHAT}?key=secret", KEY, messages=[{"role": "user", "content": "my secret"}])
    eventually(lambda: locked.log.count("\n") > lines)
    assert "secret" not in locked.log


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
def test_overflow_is_refused_before_streaming(gateway, path):
    messages = [{"role": "user", "content": "7" * 200_000}]
    response = gateway.post(path, stream=True, messages=messages, input=messages)
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert error["code"] == "context_length_exceeded"
    assert error["message"].startswith("prompt is too long: 200021 tokens > 200000 maximum.")


def places(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from places(value[key], (*path, key))


@pytest.mark.parametrize("path", RICH_BODIES)
def test_no_wrong_value_anywhere_gives_a_500(gateway, path):
    gateway.will_say("a", then="length")  # a finished "a" would break the demanded formats
    gateway.ask(path, **RICH_BODIES[path])
    wrong = [None, True, -1, 10**30, 0.5, "", "\ud800", [], [[7]], {}, {"type": {}}]
    for turn, (*parents, key) in enumerate(places(RICH_BODIES[path])):
        for value in (wrong * 2)[turn % len(wrong) :][:WRONG_VALUES_PER_PLACE]:
            place = body = copy.deepcopy(RICH_BODIES[path])
            for parent in parents:
                place = place[parent]
            place[key] = value
            response = gateway.http.post(path, content=json.dumps(body))
            assert response.status_code in (200, 400), (parents, key, value, response.text)


def test_health_needs_no_key_under_v1_either(locked):
    assert locked.http.get("/v1/health").json() == {"status": "ok"}


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        ("/v1/v1/messages", "/v1 twice"),
        ("/v1/embeddings", "not offered"),
        ("/v1/responses/resp_1/cancel", "nothing is stored"),
        ("/v1/other", "chat is at"),
    ],
)
def test_a_404_gives_its_own_reason(gateway, path, reason):
    response = gateway.post(path)
    assert response.status_code == 404 and reason in response.text


@pytest.mark.slow
def test_allowed_hosts_and_origins_change_while_serving(text_model, tmp_path):
    visitors = [{"Host": "host.docker.internal"}, {"Origin": "vscode-webview://1a2b"}]
    with Gateway(tmp_path, "--model", text_model) as gateway:
        gateway.wait_until_ready()
        control = control_of(tmp_path)

        def statuses_with(hosts, origins):
            values = {"server.allowed_hosts": hosts, "server.allowed_origins": origins}
            control.ask("POST", "/settings", {"set": values})
            return [gateway.post(CHAT, headers).status_code for headers in visitors]

        assert statuses_with("host.docker.internal", "") == [200, 403]
        assert statuses_with("", "vscode-webview://*") == [403, 200]
