"""The block formats of GGUF tensors. `include/formats.h` says how each one decodes."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Format:
    name: str
    id: int  # as in the file
    block_weights: int
    block_bytes: int

    def row_bytes(self, width: int) -> int:
        return width // self.block_weights * self.block_bytes


F32 = Format("F32", 0, 1, 4)
FORMATS = {
    f.id: f
    for f in (
        F32,
        Format("F16", 1, 1, 2),
        Format("BF16", 30, 1, 2),
        Format("Q4_0", 2, 32, 18),
        Format("Q5_0", 6, 32, 22),
        Format("Q8_0", 8, 32, 34),
        Format("Q4_K", 12, 256, 144),
        Format("Q5_K", 13, 256, 176),
        Format("Q6_K", 14, 256, 210),
    )
}
