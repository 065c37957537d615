"""Images in the scheduler: reuse by content, positions after a restore, memory, and company."""

import contextlib
import os
from dataclasses import replace
from unittest import mock

import msgspec
import pytest

from moe_engine import protocol
from moe_engine.runner import image_encoder
from moe_engine.scheduler import prompt_images
from tests.support.engine.images import Viewer, picture, prompt_of, write_projector
from tests.support.engine.scheduler_rig import rig, words
from tests.support.engine.scripted_drafts import always_draft

pytestmark = pytest.mark.slow

OPENING, QUESTION = words(20, 0), words(18, 1)
CAT, DOG = picture(2, 5), picture(2, 5, seed=1)


@pytest.fixture(scope="module")
def projector(tmp_path_factory):
    return str(write_projector(tmp_path_factory.mktemp("projector") / "mmproj.gguf"))


@pytest.fixture(scope="module")
def shared(tiny_model, projector):
    with rig(tiny_model(), projector_path=projector) as r:
        yield r


@pytest.fixture
def viewer(shared):
    yield Viewer(shared)
    shared.engine.image_encoder.free_weights()
    assert "images" not in shared.engine.ram.use
    shared.drop(None)


def cold(viewer, *parts, **fields):
    reply = viewer.ask(*parts, scope=os.urandom(4).hex(), **fields)
    assert reply.cached == 0
    return reply.logprobs


def test_a_follow_up_after_ten_images_reads_only_what_is_new(viewer):
    history = [OPENING]
    for turn in range(10):
        known = len(prompt_of(*history)[0])
        history += [picture(1 + turn % 2, 3, seed=turn), words(4, turn)]
        reply = viewer.ask(*history)
        assert (viewer.wanted, reply.cached) == ([turn], known - 1 if turn else 0)
        history.append(reply.tokens)
    follow_up = viewer.ask(*history, QUESTION)
    assert (viewer.wanted, follow_up.cached) == ([], len(reply.history) - 1)
    assert follow_up.logprobs == cold(viewer, *history, QUESTION)


@pytest.mark.parametrize("other", [DOG, CAT.reshape(160, 64, 3)], ids=["pixels", "shape"])
def test_two_pictures_of_one_size_are_not_confused(viewer, other):
    snapshots = [len(OPENING), len(OPENING) + 20]
    cat = viewer.ask(OPENING, CAT, QUESTION, snapshots=snapshots)
    assert viewer.ask(OPENING, CAT, QUESTION).cached == snapshots[1]
    dog = viewer.ask(OPENING, other, QUESTION)
    assert dog.cached == len(OPENING)
    assert cat.logprobs != dog.logprobs == cold(viewer, OPENING, other, QUESTION)


def test_checkpoints_on_disk_match_on_content_and_on_the_projector(tiny_model, projector, tmp_path):
    def ask(path, *parts):
        with rig(tiny_model(), tmp_path / "prompts", projector_path=str(path)) as r:
            return Viewer(r).ask(words(300, 0), *parts, session="a")

    first = ask(projector, CAT, QUESTION)
    follow_up = QUESTION, first.tokens, QUESTION
    restored = ask(projector, CAT, *follow_up)
    assert restored.cached == len(first.history) - 1
    assert ask(projector, DOG, *follow_up).cached == 0
    assert ask(write_projector(tmp_path / "other.gguf", seed=1), CAT, *follow_up).cached == 0
    with rig(tiny_model(), projector_path=projector) as r:
        assert restored.logprobs == Viewer(r).ask(words(300, 0), CAT, *follow_up).logprobs


def test_chunks_and_checkpoints_may_end_inside_an_image(viewer):
    large = picture(4, 9)
    parts = OPENING, large, CAT, QUESTION
    whole = cold(viewer, *parts)
    with mock.patch.object(
        viewer.rig.runner,
        "pacing",
        replace(viewer.rig.runner.pacing, largest_chunk=16, tile_rows=7),
    ):
        assert viewer.ask(*parts, snapshots=[40]).logprobs == whole
        assert viewer.wanted == [0, 1]
    resumed = viewer.ask(*parts)
    assert (resumed.cached, resumed.logprobs) == (40, whole)
    with mock.patch.object(prompt_images, "MOST_HELD_BYTES", 1):
        assert cold(viewer, *parts) == whole


def test_others_go_on_while_pixels_are_awaited_and_change_nothing(viewer):
    r = viewer.rig
    alone = [cold(viewer, OPENING, each, QUESTION, max_tokens=6) for each in (CAT, DOG)]
    viewer.held_back = []
    replies = [viewer.submit(OPENING, each, QUESTION, max_tokens=6) for each in (CAT, DOG)]
    text = r.submit(words(30, 5))
    r.run_until(lambda: text.end)
    r.scheduler.work()
    assert r.scheduler.seconds_until_work() > 0 and not any(reply.tokens for reply in replies)
    for pixels in viewer.held_back:
        r.scheduler.handle(pixels)
    r.finish()
    assert [reply.logprobs for reply in replies] == alone


