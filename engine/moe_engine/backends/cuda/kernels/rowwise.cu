// Ops on single rows. One block for each row, whose width is a multiple of 4.
#include "reduce.cuh"
#include "tables.h"

using namespace moe;

MOE_INLINE float4 times(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }

// Values k to k + 3 of this block's row, through `activate` if there is a gate.
MOE_INLINE float4 gated(float4 v, const float* gate, int width, int k, int activation = SWIGLU) {
    if (!gate) return v;
    float4 g = *(const float4*)(gate + i64(blockIdx.x) * width + k);
    return {activate(g.x, v.x, activation), activate(g.y, v.y, activation),
            activate(g.z, v.z, activation), activate(g.w, v.w, activation)};
}

MOE_INLINE float4& four(const float* x, int width, int k) {
    return *(float4*)(x + i64(blockIdx.x) * width + k);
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
        float4 normal = times(four(x, width, k), {f, f, f, f});
        four(out, width, k) = gated(times(normal, *(const float4*)(weight + k)), gate, width, k);
    }
}

extern "C" __global__ void activate_rows(float* out, const float* gate, const float* up, int width,
                                         int activation) {
    for (int k = 4 * threadIdx.x; k < width; k += 4 * blockDim.x) {
        const float4 v = up ? four(up, width, k) : float4{1, 1, 1, 1};
        four(out, width, k) = gated(v, gate, width, k, activation);
    }
}

// total = (total + the norm of x) * *factor, or without the factor if it is null.
extern "C" __global__ void add_norm(float* total, const float* x, const float* weight,
                                    const float* factor, int width, float epsilon) {
    const float f = norm_factor(x, weight, width, epsilon), after = factor ? *factor : 1.0f;
    for (int k = 4 * threadIdx.x; k < width; k += 4 * blockDim.x) {
        const float4 normal = times(four(x, width, k), {f, f, f, f});
        const float4 t = four(total, width, k), v = times(normal, *(const float4*)(weight + k));
        four(total, width, k) = {(t.x + v.x) * after, (t.y + v.y) * after, (t.z + v.z) * after,
                                 (t.w + v.w) * after};
    }
}

extern "C" __global__ void add_rows(float* total, const float* x, int width, float scale) {
    for (int k = 4 * threadIdx.x; k < width; k += 4 * blockDim.x) {
        const float4 t = four(total, width, k), v = four(x, width, k);
        four(total, width, k) = {fmaf(scale, v.x, t.x), fmaf(scale, v.y, t.y),
                                 fmaf(scale, v.z, t.z), fmaf(scale, v.w, t.w)};
    }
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
