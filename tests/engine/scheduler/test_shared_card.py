"""A card that other programs use too, imitated on the emulator."""

import contextlib
import itertools
import time
from unittest import mock

import msgspec
import pytest

from moe_engine.backends import loader
from moe_engine.errors import UserError
from moe_engine.memory.arena import Refused
from moe_engine.memory.base import MIB
from moe_engine.memory.vram_valve import CALM_SECONDS
from moe_engine.protocol import Configure
from moe_engine.runner.memory_plan import AUTO_HEADROOM, DISPLAY_HEADROOM
from moe_engine.scheduler import refusals, stepper, vram_watch
from tests.support.engine.emulator import shared_card
from tests.support.engine.scheduler_rig import rig, words

pytestmark = pytest.mark.slow

PROMPT = words(147, 1)  # chunks of 80 and 66, where a test shortens them
GIB = 1024 * MIB


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(vram_watch, "LOOK_SECONDS", 0)
    monkeypatch.setattr(refusals, "RETRY_SECONDS", 0)
    monkeypatch.setattr(loader, "LOAD_RETRY_SECONDS", 0)


@contextlib.contextmanager
def on_card(model, facts=(), **settings):
    with shared_card(**dict(facts)) as card, emulated(model, **settings) as engine:
        yield card, engine


def emulated(model, **settings):
    return rig(model, backend="emulated", context=1024, **settings)


def bits(reply):
    assert reply.end.reason == "length", reply.end
    return reply.tokens, reply.logprobs


@pytest.fixture(scope="module")
def quiet(hybrid):
    with emulated(hybrid) as engine:
        return {"long": bits(engine.ask(PROMPT)), "short": bits(engine.ask(words(3, 2)))}


def slots(engine):
    return engine.stats().experts.vram_slots


def idle(engine, seconds=0):
    """Lets the idle scheduler see that much time pass."""
    with mock.patch("time.monotonic", return_value=time.monotonic() + seconds):
        for _ in range(12):
            engine.scheduler.work()


def refuse(card, call, *turns):
    """Has the driver refuse these turns of a call, counted from 0."""
    count = itertools.count()

    def before(name):
        if name == call and next(count) in turns:
            raise Refused("the GPU's driver has no more memory")

    card.before = before
    return count


@pytest.mark.parametrize(
    ("display", "asked", "left"),
    [(False, None, AUTO_HEADROOM), (True, None, DISPLAY_HEADROOM), (True, 3900 * MIB, 196 * MIB)],
)
def test_auto_leaves_a_display_a_gibibyte(hybrid, display, asked, left):
    with on_card(hybrid, {"display": display}, vram_limit=asked) as (card, engine):
        assert engine.stats().vram_limit == card.total - left
        assert any("display" in note for note in engine.engine.notes) == (left == GIB)


@pytest.mark.parametrize(
    ("call", "has_experts"),
    [
        *itertools.product(["allocate", "capture"], [True, False]),
        ("replay", True),
        ("launch", True),
    ],
)
def test_a_refusal_costs_experts_and_no_bit(hybrid, quiet, call, has_experts):
    with on_card(hybrid, experts_vram=None if has_experts else 0) as (card, engine):
        prompt, name = (PROMPT, "long") if call == "launch" else (words(3, 2), "short")
        count = refuse(card, call, 1, 2) if call == "replay" else refuse(card, call, 1)
        assert bits(engine.ask(prompt)) == quiet[name]
        assert next(count) > 2
        assert slots(engine) == 0 and engine.stats().vram_withheld


def test_memory_taken_once_the_trunk_is_up_is_not_counted_as_free(hybrid, quiet):
    def take_nearly_all(_):
        card.others = card.total - card.ours - 48 * MIB

    with shared_card() as card:
        real = loader._Loader._lend_ram
        taking = lambda *arguments: take_nearly_all(real(*arguments))  # noqa: E731
        with mock.patch.object(loader._Loader, "_lend_ram", taking), emulated(hybrid) as engine:
            assert slots(engine) == 0 and card.free == 48 * MIB
            assert bits(engine.ask(words(3, 2))) == quiet["short"]


@pytest.mark.parametrize("call", ["load", "allocate"])
def test_a_refused_load_starts_again_and_at_last_leaves_the_card(hybrid, call):
    with shared_card() as card:
        refuse(card, call, 0, 2)
        with emulated(hybrid) as engine:
            assert slots(engine) > 0
        assert card.ours == 0 and not card.pinned
        refuse(card, call, *range(1000))
        with emulated(hybrid, device="auto") as engine:
            assert "on the CPU, because the GPU's driver has no more" in engine.engine.notes[0]
        with pytest.raises(UserError, match="close other programs"), emulated(hybrid):
            pass
        assert card.ours == 0


def test_an_idle_engine_gives_back_at_once_and_regrows_when_calm(hybrid, caplog):
    with on_card(hybrid, {"display": True}) as (card, engine):
        idle(engine)
        whole = slots(engine)
        card.others = card.free - DISPLAY_HEADROOM // 2  # low, but not short
        idle(engine)
        assert slots(engine) == whole > 0
        card.others += 2 * MIB
        engine.scheduler.work()
        assert slots(engine) == 0 and "VRAM is short" in caplog.text
        card.others = 0
        idle(engine)
        assert slots(engine) == 0
        for step in range(1, 4):
            idle(engine, step * CALM_SECONDS)
        assert slots(engine) == whole and not engine.stats().vram_withheld


