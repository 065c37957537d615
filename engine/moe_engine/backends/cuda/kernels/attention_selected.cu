// Attention over the positions that the indexer has chosen for each row. `groups` is [rows, kept].
#include "attention_splits.cuh"
#include "indexer.h"
#include "selected_warp.cuh"

using namespace moe;

// Where a position's key or value lies.
struct Stored {
    const u8* tile;
    int token;

    __device__ void load(int d, float* out) const {
        assume_global(tile);
        Kv::load(tile, HEAD_DIM, token, d, out);
    }
};

// Entry i of a selection. Those past its end repeat the last one, and must get no weight.
MOE_INLINE Stored entry(const Attention& a, const Row& row, const Selection& s, int i, int index) {
    const int position = selected_position(s, min(i, s.count - 1));
    return {kv_tile(a, row, position, index), position % PAGE_TOKENS};
}

constexpr int SPLIT = PAGE_TOKENS;

// Grid: (splits, kv_heads, rows), for decoding. A split takes SPLIT entries, and leaves what
// `merge_splits` expects of it.
extern "C" __global__ void __launch_bounds__(THREADS, HEADS_PER_KV <= 8 ? 2 : 1)
    attend_selected(float* partials, const float* queries, const int* groups, int kept,
                    Attention a) {
    alignas(16) __shared__ float q[HEADS_PER_KV][HEAD_DIM];
    __shared__ float weights[HEADS_PER_KV][SPLIT];
    __shared__ Stored values[SPLIT];
    const Row& row = a.rows[blockIdx.z];
    const Selection s = Selection::of(groups + blockIdx.z * kept, kept, row.position);
    const int i = threadIdx.x, start = blockIdx.x * SPLIT;
    if (start > row.position) return;
    const i64 first_head = blockIdx.z * a.heads + blockIdx.y * HEADS_PER_KV;
    auto partial = [&](int h) {
        return partials + ((first_head + h) * gridDim.x + blockIdx.x) * PARTIAL;
    };

    const Stored key = entry(a, row, s, start + i / 4, blockIdx.y);
    if (i % 4 == 0) values[i / 4] = entry(a, row, s, start + i / 4, a.kv_heads + blockIdx.y);
    for (int k = i; k < HEADS_PER_KV * HEAD_DIM; k += THREADS)
        q[k / HEAD_DIM][k % HEAD_DIM] = queries[first_head * HEAD_DIM + k];
    __syncthreads();
    float dots[HEADS_PER_KV] = {}, x[8];
#pragma unroll 4
    for (int d = i % 4 * 8; d < HEAD_DIM; d += 32) {
        key.load(d, x);
        for (int h = 0; h < HEADS_PER_KV; h++)
            for (int j = 0; j < 8; j++) dots[h] = fmaf(q[h][d + j], x[j], dots[h]);
    }
    for (int h = 0; h < HEADS_PER_KV; h++) {
        const float score = across<4>(dots[h], Add{});
        if (i % 4 == 0) weights[h][i / 4] = start + i / 4 < s.count ? score : -INFINITY;
    }
    __syncthreads();
    for (int h = i / 32; h < HEADS_PER_KV; h += THREADS / 32) {
        float &low = weights[h][i % 32], &high = weights[h][i % 32 + 32];
        const float top = fmaxf(across<32>(fmaxf(low, high), Larger{}), -3e38f);  // even if empty
        low = softmax_term(low - top), high = softmax_term(high - top);
        const float total = across<32>(low + high, Add{});
        if (i % 32 == 0) partial(h)[HEAD_DIM] = top, partial(h)[HEAD_DIM + 1] = total;
    }
    __syncthreads();

    float sums[HEADS_PER_KV][8] = {};
#pragma unroll 4
    for (int t = i / CHUNKS; t < SPLIT; t += SLICES) {
        values[t].load(i % CHUNKS * 8, x);
        for (int h = 0; h < HEADS_PER_KV; h++)
            for (int j = 0; j < 8; j++) sums[h][j] = fmaf(weights[h][t], x[j], sums[h][j]);
    }
#pragma unroll
    for (int h = 0; h < HEADS_PER_KV; h++) store_head(partial(h), sums[h]);
}

// Grid: (rows / SELECTED_PREFILL_ROWS, kv_heads), with a warp for each row. A step's values are on
// their way while its keys are scored, and the next keys while those values are added.
extern "C" __global__ void __launch_bounds__(32 * SELECTED_PREFILL_ROWS)
    attend_selected_prefill(const float* queries, const int* groups, int kept, Attention a) {
    __shared__ SelectedWarp::Queries shared[SELECTED_PREFILL_ROWS];
    const i64 r = blockIdx.x * SELECTED_PREFILL_ROWS + threadIdx.x / 32;
    if (r >= a.count) return;
    const Row row = a.rows[r];
    const Selection s = Selection::of(groups + r * kept, kept, row.position);
    const i64 first_head = r * a.heads + blockIdx.y * HEADS_PER_KV;
    const int to_values = a.kv_heads * Kv::tile_bytes(HEAD_DIM);
    auto group_at = [&](int i) {
        const int position = selected_position(s, min(i, s.count - 1) & -GROUP_TOKENS);
        return Place{kv_tile(a, row, position, blockIdx.y), u32(position) % PAGE_TOKENS * HEAD_DIM};
    };

    SelectedWarp warp{shared[threadIdx.x / 32]};
    warp.fetch_keys(group_at(warp.key_group()));
    Place values = group_at(warp.value_group());
    warp.load_queries(queries + first_head * HEAD_DIM);
    for (int start = 0; start < s.count; start += SelectedWarp::STEP) {
        const int next = start + SelectedWarp::STEP;
        warp.fetch_values({values.tile + to_values, values.at});
        const Place keys = group_at(next + warp.key_group());
        values = group_at(next + warp.value_group());
        warp.score(s.count - start);
        warp.fetch_keys(keys);
        warp.add_values(s.count - start);
    }
    warp.store(a.out + first_head * HEAD_DIM);
}
