// How `list_pairs` tells `int8_gemm` to add an expert's result to its row.
#pragma once

namespace moe {

// Where a result goes in the total, unless `row` is negative, and its factor there.
struct Addend {
    int row;
    float share;
};

}  // namespace moe
