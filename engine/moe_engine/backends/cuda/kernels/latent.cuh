// Latent attention's loops over the keys: for a prefill's queries, and for one query in f32.
//
// Its tensors go by head, as [heads, rows, width], so that a head's matrix meets a run of rows.
#pragma once
#include "kv.cuh"
#include "latent.h"

namespace moe {

MOE_INLINE u8* latent_tile(const Latent& a, const Row& row, int position) {
    u8* tile = row.pages[position / PAGE_TOKENS] + a.page_offset;
    assume_global(tile);
    return tile;
}

// Asks for a page of latents as its first key is reached. Other keys lie scattered.
MOE_INLINE void fetch_ahead(const SeenLatents& seen, int key) {
    if (key % PAGE_TOKENS) return;
    const u8* tile = key_at(seen, key).tile;
    for (int at = 128 * threadIdx.x; at < Kv::tile_bytes(LATENT_WIDTH); at += 128 * LATENT_THREADS)
        prefetch(tile + at);
}

template <class Seen>
MOE_INLINE void fetch_ahead(const Seen&, int) {}

// Queries in the latent's space. Each is a row of both tensors, or of the first if keys are narrow.
struct Queries {
    const float *latents, *turned;  // LATENT_RANK and LATENT_ROTATED wide

    __device__ const float* at(i64 query, int d) const {
        return d < LATENT_RANK ? latents + query * LATENT_RANK + d
                               : turned + query * LATENT_ROTATED + (d - LATENT_RANK);
    }
};

// A block's attention on the tensor cores, with f16 inputs and f32 sums.
//
// No warp has registers for 16 whole queries and their sums, so `PARTS` warps share them. Each
// scores a part of the dimensions, all add the parts up in one order, and each sums a part of the
// values. A lane has two of the queries. Keys come in blocks at fixed positions, so a query's
// result does not depend on the others.
template <int WIDTH>
struct LatentWarp {
    static constexpr int PARTS = 2, GROUPS = LATENT_THREADS / 32 / PARTS;
    static_assert(16 * GROUPS == LATENT_PREFILL_QUERIES);
    static constexpr int KEYS = 16, PITCH = WIDTH + 8;  // padded to spread over the banks
    static constexpr int DIMS = WIDTH / PARTS, VALUES = LATENT_RANK / PARTS;
    using Keys = u16[KEYS][PITCH];

    u32 q[DIMS / 16][4];
    float sums[VALUES / 8][4] = {}, top[2] = {-3e38f, -3e38f}, total[2] = {};

    MOE_INLINE int lane() { return threadIdx.x % 32; }
    MOE_INLINE int group() { return threadIdx.x / 32 % GROUPS; }
    MOE_INLINE int part() { return threadIdx.x / 32 / GROUPS; }
    // The number within the block of this lane's first or second query.
    MOE_INLINE int query(int half) { return 16 * group() + lane() / 4 + 8 * half; }

    __device__ __forceinline__ void load_query(int half, Queries queries, i64 index, float scale) {
#pragma unroll
        for (int d = 0; d < DIMS / 8; d++) {
            float2 v = *(const float2*)queries.at(index, part() * DIMS + 8 * d + lane() % 4 * 2);
            q[d / 2][d % 2 * 2 + half] = two_halves(v.x * scale, v.y * scale);
        }
    }

    // `newest` is the last of the `length` positions that each of the lane's queries sees. The
    // whole block must take part.
    template <class Seen>
    __device__ __forceinline__ void attend(const Seen& seen, int length, const int (&newest)[2]) {
        alignas(16) __shared__ Keys buffers[2];
        int key = 0;
        stage(buffers[0], seen, key, length);
        for (int b = 0; key < length; b ^= 1) {
            __syncthreads();  // one buffer is full, and the other is free
            float scores[2][4] = {};
            score(scores, buffers[b]);
            u32 weights[4];
            weigh(weights, scores, newest[0] - key, newest[1] - key);
            key += KEYS;
            // Half of the warps wait for memory while the others multiply.
            const bool early = part() < PARTS / 2;
            if (early && key < length) stage(buffers[b ^ 1], seen, key, length);
            add_values(weights, buffers[b]);
            if (!early && key < length) stage(buffers[b ^ 1], seen, key, length);
        }
        for (int half = 0; half < 2; half++) total[half] = across<4>(total[half], Add{});
    }

    // Writes this lane's share of a query's sums.
    __device__ __forceinline__ void store_sums(int half, float* out, float factor) const {
        out += part() * VALUES + lane() % 4 * 2;
#pragma unroll
        for (int d = 0; d < VALUES / 8; d++)
            *(float2*)(out + 8 * d) = {sums[d][2 * half] * factor, sums[d][2 * half + 1] * factor};
    }

private:
    // This thread's share of a block of keys. Keys past the end repeat the last one.
    template <class Seen>
    MOE_INLINE void stage(Keys& to, const Seen& seen, int key, int length) {
        constexpr int EACH = LATENT_THREADS / KEYS;  // threads for a key
        fetch_ahead(seen, key);
        const int t = threadIdx.x / EACH;
        const StoredRow stored = key_at(seen, min(key + t, length - 1));
        assume_global(stored.tile);
#pragma unroll
        for (int first = 0; first < WIDTH; first += 8 * EACH) {
            const int d = first + 8 * (threadIdx.x % EACH);
            float x[8];  // every thread loads, so that no branch keeps the loads apart
            Kv::load(stored.tile, stored.dim, 0, stored.first + min(d, WIDTH - 8), x);
            if (d < WIDTH)
                *(uint4*)&to[t][d] = {two_halves(x[0], x[1]), two_halves(x[2], x[3]),
                                      two_halves(x[4], x[5]), two_halves(x[6], x[7])};
        }
    }

