"""Which of the trunk's matrices stay in RAM, on a card that is too small for them all."""

from __future__ import annotations

from dataclasses import dataclass

from moe_engine.arithmetic import round_up
from moe_engine.memory.base import MIB
from moe_engine.models.base import Model
from moe_engine.models.weights import total_bytes
from moe_engine.ops.tensors import Matrix


@dataclass(frozen=True)
class Spill:
    """Each of these matrices is copied to one buffer in VRAM whenever it is multiplied by."""

    matrices: tuple[Matrix, ...] = ()  # the largest first

    @property
    def nbytes(self) -> int:
        return total_bytes(self.matrices)

    @property
    def buffer_bytes(self) -> int:
        return total_bytes(self.matrices[:1])

    @property
    def ram_bytes(self) -> int:
        return round_up(self.nbytes, 2 * MIB)

    def vram_bytes(self, model: Model) -> int:
        """The rest of the trunk, and the buffer."""
        return round_up(model.weights.nbytes - self.nbytes + self.buffer_bytes, 2 * MIB)


NO_SPILL = Spill()


def choose_spill(model: Model, needed: int, wanted: int, spare_ram: int) -> Spill:
    """Frees `needed` bytes of VRAM, or spills nothing if it cannot. It goes on to `wanted` bytes,
    even if none are needed, but leaves the experts half of the spare RAM for that."""
    whole = NO_SPILL.vram_bytes(model)
    chosen = spill = NO_SPILL
    for matrix in _candidates(model):
        spill = Spill((*spill.matrices, matrix))
        if spill.ram_bytes > (spare_ram // 2 if chosen.matrices or needed <= 0 else spare_ram):
            break
        freed = whole - spill.vram_bytes(model)
        if freed >= max(needed, 1):
            chosen = spill
        if freed >= wanted:
            break
    return chosen


def _candidates(model: Model) -> list[Matrix]:
    """Large ones come first, since they take the fewest copies. The output matrix would need a
    buffer as large as itself, and vectors and taps are read where they lie."""
    matrices = [
        m
        for m in model.weights.matrices
        if m is not model.output and m.rows > 1 and m.width % 32 == 0
    ]
    return sorted(matrices, key=lambda m: m.nbytes, reverse=True)
