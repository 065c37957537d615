// How keys and values are stored.
//
// A page holds PAGE_TOKENS positions of every attention layer. Within it a layer has one tile for
// each head's keys, then one for each head's values.
#pragma once
#include "exact.h"

namespace moe {

constexpr int PAGE_TOKENS = 64;

// `load` gives 8 values of a token from dimension `d` on, and `store` takes 32.
struct KvF32 {
    static constexpr int ID = 0;
    MOE_INLINE int tile_bytes(int dim) { return PAGE_TOKENS * dim * 4; }

    MOE_INLINE void load(const u8* tile, int dim, int token, int d, float* out) {
        for (int i = 0; i < 8; i++) out[i] = ((const float*)tile)[token * dim + d + i];
    }

    MOE_INLINE void store(u8* tile, int dim, int token, int d, const float* values) {
        for (int i = 0; i < 32; i++) ((float*)tile)[token * dim + d + i] = values[i];
    }
};

struct KvF16 {
    static constexpr int ID = 1;
    struct alignas(16) Eight {
        u16 at[8];
    };
    MOE_INLINE int tile_bytes(int dim) { return PAGE_TOKENS * dim * 2; }

    MOE_INLINE void load(const u8* tile, int dim, int token, int d, float* out) {
        Eight halves = *(const Eight*)(tile + 2 * (token * dim + d));
#ifdef __F16C__
        _mm256_storeu_ps(out, _mm256_cvtph_ps(__builtin_bit_cast(__m128i, halves)));
#else
        for (int i = 0; i < 8; i++) out[i] = from_half(halves.at[i]);
#endif
    }

    MOE_INLINE void store(u8* tile, int dim, int token, int d, const float* values) {
        for (int i = 0; i < 32; i++) ((u16*)tile)[token * dim + d + i] = to_half(values[i]);
    }
};

// Q8_0's numbers, with all the codes ahead of all the scales, so that loads are aligned.
struct KvQ8 {
    static constexpr int ID = 8;
    MOE_INLINE int tile_bytes(int dim) { return PAGE_TOKENS * dim / 32 * 34; }

    MOE_INLINE void load(const u8* tile, int dim, int token, int d, float* out) {
        u32 at = token * dim + d;
        float scale = from_half(((const u16*)(tile + PAGE_TOKENS * dim))[at / 32]);
        u64 codes = *(const u64*)(tile + at);
#ifdef __AVX2__
        __m256 values = _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(codes)));
        _mm256_storeu_ps(out, values * scale);
#else
        for (int i = 0; i < 8; i++) {  // GPUs convert integers at a quarter of this rate or less
            u32 biased = u32((codes ^ 0x8080808080808080ull) >> 8 * i) & 255;
            out[i] = (from_bits(0x4b000000 | biased) - 8388736.0f) * scale;
        }
#endif
    }

    MOE_INLINE void store(u8* tile, int dim, int token, int d, const float* values) {
        float largest = 0;
        for (int i = 0; i < 32; i++) largest = fmaxf(largest, fabsf(values[i]));
        Rounding rounding = int8_rounding(largest);
        u32 at = token * dim + d;
        ((u16*)(tile + PAGE_TOKENS * dim))[at / 32] = to_half(rounding.scale);
        for (int i = 0; i < 32; i += 4) {
            u32 word = 0;
            for (int j = 0; j < 4; j++)
                word |= u32(nearest(values[i + j] * rounding.inverse) & 255) << 8 * j;
            *(u32*)(tile + at + i) = word;
        }
    }
};

template <class Body>
MOE_INLINE void with_kv_format(int id, Body body) {
    if (id == KvF32::ID) body(KvF32{});
    if (id == KvF16::ID) body(KvF16{});
    if (id == KvQ8::ID) body(KvQ8{});
}

}  // namespace moe
