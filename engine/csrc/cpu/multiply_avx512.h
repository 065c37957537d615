// Unpacked weights times many inputs. A 512-bit vector holds two rows, each summed as with AVX2.
#pragma once
#include "cpu/kernels.h"
#include "cpu/unpack_avx2.h"

namespace moe::MOE_ISA {

constexpr int WIDE_TILE = 8;

MOE_INLINE __m512i load32_twice(const void* p) {
    return _mm512_maskz_broadcast_i64x4(0xff, load32(p));
}

MOE_INLINE __m512i load32_each(const void* low, const void* high) {
    return _mm512_mask_broadcast_i64x4(load32_twice(low), 0xf0, load32(high));
}

// `rows` is even.
template <class A>
MOE_INLINE void multiply_wide_tile(const Half* decoded, int rows, int halves, const Input* inputs,
                                   float* out, int stride) {
    const Packed* packed[WIDE_TILE];
    for (int t = 0; t < WIDE_TILE; t++) packed[t] = inputs[t].packed;
    for (int r = 0; r < rows; r += 2, decoded += 2 * halves) {
        __m512 totals[2][WIDE_TILE] = {};
        auto add = [&](int index, int half) __attribute__((always_inline)) {
            const Half &a = decoded[index], &b = decoded[halves + index];
            __m512i codes[4];
            for (int i = 0; i < 4; i++) codes[i] = load32_each(a.codes + i, b.codes + i);
            const __m512 scale = (__m512)load32_each(&a.scale, &b.scale);
            const __m512 minimum = (__m512)load32_each(&a.minimum, &b.minimum);
#pragma GCC unroll 8
            for (int t = 0; t < WIDE_TILE; t++) {
                const Packed& x = packed[t][index];
                __m512i dots = _mm512_setzero_si512();
                for (int i = 0; i < 4; i++)
                    dots = _mm512_dpbusd_epi32(dots, codes[i], load32_twice(x.codes[i]));
                __m512 centred = _mm512_maskz_cvtepi32_ps(0xffff, dots);
                const __m512 sum = (__m512)load32_twice(x.sum);
                if (A::ZERO) centred = _mm512_fmadd_ps(_mm512_set1_ps(-A::ZERO), sum, centred);
                const __m512 term = A::HAS_MINIMUM ? _mm512_fmsub_ps(scale, centred, minimum * sum)
                                                   : scale * centred;
                totals[half][t] =
                    _mm512_fmadd_ps((__m512)load32_twice(x.scale), term, totals[half][t]);
            }
        };
        for (int i = 0; i < halves; i += 2) add(i, 0), add(i + 1, 1);

        Floats folded[WIDE_TILE][2];
#pragma GCC unroll 8
        for (int t = 0; t < WIDE_TILE; t++)
            _mm512_storeu_ps(folded[t], totals[0][t] + totals[1][t]);
        for (int side = 0; side < 2; side++)
            for (int t = 0; t < WIDE_TILE; t += 4) {
                float sums[4];
                sum_four(folded[t][side], folded[t + 1][side], folded[t + 2][side],
                         folded[t + 3][side], sums);
                for (int i = 0; i < 4; i++) out[(t + i) * stride + r + side] = sums[i];
            }
    }
}

}  // namespace moe::MOE_ISA
