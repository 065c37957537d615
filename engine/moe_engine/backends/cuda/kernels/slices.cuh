// A warp multiplies 16 rows of a matrix by a few activations, with the CPU's bits. The tensor cores
// give each group's integer sum, and the rest follows formats.h.
//
// Each lane decodes four whole groups of a span, in two of the rows. So the four lanes of a row
// have four different groups in the tensor cores' depth. The activations' operand keeps those
// apart: column 2q + j has activation j's codes where lane q has its weights, and zeros elsewhere.
// Every lane so gets the sums of its own groups, whose scales it has.
#pragma once
#include "float_row.cuh"
#include "rounded_rows.cuh"

namespace moe {

// Up to SLICE_ROWS rows of a matrix.
struct Rows {
    const u8* matrix;
    int first, count, width;

    // Past the last row it is the last again.
    template <class F>
    __device__ const u8* at(int row) const {
        assume_global(matrix);
        return matrix + u64(u32(first + min(row, count - 1))) * row_bytes<F>(width);
    }
};

// Asks for what a product with these rows reads first: a span of each, or one row of floats.
template <class F>
MOE_INLINE void fetch_start(Rows rows) {
    const u32 lane = threadIdx.x % 32, size = row_bytes<F>(rows.width);
    if constexpr (F::IS_FLOAT) {
        for (u32 at = lane * 128; at < size; at += 32 * 128) prefetch(rows.at<F>(0) + at);
    } else {
        const u8* row = rows.at<F>(lane % SLICE_ROWS);
        const u32 last = min(int(size), int(SPAN_BYTES<F>)) - 1;
        prefetch(row + (lane < SLICE_ROWS ? 0 : last));
        if (SPAN_BYTES<F> > 128 && lane < SLICE_ROWS) prefetch(row + last / 2);
    }
}

// `accumulate` of formats.h, bit for bit. `shifted` is ROUNDER + the group's integer sum, which
// the tensor cores give without a conversion.
template <class F>
MOE_INLINE float accumulate_shifted(float total, const Group& w, float shifted, float x_scale,
                                    float x_sum) {
    if (F::ID == Q8_0::ID)  // ROUNDER times a half is exact
        return fmaf(x_scale, fmaf(w.scale, shifted, -ROUNDER * w.scale), total);
    const float centred = shifted - (F::ZERO ? fmaf(float(F::ZERO), x_sum, ROUNDER) : ROUNDER);
    const float term =
        F::HAS_MINIMUM ? fmaf(w.scale, centred, -(w.minimum * x_sum)) : w.scale * centred;
    return fmaf(x_scale, term, total);
}

// Folds a row's 16 accumulators for each activation. At each exchange a lane carries on with half
// of its activations. Slots 0 and 4 end up with the sums of (slot + lane % 4) % N.
template <class F, int N>
MOE_INLINE void fold(float (&totals)[N][4]) {
    int joined = 0, exchanged = 0;
#pragma unroll
    for (int shift = 12; shift >= 0; shift -= 4) {
        const u32 bit = FOLD_ORDER >> shift & 15;
        const bool is_own = OWN_BITS<F> & bit;
        const u32 alike = is_own ? OWN_BITS<F> : ~OWN_BITS<F>;
        const int step = alike & (bit - 1) ? 2 : 1;  // between own groups, or between lanes
        (is_own ? joined : exchanged) |= step;
        const bool is_upper = threadIdx.x & step;
#pragma unroll
        for (int i = 0; i < 4 * N; i++) {
            const int slot = i / 4, g = i % 4;
            if (slot & exchanged || g & joined) continue;
            const float low = totals[slot][g], high = totals[(slot | step) % N][g];
            totals[slot][g] = is_own ? low + totals[slot][g | step]
                                     : (is_upper ? high : low) +
                                           __shfl_xor_sync(WARP, is_upper ? low : high, step);
        }
    }
}

// Lane l gets the sums of rows l / 4 and l / 4 + 8, for activations l % 4 % N and l % 4 + 4.
//
// `x.reader(first, second)` reads the activations span by span, and counts groups from `first`. Its
// `factors(t, g)` are those of activations t and t + 1, and `codes(t, g)` of t + `second`.
template <class F, int N, class Activations>
MOE_INLINE void quantised_rows(float (&sums)[2][2], Rows rows, const Activations& x) {
    if constexpr (F::ID == Q8_0::ID && F::WEIGHTS < SPAN)
        if (rows.width % SPAN == 0 && u64(rows.matrix) % 16 == 0)
            return quantised_rows<AlignedQ8_0, N>(sums, rows, x);
    constexpr int TWOS = (N + 1) / 2;         // of activations
    constexpr int OPERANDS = N == 4 ? 2 : 4;  // whose loads may be under way together
    constexpr u32 LANE_BITS = SPAN_GROUPS - 1 - OWN_BITS<F>;
    const u32 lane = threadIdx.x % 32;
    const u32 first =
        kept(deposit(lane % 4, LANE_BITS)) & LANE_BITS;  // the mask helps the compiler
    const bool has_codes = kept(lane / 8 == lane % 4);
    const FourGroups<F> weights[] = {{kept(rows.at<F>(lane / 4)), u32(rows.width), first},
                                     {kept(rows.at<F>(lane / 4 + 8)), u32(rows.width), first}};
    // Two lanes fetch the rest of a row's next span.
    const u8* ahead =
        kept(rows.at<F>(lane % SLICE_ROWS) + SPAN_BYTES<F> * (3 + lane / SLICE_ROWS) / 2 - 1);
    auto reader = x.reader(first, lane / 4 % 2);

    float totals[2][N][4] = {};  // by row, activation and own group
    uint4 codes[OPERANDS] = {};  // these stay zero in three lanes of four
    const int spans = padded_groups(rows.width) / SPAN_GROUPS, whole_spans = rows.width / SPAN;
#pragma unroll 1
    for (int span = 0; span < spans; span++, reader.next_span()) {
        Group w[2][2][2];  // by row, and own group in twos
        for (int r = 0; r < 2; r++) weights[r].decode(w[r], span);
        if (span + 1 < whole_spans) prefetch(ahead + u64(u32(span)) * SPAN_BYTES<F>);
#pragma unroll
        for (int i = 0; i < 4 * TWOS; i++) {
            const int g = i / TWOS, t = i % TWOS * 2, shift = to_bits(ROUNDER);
            uint4& b = codes[i % OPERANDS];
            if (has_codes) b = reader.codes(t, deposit(g, OWN_BITS<F>));
            const float4 f = reader.factors(t, deposit(g, OWN_BITS<F>));
            const u32 *upper = w[0][g / 2][g % 2].codes.at, *lower = w[1][g / 2][g % 2].codes.at;
            int dots[4] = {shift, shift, shift, shift};
            multiply_add_bytes(dots, {upper[0], lower[0], upper[1], lower[1]}, b.x, b.y);
            multiply_add_bytes(dots, {upper[2], lower[2], upper[3], lower[3]}, b.z, b.w);
#pragma unroll
            for (int d = 0; d < 4; d++) {
                if (d % 2 >= N) continue;
                float& total = totals[d / 2][(t + d % 2) % N][g];
                const float sum =
                    accumulate_shifted<F>(total, w[d / 2][g / 2][g % 2], from_bits(dots[d]),
                                          d % 2 ? f.z : f.x, d % 2 ? f.w : f.y);
                total = weights[0].has(span, g / 2) ? sum : total;
            }
        }
    }
#pragma unroll
    for (int r = 0; r < 2; r++) {
        fold<F, N>(totals[r]);
#pragma unroll
        for (int slot = 0; slot < N; slot += 4) sums[r][slot / 4] = totals[r][slot][0];
    }
}

}  // namespace moe
