// Four floats at a time.
#pragma once
#include "exact.h"
#include "reduce.cuh"

namespace moe {

// Those from k on, in one of x's runs.
MOE_INLINE float4& four(const float* x, i64 run, int width, int k) {
    return *(float4*)(x + run * width + k);
}

MOE_INLINE float4 times(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
MOE_INLINE float4 times(float4 a, float f) { return times(a, {f, f, f, f}); }
MOE_INLINE float4 plus(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

MOE_INLINE float dot(float4 a, float4 b) {
    const float4 v = times(a, b);
    return (v.x + v.y) + (v.z + v.w);
}

MOE_INLINE float4 sigmoids(float4 v) {
    return {sigmoid(v.x), sigmoid(v.y), sigmoid(v.z), sigmoid(v.w)};
}

}  // namespace moe
