// Quantised matrices times a prefill's rows on the int8 tensor cores. Activations are rounded as
// on the CPU, but the groups are summed in one run, and not in the CPU's 16. A row's result does
// not depend on where in a tile it lies.
//
// The f32 work for each group costs more than its integer product, so the design is about that:
// - An integer sum starts from ROUNDER's bits, which makes it the float ROUNDER + sum for free.
// - Where two groups share the weights' scale, they take three FMAs, and a fourth for a minimum.
//   The ROUNDERs then cancel to within half of one code times one code.
#include "group_pairs.cuh"
#include "launches.h"
#include "rounded.cuh"

using namespace moe;

constexpr int TILE_ROWS = 128, TILE_OUTPUTS = 128;  // of a block, as in int8_gemm.py
constexpr int WARP_ROWS = 64, WARP_OUTPUTS = 64;
constexpr int BLOCKS = 2;  // on a multiprocessor
// What a warp takes between looks at the matrix's end. With runs of 64 the compiler starts so many
// products at once that it spills registers.
constexpr int RUN_OUTPUTS = 32;
constexpr int ROW_WARPS = TILE_ROWS / WARP_ROWS;
constexpr int THREADS = 32 * ROW_WARPS * TILE_OUTPUTS / WARP_OUTPUTS;
constexpr int ROW_PARTS = WARP_ROWS / 16, OUTPUT_PARTS = WARP_OUTPUTS / 16;

// Where a line's group lies. One group of eight neighbouring lines covers all the banks.
MOE_INLINE u32 place(u32 line, u32 group) { return 4 * line + (group ^ (line / 2 % 4)); }

// The output whose weights a line holds. This order gives each lane four neighbouring outputs.
MOE_INLINE u32 output_of(u32 line) { return (line & ~14u) | (line & 6) << 1 | (line & 8) >> 2; }

// Whether groups 2i and 2i + 1 have one scale and one minimum, and codes large enough for the
// error of taking them together not to count.
template <class F>
constexpr bool PAIRED = F::WEIGHTS == PAIR_DEPTH || F::ID == Q4_K::ID || F::ID == Q5_K::ID ||
                        F::ID == IQ4_XS::ID || F::ID == IQ3_S::ID || F::ID == IQ3_XXS::ID;

// Whether the bytes for DEPTH weights are copied ahead into shared memory, and how many pieces of
// 16 they can lie in. The other formats spread them over a large block, and are decoded from L2.
template <class F>
constexpr bool SMALL_BLOCKS = F::WEIGHTS == PAIR_DEPTH;
template <class F>
constexpr int PIECES = SMALL_BLOCKS<F>     ? (2 * F::BYTES + 30) / 16
                       : F::ID == Q4_K::ID ? 3
                       : F::ID == Q5_K::ID ? 5
                                           : 0;

// DEPTH columns of a tile's activations.
struct XTile {
    uint4 codes[TILE_ROWS * 4];  // see `place`
    Factors factors[2][TILE_ROWS];
};

// The same of its weights, as signed bytes.
template <class F>
struct WTile {
    static constexpr int SCALES = PAIRED<F> ? 2 : 4;
    uint4 codes[TILE_OUTPUTS * 4];
    float4 scales[SCALES][TILE_OUTPUTS / 4],
        minimums[F::HAS_MINIMUM ? SCALES : 1][F::HAS_MINIMUM ? TILE_OUTPUTS / 4 : 1];  // by output
    uint4 stored[PIECES<F> ? TILE_OUTPUTS : 1][PIECES<F> | 1];  // the next, as in the file
};

constexpr int W_TILE_BYTES = 185 * TILE_OUTPUTS;  // enough for Q8_0, which takes the most

// A lane's sums: by 16 rows, 16 outputs, the upper or lower 8 rows, and its four outputs.
using Sums = float[ROW_PARTS][OUTPUT_PARTS][2][4];

// The warps take turns at 16 rows each, so that they share a tile that is not full.
MOE_INLINE int row_of_part(int part) {
    return 16 * (part * ROW_WARPS + threadIdx.x / 32 % ROW_WARPS);
}

MOE_INLINE int output_of_part(int part) {
    return threadIdx.x / 32 / ROW_WARPS * WARP_OUTPUTS + 16 * part;
}

// Four threads copy each line of a tile. This is the i-th line of this thread's.
MOE_INLINE u32 copied_line(int i) { return threadIdx.x / 4 + i * (THREADS / 4); }

