// Matrices times several of a decode step's rows, with the bits of `linear_one`. The tensor cores
// give each group's integer sum, and the rest follows formats.h.
//
// A warp takes 16 rows of a matrix. Each lane decodes whole groups of two of them, so the four
// lanes of a row have four different groups in the tensor cores' depth. The activations' operand
// keeps those apart: column 2q + j has activation j's codes where lane q has its weights, and
// zeros elsewhere. Every lane so gets the sums of its own groups, whose scales it has.
#include "group_pairs.cuh"
#include "matvec.cuh"

using namespace moe;

constexpr int WARPS = 16;       // of a block, as in matmul.py; a multiprocessor runs one block
constexpr int SPANS_AHEAD = 1;  // that are fetched
constexpr int HALF_SPAN = SPAN / GROUP / 2;  // in groups; each of a row's four lanes takes two

// Rows of a matrix for one warp: 16 quantised ones, or one of floats.
struct Work {
    const u8* matrix;  // null past the last
    int target, format, rows, first;
};

// The targets' `blocks` count their slices here, and this is the one of that index among them all.
MOE_INLINE Work work_at(const Targets& targets, int index) {
#pragma unroll 1
    for (int i = 0; i < MAX_TARGETS; i++) {
        const Target& t = targets.at[i];
        if (index < int(t.blocks))
            return {t.weights, i, int(t.format), int(t.rows), index * int(t.slice_rows)};
        index -= t.blocks;
    }
    return {};
}

// One of the two rows that four neighbouring lanes share. Past the last it is the last again.
template <class F>
MOE_INLINE const u8* own_row(Work work, int width, int r) {
    const int row = min(work.first + 8 * r + int(threadIdx.x % 32 / 4), work.rows - 1);
    return work.matrix + u64(row) * row_bytes<F>(width);
}

// Asks for a span of a row, if it has it. Lanes l and l + 2 take a row together.
template <class F>
MOE_INLINE void fetch_span(const u8* row, int width, int span) {
    const u32 span_size = row_bytes<F>(SPAN);
#pragma unroll
    for (u32 line = 0; line < span_size; line += 256) {
        const u32 at = span * span_size + line + (threadIdx.x & 2) * 64;
        if (at < row_bytes<F>(width)) prefetch(row + at);
    }
}

MOE_INLINE void fetch_start(Work work, int width) {
    if (!work.matrix) return;
    with_format(work.format, [&](auto f) {
        using F = decltype(f);
        if constexpr (F::IS_FLOAT) {
            const u32 size = row_bytes<F>(width);
            for (u32 at = threadIdx.x % 32 * 128; at < size; at += 32 * 128)
                prefetch(work.matrix + u64(work.first) * size + at);
        } else {
            const u8* row = own_row<F>(work, width, threadIdx.x % 2);
            for (int span = 0; span < SPANS_AHEAD; span++) fetch_span<F>(row, width, span);
        }
    });
}

// Folds a row's 16 accumulators for each activation. A lane has those of two groups in each half of
// a span. Its slot s is for activation (s ^ lane % 4) % N, so each exchange halves the slots that
// it carries on with. Slots 0 and 4 end up with the sums.
template <class F, int N>
MOE_INLINE void fold(float (&totals)[N][2][2]) {
    int halves = 2, groups = 2, exchanged = 0;
#pragma unroll
    for (int shift = 12; shift >= 0; shift -= 4) {
        const int bit = FOLD_ORDER >> shift & 15, lane_bit = bit < F::PAIR ? bit : bit / 2;
        if (bit == HALF_SPAN) halves = 1;
        else if (bit == F::PAIR) groups = 1;
        else exchanged |= lane_bit;
#pragma unroll
        for (int i = 0; i < 4 * N; i++) {
            const int slot = i / 4, half = i / 2 % 2, g = i % 2;
            if (slot & exchanged || half >= halves || g >= groups) continue;
            totals[slot][half][g] +=
                bit == HALF_SPAN ? totals[slot][1][g]
                : bit == F::PAIR
                    ? totals[slot][half][1]
                    : __shfl_xor_sync(WARP, totals[(slot ^ lane_bit) % N][half][g], lane_bit);
        }
    }
}

