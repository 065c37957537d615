// Converts a prefill's rows to what the tensor cores multiply.
#include "rounded.cuh"
#include "scaled_halves.cuh"
#include "tables.h"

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

// A block for each row.
extern "C" __global__ void to_halves(u16* out, float* scales, const float* x, int width) {
    const float4* row = (const float4*)(x + i64(blockIdx.x) * width);
    float largest = 0;
    for (int k = threadIdx.x; k < width / 4; k += blockDim.x)
        largest = fmaxf(largest, largest_in(row[k]));
    const float f = scale_row(scales, largest);
    for (int k = threadIdx.x; k < width / 4; k += blockDim.x)
        ((uint2*)(out + i64(blockIdx.x) * width))[k] = four_halves(row[k], f);
}

constexpr int PARTS = 4;  // of 8 values, that a thread of `norm_to_operand` holds

// The RMS norm of each `run` of a row, times silu or sigmoid of any gate, in each form that is not
// null. A run is the whole row, or DELTA_DIM. A block for each row, with all of it in registers.
extern "C" __global__ void __launch_bounds__(256, 3)
    norm_to_operand(Rounded* rounded, u16* halves, float* scales, const float* x,
                    const float* weight, const float* gate, int sigmoid_gate, int width, int run,
                    float epsilon) {
    const bool whole = run == width;
    const i64 row = i64(blockIdx.x) * width;
    auto pair_at = [](int part) { return (part * blockDim.x + threadIdx.x) / 4 * PAIR_DEPTH; };
    auto own = [&](int part, int g) { return pair_at(part) + g * GROUP + threadIdx.x % 4 * 4; };
    auto load = [&](const float* from, int part, int g, u32 mask = ~0u) {
        return pair_at(part) < width ? *(const float4*)(from + (own(part, g) & mask)) : float4{};
    };
    float4 values[PARTS][2];
    float squares[PARTS] = {}, all_squares = 0, largest = 0;
#pragma unroll
    for (int i = 0; i < 2 * PARTS; i++) {
        const float4 v = values[i / 2][i % 2] = load(x + row, i / 2, i % 2);
        if (gate && i % 2 && pair_at(i / 2) < width) prefetch(gate + row + own(i / 2, 0));
        squares[i / 2] += fmaf(v.x, v.x, v.y * v.y) + fmaf(v.z, v.z, v.w * v.w);
        if (i % 2) all_squares += squares[i / 2];
    }
    auto factor = [&](float sum) { return __fdividef(1, sqrtf(__fdividef(sum, run) + epsilon)); };
    float f = whole ? factor(across_block(all_squares, Add{}, 0.0f)) : 0;
    auto gated = [&](float value, float g) {
        return value * __fdividef(sigmoid_gate ? 1.0f : g, 1.0f + __expf(-g));
    };
    const int steps = steps_in(width);
#pragma unroll
    for (int part = 0; part < PARTS; part++) {
        if (!whole) f = factor(across<DELTA_DIM / 8>(squares[part], Add{}));
        for (int g = 0; g < 2; g++) {
            float4& v = values[part][g];
            const float4 w = load(weight, part, g, whole ? ~0u : DELTA_DIM - 1);
            v = {v.x * f * w.x, v.y * f * w.y, v.z * f * w.z, v.w * f * w.w};
            if (gate) {
                const float4 z = load(gate + row, part, g);
                v = {gated(v.x, z.x), gated(v.y, z.y), gated(v.z, z.z), gated(v.w, z.w)};
            }
            largest = fmaxf(largest, largest_in(v));
        }
        Rounded* to = pair_at(part) < steps * DEPTH ? rounded + i64(blockIdx.x) * steps : nullptr;
        if (rounded) round_pair(to, pair_at(part), values[part]);
    }
    if (!halves) return;
    const float inverse = scale_row(scales, largest);
#pragma unroll
    for (int i = 0; i < 2 * PARTS; i++)
        if (pair_at(i / 2) < width)
            *(uint2*)(halves + row + own(i / 2, i % 2)) =
                four_halves(values[i / 2][i % 2], inverse);
}
