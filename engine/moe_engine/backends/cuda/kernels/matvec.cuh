// Matrices times up to MAX_ROWS activations, with the CPU's bits (see formats.h), without the
// tensor cores. Eight threads share a row, so a small matrix keeps more of them busy than in
// slices.cuh.
#pragma once
#include "float_row.cuh"
#include "rounded_rows.cuh"

namespace moe {

// `count` activations, each as floats and, in shared memory, rounded.
// `Source` gives the floats of activation t.
template <class Source>
struct Inputs {
    Source source;
    int count, width;

    __device__ RoundedGroups rounded() const { return {dynamic_shared(), count * width / GROUP}; }

    // The whole block must take part.
    __device__ void round() const {
        const int groups = width / GROUP;
        for (int first = 0; first < count * groups; first += blockDim.x) {
            const int i = first + threadIdx.x, t = min(i / groups, count - 1);
            rounded().round(i < count * groups, i, source(t) + i % groups * GROUP);
        }
        __syncthreads();
    }
};

template <class Source>
MOE_INLINE Inputs<Source> inputs_from(Source source, int count, int width) {
    return {source, count, width};
}

// By eight neighbouring threads. Thread t gets the sum for activation t.
template <class F, int N, class Source>
MOE_INLINE float quantised_dot(const u8* row, const Inputs<Source>& x) {
    const u32 lane = threadIdx.x % 8, first = (lane & (F::PAIR - 1)) | (lane & ~(F::PAIR - 1)) << 1;
    const u32 groups = x.width / GROUP,
              spans = F::WEIGHTS == SPAN ? groups / 16 : (groups + 15 - first) / 16;
    const auto [codes, factors] = x.rounded();
    float totals[N][2] = {}, own = 0;
    constexpr int unrolled = N == 1 ? 2 : 1;  // 4 costs a tenth of the trunk's speed
#pragma unroll unrolled
    for (u32 span = 0; span < spans; span++) {
        Group w[2];
        two_groups<F>(w, row, span, first, F::PAIR);
#pragma unroll
        for (int t = 0; t < N; t++) {
            if (N > 1 && t >= x.count) break;
#pragma unroll
            for (int h = 0; h < 2; h++) {
                u32 at = t * groups + span * 16 + first + h * F::PAIR;
                uint4 a = codes[at];
                float2 factor = factors[at];
                const u32* c = w[h].codes.at;
                int dot = __dp4a(int(c[1]), int(a.y), __dp4a(int(c[0]), int(a.x), 0));
                dot = __dp4a(int(c[3]), int(a.w), __dp4a(int(c[2]), int(a.z), dot));
                totals[t][h] = accumulate<F>(totals[t][h], w[h], dot, factor.x, factor.y);
            }
        }
    }
#pragma unroll
    for (int t = 0; t < N; t++) {
        if (N > 1 && t >= x.count) break;
        float a = totals[t][0], b = totals[t][1];
        bool joined = false;
#pragma unroll
        for (int shift = 12; shift >= 0; shift -= 4) {
            const int bit = FOLD_ORDER >> shift & 15, lane_bit = bit < F::PAIR ? bit : bit / 2;
            if (bit == F::PAIR) {
                a += b, joined = true;
                continue;
            }
            a += __shfl_xor_sync(WARP, a, lane_bit);
            if (!joined) b += __shfl_xor_sync(WARP, b, lane_bit);
        }
        if (N == 1 || t == lane) own = a;
    }
    return own;
}

// Up to SLICE_ROWS rows of a matrix, for one team.
struct Slice {
    const u8* data;
    int format, rows;
    u32 row_size;  // from one of its rows to the next

    __device__ Slice(const u8* matrix, int format, int width, int first, int rows)
        : format(format), rows(rows) {
        with_format(format, [&](auto f) { row_size = row_bytes<decltype(f)>(width); });
        data = matrix + u64(first) * row_size;
    }

    // Asks for all of it at once: `multiply` alone keeps too few loads in flight.
    __device__ void fetch() const {
        for (u32 at = threadIdx.x % TEAM * 128; at < rows * row_size; at += TEAM * 128)
            prefetch(data + at);
    }

    // Calls store(row, t, sum) once for each row and activation.
    template <int N, class Source, class Store>
    __device__ __forceinline__ void multiply(const Inputs<Source>& x, Store store) const {
        assume_global(data);
        const int member = threadIdx.x % TEAM;
        with_format(format, [&](auto f) {
            using F = decltype(f);
            if constexpr (F::IS_FLOAT) {
                for (int row = member / 32; row < rows; row += TEAM / 32)
                    for (int t = 0; t < x.count; t++) {
                        float sum[1];
                        float_row<F>(sum, data + row * row_size, 0, x.width,
                                     [&](int) { return x.source(t); });
                        if (member % 32 == 0) store(row, t, sum[0]);
                    }
            } else {
                const int row = member / 8;
                const float sum = quantised_dot<F, N>(data + min(row, rows - 1) * row_size, x);
                if (row < rows && member % 8 < x.count) store(row, member % 8, sum);
            }
        });
    }
};

}  // namespace moe
