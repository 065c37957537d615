// Quantised matrices times a prefill's rows on the int8 tensor cores. Activations are rounded as
// on the CPU, but the groups are summed in one run, and not in the CPU's 16. A row's result does
// not depend on where in a tile it lies.
//
// The f32 work for each group costs more than its integer product, and the two share the ports of
// the registers. So the design is about that:
// - An integer sum starts from ROUNDER's bits, which makes it the float ROUNDER + sum for free.
// - Two groups share the activations' scale. Where they share the weights' too, they take one
//   integer product and two FMAs.
#include "addend.cuh"
#include "int8_tiles.cuh"
#include "launches.h"

using namespace moe;

constexpr int BAND = 4;  // tiles of rows that run side by side, to share weights in a small L2

MOE_INLINE int line_of_part(int part) { return 64 * (threadIdx.x / 64) + 16 * part; }

// A lane's sums: by 16 rows, 16 lines, the upper or lower 8 rows, and its four lines.
using Sums = float[PARTS][PARTS][2][4];

// ROUNDER's bits. Kernels read them from memory, since the compiler would set up a constant again
// for each product on some cards, with four more instructions.
MOE_TABLE uint4 START = {0x4b400000, 0x4b400000, 0x4b400000, 0x4b400000};

// ROUNDER plus the sums of one group, for 16 rows and 8 lines.
MOE_INLINE void group_sums(float (&out)[4], uint4 start, u32 upper, u32 lower, u32 weights) {
    int sums[4] = {int(start.x), int(start.y), int(start.z), int(start.w)};
    multiply_add_bytes(sums, upper, lower, weights);
    for (int i = 0; i < 4; i++) out[i] = from_bits(sums[i]);
}

// The same for a pair of groups.
MOE_INLINE void pair_sums(float (&out)[4], uint4 start, const u32 (&x)[4], const u32* weights) {
    int sums[4] = {int(start.x), int(start.y), int(start.z), int(start.w)};
    multiply_add_bytes(sums, x, weights[0], weights[1]);
    for (int i = 0; i < 4; i++) out[i] = from_bits(sums[i]);
}

// A lane's part of a value for each of the tile's lines.
MOE_INLINE void read_own(float (&own)[PARTS][4], const float4* all) {
#pragma unroll
    for (int n = 0; n < PARTS; n++) {
        const float4 v = (all + (line_of_part(0) / 4 + lane() % 4))[4 * n];
        own[n][0] = v.x, own[n][1] = v.y, own[n][2] = v.z, own[n][3] = v.w;
    }
}

// Of both pairs, for this lane's row among the upper or the lower 8 of a part.
MOE_INLINE const Factors* factors_of(const XTile& xs, int part, int lower) {
    return (xs.factors + (row_of_part(0) + lane() / 4))[32 * part + 8 * lower];
}

// 16 rows of a pair of groups, as a lane needs them.
struct Part {
    u32 codes[4];     // by group, then by 8 rows
    float scales[2];  // by 8 rows

    __device__ __forceinline__ Part(const XTile& xs, int part, int pair) {
        const u32 row = row_of_part(0) + lane() % 16;
        const uint4* own = xs.codes + (2 * row + (lane() / 16 ^ row / 4 % 2));
        load_matrices(codes, (const u16*)(own + pair * XTile::PLANE + 64 * part));
        for (int r = 0; r < 2; r++) scales[r] = factors_of(xs, part, r)[pair].scale;
    }
};

// Adds the products of a run, for the warp's first `parts` parts of rows. Calls `loaded(part)` once
// a part's loads have started.
template <class F, class Loaded>
MOE_INLINE void add_products(Sums& sums, const XTile& xs, const WTile<F>& ws, int run, int parts,
                             uint4 start, Loaded loaded) {
    const int pair = PAIRED<F> ? run : run / 2, g = PAIRED<F> ? 0 : run % 2;
    const u32 place = line_of_part(0) + (lane() % 8 ^ lane() / 16 * 12);
    const uint4* own = ws.codes[lane() / 8 % 2] + place;
    u32 w[PARTS][4];  // by 8 lines, then by group
#pragma unroll
    for (int n = 0; n < PARTS; n++)
        load_matrices(w[n], (const u16*)(own + 2 * TILE * pair + 16 * n));
    float scales[PARTS][4];
    read_own(scales, ws.scales[run]);
    Part next(xs, 0, pair);
#pragma unroll
    for (int m = 0; m < PARTS; m++) {
        if (m && m >= parts) break;
        const Part x = next;
        if (m + 1 < PARTS) next = Part(xs, m + 1, pair);  // the compiler loads past no branch
        loaded(m);
#pragma unroll
        for (int eighth = 0; eighth < 2 * PARTS; eighth++) {
            const int n = eighth / 2, h = eighth % 2;
            float shifted[4];
            if (PAIRED<F>) pair_sums(shifted, start, x.codes, w[n] + 2 * h);
            else group_sums(shifted, start, x.codes[2 * g], x.codes[2 * g + 1], w[n][2 * h + g]);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const float scale = x.scales[i / 2];
                const float dot = fmaf(shifted[i], scale, -ROUNDER * scale);
                const int line = 2 * h + i % 2;
                float& sum = sums[m][n][i / 2][line];
                sum = fmaf(scales[n][line], dot, sum);
            }
        }
    }
}

