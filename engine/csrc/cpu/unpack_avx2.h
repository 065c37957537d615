// The formats of formats.h again, 128 weights at a time.
#pragma once
#include "cpu/vectors.h"
#include "formats.h"

namespace moe::MOE_ISA {

// Half a span. `unpack` leaves the codes in the weights' order, and the factors in Packed's.
struct Half {
    __m256i codes[4];
    __m256 scale, minimum;
};

MOE_INLINE __m256i load32(const void* p) { return _mm256_loadu_si256((const __m256i*)p); }

MOE_INLINE __m256i bits(__m256i v, int shift, int mask) {
    v = shift >= 0 ? _mm256_srli_epi16(v, shift) : _mm256_slli_epi16(v, -shift);
    return v & _mm256_set1_epi8(char(mask));
}

// 16 bytes as their low nibbles, then their high nibbles.
MOE_INLINE __m256i nibbles(const u8* p) {
    __m256i twice = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)p));
    return bits(_mm256_srlv_epi64(twice, _mm256_setr_epi64x(0, 0, 4, 4)), 0, 15);
}

// The half-precision scales that start four blocks of 32 weights.
template <class F>
MOE_INLINE __m256 block_scales(const u8* p) {
    u64 four = 0;
    for (int i = 0; i < 4; i++) four |= u64(load_u16(p + i * F::BYTES)) << 16 * i;
    return _mm256_cvtph_ps(_mm_set1_epi64x(four));
}

MOE_INLINE __m256 splat_half(const u8* p) { return _mm256_cvtph_ps(_mm_set1_epi16(*(const short*)p)); }

MOE_INLINE void unpack(Q4_0, const u8* span, int half, Half& w) {
    const u8* p = span + half * 4 * Q4_0::BYTES;
    for (int i = 0; i < 4; i++) w.codes[i] = nibbles(p + i * Q4_0::BYTES + 2);
    w.scale = block_scales<Q4_0>(p);
}

MOE_INLINE void unpack(Q5_0, const u8* span, int half, Half& w) {
    const u8* p = span + half * 4 * Q5_0::BYTES;
    constexpr i64 ones = 0x0101010101010101;
    const __m256i spread = _mm256_setr_epi64x(0, ones, 2 * ones, 3 * ones);
    const __m256i select = _mm256_set1_epi64x(0x8040201008040201);
    for (int i = 0; i < 4; i++) {
        const u8* block = p + i * Q5_0::BYTES;
        __m256i word = _mm256_broadcastd_epi32(_mm_loadu_si32(block + 2));
        __m256i high = _mm256_cmpeq_epi8(_mm256_shuffle_epi8(word, spread) & select, select);
        w.codes[i] = nibbles(block + 6) | bits(high, 0, 16);
    }
    w.scale = block_scales<Q5_0>(p);
}

MOE_INLINE void unpack(Q8_0, const u8* span, int half, Half& w) {
    const u8* p = span + half * 4 * Q8_0::BYTES;
    for (int i = 0; i < 4; i++) w.codes[i] = load32(p + i * Q8_0::BYTES + 2);
    w.scale = block_scales<Q8_0>(p);
}

MOE_INLINE void unpack_k(const u8* block, const u8* codes, int half, Half& w) {
    for (int i = 0; i < 4; i++) w.codes[i] = bits(load32(codes + 64 * half + 32 * (i / 2)), 4 * (i % 2), 15);
    u32 scales, minimums;
    k_factors(load_aligned(block), half, scales, minimums);
    auto widen = [](u32 four) { return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_set1_epi32(four))); };
    w.scale = splat_half(block) * widen(scales);
    w.minimum = splat_half(block + 2) * widen(minimums);
}

MOE_INLINE void unpack(Q4_K, const u8* block, int half, Half& w) { unpack_k(block, block + 16, half, w); }

MOE_INLINE void unpack(Q5_K, const u8* block, int half, Half& w) {
    unpack_k(block, block + 48, half, w);
    for (int i = 0; i < 4; i++) w.codes[i] |= bits(load32(block + 16), 4 * half + i - 4, 16);
}

MOE_INLINE void unpack(Q6_K, const u8* block, int half, Half& w) {
    __m256i high = load32(block + 128 + 32 * half);
    for (int i = 0; i < 4; i++)
        w.codes[i] = bits(load32(block + 64 * half + 32 * (i % 2)), 4 * (i / 2), 15) | bits(high, 2 * i - 4, 48);
    __m128i scales = _mm_loadl_epi64((const __m128i*)(block + 192 + 8 * half));
    scales = _mm_shuffle_epi8(scales, _mm_set1_epi64x(0x0705030106040200));
    w.scale = splat_half(block + 208) * _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(scales));
}

// From the weights' order to Packed's.
MOE_INLINE void transpose(__m256i* v) {
    __m256i a = _mm256_unpacklo_epi32(v[0], v[1]), b = _mm256_unpackhi_epi32(v[0], v[1]);
    __m256i c = _mm256_unpacklo_epi32(v[2], v[3]), d = _mm256_unpackhi_epi32(v[2], v[3]);
    v[0] = _mm256_unpacklo_epi64(a, c), v[1] = _mm256_unpackhi_epi64(a, c);
    v[2] = _mm256_unpacklo_epi64(b, d), v[3] = _mm256_unpackhi_epi64(b, d);
}

}  // namespace moe::MOE_ISA
