"""`moe-ctl check`. tests/system/test_real_model.py has its verdicts on trained weights."""

import contextlib
import itertools
import json
import math
import shutil
import struct
from dataclasses import replace
from pathlib import Path

import pytest

from moe_engine import layer_check
from moe_engine.backends.cpu.ops import CpuOps
from moe_engine.model_file.header import read_gguf
from moe_engine.ops.tensors import NO_WINDOW
from moe_engine.protocol import EngineSettings
from moe_engine.runner.memory_plan import DoesNotFit
from moe_gateway.client.control import Control
from moe_gateway.config import folders
from moe_gateway.config.model_settings import with_values
from moe_gateway.config.settings import Settings
from moe_gateway.ctl.check import agent_turn, reference, scoring
from moe_gateway.ctl.check.own_gateway import own_gateway
from moe_gateway.ctl.check.result import Result
from moe_gateway.ctl.check.sequence import ON_CPU, run_checks
from moe_gateway.ctl.check.subject import find_subject
from standins import gemma, qwen4
from standins.writer import write_standin
from tests.support.appliance.appliance import moe_ctl
from tests.support.engine.scheduler_rig import words
from tests.support.engine.small_models import STREAMS
from tests.support.gateway.harness import CHAT

CHECKS = "model engine perplexity tool_call follow_up prompt decode agreement reference"


@pytest.mark.slow
def test_random_weights_fail_beside_a_gateway_that_loses_nothing(tiny_model, start, tmp_path):
    (folder := tmp_path / "my secrets").mkdir()
    model = shutil.copy(tiny_model("granite"), folder / "private.gguf")
    gateway = start("--model", model, "--set", "model.context=2048", "-t", "1")
    gateway.ask(CHAT, max_tokens=1)
    sessions = moe_ctl(tmp_path, "sessions", "--json").stdout
    engine = gateway.http.get("/status").json()["worker_pid"]

    done = moe_ctl(tmp_path, "check", "--json")
    assert done.stdout, done.stderr
    checks = {check["check"]: check for check in json.loads(done.stdout)["checks"]}
    assert list(checks) == CHECKS.split()
    failed = [name for name, check in checks.items() if check["verdict"] == "fail"]
    assert (done.returncode, failed) == (1, ["perplexity"])
    assert checks["follow_up"]["verdict"] == checks["reference"]["verdict"] == "ok"
    assert not [word for word in ("secrets", "private", str(tmp_path)) if word in done.stdout]

    assert moe_ctl(tmp_path, "sessions", "--json").stdout.count('"id"') == sessions.count('"id"')
    gateway.ask(CHAT, max_tokens=1)
    assert gateway.http.get("/status").json()["worker_pid"] != engine


@pytest.mark.slow
def test_a_file_that_is_cut_short_fails_in_the_report_without_its_name(tiny_model, tmp_path):
    model = tmp_path / "private.gguf"
    model.write_bytes(tiny_model("granite").read_bytes()[:-5000])
    done = moe_ctl(tmp_path, "check", "--model", model, "--json")
    (check,) = json.loads(done.stdout)["checks"]
    assert (done.returncode, check["check"], check["verdict"]) == (1, "model", "fail")
    assert "is cut short" in check["detail"] and "private" not in done.stdout + done.stderr


@pytest.mark.slow
def test_weights_that_are_not_numbers_fail_on_perplexity(tiny_model, home, tmp_path):
    model = Path(shutil.copy(tiny_model("granite"), tmp_path))
    with model.open("r+b") as file:
        file.seek(read_gguf(model).tensors["output_norm.weight"].offset)
        file.write(struct.pack("<f", math.nan) * 32)
    settings = with_values(Settings(), {"model.context": 2048, "engine.threads": 1})
    with contextlib.closing(run_checks(model, settings)) as results:
        found = [(each.check, each.verdict) for each in itertools.islice(results, 3)]
    assert found == [("model", "ok"), ("engine", "ok"), ("perplexity", "fail")]