// Takes the weights' minimums times the activations' sums away, for a run.
template <class F>
MOE_INLINE void take_minimums(Sums& sums, const XTile& xs, const WTile<F>& ws, int run, int parts,
                              uint4 start) {
    float minimums[PARTS][4], x_sums[PARTS][2];
    read_own(minimums, ws.minimums[run]);
#pragma unroll
    for (int m = 0; m < PARTS; m++) {
        if constexpr (PAIRED<F>) {
            for (int r = 0; r < 2; r++) x_sums[m][r] = joined(factors_of(xs, m, r)[run].sum);
        } else {
            const Part x(xs, m, run / 2);
            const int g = run % 2;
            float ones[4];
            group_sums(ones, start, x.codes[2 * g], x.codes[2 * g + 1], 0x01010101);
            for (int r = 0; r < 2; r++) x_sums[m][r] = (ones[2 * r] - ROUNDER) * x.scales[r];
        }
    }
#pragma unroll
    for (int m = 0; m < PARTS; m++) {
        if (m >= parts) break;
#pragma unroll
        for (int i = 0; i < 8 * PARTS; i++) {
            const int r = i / 4 / PARTS, n = i / 4 % PARTS;
            sums[m][n][r][i % 4] = fmaf(-minimums[n][i % 4], x_sums[m][r], sums[m][n][r][i % 4]);
        }
    }
}

// The same for a whole step. A product's depth is two pairs, by two halves of each split factor.
template <class F>
MOE_INLINE void take_split_minimums(Sums& sums, const XTile& xs, const WTile<F>& ws) {
    const u32 pair = lane() % 4 / 2, twice_a_half = lane() % 2 ? 0x1010 : 0x3232;
    u32 minimums[2 * PARTS], x_sums[PARTS][2];
#pragma unroll
    for (int i = 0; i < 2 * PARTS; i++) {
        const u32* own = ws.split_minimums[line_of_part(0) + (lane() / 4 ^ i % 2 * 12)] + pair;
        minimums[i] = pick_bytes(own[i / 2 * 32], 0, twice_a_half);
        x_sums[i / 2][i % 2] = factors_of(xs, i / 2, i % 2)[pair].sum;
    }
#pragma unroll
    for (int m = 0; m < PARTS; m++) {
#pragma unroll
        for (int eighth = 0; eighth < 2 * PARTS; eighth++) {
            float (&rows)[2][4] = sums[m][eighth / 2];
            const int line = eighth % 2 * 2;
            multiply_add_bfloats(rows[0] + line, rows[1] + line, x_sums[m], minimums[eighth]);
        }
    }
}

