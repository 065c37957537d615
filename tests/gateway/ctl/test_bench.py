"""`moe-ctl bench` against a small OpenAI-style server, on a clock that the test moves."""

import itertools
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import msgspec
import pytest
from typer.testing import CliRunner

from moe_engine.errors import UserError
from moe_engine.protocol import DraftStats, ExpertStats, Stats
from moe_gateway.ctl import app
from moe_gateway.ctl.bench.client import Client
from moe_gateway.ctl.bench.prompts import CountingPrompts
from moe_gateway.ctl.bench.workload import Workload, run

TICK = 0.02  # seconds from each reading of the clock to the next
SHORT = ("--prompt", "600", "--decode", "30")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        if self.path == "/v1/models":
            self.answer(200, {"data": [{"id": "small"}]})
        elif self.path == "/status" and server.is_gateway:
            n = server.generated
            experts = ExpertStats(
                promotions=2 * n,
                vram_hits=6 * n,
                ram_hits=3 * n,
                disk_hits=n,
                disk_bytes=n << 30,
                disk_seconds=n / 2,
            )
            drafts = DraftStats(tokens=7, paying=True, drafted=n, accepted=server.accepted(n))
            self.answer(200, {"engine": msgspec.to_builtins(Stats(experts=experts, drafts=drafts))})
        else:
            self.answer(404, "Not found")

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.requests.append(body | {"key": self.headers["Authorization"]})
        if server.fault:
            return self.answer(*server.fault)
        prompt, count = body["prompt"], body["max_tokens"]
        server.generated += count
        choice = {"text": "abcd"} | ({"token_ids": [7]} if server.is_gateway else {})
        usage = {
            "prompt_tokens": len(prompt) // (4 if isinstance(prompt, str) else 1),
            "completion_tokens": count,
            "prompt_tokens_details": {"cached_tokens": server.cached(body)},
        }
        events = [{"choices": [{"text": ""}]}, *[{"choices": [choice]}] * count, {"usage": usage}]
        frames = [": ping", *(f"data: {json.dumps(event)}" for event in events), "data: [DONE]"]
        self.answer(200, "".join(f"{frame}\r\n\r\n" for frame in frames))

    def answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    clock = SimpleNamespace(perf_counter=itertools.count(0, TICK).__next__)
    monkeypatch.setattr("moe_gateway.ctl.bench.client.time", clock)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(requests=[], generated=0, is_gateway=True, fault=None)
        server.cached = server.accepted = lambda _: 0
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def bench(*arguments):
    return CliRunner().invoke(app, ["bench", *arguments, *SHORT], catch_exceptions=False).stdout


def refusal(*arguments):
    with pytest.raises(UserError) as caught:
        bench(*arguments)
    assert str(caught.value).isprintable()
    return str(caught.value)


def test_speeds_come_from_the_first_token_and_those_after_it(server):
    median = json.loads(bench(server.url, "--json", "--token-ids"))["median"]
    assert median["prompt_tok_s"] == pytest.approx(600 / TICK)
    assert (median["decode_tokens"], median["decode_tok_s"]) == (30, pytest.approx(1 / TICK))
    assert median["follow_up_tokens"] == 256
    assert median["promotions_per_token"] == 2


def test_a_conversation_is_eleven_turns_that_extend_each_other(server):
    flags = ("--conversation", "--token-ids", "--repeats=1", "--json")
    median = json.loads(CliRunner().invoke(app, ["bench", server.url, *flags]).stdout)["median"]
    _, *prompts = (request["prompt"] for request in server.requests)
    added = [len(new) - len(old) - 149 for old, new in itertools.pairwise(prompts)]
    assert len(prompts[0]) == 12_000
    assert added == [40, 300, 1500, 120, 4000, 60, 800, 250, 2000, 500]
    assert all(new[: len(old)] == old for old, new in itertools.pairwise(prompts))
    assert median["follow_ups_seconds"] == pytest.approx(10 * TICK)
    assert median["whole_seconds"] == pytest.approx(11 * 150 * TICK)
    assert median["disk_seconds"] == 11 * 150 / 2