def test_drafts_change_no_reply(viewer, tiny_model, projector):
    plain = viewer.ask(OPENING, CAT, QUESTION, max_tokens=12)
    with rig(tiny_model(), projector_path=projector, draft_tokens=2) as r:
        always_draft(r, "head")
        assert Viewer(r).ask(OPENING, CAT, QUESTION, max_tokens=12).logprobs == plain.logprobs
        assert r.stats().drafts.drafted


@pytest.mark.parametrize("while_encoding", [False, True])
def test_a_cancelled_request_gives_everything_back(viewer, while_encoding):
    r = viewer.rig
    viewer.held_back = None if while_encoding else []
    reply = viewer.submit(OPENING, CAT, QUESTION)
    cancel = protocol.Cancel(id=reply.request.id)
    with mock.patch.object(r, "on_poll", lambda: r.scheduler.handle(cancel)):
        r.scheduler.work()
    r.scheduler.handle(cancel)
    r.finish()
    assert reply.end.reason == "cancelled" and not r.runner.ops.scratch.borrowed_bytes
    r.audit()


@pytest.mark.parametrize("change", [{"start": -1}, {"start": 40}, {"rows": 0}, {"rows": 10**4}])
def test_impossible_images_are_refused(viewer, change):
    tokens, (image,) = prompt_of(OPENING, CAT, QUESTION)
    reply = viewer.rig.submit(tokens, images=[msgspec.structs.replace(image, **change)])
    viewer.rig.finish()
    assert reply.end.refused and "impossible size or place" in reply.end.detail


def test_a_projector_costs_no_memory_until_it_is_used(tiny_model, projector):
    uses = []
    for path in (None, projector):
        with rig(tiny_model(), projector_path=path) as r:
            r.ask(OPENING)
            uses.append({**r.engine.ram.use, "runtime": 0})
    assert uses[0] == uses[1]


@pytest.fixture
def reads(shared, monkeypatch):
    """Tells how many times the encoder's weights have been read."""
    encoder = shared.engine.image_encoder
    monkeypatch.setattr(encoder._reader, "read", spy := mock.Mock(wraps=encoder._reader.read))
    return lambda: spy.call_count / len(encoder.config.stages)


@pytest.mark.parametrize("need", ["experts", "system", "decoder"])
def test_weights_stay_in_unused_ram_until_it_is_needed(viewer, reads, need):
    r = viewer.rig
    ram = r.engine.ram
    experts = ram.use["experts"]
    assert cold(viewer, OPENING, CAT, QUESTION) == cold(viewer, OPENING, CAT, QUESTION)
    assert reads() == 1 and ram.use["images"]
    with contextlib.ExitStack() as undo:
        if need == "experts":
            ram.reserve("other", taken := ram.free_bytes)
            undo.callback(ram.reserve, "other", -taken)
        elif need == "system":
            ram.squeeze(experts)
            undo.callback(ram.squeeze, None)
        else:
            r.scheduler.handle(protocol.SetAside(id=0, nbytes=ram.free_bytes + 4096))
            undo.callback(r.scheduler.work)
            undo.callback(r.scheduler.handle, protocol.SetAside(id=0, nbytes=0))
        r.scheduler.work()
        assert "images" not in ram.use and ram.use["experts"] == experts


def test_without_unused_ram_weights_stay_only_for_a_run_of_images(viewer, reads, monkeypatch):
    run = OPENING, CAT, DOG, picture(1, 2), QUESTION
    kept = cold(viewer, *run)
    monkeypatch.setattr(image_encoder, "UNUSED_MARGIN", 1 << 50)
    cold(viewer, OPENING, CAT, DOG, QUESTION)
    assert reads() == 3
    prefill = viewer.rig.runner.prefill_in_parts
    held = []

    def watched(*arguments):
        held.append(viewer.rig.engine.ram.use["images"])
        return prefill(*arguments)

    monkeypatch.setattr(viewer.rig.runner, "prefill_in_parts", watched)
    assert cold(viewer, *run) == kept and reads() == 4
    assert max(held) < 1 << 20  # the rows alone
    monkeypatch.setattr(viewer.rig.engine.image_encoder, "is_worth_keeping", lambda *_: False)
    assert cold(viewer, *run) == kept and reads() == 7


def test_a_projector_that_is_rewritten_or_gone_harms_no_text(tiny_model, tmp_path):
    path = write_projector(tmp_path / "mmproj.gguf")
    with rig(tiny_model(), projector_path=str(path)) as r:
        os.truncate(path, 1000)
        r.ask(OPENING)
        reply = Viewer(r).submit(OPENING, CAT, QUESTION)
        r.run_until(lambda: reply.end)
        assert "mmproj.gguf has changed" in reply.end.detail
    with rig(tiny_model(), projector_path=str(path)) as r:
        assert "images are refused" in r.engine.notes[-1]
        r.ask(OPENING)


def test_ram_is_set_aside_for_the_decoder_and_taken_back(shared):
    def set_aside(nbytes):
        shared.scheduler.handle(protocol.SetAside(id=0, nbytes=nbytes))
        shared.scheduler.work()
        return shared.events[-1].refusal, shared.engine.ram.use.get("image decoder")

    assert set_aside(1 << 20) == ("", 1 << 20)
    refusal, kept = set_aside(1 << 50)
    assert refusal.startswith("no room for") and kept == 1 << 20
    assert set_aside(0) == ("", None)
