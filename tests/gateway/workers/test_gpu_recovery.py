"""Leaving a GPU and returning to it. The card is the emulator, and its moods are imitated."""

import asyncio
import json
import os
import subprocess

import pytest

from moe_gateway.workers import gpu_recovery
from moe_gateway.workers.gpu_recovery import GpuRecovery
from tests.support.engine.emulator import emulated_gpu
from tests.support.gateway import desk_gateway
from tests.support.gateway.harness import eventually

GPU = "emulated GPU"
PROMPT = {"prompt": [5, 6], "max_tokens": 1, "temperature": 0}


@pytest.fixture
def desk(start_gateway, tiny_model, tmp_path):
    with emulated_gpu():  # skips where it cannot run
        pass

    def set_card(state):
        (tmp_path / "card.new").write_text(state)
        (tmp_path / "card.new").rename(tmp_path / "card")

    def start(state):
        set_card(state)
        flags = "--set", "engine.sandbox=false", "--set", "model.context=1024"
        gateway = start_gateway(*flags, model=tiny_model("granite"), launcher=desk_gateway.__file__)
        gateway.set_card = set_card
        return gateway.wait_until_ready()

    return start


def await_device(gateway, device):
    def serves_there():
        status = gateway.http.get("/status").json()
        return status if (status["state"], status["device"]) == ("ready", device) else None

    return eventually(serves_there, 120)


@pytest.mark.slow
def test_a_late_driver_and_then_a_lost_card(desk):
    gateway = desk("away")
    assert "CUDA did not start" in await_device(gateway, "cpu")["notes"][0]
    expected = gateway.ask("/v1/completions", **PROMPT)["choices"]
    gateway.set_card("working")
    assert await_device(gateway, GPU)["restarts"] == 0
    assert gateway.ask("/v1/completions", **PROMPT)["choices"] == expected

    gateway.set_card("lost")  # no request has to find that out
    await_device(gateway, "cpu")
    assert gateway.ask("/v1/completions", **PROMPT)["choices"] == expected
    assert "the GPU has failed (CUDA_ERROR_LAUNCH_FAILED)" in gateway.log
    assert "Traceback" not in gateway.log


@pytest.mark.slow
def test_a_full_card_is_awaited_and_one_that_fails_each_request_is_left(desk, tmp_path):
    gateway = desk("full")
    first = await_device(gateway, "cpu")
    probes = tmp_path / "probes"
    eventually(lambda: probes.exists() and len(probes.read_text()) >= 2)
    assert await_device(gateway, "cpu")["worker_pid"] == first["worker_pid"]
    gateway.set_card("working")
    await_device(gateway, GPU)

    gateway.set_card("full")  # beside a running engine
    answers = [gateway.post("/v1/completions", **PROMPT).status_code for _ in range(2)]
    assert answers == [503, 200]
    await_device(gateway, "cpu")
    gateway.set_card("working")
    await_device(gateway, GPU)

    gateway.set_card("faulty")
    answers = [gateway.post("/v1/completions", **PROMPT).status_code for _ in range(3)]
    assert answers[0] == 503 and answers[-1] == 200  # as an SDK retries
    assert "the GPU has failed" in await_device(gateway, "cpu")["notes"][0]


def test_faults_count_only_in_a_row():
    recovery = GpuRecovery()
    recovery.note_fault("first", while_loading=False)
    recovery.note_success()
    recovery.note_fault("second", while_loading=False)
    assert not recovery.failure
    recovery.note_fault("third", while_loading=False)
    assert recovery.failure == "third"


@pytest.fixture
def waits(monkeypatch):
    """The pauses that are asked for, none of which takes any time."""
    asked = []

    async def sleep(seconds):
        asked.append(seconds)

    monkeypatch.setattr(gpu_recovery.asyncio, "sleep", sleep)
    return asked


def probes_answer(monkeypatch, *cards):
    answers = iter(cards)

    async def probe():
        return next(answers)

    monkeypatch.setattr(gpu_recovery, "_probe", probe)


def test_returns_that_come_to_nothing_grow_rarer(waits, monkeypatch):
    probes_answer(monkeypatch, *[{}] * 6)
    recovery = GpuRecovery()
    for count in range(6):
        if count == 5:
            recovery.note_success()
        assert asyncio.run(recovery.await_gpu(100, lambda: True))
    assert waits == [2, 60, 600, 3600, 3600, 2]


def test_a_card_that_is_too_small_is_not_awaited(waits, monkeypatch):
    probes_answer(monkeypatch, None, {"free": 90, "total": 99})
    assert not asyncio.run(GpuRecovery().await_gpu(100, lambda: True))


@pytest.mark.slow
@pytest.mark.parametrize(("result", "printed"), [(0, {}), (999, None)])
def test_the_probe_says_whether_cuda_starts(tmp_path, result, printed):
    source = f"""int cuInit(unsigned flags) {{ return {result}; }}
        int cuDeviceGet(int* device, int ordinal) {{ return *device = 0; }}
        int cuDeviceGetPCIBusId(char* id, int size, int device) {{ return *id = 0; }}"""
    build = ["cc", "-shared", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(build, input=source.encode(), check=True)
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    probe = subprocess.run(gpu_recovery.PROBE_COMMAND, env=environment, capture_output=True)
    assert json.loads(probe.stdout or "null") == printed
    assert probe.stderr == b""
