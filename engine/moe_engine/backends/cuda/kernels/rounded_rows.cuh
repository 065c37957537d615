// Activations as slices.cuh reads them: in int8, with a scale and a sum for each group.
#pragma once
#include "four_groups.cuh"
#include "launches.h"
#include "reduce.cuh"

namespace moe {

// A row has room for whole spans.
MOE_INLINE int padded_groups(int width) { return (width + SPAN - 1) / SPAN * SPAN_GROUPS; }

// Where a row has group g. Those that a warp reads together lie in different banks.
MOE_INLINE constexpr u32 place_of(u32 g) {
    return (g & ~13) | (g & 1) << 3 | (g >> 2 & 1) | (g >> 1 & 4);
}

struct RoundedGroups {
    uint4* codes;
    float2* factors;

    static_assert(sizeof(uint4) + sizeof(float2) == ROUNDED_GROUP_BYTES);
    __device__ RoundedGroups(u8* memory, int count)
        : codes((uint4*)memory), factors((float2*)(codes + count)) {}

    // Rounds one group, if it is `wanted`. The other group of its pair is that of the lane whose
    // number differs in the bit `apart`. The whole warp must take part.
    __device__ void round(bool wanted, int index, const float* values, int apart = 1) const {
        float4 x[4] = {};
        float largest = 0;
        for (int j = 0; j < 4; j++) {
            if (wanted) x[j] = ((const float4*)values)[j];
            largest = fmaxf(largest, largest_in(x[j]));
        }
        largest = fmaxf(largest, __shfl_xor_sync(WARP, largest, apart));
        if (!wanted) return;
        const Rounding rounding = int8_rounding(largest);
        auto byte = [&](float value) { return to_bits(value * rounding.inverse + ROUNDER); };
        auto two = [&](float low, float high) { return pick_bytes(byte(low), byte(high), 0x40); };
        u32 words[4];
        int sum = 0;
        for (int j = 0; j < 4; j++) {
            words[j] = pick_bytes(two(x[j].x, x[j].y), two(x[j].z, x[j].w), 0x5410);
            sum = __dp4a(int(words[j]), 0x01010101, sum);
        }
        codes[index] = {words[0], words[1], words[2], words[3]};
        factors[index] = {rounding.scale, float(sum)};
    }
};

// N activations, which fill the dynamic shared memory. Each span has them two by two, and those
// two's groups alternate.
template <int N>
struct SharedRows {
    static constexpr int SIDE_BY_SIDE = N > 1 ? 2 : 1;
    int width;

    __device__ RoundedGroups groups() const { return {dynamic_shared(), N * padded_groups(width)}; }

    MOE_INLINE constexpr u32 index(u32 t, u32 g) {
        return (g / SPAN_GROUPS * N + (t & ~1)) * SPAN_GROUPS +
               place_of(g % SPAN_GROUPS) * SIDE_BY_SIDE + t % 2;
    }

    // `source` gives the floats of activation t. The whole block must take part.
    template <class Source>
    __device__ __forceinline__ void round(Source source) const {
        const u32 t = threadIdx.x % N;
        const float* values = source(t);
        const u32 count = width / GROUP;
        for (u32 first = 0; first < count; first += blockDim.x / N) {
            const u32 g = first + threadIdx.x / N;
            groups().round(g < count, index(t, g), values + g * GROUP, N);
        }
        __syncthreads();
    }

    // See `quantised_rows`.
    struct Reader {
        u32 codes_at, factors_at;  // in bytes

        template <class T>
        __device__ T read(u32 at) const {
            return *(const T*)(dynamic_shared() + at);
        }
        __device__ uint4 codes(int t, int g) const {
            return read<uint4>(codes_at + 16 * index(t, g));
        }
        __device__ float4 factors(int t, int g) const {
            if (N > 1) return read<float4>(factors_at + 8 * index(t, g));
            const float2 only = read<float2>(factors_at + 8 * index(t, g));
            return {only.x, only.y};
        }
        __device__ void next_span() {
            codes_at += 16 * N * SPAN_GROUPS, factors_at += 8 * N * SPAN_GROUPS;
        }
    };

    __device__ Reader reader(u32 first, u32 second) const {
        return {kept(16 * index(second % N, first)),
                kept(16 * N * padded_groups(width) + 8 * index(0, first))};
    }
};

}  // namespace moe