// By a warp. Group g of activation t is rounded at index g * N + t.
template <class F, int N, class Store>
MOE_INLINE void quantised_rows(Work work, int width, const uint4* codes, const float2* factors,
                               Store store) {
    const u32 lane = threadIdx.x % 32, member = lane % 4, groups = width / GROUP;
    const u32 own = (member & (F::PAIR - 1)) | (member & ~(F::PAIR - 1)) << 1;
    const bool has_codes = lane / 8 == member;
    const u8* rows[2] = {own_row<F>(work, width, 0), own_row<F>(work, width, 1)};
    for (const u8* row : rows) assume_global(row);

    float totals[2][N][2][2] = {};  // by row, slot, half of a span and group
    uint4 b = {};                   // stays zero in three lanes of four
#pragma unroll 1
    for (int span = 0; span * SPAN < width; span++) {
        fetch_span<F>(lane % 2 ? rows[1] : rows[0], width, span + SPANS_AHEAD);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            if (span * SPAN + half * SPAN / 2 >= width) break;
            // A lane that is past the end of its rows takes their start, with a scale of zero.
            const bool inside = F::WEIGHTS == SPAN || 16 * span + HALF_SPAN * half + own < groups;
            const u32 own_span = inside ? span : 0, in_span = inside ? HALF_SPAN * half | own : 0;
            Group w[2][2];
            for (int r = 0; r < 2; r++) {
                two_groups<F>(w[r], rows[r], own_span, in_span, F::PAIR);
                for (Group& group : w[r])
                    if (!inside) group.scale = group.minimum = 0;
            }
            const u32 first = (16 * own_span + in_span) * N;
#pragma unroll
            for (int i = 0; i < N; i++) {
                const int g = i / (N / 2), slot = i % (N / 2) * 2;
                auto at = [&](u32 j) { return int((slot ^ j ^ member) % (N < 4 ? N : 4) + first); };
                const int rest = g * F::PAIR * N + (slot & 4);  // the same in all lanes
                if (has_codes) b = (codes + at(lane / 4 % 2))[rest];
                const float2 f[2] = {(factors + at(0))[rest], (factors + at(1))[rest]};
                const u32 *upper = w[0][g].codes.at, *lower = w[1][g].codes.at;
                int dots[4] = {};
                multiply_add_bytes(dots, {upper[0], lower[0], upper[1], lower[1]}, b.x, b.y);
                multiply_add_bytes(dots, {upper[2], lower[2], upper[3], lower[3]}, b.z, b.w);
#pragma unroll
                for (int d = 0; d < 4; d++) {
                    float& total = totals[d / 2][slot + d % 2][half][g];
                    total = accumulate<F>(total, w[d / 2][g], dots[d], f[d % 2].x, f[d % 2].y);
                }
            }
        }
    }

#pragma unroll
    for (int r = 0; r < 2; r++) {
        fold<F, N>(totals[r]);
        const int row = work.first + 8 * r + lane / 4;
#pragma unroll
        for (int slot = 0; slot < N; slot += 4)
            if (row < work.rows) store(row, slot + member, totals[r][slot][0][0]);
    }
}

// By a warp, in the order of `float_dot`, but reading the row once.
template <class F, int N, class Store>
MOE_INLINE void float_row(Work work, int width, const float* x, int count, Store store) {
    struct alignas(4 * F::BYTES) Four {
        typename F::Stored at[4];
    };
    const Four* weights = (const Four*)(work.matrix + u64(work.first) * row_bytes<F>(width));
    assume_global(weights);
    float4 totals[N] = {};
    constexpr int unrolled = 16 / N;
#pragma unroll unrolled
    for (int k = threadIdx.x % 32; k < width / 4; k += 32) {
        const Four w = weights[k];
#pragma unroll
        for (int t = 0; t < N; t++) {
            const float4 v = ((const float4*)(x + min(t, count - 1) * width))[k], s = totals[t];
            totals[t] = {fmaf(F::value(w.at[0]), v.x, s.x), fmaf(F::value(w.at[1]), v.y, s.y),
                         fmaf(F::value(w.at[2]), v.z, s.z), fmaf(F::value(w.at[3]), v.w, s.w)};
        }
    }
    float own = 0;
#pragma unroll
    for (int t = 0; t < N; t++) {
        const float4 s = totals[t];
        const float sum = across<32>((s.x + s.y) + (s.z + s.w), Add{});
        if (t == threadIdx.x % 32) own = sum;
    }
    store(work.first, threadIdx.x % 32, own);
}

// out = (accumulate ? out : 0) + scale * sigmoid(gate) * (weights x + bias), for up to N rows.
// The slices are dealt out to the blocks first, and then to their warps. Shared memory must have
// room for N rounded rows.
template <int N>
MOE_INLINE void linear_rows(const float* x, int count, int width, int accumulate, float scale,
                            const float* gate, const Targets& targets) {
    int index = blockIdx.x + threadIdx.x / 32 * gridDim.x;
    Work work = work_at(targets, index);
    fetch_start(work, width);

    auto group_at = [=](u32 i) { return x + min(int(i % N), count - 1) * width + i / N * GROUP; };
    const auto inputs = inputs_from(group_at, N * width / GROUP, GROUP);
    bool any_quantised = false;
    for (int i = 0; i < MAX_TARGETS; i++) any_quantised |= targets.at[i].slice_rows > 1;
    if (any_quantised) inputs.round();

    while (work.matrix) {
        const Target& target = targets.at[work.target];
        auto store = [&](int row, int t, float sum) {
            if (t >= count) return;
            float* out = target.out + (t * work.rows + row);
            if (target.bias) sum += target.bias[row];
            *out = accumulate ? fmaf(gate ? scale * sigmoid(gate[t]) : scale, sum, *out) : sum;
        };
        index += WARPS * gridDim.x;
        fetch_start(work_at(targets, index), width);
        with_format(work.format, [&](auto f) {
            using F = decltype(f);
            if constexpr (F::IS_FLOAT) float_row<F, N>(work, width, x, count, store);
            else quantised_rows<F, N>(work, width, inputs.codes(), inputs.factors(), store);
        });
        work = work_at(targets, index);
    }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1)
    linear_2_rows(const float* x, int count, int width, int accumulate, float scale,
                  const float* gate, const __grid_constant__ Targets targets) {
    linear_rows<2>(x, count, width, accumulate, scale, gate, targets);
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1)
    linear_4_rows(const float* x, int count, int width, int accumulate, float scale,
                  const float* gate, const __grid_constant__ Targets targets) {
    linear_rows<4>(x, count, width, accumulate, scale, gate, targets);
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1)
    linear_8_rows(const float* x, int count, int width, int accumulate, float scale,
                  const float* gate, const __grid_constant__ Targets targets) {
    linear_rows<8>(x, count, width, accumulate, scale, gate, targets);
}
