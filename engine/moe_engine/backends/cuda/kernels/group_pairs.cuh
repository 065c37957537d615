// Decodes two groups of weights at once, for kernels whose threads take both.
#pragma once
#include "formats.h"

namespace moe {

// A whole block of Q8_0 in three loads, where its groups and its scale alone would take five.
// It begins `offset` % 16 bytes after `aligned`. Touches no aligned 16 bytes that hold none of it.
MOE_INLINE void q8_0_groups(Group (&groups)[2], const u8* aligned, u32 offset) {
    u32 w[12];
    for (int piece = 0; piece < 3; piece++) {
        const Words words = load_aligned(aligned + 16 * piece);
        for (int i = 0; i < 4; i++) w[4 * piece + i] = words.at[i];
    }
    for (int i = 0; i < 10; i++) w[i] = offset & 8 ? w[i + 2] : w[i];
    for (int i = 0; i < 9; i++) w[i] = offset & 4 ? w[i + 1] : w[i];
    const float scale = from_half(u16(w[0] >> 8 * (offset & 2)));
    for (int g = 0; g < 2; g++) {
        groups[g].scale = scale, groups[g].minimum = 0;
        for (int i = 0; i < 4; i++)
            groups[g].codes.at[i] =
                pick_bytes(w[4 * g + i], w[4 * g + i + 1], offset & 2 ? 0x7654 : 0x5432);
    }
}

// Groups g and g + apart of a span, where g lacks that bit. For blocks of 32, `apart` is 1.
template <class F>
MOE_INLINE void two_groups(Group (&groups)[2], const u8* row, u32 span, u32 g, u32 apart) {
    if constexpr (F::ID == Q8_0::ID) {
        const u8* block = row + (span * 8 + g / 2) * F::BYTES;
        const u32 offset = u32(u64(block)) % 16;
        q8_0_groups(groups, block - offset, offset);
    } else {
        groups[0] = group_of<F>(row, span, g);
        groups[1] = group_of<F>(row, span, g | apart);
    }
}

}  // namespace moe
