// Matrix products in decoding's exact arithmetic.
#include "matvec.cuh"

using namespace moe;

// out = (accumulate ? out : 0) + scale * sigmoid(gate) * (weights x + bias), for one row. A block
// takes a slice, so a small matrix keeps more warps busy than it would in `linear_1_rows`.
extern "C" __global__ void __launch_bounds__(TEAM, 6)
    linear_one(const float* x, int count, int width, int accumulate, float scale, const float* gate,
               Targets targets) {
    int block = blockIdx.x;
    Target target = targets.at[0];
#pragma unroll
    for (int i = 1; i < MAX_TARGETS; i++)
        if (block >= target.blocks) block -= target.blocks, target = targets.at[i];
    const int each = target.slice_rows, first = block * each;
    const Slice slice(target.weights, target.format, width, first,
                      min(each, int(target.rows) - first));

    slice.fetch();
    auto inputs = inputs_from([=](int) { return x; }, 1, width);
    bool is_float = false;
    with_format(target.format, [&](auto f) { is_float = decltype(f)::IS_FLOAT; });
    if (!is_float) inputs.round();
    slice.multiply<1>(inputs, [&](int row, int, float sum) {
        float* out = target.out + first + row;
        if (target.bias) sum += target.bias[first + row];
        *out = accumulate ? fmaf(gate ? scale * sigmoid(*gate) : scale, sum, *out) : sum;
    });
}

// out[r] = weights x[gather ? gather[r] : r] + bias, for a short prefill's experts.
// Grid: (slices, runs of `at_once` rows, products).
extern "C" __global__ void __launch_bounds__(TEAM, 6)
    exact_products(const float* x, const int* gather, int width, int at_once,
                   const __grid_constant__ Products products) {
    const Product& product = products.at[blockIdx.z];
    const int first_row = product.first + blockIdx.y * at_once, first = blockIdx.x * SLICE_ROWS;
    if (first_row >= product.end) return;
    const Slice slice(product.weights, product.format, width, first, SLICE_ROWS);
    slice.fetch();
    auto source = [=](int t) {
        return x + (gather ? gather[first_row + t] : first_row + t) * width;
    };
    auto inputs = inputs_from(source, min(at_once, product.end - first_row), width);
    inputs.round();
    slice.multiply<MAX_ROWS>(inputs, [&](int row, int t, float sum) {
        if (product.bias) sum += product.bias[first + row];
        product.out[(first_row + t) * product.outputs + first + row] = sum;
    });
}
