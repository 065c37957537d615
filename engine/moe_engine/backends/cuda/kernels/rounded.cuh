// A prefill's activations as `int8_gemm` reads them: rounded to int8 as on the CPU.
#pragma once
#include "formats.h"
#include "reduce.cuh"

namespace moe {

constexpr int DEPTH = 4 * GROUP, PAIR_DEPTH = 2 * GROUP;

// Two bfloat16 values that add up to `value`, to 16 bits.
MOE_INLINE u32 split(float value) {
    const u32 high = to_bits(value) & 0xffff0000;
    return high | (to_bits(value - from_bits(high)) + 0x8000) >> 16;
}

MOE_INLINE float joined(u32 both) { return from_bits(both & 0xffff0000) + from_bits(both << 16); }

// Of a pair of groups of activations.
struct Factors {
    float scale;
    u32 sum;  // of the 32 rounded values, split
};

// DEPTH activations. A row's last one is filled up with zeros.
struct Rounded {
    uint4 codes[4];
    Factors factors[2];
};

MOE_INLINE int steps_in(int width) { return (width + DEPTH - 1) / DEPTH; }

// Rounds the two groups of a row that begin at k. Each of four neighbouring lanes has four values
// of both. The whole warp must take part; a null `row` stores nothing.
MOE_INLINE void round_pair(Rounded* row, u32 k, const float4 (&values)[2]) {
    float largest = 0;
    for (const float4& v : values) largest = fmaxf(largest, largest_in(v));
    const Rounding rounding = int8_rounding(across<4>(largest, Larger{}));
    auto byte = [&](float value) { return u32(nearest(value * rounding.inverse)) & 255; };
    u32 words[2];
    int own_sum = 0;
    for (int g = 0; g < 2; g++) {
        const float4 v = values[g];
        words[g] = byte(v.x) | byte(v.y) << 8 | byte(v.z) << 16 | byte(v.w) << 24;
        own_sum = __dp4a(int(words[g]), 0x01010101, own_sum);
    }
    const float sum = across<4>(float(own_sum), Add{});
    if (!row) return;
    Rounded& to = row[k / DEPTH];
    const int pair = k / PAIR_DEPTH % 2, member = threadIdx.x % 4;
    for (int g = 0; g < 2; g++) ((u32*)&to.codes[2 * pair + g])[member] = words[g];
    const float scale = from_bits(to_bits(rounding.scale) & ~3u);  // ROUNDER times it is exact
    if (member == 0) to.factors[pair] = {scale, split(scale * sum)};
}

}  // namespace moe
