// Quantised rows times int8 activations, with AVX2 or VNNI, summed in the order of formats.h.
#pragma once
#include "cpu/kernels.h"
#include "cpu/unpack_avx2.h"
#include "cpu/unpack_codebooks_avx2.h"
#ifdef __AVX512VNNI__
#include "cpu/multiply_avx512.h"
#endif

namespace moe::MOE_ISA {

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
MOE_INLINE __m256i dot4(__m256i total, __m256i w, __m256i x) {
    return _mm256_dpbusd_epi32(total, w, x);
}
#else
MOE_INLINE __m256i dot4(__m256i total, __m256i w, __m256i x) {
    __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(x, w));
    return _mm256_add_epi32(total, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
}
#endif

constexpr int TILE = 4;               // inputs that share one decoding of the weights
constexpr int PREFETCH_BYTES = 2048;  // a third faster than none on a Xeon; 4,096 gains no more

// All that matters of a format once it is unpacked. Formats that agree in it share their loops.
template <int Zero, bool Signed, bool HasMinimum>
struct Arithmetic {
    static constexpr int ZERO = Zero;
    static constexpr bool SIGNED = Signed, HAS_MINIMUM = HasMinimum;
};

template <class F>
using ArithmeticOf = Arithmetic<F::SIGNED ? SIGNED_ZERO : F::ZERO, F::SIGNED, F::HAS_MINIMUM>;

template <class A>
MOE_INLINE __m256i group_dots(const Half& w, const Packed& x) {
    __m256i total = _mm256_setzero_si256();
    if constexpr (VNNI || A::SIGNED) {
        for (int i = 0; i < 4; i++) total = dot4(total, w.codes[i], load32(x.codes[i]));
        return total;
    }
    // Eight products of codes below 32 fit 16 bits, and four of codes below 64.
    auto pairs = [&](int i) { return _mm256_maddubs_epi16(w.codes[i], load32(x.codes[i])); };
    auto widen = [](__m256i v) { return _mm256_madd_epi16(v, _mm256_set1_epi16(1)); };
    __m256i a = _mm256_add_epi16(pairs(0), pairs(1)), b = _mm256_add_epi16(pairs(2), pairs(3));
    return A::ZERO < 32 ? widen(_mm256_add_epi16(a, b)) : _mm256_add_epi32(widen(a), widen(b));
}

template <class A>
MOE_INLINE Floats accumulate(Floats total, const Half& w, const Packed& x) {
    __m256 centred = _mm256_cvtepi32_ps(group_dots<A>(w, x)), sum = load(x.sum);
    if constexpr (A::ZERO != 0) centred = fma(splat(-A::ZERO), sum, centred);
    __m256 term =
        A::HAS_MINIMUM ? _mm256_fmsub_ps(w.scale, centred, w.minimum * sum) : w.scale * centred;
    return fma(load(x.scale), term, total);
}

// Calls visit(index, parity, half) for each half span of a row. The matrix stops at `end`.
template <class F, class Visit>
MOE_INLINE void decode_row(const u8* row, int width, const u8* end, Visit visit) {
    constexpr int span_bytes = SPAN / F::WEIGHTS * F::BYTES;
    auto decode = [&](const u8* span, int index, int weights) __attribute__((always_inline)) {
#pragma GCC unroll 2
        for (int half = 0; half < 2; half++) {
            Half w{};
            unpack(F{}, span, half, w);
            if (weights < SPAN) {
                const __m256i inside = _mm256_cmpgt_epi32(_mm256_set1_epi32(weights - 32 * half),
                                                          lanes(0, 64, 128, 192));
                w.scale = _mm256_and_ps(w.scale, (__m256)inside);
                w.minimum = _mm256_and_ps(w.minimum, (__m256)inside);
            }
            visit(2 * index + half, half, w);
        }
    };
    int spans = width / SPAN;
    for (int s = 0; s < spans; s++, row += span_bytes) {
        for (int at = 0; at < span_bytes; at += 64) __builtin_prefetch(row + PREFETCH_BYTES + at);
        decode(row, s, SPAN);
    }
    if (F::WEIGHTS < SPAN && width % SPAN) {  // reads on into the next row, if there is one
        u8 padded[span_bytes];
        if (end - row < span_bytes) {
            __builtin_memset(padded, 0, span_bytes);
            row = (const u8*)__builtin_memcpy(padded, row, end - row);
        }
        __builtin_prefetch(row + PREFETCH_BYTES);
        decode(row, spans, width % SPAN);
    }
}

// `halves(row, visit)` supplies the weights.
template <class A, int N, class Halves>
MOE_INLINE void multiply_tile(int rows, Halves halves, const Input* inputs, float* out,
                              int stride) {
    const Packed* x[N];
    for (int t = 0; t < N; t++) x[t] = inputs[t].packed;
    for (int r = 0; r < rows; r++) {
        Floats totals[TILE][2] = {};
        halves(r, [&](int index, int half, const Half& w) __attribute__((always_inline)) {
#pragma GCC unroll 4
            for (int t = 0; t < N; t++)
                totals[t][half] = accumulate<A>(totals[t][half], w, x[t][index]);
        });
        auto folded = [&](int t) { return totals[t % N][0] + totals[t % N][1]; };
        float sums[TILE];
        sum_four(folded(0), folded(1), folded(2), folded(3), sums);
        for (int t = 0; t < N; t++) out[t * stride + r] = sums[t];
    }
}

template <class A, class Halves>
MOE_INLINE void multiply_tiles(int rows, Halves halves, const Input* inputs, int count, float* out,
                               int stride) {
    for (; count >= TILE; count -= TILE, inputs += TILE, out += TILE * stride)
        multiply_tile<A, TILE>(rows, halves, inputs, out, stride);
    if (count == 3) multiply_tile<A, 3>(rows, halves, inputs, out, stride);
    if (count == 2) multiply_tile<A, 2>(rows, halves, inputs, out, stride);
    if (count == 1) multiply_tile<A, 1>(rows, halves, inputs, out, stride);
}

template <class A>
__attribute__((noinline)) static void multiply_decoded(const Half* decoded, int rows, int halves,
                                                       const Input* inputs, int count, float* out,
                                                       int stride) {
#ifdef __AVX512VNNI__
    for (; count >= WIDE_TILE && rows % 2 == 0;
         count -= WIDE_TILE, inputs += WIDE_TILE, out += WIDE_TILE * stride)
        multiply_wide_tile<A>(decoded, rows, halves, inputs, out, stride);
#endif
    auto from_panel = [=](int r, auto visit) __attribute__((always_inline)) {
        for (int i = 0; i < halves; i += 2) {
            visit(i, 0, decoded[r * halves + i]);
            visit(i + 1, 1, decoded[r * halves + i + 1]);
        }
    };
    multiply_tiles<A>(rows, from_panel, inputs, count, out, stride);
}

template <class F>
static void multiply_quantised(Matrix m, const Input* inputs, int count, float* out, int stride,
                               Packed* panel) {
    using A = ArithmeticOf<F>;
    const u64 bytes = row_bytes<F>(m.width);
    auto from_file = [=](int r, auto visit) __attribute__((always_inline)) {
        decode_row<F>(m.data + r * bytes, m.width, m.data + m.rows * bytes, visit);
    };
    if constexpr (F::HAS_GRID) {  // so much code that more copies would slow the build
        if (count == 1) return multiply_tile<A, 1>(m.rows, from_file, inputs, out, stride);
    } else {
        if (count <= TILE) return multiply_tiles<A>(m.rows, from_file, inputs, count, out, stride);
    }

    static_assert(sizeof(Half) == sizeof(Packed));
    Half* decoded = (Half*)panel;
    const int halves = packed_count(m.width);
    for (int r = 0; r < m.rows; r++)
        from_file(r, [&](int index, int, const Half& w) { decoded[r * halves + index] = w; });
    multiply_decoded<A>(decoded, m.rows, halves, inputs, count, out, stride);
}

MOE_INLINE void pack_half(const float* span, int half, Packed& out) {
    __m256i codes[4];
    for (int pair = 0; pair < 4; pair++) {
        const float* x = span + 64 * pair + 32 * half;
        auto size = [=](int i) { return _mm256_andnot_ps(_mm256_set1_ps(-0.0f), load(x + 8 * i)); };
        const __m256 eight =
            _mm256_max_ps(_mm256_max_ps(size(0), size(1)), _mm256_max_ps(size(2), size(3)));
        __m128 four = _mm_max_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1));
        four = _mm_max_ps(four, _mm_movehl_ps(four, four));
        const Rounding rounding = int8_rounding(_mm_max_ss(four, _mm_movehdup_ps(four))[0]);
        out.scale[pair] = out.scale[pair + 4] = rounding.scale;
        auto rounded = [=](int i) {
            return _mm256_cvtps_epi32(load(x + 8 * i) * rounding.inverse);
        };
        const __m256i words[2] = {_mm256_packs_epi32(rounded(0), rounded(1)),
                                  _mm256_packs_epi32(rounded(2), rounded(3))};
        codes[pair] = _mm256_permutevar8x32_epi32(_mm256_packs_epi16(words[0], words[1]),
                                                  _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    }
    transpose(codes);
    __m256i sums = _mm256_setzero_si256();
    for (int i = 0; i < 4; i++) {
        _mm256_storeu_si256((__m256i*)out.codes[i], codes[i]);
        sums = dot4(sums, _mm256_set1_epi8(1), codes[i]);
    }
    store(out.sum, _mm256_cvtepi32_ps(sums));
}

}  // namespace moe::MOE_ISA