// The next step's bytes arrive while this one is multiplied, and hold no registers meanwhile. Their
// copies start between the products, since loads from shared memory queue behind them: started at
// once, they cost up to an eighth of the speed.
template <class F>
MOE_INLINE void multiply(Sums& sums, XTile (&xs)[2], WTile<F>& ws, const Activations& x,
                         const Weights<F>& w) {
    const int steps = steps_in(w.width);
    const int parts = (x.rows + 31 - 16 * int(warp() % 2)) / 32;
    const uint4 start = load_fresh(&START);
    w.start_copies(ws, 0);
    x.start_factors(xs[0], 0);
    for (int part = 0; part < PARTS; part++) x.start_codes(xs[0], 0, part);
#pragma unroll 1
    for (int step = 0; step < steps; step++) {
        finish_copies();
        __syncwarp();
        Group groups[4];
#pragma unroll
        for (int g = 0; g < 4; g++) groups[g] = w.read(ws, step, g);
        __syncthreads();
        ws.put(groups);
        __syncthreads();
        const int next = min(step + 1, steps - 1);  // a branch would cost more than a vain copy
        if constexpr (SPLIT_MINIMUMS<F>) take_split_minimums(sums, xs[step & 1], ws);
#pragma unroll
        for (int run = 0; run < RUNS<F>; run++) {
            add_products(sums, xs[step & 1], ws, run, parts, start, [&](int part) {
                if (run == 0) x.start_codes(xs[~step & 1], next, part);
                if (run == 0 && part == 0) x.start_factors(xs[~step & 1], next);
                if (run == 1 && part == 0) w.start_copies(ws, next);
            });
            if constexpr (F::HAS_MINIMUM && !SPLIT_MINIMUMS<F>)
                take_minimums(sums, xs[step & 1], ws, run, parts, start);
        }
    }
    finish_copies();
    __syncthreads();
}

// A lane's eight rows, in the tile.
MOE_INLINE int own_row(int i) { return row_of_part(i / 2) + i % 2 * 8 + lane() / 4; }

MOE_INLINE float4 four(const float (&values)[4]) {
    return {values[0], values[1], values[2], values[3]};
}

// to = (adds ? to : 0) + share * result, for a row.
struct Destination {
    float* to;
    float share;
    bool adds;
};

// `first` is the lane's first output. All loads come before any store, so that they overlap.
template <bool ALIGNED>
MOE_INLINE void store(Sums& sums, const Destination* destinations, int rows, int first,
                      int outputs) {
#pragma unroll
    for (int i = 0; i < 2 * PARTS; i++) {
        const Destination d = destinations[own_row(i)];
        const int room = d.adds && own_row(i) < rows ? outputs - first : 0;
        assume_global(d.to);
#pragma unroll
        for (int n = 0; n < PARTS; n++) {
            const float* from = d.to + first + 16 * n;
            alignas(16) float rest[4] = {};
            if (ALIGNED && 16 * n < room) *(float4*)rest = *(const float4*)from;
            float (&sum)[4] = sums[i / 2][n][i % 2];
            for (int j = 0; j < 4; j++) {
                if (!ALIGNED && 16 * n + j < room) rest[j] = from[j];
                sum[j] = fmaf(d.share, sum[j], rest[j]);
            }
        }
    }
#pragma unroll
    for (int i = 0; i < 2 * PARTS; i++) {
        float* to = destinations[own_row(i)].to + first;
        const int room = own_row(i) < rows ? outputs - first : 0;
        assume_global(to);
#pragma unroll
        for (int n = 0; n < PARTS; n++) {
            const float (&sum)[4] = sums[i / 2][n][i % 2];
            if (ALIGNED && 16 * n < room) *(float4*)(to + 16 * n) = four(sum);
            for (int j = 0; j < 4; j++)
                if (!ALIGNED && 16 * n + j < room) to[16 * n + j] = sum[j];
        }
    }
}

// Rounds activate(gate, up) for two groups, as `round_pair` does, or zeros past the matrix's end.
// It is called 8 times, and is long.
static __device__ __attribute__((noinline)) void activate_pair(Rounded* row, u32 k, bool is_inside,
                                                               float4 gate0, float4 gate1,
                                                               float4 up0, float4 up1,
                                                               int activation) {
    float4 values[2] = {};
    if (is_inside)
        for (int g = 0; g < 2; g++) {
            const float4 gate = g ? gate1 : gate0, up = g ? up1 : up0;
            values[g] = {activate(gate.x, up.x, activation), activate(gate.y, up.y, activation),
                         activate(gate.z, up.z, activation), activate(gate.w, up.w, activation)};
        }
    round_pair(row, k, values);
}

// A block's share of the products.
struct Place {
    int product, first_row, first_output;

    // The products' blocks follow each other, and each one's go band by band.
    __device__ __forceinline__ Place(const Products& products, bool halved) {
        const int output_bits = halved ? 6 : 7;  // of a tile; a division would cost more
        u32 block = blockIdx.x, row_tiles, output_tiles;
        for (product = 0;; product++) {
            const Product& p = products.at[product];
            row_tiles = u32(p.end - p.first + TILE - 1) / TILE;
            output_tiles = ((p.outputs - 1) >> output_bits) + 1;
            if (block < row_tiles * output_tiles) break;
            block -= row_tiles * output_tiles;
        }
        const u32 band = block / (BAND * output_tiles), in_band = block % (BAND * output_tiles);
        const u32 height = min(BAND, int(row_tiles - BAND * band));
        first_row = products.at[product].first + (BAND * band + in_band % height) * TILE;
        first_output = in_band / height << output_bits;
    }
};