@pytest.mark.slow
def test_devices_agree_only_if_each_kind_of_kernel_does(tiny_model, home):
    """The CPU plays both, and gives a token the same bits however it gets there."""
    path = tiny_model("granite")
    passage = scoring.passage_for(path, Settings())
    settings = with_values(Settings(), {"cache.prompts_ram": 4096, "engine.threads": 1})
    with own_gateway(settings, ON_CPU | {"model.path": str(path)}) as gateway:
        whole = scoring.score(gateway, passage)
        opening = scoring.score(gateway, passage.opening(), following=())
        again = scoring.score(gateway, passage, whole.decoded)
    result = scoring.judge_agreement(passage, whole, opening, again)
    assert result.verdict == "ok" and list(result.figures.values()) == [1, 0, 0, 0]

    def spoilt(scores, first, last):
        values = [value - (first <= at < last) for at, value in enumerate(scores.logprobs)]
        return replace(scores, logprobs=values)

    end = passage.answer_tokens
    for on_gpu in (
        (spoilt(whole, 0, end), opening),
        (spoilt(whole, end, 2 * end), opening),
        (whole, spoilt(opening, 0, end)),
    ):
        assert scoring.judge_agreement(passage, *on_gpu, again).verdict == "fail"


@pytest.mark.parametrize(
    ("cached", "was_cut", "verdict"),
    [(288, False, "ok"), (268, False, "warn"), (268, True, "ok"), (250, True, "warn")],
)
def test_only_a_cut_reply_may_resume_from_a_snapshot(cached, was_cut, verdict):
    second = {"prompt_tokens": 436, "prompt_tokens_details": {"cached_tokens": cached}}
    assert agent_turn.judge_reuse({"prompt_tokens": 289}, second, was_cut).verdict == verdict


def test_a_model_is_checked_with_its_own_settings(tiny_model, home):
    folders.config_file().parent.mkdir(parents=True)
    folders.config_file().write_text(
        f'model.path = "{tiny_model()}"\nmodel.experts_used = 2\n'
        '[models.granite.model]\nkv_type = "f16"\n'
    )
    _, configured = find_subject("", Control(), None)
    _, other = find_subject(str(tiny_model("granite")), Control(), None)
    assert (configured.model.experts_used, configured.model.kv_type) == (2, "q8_0")
    assert (other.model.experts_used, other.model.kv_type) == (None, "f16")


def settings_for(path, **more):
    return EngineSettings(model_path=str(path), device="cpu", kv_type="f32", context=32, **more)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["default", "gpt_oss", "gemma"])
def test_the_reference_finds_a_layer_whose_kernel_is_wrong(tiny_model, monkeypatch, variant):
    add_experts = CpuOps.add_experts

    def wrong_in_one_layer(ops, total, u, routing, scale=1.0):
        add_experts(ops, total, u, routing, -scale if routing.layer == 1 else scale)

    monkeypatch.setattr(CpuOps, "add_experts", wrong_in_one_layer)
    errors = layer_check.layer_errors(settings_for(tiny_model(variant)), list(range(16)))
    assert [error > reference.MOST_ERROR for error in errors] == [False, True, False, False]


@pytest.mark.slow
def test_the_reference_finds_attention_that_sees_too_much(tmp_path, monkeypatch):
    """The text is far shorter than the files' own selection and window."""
    sparse = qwen4.blueprint(replace(STREAMS, top_k=2048))
    windowed = gemma.blueprint(replace(gemma.SIZES["tiny"], layers=2, window=1024))
    attention = CpuOps.attention

    def sees_all(ops, q, k, v, layer, tile):
        return attention(ops, q, k, v, replace(layer, selection=None, window=NO_WINDOW), tile)

    for number, blueprint in enumerate((sparse, windowed)):
        settings = settings_for(write_standin(tmp_path / f"{number}.gguf", blueprint))
        right = layer_check.layer_errors(settings, words(reference.TOKENS, 0))
        with monkeypatch.context() as patch:
            patch.setattr(CpuOps, "attention", sees_all)
            wrong = layer_check.layer_errors(settings, words(reference.TOKENS, 0))
        assert max(right) < reference.MOST_ERROR < max(wrong)


def test_the_reference_stays_within_the_limit(tiny_model):
    with pytest.raises(DoesNotFit, match=r"limits\.ram"):
        layer_check.layer_errors(settings_for(tiny_model(), ram_limit=200 << 20), [1, 2])


@pytest.mark.parametrize(
    ("said", "shown"),
    [
        ("/mnt/my disk/m.gguf is damaged: why; do this", "PATH is damaged: why; do this"),
        ("no room in /home/ann/.cache/x; free some", "no room in PATH; free some"),
        ("cannot open '/opt/a b/lib.so'", "cannot open 'PATH'"),
        ("see /is has/a; b", "see PATH; b"),
        ("52.7 tok/s and 3 GB/s", "52.7 tok/s and 3 GB/s"),
    ],
)
def test_paths_are_taken_out_of_the_engines_words(said, shown):
    assert Result("engine", "fail", said).without_paths(["/is has", "/"]).detail == shown
