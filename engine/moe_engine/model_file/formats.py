"""The block formats of GGUF tensors. `include/formats.h` says how each one decodes."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Format:
    name: str
    id: int  # as in the file
    block_weights: int
    block_bytes: int

    @property
    def is_float(self) -> bool:
        """Whether each weight is stored alone, and not quantised in a block."""
        return self.block_weights == 1

    def row_bytes(self, width: int) -> int:
        return width // self.block_weights * self.block_bytes


F32 = Format("F32", 0, 1, 4)
FP8 = Format("F8_E4M3", 43, 1, 1)
Q8_0 = Format("Q8_0", 8, 32, 34)
I32 = Format("I32", 26, 1, 4)  # of tables of experts by token, and never of weights
FORMATS = {
    f.id: f
    for f in (
        F32,
        Format("F16", 1, 1, 2),
        Format("BF16", 30, 1, 2),
        FP8,
        Format("Q1_0", 41, 128, 18),
        Format("Q2_0", 42, 64, 18),
        Format("Q4_0", 2, 32, 18),
        Format("Q4_1", 3, 32, 20),
        Format("Q5_0", 6, 32, 22),
        Format("Q5_1", 7, 32, 24),
        Q8_0,
        Format("Q2_K", 10, 256, 84),
        Format("Q3_K", 11, 256, 110),
        Format("Q4_K", 12, 256, 144),
        Format("Q5_K", 13, 256, 176),
        Format("Q6_K", 14, 256, 210),
        Format("IQ1_S", 19, 256, 50),
        Format("IQ1_M", 29, 256, 56),
        Format("IQ2_XXS", 16, 256, 66),
        Format("IQ2_XS", 17, 256, 74),
        Format("IQ2_S", 22, 256, 82),
        Format("IQ3_XXS", 18, 256, 98),
        Format("IQ3_S", 21, 256, 110),
        Format("IQ4_NL", 20, 32, 18),
        Format("IQ4_XS", 23, 256, 136),
        Format("MXFP4", 39, 32, 17),
    )
}
