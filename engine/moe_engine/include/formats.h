// GGUF's weight formats, and the one order in which every device sums a row's dot product.
//
// A quantised row is a series of spans of 16 groups of 16 weights, where
//     weight = scale * (code - ZERO) - minimum.
// Activations are rounded to int8, with one scale for groups 2i and 2i + 1. Group g of every span
// is added, span by span, to accumulator g by `accumulate`. The 16 accumulators are then folded
// pairwise, across the bits of g in the order of FOLD_ORDER.
//
// A float row meets unrounded activations. Product k is added by FMA to accumulator
// k % FLOAT_LANES, and those are folded as a binary tree of neighbours.
#pragma once
#include "codebook_formats.h"
#include "fp8.h"
#include "groups.h"

namespace moe {

constexpr int GROUP = 16, SPAN = 256, FLOAT_LANES = 128;
constexpr int FOLD_ORDER = 0x2481;  // one bit a hex digit, from the left

// A set bit is d, and a clear one -d.
struct Q1_0 : Quantised<41, 128, 18, 0, 1> {
    static constexpr bool HAS_MINIMUM = true;
    MOE_INLINE Group group(const u8* block, u32 g) {
        const float d = load_half(block);
        return {spread_bits(load_u16(block + 2 + 2 * g)), d + d, d};
    }
};

struct Q2_0 : Quantised<42, 64, 18, 1, 1> {
    MOE_INLINE Group group(const u8* block, u32 g) {
        const u32 bytes = load_two_u16(block + 2 + 4 * g);
        Words codes;
        for (int i = 0; i < 4; i++) {
            const u32 twice = (bytes >> 8 * i & 255) * 0x1001;
            codes.at[i] = (twice | twice << 6) & 0x03030303;
        }
        return {codes, load_half(block), 0};
    }
};

struct Q4_0 : Quantised<2, 32, 18, 8, 1> {
    MOE_INLINE Group group(const u8* block, u32 g) {
        return {bit_field(load_unaligned(block + 2), 4 * g, 15), load_half(block), 0};
    }
};

struct Q4_1 : Quantised<3, 32, 20, 0, 1> {
    static constexpr bool HAS_MINIMUM = true;
    MOE_INLINE Group group(const u8* block, u32 g) {
        Words codes = bit_field(load_unaligned(block + 4), 4 * g, 15);
        return {codes, load_half(block), -load_half(block + 2)};
    }
};

// 32 high bits, then the nibbles.
MOE_INLINE Words five_bits(const u8* codes, u32 g) {
    Words high = spread_bits(load_u16(codes + 2 * g));
    return with_high_bits(bit_field(load_unaligned(codes + 4), 4 * g, 15), high);
}

struct Q5_0 : Quantised<6, 32, 22, 16, 1> {
    MOE_INLINE Group group(const u8* block, u32 g) {
        return {five_bits(block + 2, g), load_half(block), 0};
    }
};

struct Q5_1 : Quantised<7, 32, 24, 0, 1> {
    static constexpr bool HAS_MINIMUM = true;
    MOE_INLINE Group group(const u8* block, u32 g) {
        return {five_bits(block + 4, g), load_half(block), -load_half(block + 2)};
    }
};

struct Q8_0 : Quantised<8, 32, 34, 0, 1> {
    static constexpr bool SIGNED = true;
    MOE_INLINE Group group(const u8* block, u32 g) {
        return {load_unaligned(block + 2 + 16 * g), load_half(block), 0};
    }
};

MOE_INLINE Words two_bits(const u8* codes, u32 g) {
    return bit_field(load_unaligned(codes + 32 * (g >> 3) + 16 * (g & 1)), g & 6, 3);
}

struct Q2_K : Quantised<10, 256, 84, 0, 2> {
    static constexpr bool SCALE_PER_GROUP = true;
    static constexpr bool HAS_MINIMUM = true;
    MOE_INLINE Group group(const u8* block, u32 g) {
        return {two_bits(block + 16, g), load_half(block + 80) * centred(block[g] & 15, 0),
                load_half(block + 82) * centred(block[g] >> 4, 0)};
    }
};

struct Q3_K : Quantised<11, 256, 110, 4, 2> {
    static constexpr bool SCALE_PER_GROUP = true;
    MOE_INLINE Group group(const u8* block, u32 g) {
        Words high = bit_field(load_unaligned(block + 16 * (g & 1)), g >> 1, 1);
        u32 scale = (block[96 + (g & 7)] >> 4 * (g >> 3) & 15) |
                    (block[104 + (g & 3)] >> 2 * (g >> 2) & 3) << 4;
        return {with_high_bits(two_bits(block + 32, g), high, 2),
                load_half(block + 108) * centred(scale, 32), 0};
    }
};

// Q4_K and Q5_K begin with two half-precision factors, then eight 6-bit scales and minimums.
// This gives those of one half of the block, one a byte.
MOE_INLINE void k_factors(Words head, u32 half, u32& scales, u32& minimums) {
    u32 a = head.at[1], b = head.at[2], c = head.at[3];
    scales = half ? (c & 0x0f0f0f0f) | (a >> 2 & 0x30303030) : a & 0x3f3f3f3f;
    minimums = half ? (c >> 4 & 0x0f0f0f0f) | (b >> 2 & 0x30303030) : b & 0x3f3f3f3f;
}

MOE_INLINE Group k_group(const u8* block, u32 g, Words codes) {
    Words head = load_aligned(block);
    u32 scales, minimums, shift = 4 * (g & 6);
    k_factors(head, g >> 3, scales, minimums);
    return {codes, from_half(u16(head.at[0])) * float(scales >> shift & 63),
            from_half(u16(head.at[0] >> 16)) * float(minimums >> shift & 63)};
}

MOE_INLINE Words k_nibbles(const u8* codes, u32 g) {
    return bit_field(load_aligned(codes + 32 * (g >> 2) + 16 * (g & 1)), 2 * (g & 2), 15);
}

struct Q4_K : Quantised<12, 256, 144, 0, 2> {
    static constexpr bool HAS_MINIMUM = true;
    MOE_INLINE Group group(const u8* block, u32 g) {
        return k_group(block, g, k_nibbles(block + 16, g));
    }
};

struct Q5_K : Quantised<13, 256, 176, 0, 2> {
    static constexpr bool HAS_MINIMUM = true;
    MOE_INLINE Group group(const u8* block, u32 g) {
        Words high = bit_field(load_aligned(block + 16 + 16 * (g & 1)), g >> 1, 1);
        return k_group(block, g, with_high_bits(k_nibbles(block + 48, g), high));
    }
};

struct Q6_K : Quantised<14, 256, 210, 32, 4> {
    static constexpr bool SCALE_PER_GROUP = true;
    MOE_INLINE Group group(const u8* block, u32 g) {
        Words low = bit_field(load_unaligned(block + 64 * (g >> 3) + 16 * (g & 3)), g & 4, 15);
        Words high = two_bits(block + 128, g);
        return {with_high_bits(low, high), load_half(block + 208) * float(i8(block[192 + g])), 0};
    }
};

template <int Id, int Bytes>
struct Floating {
    static constexpr int ID = Id, WEIGHTS = 1, BYTES = Bytes;
    static constexpr bool IS_FLOAT = true;
};

struct F32 : Floating<0, 4> {
    using Stored = float;
    MOE_INLINE float value(float stored) { return stored; }
};

struct F16 : Floating<1, 2> {
    using Stored = u16;
    MOE_INLINE float value(u16 stored) { return from_half(stored); }
};

struct BF16 : Floating<30, 2> {
    using Stored = u16;
    MOE_INLINE float value(u16 stored) { return from_bits(u32(stored) << 16); }
};

struct F8_E4M3 : Floating<43, 1> {
    using Stored = u8;
    MOE_INLINE float value(u8 stored) { return from_e4m3(stored); }
};

// GPU kernels are compiled for only the formats that the model has.
#ifndef MOE_FORMATS
// clang-format off
#define MOE_FORMATS(X)                                                                          \
    X(F32) X(F16) X(BF16) X(Q4_0) X(Q4_1) X(Q5_0) X(Q5_1) X(Q8_0) X(Q2_K) X(Q3_K) X(Q4_K) X(Q5_K) \
    X(Q6_K) X(IQ2_XXS) X(IQ2_XS) X(IQ2_S) X(IQ3_XXS) X(IQ3_S) X(IQ4_NL) X(IQ4_XS) X(MXFP4) \
    X(F8_E4M3) X(Q1_0) X(Q2_0) X(IQ1_S) X(IQ1_M)
// clang-format on
#endif

// Calls `body` with a value of the format whose id this is.
template <class Body>
MOE_INLINE void with_format(int id, Body body) {
#define MOE_CASE(F) \
    case F::ID: body(F{}); break;
    switch (id) { MOE_FORMATS(MOE_CASE) }
#undef MOE_CASE
}

template <class F>
MOE_INLINE u32 row_bytes(u32 width) {
    return width / F::WEIGHTS * F::BYTES;
}

// Group g of span `span` of a row.
template <class F>
MOE_INLINE Group group_of(const u8* row, u32 span, u32 g) {
    constexpr u32 per_block = F::WEIGHTS / GROUP;
    if constexpr (F::WEIGHTS == SPAN) return F::group(row + span * F::BYTES, g);
    return F::group(row + (span * (SPAN / F::WEIGHTS) + g / per_block) * F::BYTES, g % per_block);
}

template <class F>
MOE_INLINE int code_of(const Group& w, int i) {
    u8 byte = u8(w.codes.at[i / 4] >> 8 * (i % 4));
    return F::SIGNED ? int(i8(byte)) : int(byte);
}

template <class F>
MOE_INLINE float weight_of(const Group& w, int i) {
    u32 code = (w.codes.at[i / 4] ^ (F::SIGNED ? 0x80808080 : 0)) >> 8 * (i % 4) & 255;
    return fmaf(w.scale, centred(code, F::SIGNED ? 128 : F::ZERO), -w.minimum);
}

// `dot` is the sum of code * activation code, and `x_sum` that of the activation codes.
template <class F>
MOE_INLINE float accumulate(float total, const Group& w, int dot, float x_scale, float x_sum) {
    float centred = F::ZERO ? fmaf(float(-F::ZERO), x_sum, float(dot)) : float(dot);  // exact
    float term = F::HAS_MINIMUM ? fmaf(w.scale, centred, -(w.minimum * x_sum)) : w.scale * centred;
    return fmaf(x_scale, term, total);
}

}  // namespace moe
