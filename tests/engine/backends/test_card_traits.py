"""Cards and platforms that differ from ours. Their documented behaviour is imitated."""

from unittest import mock

import numpy as np
import pytest

from moe_engine.backends import bandwidth
from moe_engine.backends.cuda import card_traits, expert_link
from moe_engine.backends.cuda.probe import GpuUnusable
from moe_engine.backends.cuda.setup import GpuSetup
from moe_engine.errors import GpuFault
from moe_engine.scheduler import card_watch
from tests.support.engine.driver import feed, logits, running
from tests.support.engine.emulator import EmulatedGpu

GTX = "NVIDIA GeForce GTX 1650"


@pytest.mark.parametrize(
    "name",
    [
        GTX,
        "NVIDIA GeForce GTX 1660 Ti with Max-Q Design",
        "NVIDIA GeForce MX450",
        "NVIDIA T600 Laptop GPU",
        "NVIDIA T1000 8GB",
        "Quadro T2000",
    ],
)
def test_turing_cards_without_tensor_cores(name):
    assert not card_traits.has_tensor_cores(name)


@pytest.mark.parametrize(
    "name",
    [
        "NVIDIA GeForce RTX 2060",
        "Tesla T4",
        "NVIDIA RTX A2000",
        "NVIDIA GeForce MX570",
        "NVIDIA H200",
    ],
)
def test_cards_with_tensor_cores(name):
    assert card_traits.has_tensor_cores(name)


@pytest.mark.slow
@pytest.mark.parametrize("in_wsl", [False, True])
def test_a_launch_that_waits_for_the_next_driver_call_still_runs(tiny_model, monkeypatch, in_wsl):
    """Outside WSL a query lets a whole step go. In it, only waiting for the stream does."""
    path = tiny_model("granite")
    expected = logits(path, [1, 2], "emulated")
    held = []

    def flush(gpu, stream):
        while held:
            for node in held.pop():
                node()
        return True

    monkeypatch.setattr(card_traits, "holds_launches", lambda: in_wsl)
    monkeypatch.setattr(expert_link, "TIMEOUT_SECONDS", 10)
    monkeypatch.setattr(EmulatedGpu, "replay", lambda gpu, graph: held.append(graph))
    monkeypatch.setattr(EmulatedGpu, "synchronize" if in_wsl else "is_idle", flush)
    assert np.array_equal(logits(path, [1, 2], "emulated"), expected)


@pytest.mark.slow
def test_a_kernel_gives_up_before_a_displays_watchdog_would_end_it(tiny_model, monkeypatch):
    assert expert_link.WATCHDOG_TIMEOUT_SECONDS < 7
    monkeypatch.setattr(expert_link, "WATCHDOG_TIMEOUT_SECONDS", 0.05)
    monkeypatch.setattr(EmulatedGpu, "has_watchdog", True)
    with running(tiny_model("granite"), "emulated") as engine:
        runner = engine.runner
        runner._link.begin_step = mock.Mock()  # so the host never answers, as on a stuck disk
        with pytest.raises(GpuFault, match=r"gave up waiting.* display's watchdog"):
            feed(runner, runner.sequences.create(), [1])


@pytest.mark.slow
def test_a_card_without_tensor_cores_says_so_and_keeps_its_kernels_short(tiny_model, monkeypatch):
    monkeypatch.setattr(EmulatedGpu, "name", GTX)
    monkeypatch.setattr(EmulatedGpu, "has_watchdog", True)
    with running(tiny_model("granite"), "emulated") as engine:
        assert any("GTX 1650 has no tensor cores" in note for note in engine.notes)
        # Qwen3.6's attention over one tile at the end of its longest context:
        operations = 4 * engine.runner.pacing.tile_rows * 16 * 256 * 262_144
        assert operations / card_traits.EMULATED_TENSOR_FLOPS < 5


@pytest.mark.parametrize(("awake_rate", "is_used"), [(190e9, True), (30e9, False)])
def test_an_idle_card_is_woken_before_it_is_called_slow(monkeypatch, awake_rate, is_used):
    def vram_rate(gpu, nbytes, least_seconds=0):
        return awake_rate if least_seconds >= 0.5 else 10e9

    def ram_rate(cpu, nbytes):
        return 400e9 if nbytes <= 96 << 20 else 50e9  # what fits a large cache, and what does not

    monkeypatch.setattr(bandwidth, "vram_rate", vram_rate)
    monkeypatch.setattr(bandwidth, "ram_rate", ram_rate)
    setup = mock.Mock(_ram_limit=8 << 30)
    if is_used:
        GpuSetup.check_faster_than(setup, None)
    else:
        with pytest.raises(GpuUnusable, match="moves 30 GB/s, and the CPU 50"):
            GpuSetup.check_faster_than(setup, None)


@pytest.mark.slow
def test_vram_that_a_suspend_has_wiped_is_noticed_before_the_next_step(tiny_model, monkeypatch):
    with running(tiny_model("granite"), "emulated") as engine:
        now = mock.Mock(return_value=0)
        monkeypatch.setattr(card_watch, "_now", now)
        watch = card_watch.CardWatch(engine)
        now.return_value = 100
        watch.check()
        engine.vram.memory.zero(engine.runner.model.output.address, 4096)
        now.return_value = 200
        with pytest.raises(GpuFault, match="lost the model's weights"):
            watch.check()
