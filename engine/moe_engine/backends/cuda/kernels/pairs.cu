// A prefill's (row, expert) pairs. A pair's place is its rank when they are sorted by expert.
#include "addend.cuh"
#include "reduce.cuh"

using namespace moe;

// A thread for each place. `order` has the pair of each, and `groups` the group of each expert.
// With `addends`, a row's first pair in each group is left to its product, and has no place.
extern "C" __global__ void list_pairs(int* rows, int* places, Addend* addends, const int* order,
                                      const int* groups, const int* experts, const float* weights,
                                      float scale, int count, int used) {
    const int place = blockIdx.x * blockDim.x + threadIdx.x;
    if (place >= count) return;
    const int pair = order[place], row = pair / used;
    const bool is_first = pair == row * used || groups[experts[pair - 1]] != groups[experts[pair]];
    rows[place] = row;
    places[pair] = addends && is_first ? -1 : place;
    if (addends) addends[place] = {is_first ? row : -1, scale * weights[pair]};
}

// Adds `results`, which are those of the places from `first` to `end`, in the order of the experts.
// Grid: (rows / warps, any). A warp takes a row, or its share of the row's columns.
extern "C" __global__ void add_group(float* total, const float* results, const float* weights,
                                     float scale, int rows, int hidden, int used, const int* places,
                                     int first, int end) {
    constexpr int RUN = 4;  // loads in flight
    const int row = (blockIdx.x * blockDim.x + threadIdx.x) / 32, lane = threadIdx.x % 32;
    if (row >= rows) return;
    const int own = lane < used ? places[row * used + lane] : -1, quads = hidden / 4;
    const u32 present = across<32>(u32(own >= first && own < end) << lane, Add{});
    if (!present) return;
    float4* sums = (float4*)total + i64(row) * quads;
    for (int k = 32 * RUN * blockIdx.y + lane; k < quads; k += 32 * RUN * gridDim.y) {
        auto column = [&](int j) { return k + 32 * j < quads ? k + 32 * j : k; };
        float4 s[RUN], y[RUN];
        for (int j = 0; j < RUN; j++) s[j] = sums[column(j)];
        for (int i = 0; i < used; i++) {
            if (!(present >> i & 1)) continue;
            const int pair = row * used + i;
            const float4* result = (const float4*)results + i64(places[pair] - first) * quads;
            const float w = scale * weights[pair];
            for (int j = 0; j < RUN; j++) y[j] = result[column(j)];
            for (int j = 0; j < RUN; j++)
                s[j] = {fmaf(w, y[j].x, s[j].x), fmaf(w, y[j].y, s[j].y), fmaf(w, y[j].z, s[j].z),
                        fmaf(w, y[j].w, s[j].w)};
        }
        for (int j = 0; j < RUN; j++)
            if (k + 32 * j < quads) sums[k + 32 * j] = s[j];
    }
}
