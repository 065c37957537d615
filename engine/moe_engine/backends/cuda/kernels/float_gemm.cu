// Float matrices times a prefill's rows on the tensor cores. Weights become halves in shared
// memory, and sums are f32. A row's result does not depend on where in a tile it lies.
#include "formats.h"
#include "launches.h"
#include "reduce.cuh"

using namespace moe;

constexpr int TILE = GEMM_TILE;
constexpr int DEPTH = 64, PITCH = DEPTH + 8;  // the padding spreads rows over the banks

// Weights k to k + 15 of a row.
template <class F>
MOE_INLINE void decode_group(const u8* row, u32 k, u16* to) {
    float w[GROUP];
    struct alignas(16) Stored {
        typename F::Stored at[GROUP];
    } stored = *(const Stored*)(row + k * F::BYTES);
    for (int i = 0; i < GROUP; i++) w[i] = F::value(stored.at[i]);
    for (int i = 0; i < GROUP; i += 8)
        *(uint4*)(to + i) = {two_halves(w[i], w[i + 1]), two_halves(w[i + 2], w[i + 3]),
                             two_halves(w[i + 4], w[i + 5]), two_halves(w[i + 6], w[i + 7])};
}

// out[r] = (accumulate ? out[r] : 0) + scale * sigmoid(gate[r]) * (weights x[source(r)] + bias)
// Grid: (tiles of rows, tiles of outputs, products). Each of 8 warps takes 64 rows by 32 outputs.
extern "C" __global__ void __launch_bounds__(256, 2)
    float_gemm(const u16* x, const float* x_scales, const int* gather, int width, int accumulate,
               float scale, const float* gate, const __grid_constant__ Products products) {
    alignas(16) __shared__ u16 xs[TILE][PITCH], ws[TILE][PITCH];
    const Product& product = products.at[blockIdx.z];
    const int first_row = product.first + blockIdx.x * TILE, first_output = blockIdx.y * TILE;
    const int rows = min(TILE, product.end - first_row), outputs = product.outputs;
    if (rows <= 0 || first_output >= outputs) return;
    auto source = [&](int row) { return gather ? gather[first_row + row] : first_row + row; };

    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, m0 = warp / 4 * 64,
              n0 = warp % 4 * 32;
    const int line = threadIdx.x / 2, column = threadIdx.x % 2 * 32;  // what this thread loads
    const u16* x_row = x + i64(source(min(line, rows - 1))) * width;
    const u8* weights = product.weights;
    assume_global(weights);
    float sums[4][4][4] = {};

    for (int k = column; k - column < width; k += DEPTH) {
        if (k < width) {
            uint4 values[4];
            for (int i = 0; i < 4; i++) values[i] = ((const uint4*)(x_row + k))[i];
            with_format(product.format, [&](auto f) {
                using F = decltype(f);
                if constexpr (F::IS_FLOAT) {
                    const u64 output = min(first_output + line, outputs - 1);
                    const u8* row = weights + output * row_bytes<F>(width);
                    decode_group<F>(row, k & ~31u, &ws[line][column]);
                    decode_group<F>(row, (k & ~31u) | GROUP, &ws[line][column + GROUP]);
                }
            });
            for (int i = 0; i < 4; i++) ((uint4*)&xs[line][column])[i] = values[i];
        } else {
            for (int i = 0; i < 4; i++)
                ((uint4*)&xs[line][column])[i] = ((uint4*)&ws[line][column])[i] = {};
        }
        __syncthreads();
#pragma unroll
        for (int step = 0; step < DEPTH; step += 16) {
            if (m0 >= rows || first_output + n0 >= outputs) break;
            u32 b[2][4];
            for (int n = 0; n < 2; n++)
                load_matrices(b[n],
                              &ws[n0 + 16 * n + lane % 8 + lane / 16 * 8][step + lane / 8 % 2 * 8]);
#pragma unroll
            for (int m = 0; m < 4; m++) {
                if (m0 + 16 * m >= rows) break;
                u32 a[4];
                load_matrices(a, &xs[m0 + 16 * m + lane % 16][step + lane / 16 * 8]);
                for (int n = 0; n < 4; n++)
                    multiply_add(sums[m][n], a, b[n / 2][n % 2 * 2], b[n / 2][n % 2 * 2 + 1]);
            }
        }
        __syncthreads();
    }

    const float* bias = product.bias;
#pragma unroll
    for (int part = 0; part < 8; part++) {
        const int row = m0 + 8 * part + lane / 4;
        if (row >= rows) break;
        const float share = gate ? scale * sigmoid(gate[first_row + row]) : scale;
        const float factor = x_scales[source(row)] * share;
        float* to = product.out + i64(first_row + row) * outputs;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const int output = first_output + n0 + i / 2 * 8 + lane % 4 * 2 + i % 2;
            if (output >= outputs) continue;
            float rest = accumulate ? to[output] : 0.0f;
            if (bias) rest = fmaf(share, bias[output], rest);
            to[output] = fmaf(factor, sums[part / 2][i / 2][part % 2 * 2 + i % 2], rest);
        }
    }
}
