"""What `plan` and `doctor` say of cards that differ from ours, all imitated."""

import json
from unittest import mock

import pytest

from moe_engine.backends.cuda import card_traits, probe
from moe_engine.backends.cuda.self_test import verdict
from moe_engine.memory.base import MIB
from moe_gateway.config import folders
from moe_gateway.ctl.doctor import gpu
from tests.support.engine.driver import running
from tests.support.engine.emulator import EmulatedGpu, emulated_gpu

pytestmark = pytest.mark.slow

RATES = "--ram-rate=40GB/s", "--disk-rate=3GB/s", "--bus-rate=12GB/s", "--vram-rate=128GB/s"
RATES += ("--multiprocessors=14",)  # a GTX 1650's


@pytest.fixture
def examine(ctl, tiny_model, monkeypatch):
    """Returns the forecast, and the doctor's finding on the driver."""
    monkeypatch.setattr("moe_engine.planning.hardware.PROBE_BYTES", 2 * MIB)
    monkeypatch.setattr("moe_engine.planning.hardware.WAKING_SECONDS", 0)

    def run():
        forecast = json.loads(ctl("plan", "--json", "--model", tiny_model("granite"), *RATES))
        return forecast, next(gpu.check_driver(gpu.find_card(None), "auto", True))

    with emulated_gpu(self_test=True):
        monkeypatch.setattr(gpu, "open_gpu", probe.open_gpu)
        yield run


def test_a_card_without_tensor_cores_is_promised_slower_prompts(examine, monkeypatch):
    usual, finding = examine()
    assert finding.verdict == "ok"
    monkeypatch.setattr(EmulatedGpu, "name", "NVIDIA GeForce GTX 1650")
    slow, finding = examine()
    assert slow["prompt_seconds"]["gpu"] > 6 * usual["prompt_seconds"]["gpu"]
    assert slow["decode_tok_s"] == pytest.approx(usual["decode_tok_s"])
    assert "no tensor cores" in slow["notes"][0]
    assert finding.verdict == "warn" and "no tensor cores" in finding.detail


def test_wsl_and_a_watchdog_are_named(examine, monkeypatch):
    monkeypatch.setattr(card_traits, "holds_launches", lambda: True)
    monkeypatch.setattr(EmulatedGpu, "has_watchdog", True)
    detail = examine()[1].detail
    assert "WSL" in detail and "watchdog" in detail


def test_a_failed_self_test_is_reported_until_the_driver_changes(examine, tiny_model, monkeypatch):
    monkeypatch.setattr(verdict, "first_mismatch", mock.Mock(return_value="Q4_K experts"))
    with running(tiny_model("granite"), device="auto", cache_dir=str(folders.cache_dir())):
        pass
    forecast, finding = examine()
    assert "wrong results for Q4_K experts" in forecast["notes"][0]
    assert finding.verdict == "warn" and "wrong results for Q4_K experts" in finding.detail
    monkeypatch.setattr(EmulatedGpu, "driver_release", lambda _: "999.1")
    forecast, finding = examine()
    assert (forecast["notes"], finding.verdict) == ([], "ok")
