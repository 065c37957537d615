"""GLM, Gemma 4 and DeepSeek through the APIs, under small templates and the publishers' own."""

import json
import re
from dataclasses import dataclass

import pytest

from moe_gateway.replies import FORMATS
from standins.blueprint import Blueprint
from standins.vocab import DEEPSEEK_SPECIALS, GLM_SPECIALS, made_up_gemma_vocab, made_up_vocab
from standins.writer import write_header
from tests.support.gateway.clients import TURNS, made_up_requests, recorded_requests
from tests.support.gateway.harness import CHAT, HELLO, MESSAGES, RESPONSES, Gateway
from tests.support.gateway.histories import say
from tests.support.gateway.samples import WRITE
from tests.support.paths import ROOT

TOOLS = [{"type": "function", "function": WRITE}]
GLM_CALL = "<tool_call>write<arg_key>path</arg_key><arg_value>a</arg_value></tool_call>"
# The template would sort these keys.
GEMMA_CALL = '<|tool_call>call:write{path:<|"|>a<|"|>,lines:1}<tool_call|>'


@dataclass
class Family:
    template: str
    think: str  # what the model writes to open its reasoning, unless the prompt has
    think_end: str
    call: str
    ends: tuple[str, str]  # after an answer, and after calls


GLM = "</think>", GLM_CALL, ("<|user|>", "<|observation|>")
GEMMA = "<|channel>thought\n", "\n<channel|>", GEMMA_CALL, ("<turn|>", "<|tool_response>")
EOS = "<｜end▁of▁sentence｜>"
DSML, DSML_V4 = (
    ("", "</think>", "\n\n" + FORMATS[name].render_calls([("write", {"path": "a"})]), (EOS, EOS))
    for name in ("dsml", "dsml-v4")
)
FAMILIES = {
    "small glm": Family("glm", "", *GLM),
    "air": Family("glm-4.5", "\n<think>", *GLM),
    "flash": Family("glm-4.7-flash", "", *GLM),
    "small gemma": Family("gemma4", *GEMMA),
    "gemma": Family("gemma-4", *GEMMA),
    "small deepseek": Family("deepseek", *DSML),
    "v4": Family("deepseek-v4-flash-0731", *DSML_V4),
    "v4.1": Family("deepseek-v4.1-flash-1017", *DSML),
}


@pytest.fixture(scope="module", params=FAMILIES)
def running(request, tmp_path_factory):
    family, folder = FAMILIES[request.param], tmp_path_factory.mktemp("family")
    templates = ROOT / "standins"
    if not request.param.startswith("small"):
        templates = request.getfixturevalue("shared_folder") / "model/templates"
    if family.call == GEMMA_CALL:
        vocab = made_up_gemma_vocab(3000)
        fields = vocab.fields("gemma4", "<bos>", "<eos>")
    elif EOS in family.ends:
        vocab = made_up_vocab(3000, 2900, DEEPSEEK_SPECIALS)
        fields = vocab.fields("joyai-llm", DEEPSEEK_SPECIALS[0], EOS)
    else:
        vocab = made_up_vocab(3000, 2900, GLM_SPECIALS)
        fields = vocab.fields("glm4", "[gMASK]", "<|endoftext|>")
    fields["tokenizer.chat_template"] = (templates / f"{family.template}.jinja").read_text()
    write_header(folder / "m.gguf", Blueprint("any", fields, []))
    settings = "--set", "model.context=400000", "--set", "reasoning.mode=on"
    with Gateway(folder, "--model", folder / "m.gguf", *settings) as gateway:
        gateway.family = family
        gateway.special = {n: t for n, t in enumerate(vocab.tokens) if vocab.types[n] in (3, 4)}
        yield gateway.wait_until_ready()


@pytest.fixture
def gateway(running):
    running.will_say(thought(running) + "Hello!")
    running.forget_commands()
    return running


def thought(gateway, after_result=False):
    family = gateway.family
    is_open = after_result and family.call == GEMMA_CALL
    return ("" if is_open else family.think) + "Hmm." + family.think_end


def message(gateway, **fields):
    return gateway.ask(CHAT, **fields)["choices"][0]["message"]


def test_each_api_gets_reasoning_answer_and_calls_apart(gateway):
    found = message(gateway)
    assert (found["reasoning_content"], found["content"]) == ("Hmm.", "Hello!")
    thinking, text = gateway.ask(MESSAGES)["content"]
    assert (thinking["thinking"], text["text"]) == ("Hmm.", "Hello!")
    gateway.will_say(thought(gateway) + gateway.family.call)
    reasoning, call = gateway.ask(RESPONSES, tools=[{"type": "function", **WRITE}])["output"]
    assert (reasoning["type"], call["name"]) == ("reasoning", "write")
    assert json.loads(call["arguments"])["path"] == "a"


@pytest.mark.parametrize("mode", ["returns reasoning", "drops reasoning", "no thinking"])
def test_each_prompt_continues_the_last_and_its_reply(gateway, mode):
    call, ends = gateway.family.call, gateway.family.ends
    thinks = mode != "no thinking"
    fields = {"tools": TOOLS, "chat_template_kwargs": {"enable_thinking": thinks}}
    messages, expected = [say("system", "Be brief."), say("user", mode)], ""
    for text in [call, f"So. {call}{call}", " Done. ", "Yes.", call, "Done."]:
        text = thought(gateway, messages[-1]["role"] == "tool") * thinks + text
        gateway.will_say(text)
        turn = message(gateway, messages=messages, **fields)
        assert gateway.prompt.startswith(expected)
        expected = gateway.prompt + text + ends[call in text]
        if mode == "drops reasoning":
            del turn["reasoning_content"]
        calls = turn.get("tool_calls") or ()
        assert len(calls) == text.count(call)
        results = [say("tool", "w9", tool_call_id=made["id"]) for made in calls]
        messages += [turn, *(results or [say("user", "More")])]
    assert gateway.prompt.count("w9") == 4


