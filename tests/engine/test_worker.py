"""Requests through the real worker process."""

import os
import shutil
import time

import numpy as np
import pytest

from moe_engine import protocol
from moe_engine.protocol import Sampling
from tests.support.engine.driver import logits
from tests.support.engine.scheduler_rig import files_in, rig, words
from tests.support.engine.worker import Worker

CONTEXT = 4096


@pytest.fixture(scope="module")
def worker(hybrid):
    with Worker(hybrid, context=CONTEXT) as worker:
        ready = worker.greeting
        assert (ready.device, ready.context, ready.notes) == ("cpu", CONTEXT, [])
        yield worker


def test_a_request_continues_from_the_last_with_the_same_result(worker):
    first = worker.ask(words(100, 1))
    second, cold = (worker.ask([*first.history, 7, 8], scope=scope) for scope in ("", "cold"))
    assert (first.cached, second.cached, cold.cached) == (0, 102, 0)
    assert second.logprobs == cold.logprobs
    done = [event.done_tokens for event in second.progress]
    assert (done[0], done[-1]) == (102, 105)
    assert done == sorted(done)


def test_logprobs_and_prompt_scores_are_the_models(worker, hybrid):
    prompt = words(20, 2)
    worker.ask(prompt[:15], 0)  # scoring must not skip what is cached
    reply = worker.ask(prompt, score_prompt=True, top_logprobs=2)
    rows = logits(hybrid, reply.history[:-1]).astype(np.float64)
    rows -= np.log(np.exp(rows).sum(axis=1, keepdims=True))
    scores = [score for event in reply.progress for score in event.scores] + reply.logprobs
    expected = rows[np.arange(len(rows)), reply.history[1:]]
    np.testing.assert_allclose([score.chosen for score in scores], expected, atol=1e-4)
    assert [score.top[0][0] for score in scores] == rows.argmax(axis=1).tolist()


def test_forced_tokens_end_tokens_and_limits(worker):
    end = 2006  # <|im_end|>
    reply = worker.ask([1], 9, forced=[5, 6, end, 7], ignore_eos=False)
    assert (reply.tokens, reply.end.reason) == ([5, 6, end], "eos")
    assert worker.ask([1, 2], 0).tokens == []
    reply = worker.ask(words(CONTEXT - 2, 3), 9)
    assert (len(reply.tokens), reply.end.reason) == (2, "length")


def test_cancelling_ends_a_reply_once(worker):
    reply = worker.submit([1], CONTEXT)
    worker.wait_for(protocol.Token)
    for id in (reply.request.id, reply.request.id, 99_999):
        worker.send(protocol.Cancel(id=id))
    assert worker.finish(reply).end.reason == "cancelled"
    assert (worker.stats().running, worker.ask([2]).end.reason) == (0, "length")


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"prompt": []}, "0 tokens"),
        ({"prompt": [1] * (CONTEXT + 1)}, "4,097 tokens"),
        ({"prompt": [2048]}, "outside the vocabulary"),
        ({"prompt": [-1]}, "outside the vocabulary"),
        ({"forced": [1 << 40]}, "outside the vocabulary"),
        ({"sampling": Sampling(logit_bias={9999: 1})}, "outside the vocabulary"),
        ({"sampling": Sampling(logit_bias=dict.fromkeys(range(2048), -np.inf))}, "no token"),
        ({"top_logprobs": 21}, "top_logprobs"),
        ({"grammar": "start: ("}, "grammar"),
    ],
)
def test_a_bad_request_fails_alone(worker, fields, complaint):
    good = worker.submit([3], 5, snapshots=[-4, 0, 1 << 40])
    bad = worker.ask(**{"prompt": [1]} | fields)
    assert bad.end.reason == "error"
    assert complaint in bad.end.detail
    assert len(worker.finish(good).tokens) == 5


def test_a_failed_disk_read_fails_the_request_and_spoils_no_checkpoint(tiny_model, tmp_path):
    model, prompt = tmp_path / "model.gguf", words(100, 4)
    shutil.copy2(tiny_model("no_mtp"), model)
    folder, cache_dir = tmp_path / "checkpoints", str(tmp_path)
    with rig(model, folder, cache_dir=cache_dir, experts_ram=0) as r:  # it does not watch the file
        first = r.ask(prompt)
        os.truncate(model, 4096)
        failed = r.submit(first.history + prompt, snapshots=[150])
        r.run_until(lambda: failed.end)
        assert failed.end.reason == "error"
        assert "could not be read" in failed.end.detail
        assert r.scheduler.failure == failed.end.detail
    shutil.copy2(tiny_model("no_mtp"), model)
    with Worker(model, folder, cache_dir=cache_dir) as worker:
        again, cold = (worker.ask(first.history + prompt, scope=scope) for scope in ("", "cold"))
        assert (again.cached, again.logprobs) == (102, cold.logprobs)
        os.truncate(model, 4096)
        assert str(model) in worker.wait_for(protocol.Fatal).message


def test_checkpoints_depend_on_the_number_of_experts_used(hybrid, tmp_path):
    prompt, cached = words(70, 7), []
    for experts_used in (None, 1, 2):  # the last is the model's own
        with Worker(hybrid, tmp_path, experts_used=experts_used) as worker:
            cached.append(worker.ask(prompt := [*prompt, 5], 0).cached)
    assert cached == [0, 0, 71]


def test_a_missing_model_is_fatal_in_one_line(tmp_path):
    with Worker(tmp_path / "absent.gguf") as worker:
        assert "does not exist" in worker.greeting.message
    assert worker.process.returncode == 1


def test_a_stop_in_the_middle_of_a_pass_saves_the_others(hybrid, tmp_path):
    prompt = words(9000, 6)
    with Worker(hybrid, tmp_path) as worker:
        history = worker.ask(words(300, 5)).history
        reading = worker.submit(prompt, snapshots=[500])
        while len(reading.progress) < 4:
            worker.receive()
    assert worker.process.returncode == 0
    with Worker(hybrid, tmp_path) as worker:
        assert worker.ask([*history, 1]).cached == 302
        resumed, cold = (worker.ask(prompt[:2500], scope=scope) for scope in ("", "cold"))
        assert resumed.logprobs == cold.logprobs


@pytest.mark.parametrize("ending", ["hang-up", "terminate", "kill"])
def test_checkpoints_outlive_the_worker(hybrid, tmp_path, ending):
    with Worker(hybrid, tmp_path) as worker:
        history = worker.ask(words(300, 5)).history
        while ending == "kill" and not files_in(tmp_path, "*.checkpoint"):
            time.sleep(0.05)
        if ending != "hang-up":
            getattr(worker.process, ending)()
            worker.process.wait(60)
    with Worker(hybrid, tmp_path) as worker:
        resumed, cold = (worker.ask([*history, 1], scope=scope) for scope in ("", "cold"))
        assert (resumed.cached, resumed.logprobs) == (302, cold.logprobs)