// With y = weights x[source(r)] + bias:
//     out[r] = (accumulate ? out[r] : 0) + scale * sigmoid(gate[r]) * y
// or, where r has an addend: total[addend.row] += addend.share * y.
// With `activated`, the products are gates, each one's up follows `ups` places later and has its
// format, and activated[r] = activate(the gate's y, the up's y).
//
// Grid: a block for each tile of each product. A tile has half as many outputs with `activated`.
extern "C" __global__ void __launch_bounds__(TILE, 2)
    int8_gemm(const Rounded* x, const int* gather, int width, int accumulate, float scale,
              const float* gate, float* total, const Addend* addends, Rounded* activated, int ups,
              int activation, const __grid_constant__ Products products) {
    __shared__ XTile xs[2];
    __shared__ u32 starts[TILE];
    __shared__ uint4 ws[W_TILE_BYTES / 16];
    const Place place(products, activated != nullptr);
    const Product& product = products.at[place.product];
    const int rows = min(TILE, product.end - place.first_row), outputs = product.outputs;
    // The matrix of 32 lines, and the first one's output. Gates and ups take turns.
    auto matrix_of = [&](int quarter) -> const Product& {
        return products.at[place.product + quarter % 2 * ups];
    };
    auto output_of = [&](int quarter) {
        return place.first_output + 32 * (activated ? quarter / 2 : quarter);
    };
    const int row = place.first_row + min(int(threadIdx.x), rows - 1);  // this thread's to look up
    auto destination = [&]() -> Destination {
        if (addends && addends[row].row >= 0)
            return {total + i64(addends[row].row) * outputs, addends[row].share, true};
        const float share = gate ? scale * sigmoid(gate[row]) : scale;
        return {product.out + i64(row) * outputs, share, accumulate != 0};
    };

    starts[threadIdx.x] = (gather ? gather[row] : row) * steps_in(width);
    if (const Destination d = destination(); d.adds)
        for (int quarter = 0; quarter < 4; quarter++)
            prefetch(d.to + min(output_of(quarter), outputs - 1));
    __syncthreads();
    Sums sums = {};
    with_format(product.format, [&](auto f) {
        using F = decltype(f);
        if constexpr (!F::IS_FLOAT) {
            const int own = warp(), output = min(output_of(own), outputs - 1);
            const u8* first = matrix_of(own).weights + u64(output) * row_bytes<F>(width);
            assume_global(first);
            const Weights<F> weights = {first, u32(width), outputs - output};
            multiply(sums, xs, *(WTile<F>*)ws, {x, starts, rows}, weights);
        }
    });

#pragma unroll
    for (int n = 0; n < PARTS; n++) {
        const int quarter = line_of_part(n) / 32;
        if (const float* bias = matrix_of(quarter).bias)
#pragma unroll
            for (int j = 0; j < 4; j++) {
                const int output = output_of(quarter) + n % 2 * 16 + lane() % 4 * 4 + j;
                const float value = bias[min(output, outputs - 1)];
#pragma unroll
                for (int i = 0; i < 2 * PARTS; i++) sums[i / 2][n][i % 2][j] += value;
            }
    }
    const int first = output_of(line_of_part(0) / 32);
    if (activated) {
#pragma unroll
        for (int i = 0; i < 2 * PARTS; i++) {
            if (row_of_part(i / 2) >= rows) break;
            Rounded* to = activated + i64(place.first_row + own_row(i)) * steps_in(outputs);
            auto part = [&](int n) { return four(sums[i / 2][n][i % 2]); };
            activate_pair(own_row(i) < rows ? to : nullptr, first, first < outputs, part(0),
                          part(1), part(2), part(3), activation);
        }
        return;
    }
    Destination* destinations = (Destination*)xs;
    destinations[threadIdx.x] = destination();
    __syncthreads();
    if (outputs % 4) store<false>(sums, destinations, rows, first + lane() % 4 * 4, outputs);
    else store<true>(sums, destinations, rows, first + lane() % 4 * 4, outputs);
}
