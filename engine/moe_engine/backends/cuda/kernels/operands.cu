// Converts a prefill's rows to what the tensor cores multiply.
#include "rounded.cuh"

using namespace moe;

// Four threads for each pair of groups, in any blocks of whole warps.
extern "C" __global__ void round_rows(Rounded* out, const float* x, int rows, int width) {
    const u32 quad = (blockIdx.x * blockDim.x + threadIdx.x) / 4, steps = steps_in(width);
    const u32 row = quad / (2 * steps), k = quad % (2 * steps) * PAIR_DEPTH;
    float4 values[2] = {};
    if (row < rows && k < width)
        for (int g = 0; g < 2; g++)
            values[g] = ((const float4*)(x + i64(row) * width + k + g * GROUP))[threadIdx.x % 4];
    round_pair(row < rows ? out + i64(row) * steps : nullptr, k, values);
}

// x as halves times a power of two for each row, since outliers can pass 65,504. A block a row.
extern "C" __global__ void to_halves(u16* out, float* scales, const float* x, int width) {
    const float4* row = (const float4*)(x + i64(blockIdx.x) * width);
    float largest = 1e-20f;
    for (int k = threadIdx.x; k < width / 4; k += blockDim.x) {
        const float4 v = row[k];
        largest =
            fmaxf(fmaxf(largest, fmaxf(fabsf(v.x), fabsf(v.y))), fmaxf(fabsf(v.z), fabsf(v.w)));
    }
    largest = across_block(largest, Larger{}, 0.0f);
    const float scale = from_bits(to_bits(largest) & 0x7f800000) / 16384, f = 1 / scale;
    if (threadIdx.x == 0) scales[blockIdx.x] = scale;
    for (int k = threadIdx.x; k < width / 4; k += blockDim.x) {
        const float4 v = row[k];
        ((uint2*)(out + i64(blockIdx.x) * width))[k] = {two_halves(v.x * f, v.y * f),
                                                        two_halves(v.z * f, v.w * f)};
    }
}
