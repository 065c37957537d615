// Sums and maxima across threads, always in the same order.
#pragma once
#include <ptx.cuh>

namespace moe {

constexpr u32 WARP = 0xffffffff;

MOE_INLINE float largest_in(float4 v) {
    return fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w)));
}

struct Add {
    template <class T>
    __device__ T operator()(T a, T b) const {
        return a + b;
    }
};

struct Larger {
    template <class T>
    __device__ T operator()(T a, T b) const {
        return a > b ? a : b;
    }
};

// Across each run of `Lanes` neighbouring lanes. The whole warp must take part.
template <int Lanes, class T, class Combine>
MOE_INLINE T across(T value, Combine combine) {
#pragma unroll
    for (int bit = 1; bit < Lanes; bit *= 2)
        value = combine(value, __shfl_xor_sync(WARP, value, bit));
    return value;
}

// Across the eight lanes that hold the same columns of a product's sums.
template <class Combine>
MOE_INLINE float across_lines(float value, Combine combine) {
#pragma unroll
    for (int bit = 4; bit < 32; bit *= 2) value = combine(value, __shfl_xor_sync(WARP, value, bit));
    return value;
}

// The whole block must take part. `neutral` changes no result.
template <class T, class Combine>
MOE_INLINE T across_block(T value, Combine combine, T neutral) {
    __shared__ T warps[32];
    value = across<32>(value, combine);
    __syncthreads();
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
    __syncthreads();
    return across<32>(threadIdx.x % 32 < blockDim.x / 32 ? warps[threadIdx.x % 32] : neutral,
                      combine);
}

}  // namespace moe
