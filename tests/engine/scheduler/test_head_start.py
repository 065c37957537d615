"""Reading the encoder's weights while the gateway decodes, and giving their memory back."""

import os
from concurrent.futures import wait
from unittest import mock

import pytest

from moe_engine import protocol
from moe_engine.errors import UserError
from moe_engine.runner import image_encoder
from moe_engine.scheduler import head_start
from tests.support.engine.images import Viewer, picture, write_projector
from tests.support.engine.scheduler_rig import MIB, rig, words

pytestmark = pytest.mark.slow

PARTS = words(20, 0), picture(1, 2), words(4, 1)


@pytest.fixture(scope="module")
def shared(tiny_model, tmp_path_factory):
    path = write_projector(tmp_path_factory.mktemp("projector") / "mmproj.gguf")
    with rig(tiny_model(), projector_path=str(path)) as r:
        yield r


@pytest.fixture
def r(shared, monkeypatch):
    """A rig with no RAM to spare for the weights. Each test must leave none borrowed."""
    monkeypatch.setattr(image_encoder, "UNUSED_MARGIN", 1 << 50)
    monkeypatch.setattr(head_start, "PATIENCE_SECONDS", 3600)
    yield shared
    assert not borrowed(shared)
    shared.drop(None)


@pytest.fixture
def read(r, monkeypatch):
    reader = r.engine.image_encoder._reader
    monkeypatch.setattr(reader, "read", spy := mock.Mock(wraps=reader.read))
    return spy


def borrowed(r):
    return r.engine.ram.use.get("images", 0)


def announce(r):
    r.scheduler.handle(protocol.ExpectImage())
    r.scheduler.work()


def an_hour_later(r):
    with mock.patch.object(head_start, "time", mock.Mock(monotonic=lambda: float("inf"))):
        r.scheduler.work()


def awaiting_pixels(r):
    viewer = Viewer(r)
    viewer.held_back = []
    reply = viewer.submit(*PARTS)
    r.run_until(lambda: viewer.held_back)
    announce(r)
    assert borrowed(r)
    return reply, viewer.held_back[0]


def test_what_is_read_before_the_request_is_not_read_again(r, read):
    plain = Viewer(r).ask(*PARTS, scope="plain")
    stages = read.call_count
    announce(r)
    wait(r.engine.image_encoder._ring._reads)
    assert read.call_count > stages
    r.scheduler.handle(protocol.SetAside(id=0, nbytes=r.engine.ram.free_bytes + 4096))
    r.scheduler.work()  # the experts give that
    r.scheduler.handle(protocol.SetAside(id=0, nbytes=0))
    assert Viewer(r).ask(*PARTS).logprobs == plain.logprobs
    assert read.call_count == 2 * stages


def test_with_unused_ram_the_weights_that_are_read_ahead_stay(r, read, monkeypatch):
    with monkeypatch.context() as roomy:
        roomy.setattr(image_encoder, "UNUSED_MARGIN", 0)
        for scope in "ab":
            announce(r)
            Viewer(r).ask(*PARTS, scope=scope)
        assert read.call_count == len(r.engine.image_encoder.config.stages)
    r.scheduler.work()


def test_the_experts_get_the_ram_back_if_no_request_follows(r):
    announce(r)
    r.run_until(r.scheduler.seconds_until_work)
    assert borrowed(r)
    with mock.patch.object(r.engine.ram, "refill") as refill:
        an_hour_later(r)
    assert refill.called


def test_the_ram_comes_back_while_pixels_are_late_and_they_still_serve(r):
    reply, pixels = awaiting_pixels(r)
    an_hour_later(r)
    assert not borrowed(r)
    r.scheduler.handle(pixels)
    r.finish()
    assert reply.end.reason == "length"


def test_a_cancel_gives_the_ram_back_at_once(r):
    reply, _ = awaiting_pixels(r)
    r.scheduler.handle(protocol.Cancel(id=reply.request.id))
    r.scheduler.work()


def test_pixels_of_the_wrong_size_give_the_ram_back(r):
    reply, pixels = awaiting_pixels(r)
    r.scheduler.handle(protocol.Pixels(id=pixels.id, index=0, rgb=b"cut"))
    r.finish()
    assert "not its size" in reply.end.detail


def test_a_read_that_failed_ahead_is_tried_again_and_then_reported(r, read):
    for error in (None, UserError("the disk is gone")):
        read.side_effect = UserError("a passing fault")
        announce(r)
        wait(r.engine.image_encoder._ring._reads)
        read.side_effect = error
        reply = Viewer(r).submit(*PARTS, scope=os.urandom(4).hex())
        r.finish()
        assert reply.end.detail == str(error or "")


def test_a_prefill_of_text_comes_first(r, read):
    announce(r)
    r.submit(words(100, 2))
    r.scheduler.work()
    assert not borrowed(r)
    r.finish()
    read.reset_mock()
    r.submit(words(100, 3))
    announce(r)
    r.finish()
    assert not read.called


def test_nothing_is_read_ahead_while_ram_is_short(r, read):
    ram = r.engine.ram
    ram.squeeze(ram.use["experts"])
    announce(r)
    ram.squeeze(None)
    ram.reserve("other", taken := ram.available_bytes)
    announce(r)
    ram.reserve("other", -taken)
    assert not read.called


def test_the_ram_comes_back_at_once_when_the_system_runs_short(r):
    ram = r.engine.ram
    announce(r)
    ram.squeeze(ram.use["experts"])
    r.scheduler.work()
    ram.squeeze(None)


def test_the_weights_keep_no_completion_out(r, monkeypatch):
    ram = r.engine.ram
    monkeypatch.setattr(r.engine.image_encoder, "_ring_bytes", 16 * MIB)  # room for a request
    announce(r)
    ram.reserve("other", taken := ram.available_bytes)
    reply = r.submit([1], keystroke=True)
    r.finish()
    ram.reserve("other", -taken)
    assert reply.end.reason == "length", reply.end
