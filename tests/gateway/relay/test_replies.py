"""The three APIs over each kind of upstream engine."""

import json

import pytest

from moe_engine.protocol import Generate
from moe_gateway.client.control import Control, Refusal
from moe_gateway.client.report import report
from tests.support.gateway.harness import (
    CHAT,
    HELLO,
    MESSAGES,
    RESPONSES,
    THOUGHT,
    WRITE_SCHEMA,
    Gateway,
    xml_call,
)
from tests.support.gateway.mock_engine import CONTEXT, ROUTES, MockEngine

KEY = "upstream-secret"
TOOLS = [{"type": "function", "function": {"name": "write", "parameters": WRITE_SCHEMA}}]
JSON_REPLY = {"type": "json_schema", "json_schema": {"name": "x", "schema": WRITE_SCHEMA}}


@pytest.fixture(scope="module", params=ROUTES)
def pair(request, text_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("relay")
    with MockEngine(text_model, request.param) as engine:
        engine.key = KEY
        flags = ["--model", text_model, f"--set=engine.url={engine.url}/v1/"]
        flags += ["--set=server.api_key=one,two"]
        environment = {"MOE_ENGINE_API_KEY": KEY, "XDG_RUNTIME_DIR": str(folder)}
        with Gateway(folder, *flags, scripted=False, environment=environment) as gateway:
            gateway.http.headers["x-api-key"] = "one"
            gateway.control = Control(folder=folder / "moe-gateway")
            yield engine, gateway.wait_until_ready()
            assert "Traceback" not in gateway.log and KEY not in gateway.log


def message(gateway, **fields):
    return gateway.ask(CHAT, **fields)["choices"][0]["message"]


@pytest.mark.parametrize("incremental", [False, True])
def test_each_api_gets_the_reply(pair, incremental):
    engine, gateway = pair
    text = "Grüße\u2028🦊!"
    engine.will_say(THOUGHT + text, incremental=incremental)
    reply = message(gateway)
    assert (reply["reasoning_content"], reply["content"]) == ("Hmm.", text)
    assert gateway.ask(MESSAGES)["content"][-1]["text"] == text
    assert gateway.ask(RESPONSES)["output"][-1]["content"][0]["text"] == text
    deltas = (frame["choices"][0]["delta"] for frame in gateway.stream(CHAT) if frame["choices"])
    assert "".join(delta.get("content") or "" for delta in deltas) == text
    assert len(engine.requests) == 4


def test_a_tool_turn_comes_back_as_sampled_and_counts_as_cached(pair):
    engine, gateway = pair
    engine.will_say(THOUGHT + xml_call("write", lines=3, path="a.py"))
    headers = {"x-session-id": "tool-turn"}
    first = gateway.ask(CHAT, tools=TOOLS, headers=headers)
    (call,) = first["choices"][0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"path": "a.py", "lines": 3}
    history = [*HELLO, {"role": "assistant", "tool_calls": [call]}]
    history.append({"role": "tool", "tool_call_id": call["id"], "content": "done"})
    usage = gateway.ask(CHAT, tools=TOOLS, messages=history, headers=headers)["usage"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    assert cached == first["usage"]["total_tokens"] - 1
    session = gateway.control.ask("GET", "/sessions")["sessions"][0]
    assert session["last"]["cached_tokens"] == cached
    assert session["last_miss"]["reason"] == "first request of this session"
    assert gateway.http.get("/status").json()["activity"]["totals"]["cached_tokens"] >= cached


def test_sampling_is_passed_on_and_keys_do_not_share_a_cache(pair):
    engine, gateway = pair
    engine.will_say(THOUGHT + "OK")
    for key in ("one", "two"):
        gateway.ask(CHAT, headers={"x-api-key": key}, seed=7, top_k=0, logit_bias={"5": -2})
    first, second = engine.requests
    sent = first.get("sampling_params", first)
    assert (sent["temperature"], sent["top_p"], sent["min_p"]) == (0.7, 0.95, 0)
    assert sent.get("seed", sent.get("sampling_seed")) == 7
    assert sent["top_k"] == (0 if engine.kind == "llamacpp" else -1)
    assert list(dict(sent["logit_bias"]).values()) == [-2]
    if salt := {"vllm": "cache_salt", "sglang": "extra_key"}.get(engine.kind):
        assert first[salt] != second[salt]
    else:
        assert not second["cache_prompt"]


def test_an_uncached_request_reuses_nothing_upstream(pair):
    engine, gateway = pair
    engine.will_say(THOUGHT + "a")
    for fields in ({}, {"cache_prompt": False}, {"cache_prompt": False}):
        gateway.ask(CHAT, **fields)
    sent = engine.requests[-3:]
    if salt := {"vllm": "cache_salt", "sglang": "extra_key"}.get(engine.kind):
        assert len({body[salt] for body in sent}) == 3
    else:
        assert [body["cache_prompt"] for body in sent[1:]] == [False, False]


def test_a_stop_token_ends_the_reply(pair):
    engine, gateway = pair
    engine.will_say("ab!cd", then="hang")
    (choice,) = gateway.ask("/v1/completions", stop_token_ids=[ord("!")])["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("ab", "stop")
    assert engine.hung_up.wait(30)


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_choice": ["a.b (1)", "z/z"]},
        {"structured_outputs": {"choice": ["a.b (1)"]}},
        {"guided_regex": r"a\.b \(\d\)"},
        {"regex": r"a\.b \(\d\)"},
        {"structured_outputs": {"regex": r"a\.b \(\d\)"}},
    ],
)
def test_a_choice_or_pattern_is_enforced(pair, fields):
    engine, gateway = pair
    engine.will_say("a.b (1) and more")
    assert gateway.ask("/v1/completions", **fields)["choices"][0]["text"] == "a.b (1)"
    engine.will_say(THOUGHT + "a.b (1) and more")
    assert message(gateway, **fields)["content"] == "a.b (1)"


def test_a_repeat_window_is_passed_on_or_refused(pair):
    engine, gateway = pair
    engine.will_say(THOUGHT + "OK")
    gateway.ask(CHAT, repeat_penalty=1.5, repeat_last_n=-1)
    response = gateway.post(CHAT, repeat_penalty=1.5, repeat_last_n=8)
    if engine.kind == "llamacpp":
        assert engine.requests[-1]["repeat_last_n"] == 8
    else:
        assert response.status_code == 400 and "repeat_last_n" in response.text


def test_the_relay_accounts_for_every_field_of_a_request():
    """A new field must be passed on, applied by the relay's constraints, or refused."""
    passed_on = {"id", "prompt", "max_tokens", "sampling", "ignore_eos", "top_logprobs", "owner"}
    constrained = {"stop_strings", "stop_tokens", "forced", "grammar", "reasoning"}
    refused = {"score_prompt", "images"}  # no projector is loaded for an upstream
    # An uncached request comes with a scope of its own, which is all that an upstream needs.
    for_checkpoints = {"snapshots", "preamble", "cached"}
    assert set(Generate.__struct_fields__) == passed_on | constrained | refused | for_checkpoints


def test_a_repeat_penalty_over_no_tokens_is_off(pair):
    engine, gateway = pair
    engine.will_say(THOUGHT + "OK")
    for window in (64, 0):
        gateway.ask(CHAT, repeat_penalty=1.5, repeat_last_n=window)
    sent = [body.get("sampling_params", body) for body in engine.requests]
    assert [s.get("repeat_penalty", s.get("repetition_penalty")) for s in sent] == [1.5, 1]


def test_a_count_of_cached_tokens_is_never_negative(pair):
    engine, gateway = pair
    engine.will_say("OK")
    frames = gateway.stream("/completion", prompt="new", return_progress=True)
    assert {f["prompt_progress"]["cache"] for f in frames if "prompt_progress" in f} == {0}


def test_a_null_logprob_does_not_fail_the_reply(pair):
    engine, gateway = pair
    engine.will_say("ab", logprob=None)
    (choice,) = gateway.ask("/v1/completions", logprobs=1)["choices"]
    assert (choice["text"], choice["logprobs"]["token_logprobs"]) == ("ab", [-9999] * 2)


def test_lengths_and_logprobs(pair):
    engine, gateway = pair
    engine.will_say("abcdefgh")
    (choice,) = gateway.ask("/v1/completions", max_tokens=5, logprobs=1)["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("abcde", "length")
    assert choice["logprobs"]["token_logprobs"] == [-0.5] * 5
    assert choice["logprobs"]["top_logprobs"] == [{"\0": -0.25}] * 5
    assert gateway.ask("/v1/completions", max_tokens=0)["usage"]["completion_tokens"] == 0
    refusal = gateway.post("/v1/completions", echo=True, logprobs=1)
    assert refusal.status_code == 400 and "local engine" in refusal.text
    assert "prompt is too long" in gateway.post("/v1/completions", prompt=[1] * CONTEXT).text


def test_a_stop_string_and_a_departure_both_stop_the_upstream(pair):
    engine, gateway = pair
    engine.will_say(THOUGHT + "one two three", then="hang")
    assert message(gateway, stop=[" two"])["content"] == "one"
    assert engine.hung_up.wait(30)
    engine.will_say(THOUGHT + "one", then="hang")
    with gateway.open_stream(CHAT) as stream:
        lines = stream.iter_lines()
        next(line for line in lines if '"content":"o' in line)
        assert "1 running, 0 waiting" in "".join(report(gateway.control.ask("GET", "/status")))
    assert engine.hung_up.wait(30)


def test_an_end_token_inside_reasoning_closes_it(pair):
    engine, gateway = pair
    engine.will_say("abcd")
    assert message(gateway)["reasoning_content"] == "abcd"
    prompt = engine.requests[1].get("prompt") or engine.requests[1]["input_ids"]
    assert engine.tokenizer.decode(prompt).endswith("<think>\nabcd\n</think>\n\n")


def test_a_reasoning_budget_closes_the_reasoning(pair):
    engine, gateway = pair
    engine.will_say("abcdefghijklmnop")
    reply = message(gateway, thinking_budget_tokens=4)
    assert (reply["reasoning_content"], reply["content"]) == ("abcd", engine.text)
    prompt = engine.requests[1].get("prompt") or engine.requests[1]["input_ids"]
    assert engine.tokenizer.decode(prompt).endswith("<think>\nabcd\n</think>\n\n")


def test_a_schema_costs_one_request_if_the_model_keeps_to_it(pair):
    engine, gateway = pair
    engine.will_say(THOUGHT + '{"path": "a.py"}')
    assert message(gateway, response_format=JSON_REPLY)["content"] == '{"path": "a.py"}'
    assert len(engine.requests) == 1


def test_a_model_that_leaves_its_schema_is_brought_back(pair):
    engine, gateway = pair
    engine.will_say(THOUGHT + '{"path": "a.py", "lines": many}')
    reply = json.loads(message(gateway, response_format=JSON_REPLY, max_tokens=60)["content"])
    assert reply["path"] == "a.py" and isinstance(reply["lines"], int)
    if engine.kind == "vllm":  # with speculative decoding, it refuses any bias
        assert not any("logit_bias" in body for body in engine.requests)
    engine.will_say(engine.text, obeys=False)
    field = "allowed_token_ids" if engine.kind == "vllm" else "logit_bias"
    assert f"ignores {field}" in gateway.post(CHAT, response_format=JSON_REPLY).text


def test_a_banned_token_stays_banned_when_the_model_is_brought_back(pair):
    engine, gateway = pair
    engine.will_say(THOUGHT + '{"path": "a.py", "lines": many}')
    banned = {str(engine.tokenizer.encode("1")[0]): False}
    reply = message(gateway, response_format=JSON_REPLY, logit_bias=banned, max_tokens=60)
    assert '"lines":' in reply["content"] and "1" not in reply["content"]


@pytest.mark.parametrize(
    ("manner", "status", "words"),
    [
        ({"status": 400}, 400, "status 400: so (hidden) far"),
        ({"status": 500}, 503, "status 500: so (hidden) far"),
        ({"status": 429}, 503, "status 429"),
        ({"status": 401}, 503, "check engine.api_key"),
        ({"status": 307}, 503, "check engine.url"),
        ({"then": "close"}, 503, "ended the reply early"),
        ({"then": "data: <html>"}, 503, "no JSON object"),
        ({"then": 'data: {"other": 1}'}, 503, "check engine.api"),
        ({"then": 'data: {"error": {"code": 500, "message": "no\\nmemory"}}'}, 503, "no memory"),
    ],
)
def test_an_upstream_fault_is_a_clean_error(pair, manner, status, words):
    engine, gateway = pair
    engine.will_say(f"so {KEY} far", **manner)
    response = gateway.post(MESSAGES)
    assert response.status_code == status and words in response.json()["error"]["message"]
    assert words in gateway.stream(CHAT)[-1]["error"]["message"]
    engine.will_say(THOUGHT + "Back.")
    assert message(gateway)["content"] == "Back."


def test_status_and_control_say_what_needs_the_local_engine(pair):
    engine, gateway = pair
    status = gateway.control.ask("GET", "/status")
    assert status["device"].endswith(f" via {engine.url}") and status["engine"] is None
    assert CONTEXT - 8 <= status["context"] <= CONTEXT and not status["restarts"]
    assert gateway.http.get("/metrics").status_code == 200
    assert KEY not in json.dumps(gateway.control.ask("GET", "/settings"))
    for route, body in (("/settings", {"set": {"cache.experts_ram": "1GiB"}}), ("/trace", {})):
        with pytest.raises(Refusal, match="needs the local engine"):
            gateway.control.ask("POST", route, body)
    assert gateway.control.ask("POST", "/settings", {"set": {"reasoning.budget": 900}})["changed"]