struct Activations {
    static constexpr int LINES = 4 * TILE_ROWS / THREADS;
    const Rounded* x;
    const u32* starts;  // of each line, in x

    __device__ __forceinline__ void start_copies(XTile& tile, int step) const {
        const u32 member = threadIdx.x % 4;
        const uint4* from[LINES];
#pragma unroll
        for (int i = 0; i < LINES; i++)
            from[i] = (const uint4*)(x + (starts[copied_line(i)] + step)) + member;
#pragma unroll
        for (int i = 0; i < LINES; i++) {
            start_copy(&tile.codes[place(copied_line(0), member) + i * THREADS], from[i]);
            if (member < 2) start_copy(&tile.factors[member][copied_line(i)], from[i] + 4);
        }
    }
};

template <class F>
struct Weights {
    static constexpr int LINES = 4 * TILE_OUTPUTS / THREADS, PAIRS = 2 * TILE_OUTPUTS / THREADS;
    static_assert(PAIRS > 0 && sizeof(WTile<F>) <= W_TILE_BYTES);
    const u8* aligned;         // to 16 bytes, at or before the tile's first row
    u32 lead, width, outputs;  // those from the tile's first on

    // Where an output's row begins, from `aligned`.
    __device__ __forceinline__ u32 start_of(u32 output) const {
        return lead + output * row_bytes<F>(width);
    }

    // A thread's lines are a multiple of 16 rows apart, so they are aligned alike. Lines past the
    // last output keep what they held, and their sums go nowhere.
    __device__ __forceinline__ void start_copies(WTile<F>& tile, u32 step) const {
        const u32 output = output_of(copied_line(0)), row = start_of(output);
        const u32 stride = THREADS / 4 * row_bytes<F>(width);
#pragma unroll
        for (u32 base = 0; base < (PIECES<F> ? PIECES<F> : 4); base += 4) {
            const u32 piece = base + threadIdx.x % 4;
            u32 at;
            bool wanted;
            if constexpr (SMALL_BLOCKS<F>) {
                const u32 first = row + step * 2 * F::BYTES;
                at = (first & ~15u) + 16 * piece;
                wanted = at < first + (step * DEPTH + PAIR_DEPTH < width ? 2 : 1) * F::BYTES;
            } else if constexpr (PIECES<F> > 0) {
                // The factors and any high bits, then this step's two pieces of nibbles.
                const u32 skipped = piece < PIECES<F> - 2 ? 0 : step % 4 * 32;
                at = row + step / 4 * F::BYTES + 16 * piece + skipped;
                wanted = piece < PIECES<F>;
            } else {
                at = row + row_bytes<F>(step * DEPTH + SPAN) + 64 * piece;
                wanted = step % 4 == 0 && at < row + row_bytes<F>(width);
            }
            const int room = wanted ? outputs - output : 0;
            const u8* from = aligned + at;
#pragma unroll
            for (int i = 0; i < LINES; i++, from += stride) {
                if (i * THREADS / 4 >= room) continue;
                if constexpr (PIECES<F> > 0) start_copy(tile.stored[copied_line(i)] + piece, from);
                else prefetch(from);
            }
        }
    }

    // Past the end of a row this gives the last pair again, which then meets zeros.
    __device__ __forceinline__ void read_pair(Group (&groups)[2], const WTile<F>& tile, u32 line,
                                              u32 step, u32 pair) const {
        const u8* stored = (const u8*)tile.stored[PIECES<F> ? line : 0];
        const u32 in_span = step % 4 * 4 | 2 * pair;
        if constexpr (SMALL_BLOCKS<F>) {
            const u8* blocks = stored + (start_of(output_of(line)) + step * 2 * F::BYTES) % 16;
            two_groups<F>(groups, blocks, 0, step * DEPTH + PAIR_DEPTH < width ? 2 * pair : 0, 1);
        } else if constexpr (PIECES<F> > 0) {
            for (u32 g = 0; g < 2; g++) {
                Words codes = k_nibbles(stored + 16 * (PIECES<F> - 2), 2 * pair | g);
                if constexpr (F::ID == Q5_K::ID)
                    codes = with_high_bits(
                        codes, bit_field(load_aligned(stored + 16 + 16 * g), in_span / 2, 1));
                groups[g] = k_group(stored, in_span, codes);
            }
        } else {
            const u8* row = aligned + start_of(min(int(output_of(line)), int(outputs) - 1));
            two_groups<F>(groups, row, step / 4, in_span, 1);
        }
    }

