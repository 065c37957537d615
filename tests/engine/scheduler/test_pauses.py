"""A long prefill pauses inside its chunk for other requests."""

from unittest import mock

import pytest

from moe_engine.memory.arena import OutOfMemory
from moe_engine.protocol import Cancel, Configure, Configured, Progress, Token
from moe_engine.runner.memory_plan import CPU_PACING, chunk_scratch_bytes
from moe_engine.scheduler import policy, stepper, vram_watch
from standins import qwen4
from standins.writer import write_standin
from tests.support.engine.emulator import shared_card
from tests.support.engine.images import Viewer, picture, write_projector
from tests.support.engine.scheduler_rig import MIB, rig, words
from tests.support.engine.small_models import STREAMS

pytestmark = pytest.mark.slow

LONG = words(600, 1)


@pytest.fixture(autouse=True)
def pause_after_every_part(monkeypatch):
    monkeypatch.setattr(policy, "SLICE_SECONDS", 0)
    monkeypatch.setattr(policy, "DECODE_SHARE", 1e-9)  # one step
    monkeypatch.setattr(policy, "FIRST_TOKEN_SECONDS", 1e9)


def is_paused(r):
    return bool(r.scheduler._admission.paused_chunks)


def start_beside_a_talker(r, prompt=LONG, tokens=60, **fields):
    """Returns the talker's reply and the prompt's, once its chunk has paused."""
    talker = r.submit([1], tokens, session="talker")
    r.run_until(lambda: talker.tokens)
    reply = r.submit(prompt, session="long", **fields)
    r.run_until(lambda: is_paused(r))
    return talker, reply


def check_company_changes_no_bit(r, prompt, talked):
    cut = len(prompt) // 2
    cut -= cut % r.runner.cut_tokens
    others = [1], words(5, 2), [*prompt[:cut], 7]
    expected = r.ask(prompt, scope="alone", snapshots=[cut])
    alone = [r.ask(others[0], talked, scope="a"), r.ask(others[1], scope="b")]
    alone.append(r.ask(others[2], scope="alone"))
    talker, reply = start_beside_a_talker(r, prompt, talked, snapshots=[cut])
    short = r.submit(others[1])
    r.run_until(lambda: short.tokens)
    assert is_paused(r)
    r.finish()
    resumed = r.ask(others[2])
    assert resumed.cached == cut
    assert [each.logprobs for each in (talker, short, resumed)] == [a.logprobs for a in alone]
    assert reply.logprobs == expected.logprobs
    assert len(reply.progress) == len(expected.progress)  # as many chunks
    r.audit()


def test_company_changes_no_bit(hybrid, tuned_backend):
    with rig(hybrid, backend=tuned_backend, context=1024) as r:
        check_company_changes_no_bit(r, LONG[: 600 if tuned_backend == "cpu" else 70], 8)


@pytest.mark.parametrize("variant", ["gemma", "deepseek41"])
def test_company_changes_no_bit_of_rings_or_compressed_attention(tiny_model, variant):
    with rig(tiny_model(variant)) as r:
        check_company_changes_no_bit(r, LONG[:300], 20)


def test_company_changes_no_bit_of_streams_and_ngrams(tmp_path):
    with rig(write_standin(tmp_path / "m.gguf", qwen4.blueprint(STREAMS))) as r:
        check_company_changes_no_bit(r, LONG[:300], 20)


def test_images_are_encoded_and_kept_beside_a_paused_chunk(tiny_model, tmp_path):
    projector = str(write_projector(tmp_path / "mmproj.gguf"))
    prompts = [(words(150, seed), picture(2, 2, seed), [5]) for seed in range(2)]
    with rig(tiny_model(), projector_path=projector) as r:
        viewer = Viewer(r)
        expected = [viewer.ask(*parts, scope="alone").logprobs for parts in prompts]
        replies = [viewer.submit(*parts) for parts in prompts]
        r.run_until(lambda: len(r.scheduler._admission.paused_chunks) == 2)
        r.finish()
        assert [reply.logprobs for reply in replies] == expected
        r.engine.image_encoder.free_weights()
        assert "images" not in r.engine.ram.use


def test_a_stream_gets_a_token_after_each_tile_and_layer(hybrid):
    with rig(hybrid) as r:
        talker, reply = start_beside_a_talker(r)
        r.run_until(lambda: reply.tokens)
        kinds = "".join(
            "p" if isinstance(event, Progress) else "t"
            for event in r.events
            if event.id == (talker if isinstance(event, Token) else reply).request.id
        )
        assert kinds.count("p" + 5 * "t") == 2  # a layer has five tiles


def test_a_prefill_that_is_alone_never_pauses(hybrid):
    with rig(hybrid) as r:
        r.submit(LONG)
        r.scheduler.work()
        assert r.scheduler._admission.running[0].left == 1


