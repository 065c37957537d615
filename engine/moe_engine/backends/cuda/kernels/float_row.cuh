// A warp multiplies a row of floats by a few activations, with the CPU's bits (see formats.h).
#pragma once
#include "formats.h"
#include "reduce.cuh"

namespace moe {

// `source` gives the floats of activation t. Every lane gets the sums.
template <class F, int N, class Source>
MOE_INLINE void float_row(float (&sums)[N], const u8* matrix, int row, int width, Source source) {
    struct alignas(4 * F::BYTES) Four {
        typename F::Stored at[4];
    };
    const Four* weights = (const Four*)(matrix + u64(row) * row_bytes<F>(width));
    assume_global(weights);
    float4 totals[N] = {};
    constexpr int unrolled = N > 1 ? 16 / N : 8;
#pragma unroll unrolled
    for (int k = threadIdx.x % 32; k < width / 4; k += 32) {
        const Four w = weights[k];
#pragma unroll
        for (int t = 0; t < N; t++) {
            const float4 v = ((const float4*)source(t))[k], s = totals[t];
            totals[t] = {fmaf(F::value(w.at[0]), v.x, s.x), fmaf(F::value(w.at[1]), v.y, s.y),
                         fmaf(F::value(w.at[2]), v.z, s.z), fmaf(F::value(w.at[3]), v.w, s.w)};
        }
    }
#pragma unroll
    for (int t = 0; t < N; t++)
        sums[t] = across<32>((totals[t].x + totals[t].y) + (totals[t].z + totals[t].w), Add{});
}

}  // namespace moe