def test_an_idle_engine_wakes_often_enough(hybrid, monkeypatch):
    monkeypatch.undo()
    with emulated(hybrid) as engine:
        engine.run_until(lambda: engine.scheduler.seconds_until_work() > 0)
        assert engine.scheduler.seconds_until_work() <= 0.25


@pytest.mark.parametrize("asked", [None, 2 * GIB])
def test_auto_takes_what_others_held_at_the_start(hybrid, asked):
    with on_card(hybrid, {"others": 1536 * MIB}, vram_limit=asked) as (card, engine):
        card.others = 0
        idle(engine, 2 * CALM_SECONDS)
        assert engine.stats().vram_limit == (asked or card.total - AUTO_HEADROOM)
        engine.scheduler._reconfigurer.apply(
            Configure(id=0, settings=engine.engine.settings), [], []
        )
        assert engine.engine.vram.limit == (asked or card.total - AUTO_HEADROOM)


def test_a_prefill_gives_back_experts_and_then_its_scratch(hybrid, quiet, monkeypatch):
    monkeypatch.setattr(stepper, "SMALL_CHUNK", 64)
    with on_card(hybrid) as (card, engine):
        reply = engine.submit(PROMPT)
        engine.scheduler._admission.admit()
        engine.scheduler._admission.running[0].active.largest_chunk = 80
        engine.scheduler.work()  # the first chunk
        assert slots(engine) > 0

        def fill_the_card():  # after the second chunk's first layer, which has changed the state
            engine.on_poll = lambda: None
            card.others = card.total - card.ours

        engine.on_poll = fill_the_card
        engine.scheduler.work()
        assert engine.stats().prompts.parkings == 1 and slots(engine) == 0
        assert card.free >= 32 * MIB
        card.others = 0
        reported = len(reply.progress)
        engine.finish()
        assert bits(reply) == quiet["long"]
        assert min(each.done_tokens for each in reply.progress[reported:]) > 80


def test_a_request_waits_for_a_full_card_and_at_last_fails_with_the_reason(
    hybrid, quiet, monkeypatch
):
    with on_card(hybrid, experts_vram=0) as (card, engine):
        card.others = card.free
        reply = engine.submit(words(3, 2))
        for _ in range(20):
            engine.scheduler.work()
        assert not reply.end
        card.others = 0
        engine.finish()
        assert bits(reply) == quiet["short"] and not engine.scheduler.failure

        engine.drop(None)
        card.others = card.free
        monkeypatch.setattr(refusals, "PATIENCE_SECONDS", 0)
        reply = engine.submit(words(3, 3))
        engine.finish()
        assert "close other programs that use the card" in reply.end.detail
        assert not reply.end.refused  # so that clients try again
        assert "other programs" in engine.scheduler.failure


def test_ram_that_cannot_be_pinned_still_holds_experts_and_checkpoints(hybrid, quiet):
    with on_card(hybrid, {"pinnable": 2 * MIB}, upload_share=1.0) as (card, engine):
        card.pinnable = 0  # not even a small state fits
        stats = engine.stats()
        assert stats.experts.ram_slots == stats.experts.total
        assert stats.unpinned >= stats.ram_use["experts"]
        assert bits(engine.ask(words(3, 2))) == quiet["short"]
        assert bits(engine.ask(PROMPT, snapshots=[96])) == quiet["long"]
        assert engine.stats().experts.uploads == 0  # a kernel would fault on such a slot
        branch = [*PROMPT[:96], 7, 8]
        resumed = engine.ask(branch)
        assert resumed.cached == 96
        engine.audit()
    with emulated(hybrid) as engine:
        engine.ask(PROMPT, 1, snapshots=[96])
        assert bits(engine.ask(branch)) == bits(resumed)


def test_a_card_that_shares_ram_stays_within_the_ram_limit(hybrid, monkeypatch):
    def limits():
        stats = engine.stats()
        return stats.ram_limit + stats.vram_limit, stats.vram_limit

    def configure(**change):
        settings = msgspec.structs.replace(engine.engine.settings, **change)
        engine.scheduler._reconfigurer.apply(Configure(id=0, settings=settings), [], [])

    monkeypatch.setattr("moe_engine.memory.pressure.spare_bytes", lambda: 8 * GIB)
    facts = {"shares_ram": True, "total": 128 * GIB, "others": 127 * GIB}  # with the page cache
    with on_card(hybrid, facts, ram_limit=3 * GIB) as (_, engine):
        whole, on_the_card = limits()
        assert whole == 3 * GIB and on_the_card > whole // 2 and slots(engine) > 0
        assert "shares the machine's RAM" in engine.engine.notes[0]
        configure(ram_limit=2 * GIB)
        assert limits()[0] == 2 * GIB
        configure(vram_limit=512 * MIB)
        assert limits() == (2 * GIB, 512 * MIB)
        monkeypatch.setattr("moe_engine.memory.pressure.spare_bytes", lambda: -64 * MIB)
        engine.scheduler.work()
        assert slots(engine) == 0