def test_a_turn_beside_a_sampled_one_is_not_lost(gateway):
    start = [say("user", "Beside")]
    turn = message(gateway, messages=start)
    message(gateway, messages=[*start, turn, say("assistant", "w1"), say("user", "w2")])
    assert gateway.prompt.index("Hello!") < gateway.prompt.index("w1") < gateway.prompt.index("w2")


def test_the_assistant_may_speak_first_twice_and_last(gateway):
    turns = [say("assistant", "w1"), *HELLO, say("assistant", "w2"), say("assistant", "w3")]
    message(gateway, messages=HELLO)
    opening = re.split(r"Hi(?:<turn\|>\n)?", gateway.prompt)[-1]
    message(gateway, messages=[say("system", "Be brief."), *turns])
    assert re.findall(r"w\d", gateway.prompt) == ["w1", "w2", "w3"]
    assert gateway.prompt.endswith(opening)
    assert gateway.prompt.count("<｜Assistant｜>") in (0, 4)


def test_a_foreign_history_is_shown_in_order_and_the_model_goes_on(gateway):
    calls = [{"id": name, "function": {"name": f"f{name}", "arguments": "{}"}} for name in "xz"]
    history = [
        *(*HELLO, say("tool", "w1"), say("assistant", "w3", reasoning="w2", tool_calls=calls)),
        *(say("tool", "w5", tool_call_id="z"), say("tool", "w4", tool_call_id="x")),
    ]
    message(gateway, messages=history, tools=TOOLS)
    places = [gateway.prompt.index(part) for part in ["w1", "w2", "w3", "fx", "fz", "w4", "w5"]]
    assert places == sorted(places)
    assert gateway.prompt.endswith(
        ("<tool_response|><|channel>thought\n", "<|assistant|>", "<think>")
    )


def test_results_without_ids_answer_the_calls_in_order(gateway):
    calls = [{"id": name, "function": {"name": f"f{name}", "arguments": "{}"}} for name in "xz"]
    results = [say("tool", text) for text in ("w1", "w2", "w3")]
    message(gateway, messages=[*HELLO, say("assistant", "", tool_calls=calls), *results])
    assert re.findall(r"w\d", gateway.prompt) == ["w1", "w2", "w3"]
    assert re.findall(r"response:(\w+)", gateway.prompt) in ([], ["fx", "fz"])


def test_the_system_prompt_gets_a_checkpoint(gateway):
    message(gateway, messages=[say("system", "Be brief."), *HELLO], tools=TOOLS)
    tokens = gateway.request["prompt"]
    asked = ({"tokens": tokens[at:]} for at in gateway.request["snapshots"])
    rests = [gateway.http.post("/detokenize", json=body).json()["content"] for body in asked]
    assert any(rest.startswith(("<|user|>", "<|turn>user\n", "<｜User｜>")) for rest in rests)


def test_only_the_template_makes_special_tokens(gateway):
    def special(words):
        call = {"id": "1", "function": {"name": "write", "arguments": json.dumps({words: words})}}
        turns = say("assistant", words, reasoning=words, tool_calls=[call]), say("tool", words)
        schema = {"properties": {words: {"description": words, "type": "string"}}}
        tools = [{"function": {"name": "f", "description": words, "parameters": schema}}]
        message(gateway, messages=[say("system", words), say("user", words), *turns], tools=tools)
        assert gateway.prompt.count(words) == 10
        return [token for token in gateway.request["prompt"] if token in gateway.special]

    assert special("".join(gateway.special.values()).replace('<|"|>', "")) == special("w7w")


def test_a_prefill_continues_the_answer(gateway):
    gateway.will_say(" there")
    body = gateway.ask(MESSAGES, messages=[*HELLO, say("assistant", "Hello")])
    assert gateway.prompt.endswith(("</think>Hello", "<channel|>Hello"))
    assert body["content"] == [{"type": "text", "text": " there"}]


@pytest.mark.parametrize("name", ["opencode", "claude", "codex", "qwen", "pi"])
def test_a_clients_whole_history_reaches_the_prompt_in_order(gateway, name):
    request = made_up_requests()[name][-1]
    assert gateway.http.post(request["path"], json=request["body"]).status_code == 200
    rest = gateway.prompt
    for turn in TURNS:
        results = [call.result.strip() for call in turn.calls]
        for text in filter(None, [turn.text.strip(), *(c.name for c in turn.calls), *results]):
            assert text in rest
            rest = rest.partition(text)[2]


@pytest.mark.slow
def test_every_recording_is_served(gateway, shared_folder):
    if (ROOT / f"standins/{gateway.family.template}.jinja").exists():
        pytest.skip("the recordings go through the publishers' templates")
    for requests in recorded_requests(shared_folder).values():
        for request in requests:
            response = gateway.http.post(request["path"], json=request["body"])
            assert response.status_code == 200, response.text
