// Ops on single rows. One block for each row, whose width is a multiple of 4.
#include "fours.cuh"
#include "tables.h"

using namespace moe;

// Values k to k + 3 of this block's row.
MOE_INLINE float4& four(const float* x, int width, int k) { return four(x, blockIdx.x, width, k); }

MOE_INLINE float4 activated(float4 gate, float4 up, int activation) {
    return {activate(gate.x, up.x, activation), activate(gate.y, up.y, activation),
            activate(gate.z, up.z, activation), activate(gate.w, up.w, activation)};
}

// What gives this block's row a mean square of 1. It also asks for the weights, which come next.
MOE_INLINE float norm_factor(const float* x, const float* weight, int width, float epsilon) {
    float squares = 0;
    for (int k = 4 * threadIdx.x; k < width; k += 4 * blockDim.x) {
        prefetch(weight + k);
        float4 v = four(x, width, k);
        squares += fmaf(v.x, v.x, v.y * v.y) + fmaf(v.z, v.z, v.w * v.w);
    }
    return 1.0f / sqrtf(across_block(squares, Add{}, 0.0f) / width + epsilon);
}

extern "C" __global__ void rms_norm(float* out, const float* x, const float* weight,
                                    const float* gate, int width, float epsilon) {
    const float f = norm_factor(x, weight, width, epsilon);
    for (int k = 4 * threadIdx.x; k < width; k += 4 * blockDim.x) {
        const float4 v = times(times(four(x, width, k), f), *(const float4*)(weight + k));
        four(out, width, k) = gate ? activated(four(gate, width, k), v, SWIGLU) : v;
    }
}

extern "C" __global__ void activate_rows(float* out, const float* gate, const float* up, int width,
                                         int activation) {
    for (int k = 4 * threadIdx.x; k < width; k += 4 * blockDim.x)
        four(out, width, k) = activated(four(gate, width, k), four(up, width, k), activation);
}

// total = (total + the norm of x) * *factor, or without the factor if it is null.
extern "C" __global__ void add_norm(float* total, const float* x, const float* weight,
                                    const float* factor, int width, float epsilon) {
    const float f = norm_factor(x, weight, width, epsilon), after = factor ? *factor : 1.0f;
    for (int k = 4 * threadIdx.x; k < width; k += 4 * blockDim.x) {
        const float4 v = times(times(four(x, width, k), f), *(const float4*)(weight + k));
        four(total, width, k) = times(plus(four(total, width, k), v), after);
    }
}

extern "C" __global__ void add_rows(float* total, const float* x, int width) {
    for (int k = 4 * threadIdx.x; k < width; k += 4 * blockDim.x)
        four(total, width, k) = plus(four(total, width, k), four(x, width, k));
}

// One thread for each value, since rows of logits are few, and long.
extern "C" __global__ void cap_values(float* values, i64 count, float limit) {
    const i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x;
    if (i < count) values[i] = soft_cap(values[i], limit);
}

extern "C" __global__ void join_rows(float* out, const float* left, const float* right, int width) {
    for (int k = 4 * threadIdx.x; k < width; k += 4 * blockDim.x) {
        four(out, 2 * width, k) = four(left, width, k);
        four(out, 2 * width, width + k) = four(right, width, k);
    }
}

// A sequence's first block reads the old state, so it is the one to write the new.
extern "C" __global__ void delay_rows(float* out, const float* x, int width, const Row* rows,
                                      i64 state_offset) {
    const Row& row = rows[blockIdx.x];
    for (int k = 4 * threadIdx.x; k < width; k += 4 * blockDim.x) {
        float4& state = ((float4*)(row.state + state_offset))[k / 4];
        four(out, width, k) = row.before ? four(x, width, k - width) : state;
        if (!row.before) state = four(x + row.after * width, width, k);
        if (row.snapshot) ((float4*)(row.snapshot + state_offset))[k / 4] = four(x, width, k);
    }
}
