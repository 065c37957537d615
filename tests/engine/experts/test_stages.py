"""An expert on disk is read and computed in two stages: gate and up, then down."""

import numpy as np
import pytest

from moe_engine import _native
from moe_engine.experts.layout import ExpertLayout, LayerExperts, SlotPart
from moe_engine.memory.host import HostMemory
from moe_engine.model_file.formats import F32

WIDTH = 64
MATRIX_BYTES = 4 * WIDTH * WIDTH
PARTS = ["gate", "up", "down", "gate bias", "up bias", "down bias"]


class LoneExpert:
    """An expert on disk. The part named `lost` lies past the file's end."""

    def __init__(self, folder, lost=None):
        self.weights = np.random.default_rng(0).normal(0, 0.1, (6, WIDTH, WIDTH)).astype("f4")
        self.weights.tofile(folder / "expert")
        offsets = [MATRIX_BYTES * (99 if name == lost else i) for i, name in enumerate(PARTS)]
        matrices = [SlotPart(F32, WIDTH, WIDTH, offset, 0) for offset in offsets[:3]]
        biases = tuple(SlotPart(F32, 1, WIDTH, offset, 0) for offset in offsets[3:])
        layer = LayerExperts(*matrices, biases)
        reader = _native.Reader([bytes(folder / "expert")], 2, False)
        self.memory = HostMemory()
        self.store = ExpertLayout([layer], 1, 1, 1).create_store(reader)
        self.store.grow(_native.Tier.RAM, 0, [(self.memory.allocate(layer.slot_bytes).address, 0)])
        self.compute = _native.ExpertCompute(_native.Cpu(1, ""), self.store, 1, 1)

    def run(self, u):
        total, chosen, weight = np.zeros_like(u), np.zeros(1, "i4"), np.ones(1, "f4")
        addresses = (array.ctypes.data for array in (chosen, weight))
        self.compute.add_experts(0, total.ctypes.data, u.ctypes.data, 1, *addresses, 1.0, True)
        return total


def test_an_expert_gives_the_same_bits_on_its_way_as_in_ram(tmp_path):
    expert = LoneExpert(tmp_path)
    u = np.linspace(-1, 1, WIDTH, dtype="f4")
    weights = expert.weights
    gate, up = weights[:2] @ u + weights[3:5, 0]
    expected = weights[2] @ (gate / (1 + np.exp(-gate)) * up) + weights[5, 0]
    arriving = expert.run(u)
    assert np.allclose(arriving, expected, atol=1e-5)
    assert np.array_equal(arriving, expert.run(u))
    assert (expert.store.hits.disk, expert.store.hits.ram) == (1, 1)


@pytest.mark.parametrize("lost", PARTS)
def test_a_failed_read_in_either_stage_fails_the_expert_and_frees_its_slot(tmp_path, lost):
    expert = LoneExpert(tmp_path, lost)
    with pytest.raises(_native.ReadError, match="shrunk"):
        expert.run(np.ones(WIDTH, "f4"))
    assert not expert.store.cached(0) and expert.store.cache.consistent()
