// A decode step's products on the tensor cores, with the bits of `linear_one`. Each warp takes
// slices of 16 quantised rows, or of one row of floats.
#include "slices.cuh"

using namespace moe;

struct Work {
    const Target* target;  // null past the last slice
    Rows rows;
};

// The targets' `blocks` count their slices here, and this is the one of that index among them all.
MOE_INLINE Work work_at(const Targets& targets, int index, int width) {
#pragma unroll 1
    for (int i = 0; i < MAX_TARGETS; i++) {
        const Target& t = targets.at[i];
        const int each = t.slice_rows, first = index * each;
        if (index < int(t.blocks))
            return {&t, {t.weights, first, min(each, int(t.rows) - first), width}};
        index -= t.blocks;
    }
    return {};
}

MOE_INLINE void fetch_start(Work work) {
    if (!work.target) return;
    with_format(work.target->format, [&](auto f) { fetch_start<decltype(f)>(work.rows); });
}

// out = (accumulate ? out : 0) + scale * sigmoid(gate) * (weights x + bias), for up to N rows.
// The slices are dealt out to the blocks first, and then to their warps. Shared memory must have
// room for N rounded rows.
template <int N>
MOE_INLINE void linear_rows(const float* x, int count, int width, int accumulate, float scale,
                            const float* gate, const Targets& targets) {
    const int lane = threadIdx.x % 32;
    int index = blockIdx.x + threadIdx.x / 32 * gridDim.x;
    fetch_start(work_at(targets, index, width));

    auto source = [=](int t) { return x + min(t, count - 1) * width; };
    const SharedRows<N> rounded{width};
    bool any_quantised = false;
    for (int i = 0; i < MAX_TARGETS; i++) any_quantised |= targets.at[i].slice_rows > 1;
    if (any_quantised) rounded.round(source);

    for (;;) {
        const Work work = work_at(targets, index, width);
        if (!work.target) return;
        const Target& target = *work.target;
        auto store = [&](int row, int t, float sum) {
            if (t >= count || row >= work.rows.count) return;
            row += work.rows.first;
            float* out = target.out + (t * int(target.rows) + row);
            if (target.bias) sum += target.bias[row];
            *out = accumulate ? fmaf(gate ? scale * sigmoid(gate[t]) : scale, sum, *out) : sum;
        };
        index += blockDim.x / 32 * gridDim.x;
        fetch_start(work_at(targets, index, width));
        with_format(target.format, [&](auto f) {
            using F = decltype(f);
            if constexpr (F::IS_FLOAT) {
                float sums[N], own = 0;
                float_row<F>(sums, target.weights, work.rows.first, width, source);
                for (int t = 0; t < N; t++) own = t == lane ? sums[t] : own;
                store(0, lane, own);
            } else {
                float sums[2][2];
                quantised_rows<F, N>(sums, work.rows, rounded);
                for (int r = 0; r < 2; r++)
                    for (int t = 0; t < N; t += 4)
                        store(8 * r + lane / 4, t + lane % 4, sums[r][t / 4]);
            }
        });
    }
}

extern "C" __global__ void __launch_bounds__(32 * SLICE_WARPS, 1)
    linear_1_rows(const float* x, int count, int width, int accumulate, float scale,
                  const float* gate, const __grid_constant__ Targets targets) {
    linear_rows<1>(x, count, width, accumulate, scale, gate, targets);
}

extern "C" __global__ void __launch_bounds__(32 * SLICE_WARPS, 1)
    linear_2_rows(const float* x, int count, int width, int accumulate, float scale,
                  const float* gate, const __grid_constant__ Targets targets) {
    linear_rows<2>(x, count, width, accumulate, scale, gate, targets);
}

extern "C" __global__ void __launch_bounds__(32 * SLICE_WARPS, 1)
    linear_4_rows(const float* x, int count, int width, int accumulate, float scale,
                  const float* gate, const __grid_constant__ Targets targets) {
    linear_rows<4>(x, count, width, accumulate, scale, gate, targets);
}

extern "C" __global__ void __launch_bounds__(32 * WIDE_SLICE_WARPS, 1)
    linear_8_rows(const float* x, int count, int width, int accumulate, float scale,
                  const float* gate, const __grid_constant__ Targets targets) {
    linear_rows<8>(x, count, width, accumulate, scale, gate, targets);
}
