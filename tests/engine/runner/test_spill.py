"""A trunk that is too large for the card, of which a part stays in RAM."""

import dataclasses
import re
from unittest import mock

import numpy as np
import pytest
from msgspec.structs import replace

from moe_engine.backends import loader
from moe_engine.backends.cuda.expert_link import ExpertLink
from moe_engine.memory.base import MIB
from moe_engine.model_file.header import read_gguf
from moe_engine.models import build_model
from moe_engine.protocol import EngineSettings
from moe_engine.runner.memory_plan import (
    GPU_PACING,
    Budget,
    DoesNotFit,
    chunk_scratch_bytes,
    make_plan,
)
from standins import qwen4
from tests.support.engine.driver import feed, running
from tests.support.engine.emulator import shared_card
from tests.support.engine.headers import hollow_header
from tests.support.engine.plans import first_chunk, kv_bytes
from tests.support.references.llama_recordings import TOKENS

SETTINGS = EngineSettings(model_path="", context=8192)
RAM = Budget(1024 * MIB, 0)


@pytest.fixture
def model(tiny_model):
    return build_model(read_gguf(tiny_model("f32")))


def planned(model, vram, ram=RAM, loaded=None, **settings):
    return make_plan(model, replace(SETTINGS, **settings), ram, Budget(vram, 0), loaded)


def least(model):
    return sum(planned(model, 1 << 40, Budget(1 << 40, 0)).vram_needs.values())


def whole_trunk_limit(path, backend):
    with running(path, backend, context=1024) as engine:
        return sum(engine.plan.vram_needs.values())


def test_only_a_card_that_is_too_small_spills_and_every_byte_is_counted(model):
    fitting = least(model)
    assert not planned(model, fitting).spill.matrices
    for lacking in (1, 5 * MIB, 10 * MIB):
        plan = planned(model, fitting - lacking)
        assert plan.context >= 8192 and model.output not in plan.spill.matrices
        assert sum(plan.vram_needs.values()) <= fitting - lacking
        assert plan.vram_needs["trunk"] + plan.ram_needs["trunk"] > model.weights.nbytes
        more = int(re.search(r"start with (\d+) MiB more", plan.notes[0])[1]) * MIB
        whole = planned(model, fitting - lacking + more)
        assert not whole.spill.matrices and whole.context == plan.context
    with pytest.raises(DoesNotFit, match=r"limits\.vram allows"):
        planned(model, fitting - model.weights.nbytes)


def test_the_advice_for_the_whole_context_holds_at_the_next_start(model):
    limit = least(model) - MIB
    plan = planned(model, limit, context=200_000)
    more = int(re.search(r"raise limits.vram by ([\d,]+) MiB", plan.notes[1])[1].replace(",", ""))
    assert planned(model, limit + more * MIB, context=200_000).context == 200_000


def test_short_ram_shortens_the_context_and_then_refuses(model):
    limit = least(model) - 4 * MIB
    roomy = planned(model, limit)
    others = sum(roomy.ram_needs.values()) - roomy.ram_needs["trunk"]
    tight = planned(model, limit, Budget(others + 14 * MIB, 0))
    assert 0 < tight.spill.nbytes < roomy.spill.nbytes and tight.context < roomy.context
    with pytest.raises(DoesNotFit, match=r"limits\.vram allows"):
        planned(model, limit, Budget(others + 2 * MIB, 0))


@pytest.fixture(scope="module")
def full_size(tmp_path_factory):
    """Qwen4, whose experts take 18 GiB, with a small vocabulary."""
    size = dataclasses.replace(qwen4.QWEN4_SIZES["full"], vocab=1088, first_special=1060)
    folder = tmp_path_factory.mktemp("spill")
    return build_model(hollow_header(folder, qwen4.blueprint(size, mtp=False)))


def test_a_card_with_room_for_long_chunks_of_a_first_prompt_spills_nothing(full_size):
    """Each decode step would lose more than later prompts gain."""
    room = kv_bytes(full_size, 16_384) + chunk_scratch_bytes(full_size, GPU_PACING, 4096)
    plan = planned(full_size, least(full_size) + room, Budget(6 << 30, 0), context=65_536)
    assert not plan.spill.matrices