    __device__ __forceinline__ void score(float (&scores)[2][4], const Keys& keys) const {
        __shared__ float4 exchange[PARTS][GROUPS][2][32];
        const u16* row = &keys[lane() % 8 + lane() / 16 * 8][part() * DIMS + lane() / 8 % 2 * 8];
#pragma unroll
        for (int d = 0; d < DIMS / 16; d++) {
            u32 b[4];
            load_matrices(b, row + 16 * d);
            multiply_add(scores[0], q[d], b[0], b[1]);
            multiply_add(scores[1], q[d], b[2], b[3]);
        }
#pragma unroll
        for (int n = 0; n < 2; n++)
            exchange[part()][group()][n][lane()] = {scores[n][0], scores[n][1], scores[n][2],
                                                    scores[n][3]};
        __syncthreads();
#pragma unroll
        for (int n = 0; n < 2; n++) {
            float4 sum = exchange[0][group()][n][lane()];
#pragma unroll
            for (int other = 1; other < PARTS; other++) {
                const float4 v = exchange[other][group()][n][lane()];
                sum = {sum.x + v.x, sum.y + v.y, sum.z + v.z, sum.w + v.w};
            }
            scores[n][0] = sum.x, scores[n][1] = sum.y, scores[n][2] = sum.z, scores[n][3] = sum.w;
        }
    }

    // The two queries see the block's keys up to these.
    __device__ __forceinline__ void weigh(u32 (&weights)[4], float (&scores)[2][4], int first_sees,
                                          int second_sees) {
        float fades[2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int last_seen = (half ? second_sees : first_sees) - lane() % 4 * 2;
            float new_top = top[half];
#pragma unroll
            for (int n = 0; n < 4; n++) {
                float& score = scores[n / 2][2 * half + n % 2];
                if (n / 2 * 8 + n % 2 > last_seen) score = -INFINITY;
                new_top = fmaxf(new_top, score);
            }
            new_top = across<4>(new_top, Larger{});
            fades[half] = __expf(top[half] - new_top);
            top[half] = new_top, total[half] *= fades[half];
#pragma unroll
            for (int n = 0; n < 2; n++) {
                const float even = __expf(scores[n][2 * half] - new_top),
                            odd = __expf(scores[n][2 * half + 1] - new_top);
                total[half] += even + odd;
                weights[2 * n + half] = two_halves(even, odd);
            }
        }
        if (fades[0] != 1 || fades[1] != 1) {  // seldom, after the first blocks
#pragma unroll
            for (int i = 0; i < VALUES / 2; i++) sums[i / 4][i % 4] *= fades[i % 4 / 2];
        }
    }

    __device__ __forceinline__ void add_values(const u32 (&weights)[4], const Keys& keys) {
        __syncwarp();  // the lanes may have parted, and the tensor cores need them together
        const u16* row = &keys[lane() % 16][part() * VALUES + lane() / 16 * 8];
#pragma unroll
        for (int d = 0; d < VALUES / 8; d += 2) {
            u32 b[4];
            load_matrices_transposed(b, row + 8 * d);
            multiply_add(sums[d], weights, b[0], b[1]);
            multiply_add(sums[d + 1], weights, b[2], b[3]);
        }
    }
};

// One query's attention by a warp, in f32 throughout, for a cache of that type.
template <int WIDTH>
struct UnroundedWarp {
    float q[WIDTH / 32], sums[LATENT_RANK / 32] = {}, top = -INFINITY, total = 0;

    __device__ __forceinline__ UnroundedWarp(Queries queries, i64 query, float scale) {
#pragma unroll
        for (int j = 0; j < WIDTH / 32; j++)
            q[j] = *queries.at(query, 32 * j + threadIdx.x % 32) * scale;
    }

    template <class Seen>
    __device__ __forceinline__ void attend(const Seen& seen, int split, int splits, int length) {
        for (int page = split * PAGE_TOKENS; page < length; page += splits * PAGE_TOKENS)
            for (int i = page; i < min(page + PAGE_TOKENS, length); i++) {
                const StoredRow stored = key_at(seen, i);
                const float* key = (const float*)stored.tile + stored.first + threadIdx.x % 32;
                float score = 0;
#pragma unroll
                for (int j = 0; j < WIDTH / 32; j++) score = fmaf(q[j], key[32 * j], score);
                score = across<32>(score, Add{});
                const float new_top = fmaxf(top, score), fade = softmax_term(top - new_top),
                            weight = softmax_term(score - new_top);
                top = new_top, total = fmaf(total, fade, weight);
#pragma unroll
                for (int j = 0; j < LATENT_RANK / 32; j++)
                    sums[j] = fmaf(weight, key[32 * j], sums[j] * fade);
            }
    }

    __device__ __forceinline__ void store_sums(float* out, float factor) const {
#pragma unroll
        for (int j = 0; j < LATENT_RANK / 32; j++) out[32 * j + threadIdx.x % 32] = sums[j] * factor;
    }
};

}  // namespace moe
