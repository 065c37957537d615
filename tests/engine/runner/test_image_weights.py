"""The ring through which the image encoder's weights pass."""

import random
import threading
import time
from concurrent.futures import wait

import numpy as np
import pytest

from moe_engine.memory.base import Block
from moe_engine.memory.host import HostMemory
from moe_engine.model_file.header import read_gguf
from moe_engine.model_file.projector import read_projector
from moe_engine.model_file.watch import ModelWatch
from moe_engine.runner.image_weights import StageReader, WeightRing, ring_places
from tests.support.engine.driver import running
from tests.support.engine.images import encoded, picture, write_projector


class NumberedStages:
    """Fills each stage's room with its number."""

    def __init__(self, sizes, nbytes):
        self.sizes = sizes
        self.memory = np.full(nbytes, -1)

    def read(self, stage, address):
        self.memory[address : address + self.sizes[stage]] = stage


def test_a_stage_that_would_pass_the_end_goes_to_the_start():
    assert ring_places([1, 3, 3, 3, 4], 7) == [
        range(1),
        range(1, 4),
        range(4, 7),
        range(3),
        range(3, 7),
    ]


def test_the_ring_fills_before_any_stage_is_asked_for():
    stages = NumberedStages([1, 3, 3, 3, 4], 8)
    ring = WeightRing(stages, Block(0, 8))
    wait(ring._reads)
    ring.close()
    assert stages.memory.tolist() == [0, 1, 1, 1, 2, 2, 2, -1]


@pytest.mark.parametrize("nbytes", [9, 18, 36, 200])
def test_no_stage_is_overwritten_before_its_release(nbytes):
    sizes = random.Random(nbytes).choices(range(1, 10), k=20)
    stages = NumberedStages(sizes, nbytes)
    ring = WeightRing(stages, Block(0, nbytes))
    for stage, size in enumerate(sizes):
        address = ring.await_stage(stage)
        wait(ring._reads)
        assert stages.memory[address : address + size].tolist() == [stage] * size
        ring.release(before=stage + 1)
    ring.close()


def test_the_readers_take_turns_to_look_for_a_write(tiny_model, tmp_path, monkeypatch):
    """After a change of name or mode that asks a poll object, which refuses a second thread."""
    projector = read_projector(write_projector(tmp_path / "mmproj.gguf"), read_gguf(tiny_model()))
    reader = StageReader(projector)
    inside = threading.Lock()

    def check(_):
        assert inside.acquire(blocking=False)
        time.sleep(0.02)
        inside.release()

    monkeypatch.setattr(ModelWatch, "check", check)
    memory = HostMemory()
    ring = WeightRing(reader, memory.allocate(sum(reader.sizes)))
    wait(ring._reads)
    ring.close()
    assert not ring.has_failed


@pytest.mark.slow
def test_a_card_gets_the_same_rows_from_a_ring_that_wraps(gpu_backend, tiny_model, tmp_path):
    path = write_projector(tmp_path / "mmproj.gguf", blocks=10, hidden=32, heads=1)
    rgb = picture(1, 2)
    with running(tiny_model(), gpu_backend, projector_path=str(path)) as engine:
        encoder = engine.image_encoder
        assert encoder.read_ahead().block.nbytes < path.stat().st_size
        streamed = encoded(encoder, rgb)
        assert "images" not in engine.ram.use
        assert np.array_equal(streamed, encoded(encoder, rgb, keep=True))