def test_a_slice_lasts_its_time(hybrid, monkeypatch):
    monkeypatch.setattr(policy, "SLICE_SECONDS", 1e9)
    with rig(hybrid) as r:
        r.submit(LONG)
        r.submit([1])
        r.scheduler.work()
        assert r.scheduler._admission.running[0].left == 1


def test_a_retry_waits_for_the_cancelled_chunk_and_starts_from_it(hybrid):
    with rig(hybrid) as r:
        expected = r.ask(LONG, scope="alone")
        _, reply = start_beside_a_talker(r)
        r.scheduler.handle(Cancel(id=reply.request.id))
        retry = r.ask(LONG)
        assert (retry.cached, retry.logprobs) == (len(LONG) - 1, expected.logprobs)
        r.audit()


def test_a_few_shared_tokens_are_not_worth_waiting_for(hybrid):
    with rig(hybrid) as r:
        start_beside_a_talker(r, snapshots=[20])
        short = r.submit([*LONG[:20], 1])
        r.run_until(lambda: short.end)
        assert is_paused(r)


@pytest.mark.parametrize("how", ["drop", "uncached", "keystroke"])
def test_a_chunk_that_would_leave_nothing_is_given_up_at_once(hybrid, how):
    with rig(hybrid) as r:
        capacity = r.runner.capacity_bytes
        fields = {"cached": how != "uncached", "keystroke": how == "keystroke"}
        _, reply = start_beside_a_talker(r, **fields)
        assert r.runner.capacity_bytes == capacity
        if how == "drop":
            r.drop("long")
        else:
            r.scheduler.handle(Cancel(id=reply.request.id))
            r.scheduler.work()
        assert not is_paused(r) and reply.end.reason == "cancelled"
        assert r.runner.pauses.scratch_bytes == 0 and not list(r.cache.tree)
        r.finish()
        r.audit()


def test_a_live_change_waits_for_the_chunk_while_streams_go_on(hybrid):
    with rig(hybrid) as r:
        talker, reply = start_beside_a_talker(r)
        r.scheduler.handle(Configure(id=0, settings=r.engine.settings))
        r.run_until(lambda: any(isinstance(event, Configured) for event in r.events))
        assert reply.progress[-1].done_tokens >= len(LONG) - 1 and len(talker.tokens) > 10


def test_a_step_without_memory_costs_the_paused_chunk_nothing(hybrid):
    with rig(hybrid) as r:
        expected = r.ask([1], 60, scope="alone")
        talker, reply = start_beside_a_talker(r)
        with mock.patch.object(r.runner.sequences, "grow", side_effect=OutOfMemory("full")):
            r.scheduler.work()
        r.scheduler.work()
        assert not is_paused(r)
        r.finish()
        assert r.stats().prompts.parkings == 0 and talker.logprobs == expected.logprobs
        assert len(reply.progress) == 4
        r.audit()


def test_a_second_prompt_without_scratch_waits_and_holds_up_no_stream(hybrid):
    with rig(hybrid) as r:
        room = chunk_scratch_bytes(r.runner.model, CPU_PACING, len(LONG)) + 12 * MIB
    with rig(hybrid, room=room) as r:
        talker, _ = start_beside_a_talker(r)
        second = r.submit(words(300, 2))
        r.run_until(lambda: not is_paused(r))
        assert len(second.progress) == 1 and len(talker.tokens) > 10
        r.finish()
        assert second.end.reason == "length" and r.stats().prompts.parkings == 0
        r.audit()


def test_a_paused_chunk_is_no_victim(hybrid, monkeypatch):
    for name in ("PATIENCE_SECONDS", "REVIEW_SECONDS"):
        monkeypatch.setattr(policy, name, 0)
    with rig(hybrid) as r:
        start_beside_a_talker(r)
        monkeypatch.setattr(policy, "fits", lambda nbytes, held, room: len(held) < 2)
        monkeypatch.setattr(policy, "victims", lambda *_: [1])
        r.submit([2], scope="other")
        r.run_until(lambda: not is_paused(r))
        assert r.stats().prompts.parkings == 0


def test_a_paused_chunk_gives_its_scratch_back_to_the_card(hybrid, monkeypatch):
    monkeypatch.setattr(vram_watch, "LOOK_SECONDS", 0)
    monkeypatch.setattr(stepper, "SMALL_CHUNK", 64)
    prompt = LONG[:70]
    with shared_card() as card, rig(hybrid, backend="emulated", context=1024) as r:
        expected = r.ask(prompt, scope="alone")
        _, reply = start_beside_a_talker(r, prompt, 8, snapshots=[66])
        card.others = card.total - card.ours
        r.run_until(lambda: not is_paused(r))
        assert len(reply.progress) < 3 and card.free >= 32 * MIB
        card.others = 0
        r.engine.vram.allow(r.engine.vram.limit)
        r.finish()
        assert reply.logprobs == expected.logprobs
        r.audit()