    // A thread takes pairs of groups.
    __device__ __forceinline__ void decode(WTile<F>& tile, u32 step) const {
        auto less_zero = [](u32 codes) {
            return F::ZERO ? (codes + (128 - F::ZERO) * 0x01010101u) ^ 0x80808080 : codes;
        };
        auto line_of = [](int i) { return (threadIdx.x + i * THREADS) % TILE_OUTPUTS; };
        auto pair_of = [](int i) { return (threadIdx.x % THREADS + i * THREADS) / TILE_OUTPUTS; };
        Group groups[PAIRS][2];
#pragma unroll
        for (int i = 0; i < PAIRS; i++) read_pair(groups[i], tile, line_of(i), step, pair_of(i));
#pragma unroll
        for (int i = 0; i < 2 * PAIRS; i++) {
            const u32 line = line_of(i / 2), pair = pair_of(i / 2), g = 2 * pair + i % 2;
            const Group& w = groups[i / 2][i % 2];
            const u32* c = w.codes.at;
            tile.codes[place(line, g)] = {less_zero(c[0]), less_zero(c[1]), less_zero(c[2]),
                                          less_zero(c[3])};
            if (PAIRED<F> && i % 2) continue;
            const u32 run = PAIRED<F> ? pair : g;
            ((float*)tile.scales[run])[output_of(line)] = w.scale;
            if (F::HAS_MINIMUM) ((float*)tile.minimums[run])[output_of(line)] = w.minimum;
        }
    }
};

// ROUNDER's bits. Kernels read them from memory, since the compiler would set up a constant again
// for each product on some cards, with four more instructions.
MOE_TABLE uint4 START = {0x4b400000, 0x4b400000, 0x4b400000, 0x4b400000};

// ROUNDER plus the sums of one group, for 16 rows and 8 outputs.
MOE_INLINE void group_sums(float (&out)[4], uint4 start, u32 upper, u32 lower, u32 weights) {
    int sums[4] = {int(start.x), int(start.y), int(start.z), int(start.w)};
    multiply_add_bytes(sums, upper, lower, weights);
    for (int i = 0; i < 4; i++) out[i] = from_bits(sums[i]);
}

// A lane's part of a value for each of the tile's outputs.
MOE_INLINE void read_own(float (&own)[OUTPUT_PARTS][4], const float4* all) {
#pragma unroll
    for (int n = 0; n < OUTPUT_PARTS; n++) {
        const float4 v = all[output_of_part(n) / 4 + threadIdx.x % 4];
        own[n][0] = v.x, own[n][1] = v.y, own[n][2] = v.z, own[n][3] = v.w;
    }
}

// 16 rows of a pair of groups, as a lane needs them.
struct Part {
    u32 codes[4];  // by group, then by 8 rows
    Factors factors[2];

    __device__ __forceinline__ Part(const XTile& xs, int part, int pair) {
        const u32 lane = threadIdx.x % 32, first = row_of_part(part);
        const uint4* lines = xs.codes + 4 * first;
        load_matrices(codes, (const u16*)&lines[place(lane % 16, 2 * pair + lane / 16)]);
        for (int r = 0; r < 2; r++) factors[r] = xs.factors[pair][first + 8 * r + lane / 4];
    }
};

// Takes the weights' minimums times the activations' sums away, for what `add_products` has added.
template <class F>
MOE_INLINE void take_minimums(Sums& sums, const XTile& xs, const WTile<F>& ws, int pair, int g,
                              int rows, uint4 start) {
    float minimums[OUTPUT_PARTS][4], x_sums[ROW_PARTS][2];
    read_own(minimums, ws.minimums[PAIRED<F> ? pair : 2 * pair + g]);
#pragma unroll
    for (int m = 0; m < ROW_PARTS; m++) {
        if constexpr (PAIRED<F>) {
            for (int r = 0; r < 2; r++)
                x_sums[m][r] = xs.factors[pair][row_of_part(m) + 8 * r + threadIdx.x % 32 / 4].sum;
        } else {
            const Part x(xs, m, pair);
            float ones[4];
            group_sums(ones, start, x.codes[2 * g], x.codes[2 * g + 1], 0x01010101);
            for (int r = 0; r < 2; r++)
                x_sums[m][r] = (ones[2 * r] - ROUNDER) * x.factors[r].scales[g];
        }
    }
#pragma unroll
    for (int m = 0; m < ROW_PARTS; m++) {
        if (row_of_part(m) >= rows) break;
#pragma unroll
        for (int i = 0; i < 8 * OUTPUT_PARTS; i++) {
            float& sum = sums[m][i / 8][i / 4 % 2][i % 4];
            sum = fmaf(-minimums[i / 8][i % 4], x_sums[m][i / 4 % 2], sum);
        }
    }
}

