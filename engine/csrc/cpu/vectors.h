// Eight floats at a time, and the simple loops built on them. Lengths are multiples of 32.
#pragma once
#include "exact.h"

namespace moe::MOE_ISA {

typedef float Floats __attribute__((vector_size(32), aligned(4)));

MOE_INLINE Floats load(const float* p) { return *(const Floats*)p; }
MOE_INLINE void store(float* p, Floats v) { *(Floats*)p = v; }
MOE_INLINE Floats splat(float x) { return Floats{x, x, x, x, x, x, x, x}; }

#ifdef __AVX2__
MOE_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
#else
MOE_INLINE Floats fma(Floats a, Floats b, Floats c) {
    for (int i = 0; i < 8; i++) c[i] = fmaf(a[i], b[i], c[i]);
    return c;
}
#endif

MOE_INLINE float sum(Floats v) {
    return ((v[0] + v[1]) + (v[2] + v[3])) + ((v[4] + v[5]) + (v[6] + v[7]));
}

// `sum` of four vectors at once.
MOE_INLINE void sum_four(Floats a, Floats b, Floats c, Floats d, float* out) {
#ifdef __AVX2__
    __m256 both = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
    _mm_storeu_ps(out, _mm256_castps256_ps128(both) + _mm256_extractf128_ps(both, 1));
#else
    out[0] = sum(a), out[1] = sum(b), out[2] = sum(c), out[3] = sum(d);
#endif
}

MOE_INLINE float dot(const float* a, const float* b, int count) {
    Floats totals[4] = {};
    for (int i = 0; i < count; i += 32)
        for (int j = 0; j < 4; j++)
            totals[j] = fma(load(a + i + 8 * j), load(b + i + 8 * j), totals[j]);
    return sum((totals[0] + totals[1]) + (totals[2] + totals[3]));
}

static void norm(const float* x, const float* weight, int width, float epsilon, float* out) {
    float factor = 1.0f / sqrtf(dot(x, x, width) / width + epsilon);
    for (int i = 0; i < width; i++) out[i] = x[i] * factor * weight[i];
}

// A loop without a branch for each case, which the compiler can vectorise.
template <int ACTIVATION>
static void activate_each(const float* gate, const float* up, int count, float* out) {
    for (int i = 0; i < count; i++) out[i] = activate(gate[i], up[i], ACTIVATION);
}

static void activate_all(const float* gate, const float* up, int count, int activation,
                         float* out) {
    if (activation == SWIGLU) activate_each<SWIGLU>(gate, up, count, out);
    if (activation == CLAMPED_SWIGLU) activate_each<CLAMPED_SWIGLU>(gate, up, count, out);
    if (activation == GEGLU) activate_each<GEGLU>(gate, up, count, out);
    if (activation == LIMITED_SWIGLU) activate_each<LIMITED_SWIGLU>(gate, up, count, out);
}

static void cap_all(float* values, int count, float limit) {
    for (int i = 0; i < count; i++) values[i] = soft_cap(values[i], limit);
}

static void gate(const float* logits, int count, float* values) {
    for (int i = 0; i < count; i++) values[i] *= sigmoid(logits[i]);
}

static void add_scaled(float* total, const float* x, float factor, int count) {
    for (int i = 0; i < count; i++) total[i] = fmaf(factor, x[i], total[i]);
}

}  // namespace moe::MOE_ISA
