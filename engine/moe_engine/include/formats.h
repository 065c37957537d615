// GGUF's weight formats, and the one order in which every device sums a row's dot product.
//
// A quantised row is a series of spans of 16 groups of 16 weights, where
//     weight = scale * (code - ZERO) - minimum.
// Activations are rounded to int8 in the same groups. Group g of every span is added, span by
// span, to accumulator g by `accumulate`. The 16 accumulators are then folded pairwise, across
// the bits of g in the order of FOLD_ORDER.
//
// A float row meets unrounded activations. Product k is added by FMA to accumulator
// k % FLOAT_LANES, and those are folded as a binary tree of neighbours.
#pragma once
#include "exact.h"

namespace moe {

constexpr int GROUP = 16, SPAN = 256, FLOAT_LANES = 128;
constexpr int FOLD_ORDER = 0x2481;  // one bit a hex digit, from the left

struct Words {
    u32 at[4];
};

struct Group {
    Words codes;  // one a byte
    float scale, minimum;
};

#ifdef __CUDACC_RTC__
MOE_INLINE Words load_aligned(const u8* p) {
    uint4 v = *(const uint4*)p;
    return {{v.x, v.y, v.z, v.w}};
}

// From an even address. Touches no aligned 16 bytes that hold none of those wanted.
MOE_INLINE Words load_even(const u8* p) {
    u32 offset = u32(u64(p));
    const u8* first = p - (offset & 15);
    Words a = load_aligned(first), b = load_aligned(first + (offset & 15 ? 16 : 0));
    u32 w[8] = {a.at[0], a.at[1], a.at[2], a.at[3], b.at[0], b.at[1], b.at[2], b.at[3]};
    for (int i = 0; i < 6; i++) w[i] = offset & 8 ? w[i + 2] : w[i];
    for (int i = 0; i < 5; i++) w[i] = offset & 4 ? w[i + 1] : w[i];
    Words out;
    for (int i = 0; i < 4; i++) out.at[i] = __funnelshift_r(w[i], w[i + 1], offset * 8);
    return out;
}
#else
MOE_INLINE Words load_even(const u8* p) {
    Words out;
    __builtin_memcpy(&out, p, sizeof out);
    return out;
}

MOE_INLINE Words load_aligned(const u8* p) { return load_even(p); }
#endif

MOE_INLINE u32 load_u16(const u8* p) { return *(const u16*)p; }
MOE_INLINE float load_half(const u8* p) { return from_half(*(const u16*)p); }

// Bits `shift` and up of each byte, under `mask`.
MOE_INLINE Words bit_field(Words w, int shift, u32 mask) {
    for (int i = 0; i < 4; i++) w.at[i] = w.at[i] >> shift & mask * 0x01010101u;
    return w;
}

MOE_INLINE Words with_high_bits(Words low, Words high) {
    for (int i = 0; i < 4; i++) low.at[i] |= high.at[i] << 4;
    return low;
}

// `group(block, g)` decodes group g of a block. Groups g and g ^ PAIR come from the same bytes,
// so one GPU thread takes both.
template <int Id, int Weights, int Bytes, int Zero, int Pair>
struct Quantised {
    static constexpr int ID = Id, WEIGHTS = Weights, BYTES = Bytes, ZERO = Zero, PAIR = Pair;
    static constexpr bool IS_FLOAT = false, SIGNED = false, HAS_MINIMUM = false;
};

struct Q4_0 : Quantised<2, 32, 18, 8, 1> {
    MOE_INLINE Group group(const u8* block, u32 g) {
        return {bit_field(load_even(block + 2), 4 * g, 15), load_half(block), 0};
    }
};

struct Q5_0 : Quantised<6, 32, 22, 16, 1> {
    MOE_INLINE Group group(const u8* block, u32 g) {
        u32 bits = load_u16(block + 2 + 2 * g);
        Words high;
        for (int i = 0; i < 4; i++) high.at[i] = (bits >> 4 * i & 15) * 0x00204081u & 0x01010101u;
        Words low = bit_field(load_even(block + 6), 4 * g, 15);
        return {with_high_bits(low, high), load_half(block), 0};
    }
};

struct Q8_0 : Quantised<8, 32, 34, 0, 1> {
    static constexpr bool SIGNED = true;
    MOE_INLINE Group group(const u8* block, u32 g) {
        return {load_even(block + 2 + 16 * g), load_half(block), 0};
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
    MOE_INLINE Group group(const u8* block, u32 g) {
        Words low = bit_field(load_even(block + 64 * (g >> 3) + 16 * (g & 3)), g & 4, 15);
        Words high = bit_field(load_even(block + 128 + 32 * (g >> 3) + 16 * (g & 1)), g & 6, 3);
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

// GPU kernels are compiled for only the formats that the model has.
#ifndef MOE_FORMATS
#define MOE_FORMATS(X) X(F32) X(F16) X(BF16) X(Q4_0) X(Q5_0) X(Q8_0) X(Q4_K) X(Q5_K) X(Q6_K)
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
