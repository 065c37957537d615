// Decodes the four groups of each span that one lane takes, when four lanes share a row.
#pragma once
#include "group_pairs.cuh"

namespace moe {

constexpr int SPAN_GROUPS = SPAN / GROUP;

template <class F>
constexpr u32 SPAN_BYTES = SPAN / F::WEIGHTS * F::BYTES;

// The two bits in which the numbers of a lane's groups differ. Those groups share the most bytes,
// except in Q8_0, whose loads are quicker when the lanes take neighbouring blocks.
template <class F>
constexpr u32 OWN_BITS = F::ID == Q8_0::ID ? 9
                         : F::PAIR == 4    ? 6
                                           : 3;

// Puts the two low bits of `value` where `mask` has its two bits.
MOE_INLINE constexpr u32 deposit(u32 value, u32 mask) {
    const u32 low = mask & -mask;
    return (value & 1) * low | (value >> 1 & 1) * (mask - low);
}

// The 16 bytes that begin `skew` bytes after an aligned address. It reads 32.
MOE_INLINE Words load_skewed(const u8* aligned, u32 skew) {
    const Words a = load_aligned(aligned), b = load_aligned(aligned + 16);
    u32 w[8] = {a.at[0], a.at[1], a.at[2], a.at[3], b.at[0], b.at[1], b.at[2], b.at[3]};
    for (int i = 0; i < 6; i++) w[i] = skew & 8 ? w[i + 2] : w[i];
    for (int i = 0; i < 5; i++) w[i] = skew & 4 ? w[i + 1] : w[i];
    Words out;
    for (int i = 0; i < 4; i++) out.at[i] = pick_bytes(w[i], w[i + 1], skew & 2 ? 0x5432 : 0x3210);
    return out;
}

// Each byte's nibble from bit `low_bit` of `low`, under the bits of `mask` from `high_bit` of
// `high`.
MOE_INLINE Words join_bits(Words low, int low_bit, Words high, int high_bit, u32 mask) {
    for (int i = 0; i < 4; i++) {
        const u32 above =
            high_bit < 4 ? high.at[i] << (4 - high_bit) : high.at[i] >> (high_bit - 4);
        low.at[i] = (low.at[i] >> low_bit & 0x0f0f0f0f) | (above & mask * 0x10101010);
    }
    return low;
}

// Groups `first` to `first` + 3 of Q4_K or Q5_K.
template <class F>
MOE_INLINE void k_groups(Group (&groups)[2][2], const u8* block, u32 first) {
    const Words head = load_aligned(block);
    u32 scales, minimums;
    k_factors(head, first >> 3, scales, minimums);
    Words low[2], high[2] = {};
#pragma unroll
    for (int g = 0; g < 2; g++) {
        low[g] = load_aligned(block + 8 * first + (F::BYTES - 128 + 16 * g));
        if (F::ID == Q5_K::ID) high[g] = load_aligned(block + 16 + 16 * g);
        for (u32& word : high[g].at) word >>= first / 2;
    }
#pragma unroll
    for (int two = 0; two < 2; two++) {
        const u32 byte = 0x4440 + (first >> 1 & 2) + two;
        const float scale = from_half(u16(head.at[0])) * float(pick_bytes(scales, 0, byte));
        const float minimum =
            from_half(u16(head.at[0] >> 16)) * float(pick_bytes(minimums, 0, byte));
        for (int g = 0; g < 2; g++)
            groups[two][g] = {join_bits(low[g], 4 * two, high[g], two, 1), scale, minimum};
    }
}

// Groups `first`, and 2, 4 and 6 after it, of Q6_K.
MOE_INLINE void q6_k_groups(Group (&groups)[2][2], const u8* block, u32 first) {
    const u32 skew = u32(u64(block)) % 16, half = first / 8, odd = first % 2;
    const u8* aligned = block - skew;
    const Words high = load_skewed(aligned + (32 * half + 16 * odd) + 128, skew);
    const i8* scales = (const i8*)block + first + 192;
#pragma unroll
    for (int g = 0; g < 2; g++) {
        const Words low = load_skewed(aligned + (64 * half + 16 * odd) + 32 * g, skew);
        for (int two = 0; two < 2; two++)
            groups[two][g] = {join_bits(low, 4 * two, high, 4 * two + 2 * g, 3),
                              load_half(block + 208) * float(scales[4 * two + 2 * g]), 0};
    }
}

// Q8_0 in rows of whole spans that begin at a multiple of 16 bytes, as a trunk's nearly all are.
struct AlignedQ8_0 : Q8_0 {
    static constexpr int WEIGHTS = SPAN, BYTES = SPAN_BYTES<Q8_0>;