@pytest.mark.parametrize("ram_gib", [6, 12])
def test_a_card_that_barely_holds_the_trunk_spills_if_chunks_sweep_the_disk(full_size, ram_gib):
    def with_limits(vram, ram=ram_gib << 30):
        return planned(full_size, vram, Budget(ram, 0), context=65_536)

    barely = least(full_size) + kv_bytes(full_size, 8192)
    plan = with_limits(barely)
    assert plan.context >= 32_768 and first_chunk(full_size, plan, 16_384) >= 1024
    assert not with_limits(barely + plan.lacking_vram).spill.matrices
    assert not with_limits(barely, ram=24 << 30).spill.matrices


def test_a_running_engine_keeps_the_spill_that_it_has(model):
    fitting = least(model)
    spilled = planned(model, fitting - MIB)
    raised = planned(model, 1 << 30, loaded=spilled)
    assert raised.spill == spilled.spill and "restart the engine" in raised.notes[0]
    with pytest.raises(DoesNotFit):
        planned(model, fitting - MIB, loaded=planned(model, fitting))


@pytest.mark.slow
def test_the_logits_keep_their_bits_within_the_limits(tiny_model, gpu_backend):
    """A prompt pass, a graph's capture and replay, and a draft."""
    path, results = tiny_model(), []
    options = {"context": 1024, "draft_tokens": 1}
    with running(path, gpu_backend, **options) as engine:
        limit = sum(engine.plan.vram_needs.values()) - 4 * MIB
    for vram_limit in (None, limit):
        with running(path, gpu_backend, vram_limit=vram_limit, **options) as engine:
            runner, sequence = engine.runner, engine.runner.sequences.create()
            rows = feed(runner, sequence, TOKENS[:28], [26])
            assert runner.draft(sequence, 5, 1)
            results.append(np.vstack([rows, runner.logits(0)]))
            assert engine.vram.used_bytes <= (vram_limit or engine.vram.limit)
            assert engine.vram.use["trunk"] == engine.plan.vram_needs["trunk"]
            assert engine.ram.use.get("trunk") == engine.plan.ram_needs.get("trunk")
            assert ("trunk" in engine.ram.use) == bool(vram_limit)
            assert engine.awaited_vram is None
    assert np.array_equal(*results)


def test_a_step_copies_each_spilled_matrix_once(tiny_model):
    """Products would be right without the copies, but far slower than the plan says."""
    path = tiny_model("f32")
    limit = whole_trunk_limit(path, "emulated") - 4 * MIB
    with running(path, "emulated", vram_limit=limit, context=1024, experts_vram=0) as engine:
        with mock.patch.object(ExpertLink, "copy", autospec=True) as copy:
            feed(engine.runner, engine.runner.sequences.create(), TOKENS[:1])
        assert sum(call.args[2][2] for call in copy.mock_calls) == engine.plan.spill.nbytes > 0


def test_a_card_that_others_fill_is_awaited_and_a_small_one_is_not(tiny_model):
    path = tiny_model("f32")
    room = whole_trunk_limit(path, "emulated") + 256 * MIB - 6 * MIB
    options = {"device": "auto", "context": 1024}
    others = 4096 * MIB - room
    with shared_card(others=others) as card, running(path, "emulated", **options) as engine:
        assert engine.plan.spill.matrices
        assert card.free < engine.awaited_vram <= card.free + card.others
    with shared_card(total=room), running(path, "emulated", **options) as engine:
        assert engine.plan.spill.matrices and engine.awaited_vram is None


def test_a_driver_that_pins_too_little_leaves_it_to_the_cpu(tiny_model, monkeypatch):
    monkeypatch.setattr(loader, "LOAD_RETRY_SECONDS", 0)
    path = tiny_model("f32")
    options = {"device": "auto", "vram_limit": whole_trunk_limit(path, "emulated") - 6 * MIB}
    with shared_card(pinnable=4 * MIB), running(path, "emulated", **options) as engine:
        assert engine.device == "cpu" and "its driver does not pin" in engine.notes[0]
