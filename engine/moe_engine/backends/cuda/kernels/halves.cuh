// Rounds a run of values to f16.
#pragma once
#include <ptx.cuh>

namespace moe {

MOE_INLINE uint4 eight_halves(const float* x) {
    return {two_halves(x[0], x[1]), two_halves(x[2], x[3]), two_halves(x[4], x[5]),
            two_halves(x[6], x[7])};
}

}  // namespace moe