    // Groups `first` and the next of one half of a span. Their block begins `first` bytes after a
    // multiple of 8 that is known when compiling, which halves the work of shifting it.
    MOE_INLINE void two_groups(Group (&groups)[2], const u8* span, u32 first, int half) {
        const u8* from = span + 16 * first + half * BYTES / 2;
        const uint2 odd = *(const uint2*)(from + (half ? 0 : 32));
        u32 w[10];
        w[half ? 0 : 8] = odd.x, w[half ? 1 : 9] = odd.y;
        for (int piece = 0; piece < 2; piece++) {
            const Words words = load_aligned(from + 8 * half + 16 * piece);
            for (int i = 0; i < 4; i++) w[2 * half + 4 * piece + i] = words.at[i];
        }
        for (int i = 0; i < 9; i++) w[i] = first & 4 ? w[i + 1] : w[i];
        for (int g = 0; g < 2; g++) {
            groups[g].scale = from_half(u16(w[0] >> 8 * (first & 2))), groups[g].minimum = 0;
            for (int i = 0; i < 4; i++)
                groups[g].codes.at[i] =
                    pick_bytes(w[4 * g + i], w[4 * g + i + 1], first & 2 ? 0x7654 : 0x5432);
        }
    }
};

// A lane's groups in one row. Each two of them lie in one block.
template <class F>
struct FourGroups {
    static constexpr u32 PER_BLOCK = F::WEIGHTS / GROUP;
    static constexpr bool WHOLE_SPANS = F::WEIGHTS == SPAN;

    u32 first;            // of the groups, in a span
    int spans[2];         // that have each two, since a row may end inside its last span
    const u8* blocks[2];  // of each two, in the first span

    __device__ FourGroups(const u8* row, u32 width, u32 first) : first(first) {
        for (int two = 0; two < 2; two++) {
            const u32 g = WHOLE_SPANS ? 0 : first | deposit(2 * two, OWN_BITS<F>);
            spans[two] = (width / GROUP + SPAN_GROUPS - 1 - g) / SPAN_GROUPS;
            blocks[two] = row + (spans[two] ? g / PER_BLOCK * F::BYTES : 0);
        }
    }

    __device__ bool has(int span, int two) const { return WHOLE_SPANS || span < spans[two]; }

    // In place of groups that the row lacks it gives others.
    __device__ __forceinline__ void decode(Group (&groups)[2][2], int span) const {
        auto block = [&](int two) {
            return blocks[two] + u64(u32(has(span, two) ? span : 0)) * SPAN_BYTES<F>;
        };
        if constexpr (F::ID == Q4_K::ID || F::ID == Q5_K::ID) {
            k_groups<F>(groups, block(0), first);
        } else if constexpr (F::ID == Q6_K::ID) {
            q6_k_groups(groups, block(0), first);
        } else {
#pragma unroll
            for (int two = 0; two < 2; two++) {
                const u32 in_block = (first | deposit(2 * two, OWN_BITS<F>)) % PER_BLOCK;
                if constexpr (F::ID == Q8_0::ID && WHOLE_SPANS)
                    F::two_groups(groups[two], block(two), first, two);
                else two_groups<F>(groups[two], block(two), 0, in_block, deposit(1, OWN_BITS<F>));
            }
        }
    }
};

}  // namespace moe