def test_the_gateways_tiers_and_rates_are_shown(server):
    lines = [" ".join(line.split()) for line in bench(server.url).splitlines()]
    assert "Experts VRAM 60.0% RAM 30.0% disk 10.0%" in lines
    assert "Disk 2.15 GB/s ceiling -" in lines
    assert "Bus - GB/s ceiling -" in lines


@pytest.mark.parametrize("flags", [(), ("--conversation",)])
def test_accepted_drafts_are_owned_up_to(server, flags):
    assert "Drafts" not in bench(server.url, "--repeats=1", *flags)
    server.accepted = lambda generated: generated / 4
    assert "25.0% of the tokens were accepted guesses" in bench(server.url, "--repeats=1", *flags)


@pytest.mark.parametrize("flags", [(), ("--token-ids",)])
def test_runs_share_no_prefix_and_each_extends_its_own_prompt(server, flags):
    bench(server.url, *flags)
    earlier = [request["prompt"] for request in server.requests]
    server.requests.clear()
    bench(server.url, *flags)
    warm_up, *prompts = (request["prompt"] for request in server.requests)
    for one, other in itertools.combinations([earlier[1], warm_up, *prompts[::3]], 2):
        assert len(os.path.commonprefix([one, other])) < 6  # noqa: RUF071
    for first, timed, follow_up in zip(prompts[::3], prompts[1::3], prompts[2::3], strict=True):
        assert timed[: len(first)] == first and follow_up[: len(timed)] == timed


@pytest.mark.parametrize("form", ["{}", "{}/", "{}/v1", " {}/v1/ "])
def test_another_server_gets_text_of_the_length_asked_for(server, form):
    server.is_gateway = False
    result = json.loads(bench(form.format(server.url.removeprefix("http://")), "--json"))
    assert result["median"]["prompt_tokens"] == pytest.approx(600, abs=10)
    assert "ram_hit_share" not in result["median"]
    assert {request["model"] for request in server.requests} == {"small"}


def test_the_configured_key_goes_to_the_configured_server_only(server, monkeypatch):
    monkeypatch.setenv("MOE_SERVER_PORT", str(server.server_port))
    monkeypatch.setenv("MOE_SERVER_API_KEY", "secret")
    bench()
    assert server.requests[-1]["key"] == "Bearer secret"
    bench(server.url)
    assert server.requests[-1]["key"] is None


def test_a_cached_prompt_is_not_timed(server):
    server.cached = lambda _: 300
    assert "300 tokens of the prompt in its cache" in refusal(server.url)
    server.cached = lambda body: len(body["prompt"]) - 1 if body["max_tokens"] == 1 else 0
    assert "255 tokens of the prompt in its cache" in refusal(server.url, "--token-ids")


def test_counted_ids_may_share_no_token(server):
    server.cached = lambda _: 1
    with pytest.raises(UserError, match="had 1 tokens"):
        run(Client(server.url), CountingPrompts(), Workload(600, 4, 4))


def test_token_ids_need_the_servers_help(server):
    server.is_gateway = False
    assert "leave out --token-ids" in refusal(server.url, "--token-ids")


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ((401, {"error": {"message": "no\nkey\x1b[2J"}}), "--api-key"),
        ((400, {"error": {"message": "too long"}}), "lower --prompt"),
        ((200, "<html>"), "without token counts"),
        ((200, "data: [1]\n\n"), "does not answer as OpenAI"),
        ((200, 'data: {"error": {"message": "disk failed"}}\n\n'), "disk failed"),
    ],
)
def test_a_failing_server_gives_one_line(server, fault, expected):
    server.fault = fault
    assert expected in refusal(server.url)


def test_a_wrong_address_gives_one_line(server):
    server.shutdown()
    server.server_close()
    assert "start it or check the URL" in refusal(server.url)
    for url in ("ftp://127.0.0.1", "http://[", "http://"):
        assert "no web address" in refusal(url)
