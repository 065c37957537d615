// The quantised experts of a short prefill, with the CPU's bits. A block rounds a run of up to 8 of
// an expert's rows, and its warps multiply those by slices of the matrix.
#include "slices.cuh"

using namespace moe;

constexpr int WARPS = 4;   // as in exact_gemm.py
constexpr int BLOCKS = 3;  // on a multiprocessor; with more, runs of 8 rows spill registers

// For `count` rows from `first`, of which there are N at most. A `gate` has the shape of `product`.
template <int N>
MOE_INLINE void multiply_run(const float* x, const int* gather, int width, int first, int count,
                             const Product* gate, const Product& product, int activation) {
    const int outputs = product.outputs, lane = threadIdx.x % 32;
    const SharedRows<N> rounded = {width};
    rounded.round([=](int t) {
        const int row = first + min(t, count - 1);
        return x + i64(gather ? gather[row] : row) * width;
    });

    for (int output = (blockIdx.x * WARPS + threadIdx.x / 32) * SLICE_ROWS; output < outputs;
         output += gridDim.x * WARPS * SLICE_ROWS) {
        float gates[2][2], sums[2][2] = {};
#pragma unroll 1
        for (int turn = gate ? 0 : 1; turn < 2; turn++) {
            const Product& matrix = turn ? product : *gate;
            for (int i = 0; i < 4; i++) gates[i / 2][i % 2] = sums[i / 2][i % 2];
            with_format(matrix.format, [&](auto f) {
                using F = decltype(f);
                if constexpr (!F::IS_FLOAT)
                    quantised_rows<F, N>(sums, {matrix.weights, output, SLICE_ROWS, width}, rounded);
            });
            if (matrix.bias)
                for (int i = 0; i < 4; i++)
                    sums[i / 2][i % 2] += matrix.bias[output + i / 2 * 8 + lane / 4];
        }
#pragma unroll
        for (int i = 0; i < N / 2; i++) {
            const int r = i % 2, half = i / 2, row = 4 * half + lane % 4;
            const float sum = sums[r][half];
            if (row < count)
                product.out[i64(first + row) * outputs + output + 8 * r + lane / 4] =
                    gate ? activate(gates[r][half], sum, activation) : sum;
        }
    }
}

// out[r] = weights x[gather ? gather[r] : r] + bias. The first `gates` products are not stored, but
// activate the others. Outputs are whole slices.
// Grid: (blocks that share a run, the runs of `run_rows` rows of all the products).
extern "C" __global__ void __launch_bounds__(32 * WARPS, BLOCKS)
    exact_gemm(const float* x, const int* gather, int width, int run_rows, int gates,
               int activation, const __grid_constant__ Products products) {
    int index = gates, skipped = blockIdx.y * run_rows;
    auto rows = [&] { return products.at[index].end - products.at[index].first; };
    for (; skipped >= rows(); index++) skipped -= (rows() + run_rows - 1) & -run_rows;
    const Product &product = products.at[index], *gate = gates ? &product - gates : nullptr;
    const int first = product.first + skipped, count = min(run_rows, rows() - skipped);
    if (count > 4) multiply_run<8>(x, gather, width, first, count, gate, product, activation);
    else multiply_run<4>(x, gather, width, first, count, gate, product, activation);
}
