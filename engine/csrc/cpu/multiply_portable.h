// Quantised rows times int8 activations, straight from the definitions in formats.h.
#pragma once
#include "cpu/kernels.h"

namespace moe::MOE_ISA {

MOE_INLINE int lane_of(int g) { return g % 16 / 4 + 4 * (g % 2); }

template <class F>
static void multiply_quantised(Matrix m, const Input* inputs, int count, float* out, int stride,
                               Packed*) {
    for (int r = 0; r < m.rows; r++) {
        const u8* row = m.data + u64(r) * row_bytes<F>(m.width);
        for (int t = 0; t < count; t++) {
            float totals[16] = {};
            for (int g = 0; g < m.width / GROUP; g++) {
                Group w = group_of<F>(row, g / 16, g % 16);
                const Packed& x = inputs[t].packed[g / 16 * 2 + g / 2 % 2];
                int lane = lane_of(g), dot = 0;
                for (int i = 0; i < GROUP; i++)
                    dot += code_of<F>(w, i) * ((const i8*)&x.codes[i / 4][lane])[i % 4];
                totals[g % 16] = accumulate<F>(totals[g % 16], w, dot, x.scale[lane], x.sum[lane]);
            }
            for (int shift = 12; shift >= 0; shift -= 4) {
                int bit = FOLD_ORDER >> shift & 15;
                for (int g = 0; g < 16; g++)
                    if (!(g & bit)) totals[g] += totals[g | bit];
            }
            out[t * stride + r] = totals[0];
        }
    }
}

MOE_INLINE void pack_half(const float* span, int half, Packed& out) {
    for (int first = 2 * half; first < 16; first += 4) {
        float largest = 0;
        for (int i = 0; i < 2 * GROUP; i++)
            largest = fmaxf(largest, fabsf(span[first * GROUP + i]));
        const Rounding rounding = int8_rounding(largest);
        for (int g = first; g < first + 2; g++) {
            const float* x = span + g * GROUP;
            int lane = lane_of(g), sum = 0;
            for (int i = 0; i < GROUP; i++)
                sum += ((i8*)&out.codes[i / 4][lane])[i % 4] = i8(nearest(x[i] * rounding.inverse));
            out.scale[lane] = rounding.scale;
            out.sum[lane] = float(sum);
        }
    }
}

}  // namespace moe::MOE_ISA
