// A prefill's activations as `float_gemm` reads them: halves, with a power of two for each row,
// since outliers can pass 65,504.
#pragma once
#include "exact.h"
#include "reduce.cuh"

namespace moe {

// Stores the scale of the block's row, from each thread's largest value, and gives its inverse.
MOE_INLINE float scale_row(float* scales, float largest) {
    largest = fmaxf(across_block(largest, Larger{}, 0.0f), 1e-20f);
    const float scale = from_bits(to_bits(largest) & 0x7f800000) / 16384;
    if (threadIdx.x == 0) scales[blockIdx.x] = scale;
    return 1 / scale;
}

MOE_INLINE uint2 four_halves(float4 v, float f) {
    return {two_halves(v.x * f, v.y * f), two_halves(v.z * f, v.w * f)};
}

}  // namespace moe
