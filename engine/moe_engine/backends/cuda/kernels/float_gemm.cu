// Float matrices times a prefill's rows on the tensor cores. Weights become halves in shared
// memory, and sums are f32. A row's result does not depend on where in a tile it lies.
//
// Most such matrices are routers and gates with few outputs, so the tiles are narrow, and the time
// goes into reading. The next step's values are on their way while this one's are multiplied.
#include "formats.h"
#include "launches.h"
#include "reduce.cuh"

using namespace moe;

constexpr int TILE_ROWS = GEMM_TILE, TILE_OUTPUTS = GEMM_TILE / 2, THREADS = 256;
constexpr int DEPTH = 64, PITCH = DEPTH + 8;  // the padding spreads rows over the banks
constexpr int LINES = THREADS / 8;            // copied at once: a thread takes 8 values of one

struct Tiles {
    alignas(16) u16 x[TILE_ROWS][PITCH];
    alignas(16) u16 w[TILE_OUTPUTS][PITCH];
};

// A warp has 32 rows by 32 outputs, in parts of 16 by 8.
using Sums = float[2][4][4];
MOE_INLINE int warp_row() { return threadIdx.x / 32 % 4 * 32; }
MOE_INLINE int warp_output() { return threadIdx.x / 128 * 32; }

MOE_INLINE void add_products(Sums& sums, const Tiles& tiles) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int k = 0; k < DEPTH; k += 16) {
        u32 a[2][4], b[2][4];
        for (int i = 0; i < 2; i++) {
            const int output = warp_output() + 16 * i + lane % 8 + lane / 16 * 8;
            load_matrices(a[i], &tiles.x[warp_row() + 16 * i + lane % 16][k + lane / 16 * 8]);
            load_matrices(b[i], &tiles.w[output][k + lane / 8 % 2 * 8]);
        }
        for (int m = 0; m < 2; m++)
            for (int n = 0; n < 4; n++)
                multiply_add(sums[m][n], a[m], b[n / 2][n % 2 * 2], b[n / 2][n % 2 * 2 + 1]);
    }
}

// `source` gives x's row for each of the tile's. Lines past the last row or output hold zeros.
template <class F, class Source>
MOE_INLINE void multiply(Sums& sums, Tiles& tiles, const u16* x, Source source, int rows,
                         const u8* weights, int outputs, int width) {
    struct alignas(F::BYTES == 1 ? 8 : 16) Eight {
        typename F::Stored at[8];
    };
    constexpr int X_LINES = TILE_ROWS / LINES, W_LINES = TILE_OUTPUTS / LINES;
    const int line = threadIdx.x / 8, column = threadIdx.x % 8 * 8;
    int x_rows[X_LINES];
    for (int i = 0; i < X_LINES; i++) x_rows[i] = source(min(line + i * LINES, rows - 1));
    uint4 xs[X_LINES];
    Eight ws[W_LINES];
    auto load = [&](int k) {
        for (int i = 0; i < X_LINES; i++) {
            xs[i] = {};
            if (k < width && line + i * LINES < rows)
                xs[i] = *(const uint4*)(x + i64(x_rows[i]) * width + k);
        }
        for (int i = 0; i < W_LINES; i++) {
            ws[i] = {};
            if (k < width && line + i * LINES < outputs)
                ws[i] = ((const Eight*)weights)[((line + i * LINES) * width + k) / 8];
        }
    };

    load(column);
    for (int k = 0; k < width; k += DEPTH) {
        __syncthreads();
        for (int i = 0; i < X_LINES; i++) *(uint4*)&tiles.x[line + i * LINES][column] = xs[i];
        for (int i = 0; i < W_LINES; i++) {
            auto two = [&](int j) {
                return two_halves(F::value(ws[i].at[j]), F::value(ws[i].at[j + 1]));
            };
            *(uint4*)&tiles.w[line + i * LINES][column] = {two(0), two(2), two(4), two(6)};
        }
        load(k + DEPTH + column);
        __syncthreads();
        if (warp_row() < rows && warp_output() < outputs) add_products(sums, tiles);
    }
}

// out[r] = (accumulate ? out[r] : 0) + scale * sigmoid(gate[r]) * (weights x[source(r)] + bias)
// Grid: (the tiles of outputs of all products, tiles of rows), so that the blocks that run together
// share their rows.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    float_gemm(const u16* x, const float* x_scales, const int* gather, int width, int accumulate,
               float scale, const float* gate, const __grid_constant__ Products products) {
    __shared__ Tiles tiles;
    int index = 0, first_output = blockIdx.x * TILE_OUTPUTS;
    for (; first_output >= products.at[index].outputs; index++)
        first_output -= (products.at[index].outputs + TILE_OUTPUTS - 1) & -TILE_OUTPUTS;
    const Product& product = products.at[index];
    const int first_row = product.first + blockIdx.y * TILE_ROWS, outputs = product.outputs;
    const int rows = min(TILE_ROWS, product.end - first_row);
    if (rows <= 0) return;
    auto source = [&](int row) { return gather ? gather[first_row + row] : first_row + row; };

    Sums sums = {};
    with_format(product.format, [&](auto f) {
        using F = decltype(f);
        if constexpr (F::IS_FLOAT) {
            const u8* weights = product.weights + u64(first_output) * row_bytes<F>(width);
            assume_global(weights);
            multiply<F>(sums, tiles, x, source, rows, weights, outputs - first_output, width);
        }
    });

    const float* bias = product.bias;
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int part = 0; part < 4; part++) {
        const int row = warp_row() + 8 * part + lane / 4;
        if (row >= rows) break;
        const float share = gate ? scale * sigmoid(gate[first_row + row]) : scale;
        const float factor = x_scales[source(row)] * share;
        float* to = product.out + i64(first_row + row) * outputs;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const int output = first_output + warp_output() + i / 2 * 8 + lane % 4 * 2 + i % 2;
            if (output >= outputs) continue;
            float rest = accumulate ? to[output] : 0.0f;
            if (bias) rest = fmaf(share, bias[output], rest);
            to[output] = fmaf(factor, sums[part / 2][i / 2][part % 2 * 2 + i % 2], rest);
        }
    }
}