// Adds the products of the tiles' pair of groups, or only those of its group `g` if the format is
// not PAIRED.
template <class F>
MOE_INLINE void add_products(Sums& sums, const XTile& xs, const WTile<F>& ws, int pair, int g,
                             int rows, int outputs, uint4 start) {
    const u32 lane = threadIdx.x % 32;
    u32 w[OUTPUT_PARTS][4];  // by 8 outputs, then by group
#pragma unroll
    for (int n = 0; n < OUTPUT_PARTS; n++) {
        const uint4* lines = ws.codes + 4 * output_of_part(n);
        const u32 line = lane % 8 + lane / 16 * 8;
        load_matrices(w[n], (const u16*)&lines[place(line, 2 * pair + lane / 8 % 2)]);
    }
    float scales[OUTPUT_PARTS][4];
    read_own(scales, ws.scales[PAIRED<F> ? pair : 2 * pair + g]);
#pragma unroll
    for (int m = 0; m < ROW_PARTS; m++) {
        if (row_of_part(m) >= rows) break;
        const Part x(xs, m, pair);
#pragma unroll
        for (int eighth = 0; eighth < 2 * OUTPUT_PARTS; eighth++) {
            const int n = eighth / 2, h = eighth % 2;
            if (eighth && 8 * eighth % RUN_OUTPUTS == 0 && output_of_part(n) >= outputs) break;
            float one[4], other[4];
            group_sums(one, start, x.codes[2 * g], x.codes[2 * g + 1], w[n][2 * h + g]);
            if (PAIRED<F>) group_sums(other, start, x.codes[2], x.codes[3], w[n][2 * h + 1]);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const Factors& f = x.factors[i / 2];
                const int output = 2 * h + i % 2;
                const float dot =
                    PAIRED<F> ? fmaf(other[i], f.scales[1], fmaf(one[i], f.scales[0], f.offset))
                              : fmaf(one[i], f.scales[g], -ROUNDER * f.scales[g]);
                float& sum = sums[m][n][i / 2][output];
                sum = fmaf(scales[n][output], dot, sum);
            }
        }
    }
    if constexpr (F::HAS_MINIMUM) take_minimums(sums, xs, ws, pair, g, rows, start);
}

// The next step's bytes arrive while this one is multiplied, and hold no registers meanwhile.
template <class F>
MOE_INLINE void multiply(Sums& sums, XTile (&xs)[2], WTile<F>& ws, const Activations& x,
                         const Weights<F>& w, int rows) {
    const int steps = steps_in(w.width);
    const uint4 start = load_fresh(&START);
    x.start_copies(xs[0], 0);
    w.start_copies(ws, 0);
#pragma unroll 1
    for (int step = 0; step < steps; step++) {
        finish_copies();
        __syncthreads();
        w.decode(ws, step);
        __syncthreads();
        if (step + 1 < steps) {
            x.start_copies(xs[~step & 1], step + 1);
            w.start_copies(ws, step + 1);
        }
#pragma unroll
        for (int g = 0; g < 4; g += PAIRED<F> ? 2 : 1)
            add_products<F>(sums, xs[step & 1], ws, g / 2, g % 2, rows, w.outputs, start);
    }
}

// Rounds activate(gate, up) for two groups, as `round_pair` does. Null `gates` give zeros.
// It is called 8 times or more, and is long.
static __device__ __attribute__((noinline)) void activate_pair(Rounded* row, u32 k, float4 first,
                                                               float4 second, const float* gates,
                                                               int activation) {
    float4 values[2] = {};
    if (gates)
        for (int g = 0; g < 2; g++) {
            const float4 gate = ((const float4*)(gates + k + g * GROUP))[threadIdx.x % 4];
            const float4 up = g ? second : first;
            values[g] = {activate(gate.x, up.x, activation), activate(gate.y, up.y, activation),
                         activate(gate.z, up.z, activation), activate(gate.w, up.w, activation)};
        }
    round_pair(row, k, values);
}

