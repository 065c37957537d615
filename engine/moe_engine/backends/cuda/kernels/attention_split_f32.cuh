// A split of one row's attention, in f32 throughout.
#pragma once
#include "attention_splits.cuh"

namespace moe {

MOE_INLINE void attend_in_f32(float* partials, const float* queries, const Attention& a) {
    alignas(16) __shared__ float q[HEADS_PER_KV][HEAD_DIM];
    __shared__ float scores[HEADS_PER_KV][PAGE_TOKENS], top[HEADS_PER_KV], total[HEADS_PER_KV],
        fade[HEADS_PER_KV];
    const Row& row = a.rows[blockIdx.z];
    const int length = row.position + 1, i = threadIdx.x;
    const int oldest = first_seen(a, row.position),
              first = (oldest / PAGE_TOKENS + blockIdx.x) * PAGE_TOKENS;
    if (first >= length) return;
    const i64 first_head = blockIdx.z * a.heads + blockIdx.y * HEADS_PER_KV;
    for (int k = i; k < HEADS_PER_KV * HEAD_DIM; k += THREADS)
        q[k / HEAD_DIM][k % HEAD_DIM] = queries[first_head * HEAD_DIM + k];
    if (i < HEADS_PER_KV) top[i] = -INFINITY, total[i] = 0;
    float sums[HEADS_PER_KV][8] = {}, x[8];

    for (int start = first; start < length; start += gridDim.x * PAGE_TOKENS) {
        const int tokens = min(PAGE_TOKENS, length - start);
        const u8* keys = kv_tile(a, row, start, blockIdx.y);
        const u8* values = keys + int(a.kv_heads) * Kv::tile_bytes(HEAD_DIM);
        for (int at = 64 * i; at < Kv::tile_bytes(HEAD_DIM); at += 64 * THREADS)
            prefetch(keys + at), prefetch(values + at);
        __syncthreads();
        float dots[HEADS_PER_KV] = {};
#pragma unroll 2
        for (int d = i % 4 * 8; d < HEAD_DIM; d += 32) {
            Kv::load(keys, HEAD_DIM, min(i / 4, tokens - 1), d, x);
            for (int h = 0; h < HEADS_PER_KV; h++)
                for (int j = 0; j < 8; j += 4) {
                    float4 v = *(const float4*)&q[h][d + j];
                    dots[h] =
                        fmaf(v.w, x[j + 3],
                             fmaf(v.z, x[j + 2], fmaf(v.y, x[j + 1], fmaf(v.x, x[j], dots[h]))));
                }
        }
        for (int h = 0; h < HEADS_PER_KV; h++) {
            float score = across<4>(dots[h], Add{});
            if (i % 4 == 0)
                scores[h][i / 4] = i / 4 < tokens && start + i / 4 >= oldest ? score : -INFINITY;
        }
        __syncthreads();
        for (int h = i / 32; h < HEADS_PER_KV; h += THREADS / 32) {
            float &low = scores[h][i % 32], &high = scores[h][i % 32 + 32], old_top = top[h];
            const float new_top = fmaxf(old_top, across<32>(fmaxf(low, high), Larger{}));
            low = softmax_term(low - new_top), high = softmax_term(high - new_top);
            const float added = across<32>(low + high, Add{});
            __syncwarp();
            if (i % 32 == 0)
                top[h] = new_top, fade[h] = softmax_term(old_top - new_top),
                total[h] = fmaf(total[h], fade[h], added);
        }
        __syncthreads();
        for (int h = 0; h < HEADS_PER_KV; h++)
            for (int j = 0; j < 8; j++) sums[h][j] *= fade[h];
#pragma unroll 2
        for (int t = i / CHUNKS; t < tokens; t += SLICES) {
            Kv::load(values, HEAD_DIM, t, i % CHUNKS * 8, x);
            for (int h = 0; h < HEADS_PER_KV; h++)
                for (int j = 0; j < 8; j++) sums[h][j] = fmaf(scores[h][t], x[j], sums[h][j]);
        }
    }

#pragma unroll
    for (int h = 0; h < HEADS_PER_KV; h++) {
        float* partial = partials + ((first_head + h) * gridDim.x + blockIdx.x) * PARTIAL;
        store_head(partial, sums[h]);
        if (i == 0) partial[HEAD_DIM] = top[h], partial[HEAD_DIM + 1] = total[h];
    }
}

}  // namespace moe
