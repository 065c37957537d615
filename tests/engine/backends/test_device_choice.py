"""The choice between the GPU and the CPU, on stated budgets."""

from unittest import mock

import pytest
from msgspec.structs import replace

from moe_engine.backends.cuda import setup
from moe_engine.backends.cuda.probe import GpuUnusable
from moe_engine.backends.device_choice import Devices, GpuBudgets, plan_start
from moe_engine.errors import UserError
from moe_engine.memory.base import MIB
from moe_engine.model_file.header import read_gguf
from moe_engine.models import build_model
from moe_engine.protocol import EngineSettings
from moe_engine.runner.memory_plan import Budget, DoesNotFit, make_plan
from tests.support.engine.driver import feed, running

AMPLE = Budget(8192 * MIB, 0)
TINY = Budget(MIB, 0)


@pytest.fixture
def plan(tiny_model):
    path = tiny_model("granite")
    model = build_model(read_gguf(path))
    return lambda device, devices: plan_start(
        model, EngineSettings(model_path=str(path), device=device), devices
    )


def devices_with(ram=AMPLE, vram=AMPLE):
    devices = mock.Mock(Devices)
    devices.open_gpu.return_value = GpuBudgets(ram, vram, ())
    devices.glance_at_gpu.return_value = GpuBudgets(ram, vram, ())
    devices.cpu_budget.return_value = AMPLE
    return devices


def test_a_slower_gpu_serves_only_when_it_is_asked_for(plan):
    devices = devices_with()
    devices.check_gpu_is_faster.side_effect = GpuUnusable("it is slow; bear with it")
    assert plan("cuda", devices).memory.vram == AMPLE
    devices.close_gpu.assert_not_called()
    start = plan("auto", devices)
    assert start.memory.vram is None
    assert start.notes == ("running on the CPU, because it is slow; bear with it",)


def test_the_gpu_is_closed_before_the_cpus_ram_is_measured(plan):
    devices = devices_with(vram=TINY)
    assert plan("auto", devices).memory.vram is None
    assert [call[0] for call in devices.mock_calls] == ["open_gpu", "close_gpu", "cpu_budget"]


@pytest.fixture
def with_head(tiny_model):
    settings = EngineSettings(model_path=str(tiny_model()), draft_tokens=None)
    return build_model(read_gguf(tiny_model()), settings), settings


def test_a_head_never_costs_a_start_its_card_or_context(with_head):
    model, settings = with_head
    plain = build_model(model.file)
    least = sum(make_plan(plain, settings, AMPLE, AMPLE).vram_needs.values())
    heads = set()
    for limit in range(least - 8 * MIB, least + 600 * MIB, 4 * MIB):
        devices = devices_with(vram=Budget(limit, 0))
        start, before = (plan_start(each, settings, devices) for each in (model, plain))
        assert start.memory.vram == before.memory.vram
        assert start.memory.context == before.memory.context
        assert start.memory.spill.nbytes == before.memory.spill.nbytes
        heads.add(bool(start.model.draft_head))
    assert heads == {False, True}


@pytest.mark.slow
def test_no_kernel_is_compiled_for_a_head_that_is_left_out(tiny_model, monkeypatch):
    compiled = mock.Mock(wraps=setup._tested_kernels)
    monkeypatch.setattr(setup, "_tested_kernels", compiled)
    with running(tiny_model(), "emulated", draft_tokens=None, vram_limit=300 * MIB) as engine:
        assert engine.vram and "the MTP head would" in engine.notes[-1]
        assert not engine.runner.model.draft_head
        assert feed(engine.runner, engine.runner.sequences.create(), [5]).any()
    assert [call.args[1].draft_head for call in compiled.mock_calls] == [None]


def test_a_head_whose_kernels_fail_is_left_out_unless_it_is_asked_for(with_head):
    def open_gpu(model):
        if model.draft_head:
            raise GpuUnusable("it gives wrong results")
        return GpuBudgets(AMPLE, AMPLE, ())

    model, settings = with_head
    devices = devices_with()
    devices.open_gpu.side_effect = open_gpu
    start = plan_start(model, settings, devices)
    assert start.memory.vram and not start.model.draft_head
    assert "the MTP head does not run on this card" in start.notes[-1]
    settings = replace(settings, draft_tokens=2)
    assert plan_start(build_model(model.file, settings), settings, devices).model.draft_head


def test_a_damaged_head_stops_only_a_start_that_asks_for_it(with_head, caplog):
    model, settings = with_head
    del model.file.tensors[f"blk.{len(model.layers)}.nextn.enorm.weight"]
    assert not build_model(model.file, settings).draft_head
    assert "drafts come only from the conversation" in caplog.text
    with pytest.raises(UserError, match="lacks the tensor"):
        build_model(model.file, replace(settings, draft_tokens=2))


def test_a_lack_of_ram_is_no_reason_to_try_the_cpu(plan):
    devices = devices_with(ram=TINY)
    with pytest.raises(DoesNotFit, match=r"limits\.ram allows 1 MiB"):
        plan("auto", devices)
    devices.close_gpu.assert_called_once()