// out[r] = (accumulate ? out[r] : 0) + scale * sigmoid(gate[r]) * (weights x[source(r)] + bias)
// With `activated`, `out` is only read, and activated[r] = activate(out[r], weights x + bias).
//
// Grid: (band * tiles of outputs, bands, products), where a band is that many tiles of rows. The
// blocks that run together then share both rows and weights in a small L2 cache.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    int8_gemm(const Rounded* x, const int* gather, int width, int band, int accumulate, float scale,
              const float* gate, Rounded* activated, int activation,
              const __grid_constant__ Products products) {
    __shared__ XTile xs[2];
    __shared__ u32 starts[TILE_ROWS];
    __shared__ uint4 ws[W_TILE_BYTES / 16];
    const Product& product = products.at[blockIdx.z];
    const int first_row = product.first + (blockIdx.y * band + blockIdx.x % band) * TILE_ROWS;
    const int first_output = blockIdx.x / band * TILE_OUTPUTS, outputs = product.outputs;
    const int rows = min(TILE_ROWS, product.end - first_row);
    if (rows <= 0 || first_output >= outputs) return;

    for (int line = threadIdx.x; line < TILE_ROWS; line += THREADS) {
        const int row = first_row + min(line, rows - 1);
        starts[line] = (gather ? gather[row] : row) * steps_in(width);
    }
    __syncthreads();
    Sums sums = {};
    with_format(product.format, [&](auto f) {
        using F = decltype(f);
        if constexpr (!F::IS_FLOAT) {
            const u8* first = product.weights + u64(first_output) * row_bytes<F>(width);
            assume_global(first);
            const u32 lead = u64(first) % 16;
            const Weights<F> weights = {first - lead, lead, u32(width),
                                        u32(outputs - first_output)};
            multiply(sums, xs, *(WTile<F>*)ws, {x, starts}, weights, rows);
        }
    });

    const int lane = threadIdx.x % 32;
    auto own_output = [&](int n) { return first_output + output_of_part(n) + lane % 4 * 4; };
    if (const float* bias = product.bias) {
#pragma unroll
        for (int i = 0; i < 4 * OUTPUT_PARTS; i++) {
            const float value = bias[min(own_output(i / 4) + i % 4, outputs - 1)];
#pragma unroll
            for (int part = 0; part < 2 * ROW_PARTS; part++)
                sums[part / 2][i / 4][part % 2][i % 4] += value;
        }
    }
#pragma unroll
    for (int part = 0; part < 2 * ROW_PARTS; part++) {
        if (row_of_part(part / 2) >= rows) break;
        const int line = row_of_part(part / 2) + part % 2 * 8 + lane / 4, row = first_row + line;
        float* out = product.out + i64(row) * outputs;
        auto four = [&](int n) {
            const float* s = sums[part / 2][n][part % 2];
            return float4{s[0], s[1], s[2], s[3]};
        };
        if (activated) {
            const int steps = steps_in(outputs);
#pragma unroll
            for (int n = 0; n < OUTPUT_PARTS; n += 2) {
                const int k = first_output + output_of_part(n);
                Rounded* to =
                    line < rows && k < steps * DEPTH ? activated + i64(row) * steps : nullptr;
                activate_pair(to, k, four(n), four(n + 1), to && k < outputs ? out : nullptr,
                              activation);
            }
        } else if (line < rows) {
            const float share = gate ? scale * sigmoid(gate[row]) : scale;
#pragma unroll
            for (int n = 0; n < OUTPUT_PARTS; n++) {
                const int output = own_output(n);
                if (outputs % 4) {
#pragma unroll
                    for (int i = 0; i < 4; i++)
                        if (output + i < outputs)
                            out[output + i] = fmaf(share, sums[part / 2][n][part % 2][i],
                                                   accumulate ? out[output + i] : 0.0f);
                } else if (output < outputs) {
                    float4& to = *(float4*)(out + output);
                    const float4 s = four(n), rest = accumulate ? to : float4{};
                    to = {fmaf(share, s.x, rest.x), fmaf(share, s.y, rest.y),
                          fmaf(share, s.z, rest.z), fmaf(share, s.w, rest.w)};
                }
            }
        }
    }
}
