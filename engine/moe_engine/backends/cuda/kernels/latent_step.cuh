// A decode step's latent attention for some of one row's heads, by a block on the tensor cores.
//
// A warp owns 64 dimensions, and holds them in registers as keys and then as values, so each is
// read and decoded once. The warps add up their parts of the scores in shared memory. Scores are
// [keys, heads] and sums [dimensions, heads], so that heads are padded only to a multiple of eight.
#pragma once
#include "latent.cuh"

namespace moe {

// The block has WIDTH / 2 threads. A lane's scores and sums are those of heads `2 * quarter` and
// the next, in each octet of heads.
template <int WIDTH, int OCTETS>
struct LatentStep {
    static constexpr int WARPS = WIDTH / 64, KEYS = 32;
    // [i] is key `line + 8 * i`: the lane's 16 dimensions, as pairs of halves.
    using Keys = u32[KEYS / 8][8];

    struct alignas(16) Shared {
        union {
            float4 scores[WARPS][OCTETS][2][32];
            float sums[8][LATENT_RANK + 4];  // at the end, of one octet at a time
        };
        uint4 weights[OCTETS][32];
        float2 fades[OCTETS][32];
        float2 softmax[8 * OCTETS];  // at the end, each head's top score and its sum of weights
    };

    Shared& shared;
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, line = lane / 4, quarter = lane % 4;
    u32 q[OCTETS][8];
    float sums[OCTETS][4][4] = {};
    float top[2] = {-3e38f, -3e38f}, total[2] = {};  // warp n keeps them for octet n

    __device__ int first_dimension() const { return 64 * warp + 16 * quarter; }

    // `index` gives a head's query, from its number within the block.
    template <class Index>
    __device__ __forceinline__ void load_queries(Queries queries, Index index, float scale) {
#pragma unroll
        for (int i = 0; i < 4 * OCTETS; i++) {
            const float4 v =
                ((const float4*)queries.at(index(i / 4 * 8 + line), first_dimension()))[i % 4];
            q[i / 4][i % 4 * 2] = two_halves(v.x * scale, v.y * scale);
            q[i / 4][i % 4 * 2 + 1] = two_halves(v.z * scale, v.w * scale);
        }
    }

    // Only the first `count` keys get weight, but all must be finite.
    __device__ __forceinline__ void add(const Keys& keys, int count) {
        score(keys);
        __syncthreads();
        if (warp < OCTETS) weigh(count);
        __syncthreads();
        if (warp < LATENT_RANK / 64) add_values(keys);
    }

    // Calls `take(head, d, sums, softmax)` for each four dimensions of each of the block's heads.
    template <class Take>
    __device__ __forceinline__ void finish(Take take) {
        for (int j = 0; j < 2; j++) {
            const float whole = across_lines(total[j], Add{});
            if (warp < OCTETS && line == 0)
                shared.softmax[8 * warp + 2 * quarter + j] = {top[j], whole};
        }
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++) {
            if (warp < LATENT_RANK / 64) {
#pragma unroll
                for (int i = 0; i < 16; i++)
                    shared.sums[2 * quarter + i % 2][64 * warp + line / 2 * 16 + i / 2 * 2 +
                                                     line % 2] = sums[octet][i / 4][i % 4];
            }
            __syncthreads();
#pragma unroll 1
            for (int i = 4 * threadIdx.x; i < 8 * LATENT_RANK; i += 4 * 32 * WARPS) {
                const int own = i / LATENT_RANK, d = i % LATENT_RANK, head = 8 * octet + own;
                take(head, d, *(const float4*)&shared.sums[own][d], shared.softmax[head]);
            }
            __syncthreads();
        }
    }

    __device__ __forceinline__ void score(const Keys& keys) const {
#pragma unroll
        for (int i = 0; i < 2 * OCTETS; i++) {
            const u32 *upper = keys[i % 2 * 2], *lower = keys[i % 2 * 2 + 1], *own = q[i / 2];
            float c[4] = {};
#pragma unroll
            for (int k = 0; k < 8; k += 2)
                multiply_add(c, {upper[k], lower[k], upper[k + 1], lower[k + 1]}, own[k],
                             own[k + 1]);
            shared.scores[warp][i / 2][i % 2][lane] = {c[0], c[1], c[2], c[3]};
        }
    }

    __device__ __forceinline__ void weigh(int count) {
        float scores[KEYS / 8][2] = {}, fades[2];
#pragma unroll
        for (int i = 0; i < 2 * WARPS; i++) {
            const float4 part = shared.scores[i / 2][warp][i % 2][lane];
            float *upper = scores[i % 2 * 2], *lower = scores[i % 2 * 2 + 1];
            upper[0] += part.x, upper[1] += part.y, lower[0] += part.z, lower[1] += part.w;
        }
#pragma unroll
        for (int j = 0; j < 2; j++) {
            float new_top = top[j];
#pragma unroll
            for (int i = 0; i < KEYS / 8; i++) {
                if (line + 8 * i >= count) scores[i][j] = -INFINITY;
                new_top = fmaxf(new_top, scores[i][j]);
            }
            new_top = across_lines(new_top, Larger{});
            fades[j] = __expf(top[j] - new_top);
            top[j] = new_top, total[j] *= fades[j];
#pragma unroll
            for (int i = 0; i < KEYS / 8; i++)
                total[j] += scores[i][j] = __expf(scores[i][j] - new_top);
        }
        auto weights = [&](int i) { return transposed(two_halves(scores[i][0], scores[i][1])); };
        shared.weights[warp][lane] = {weights(0), weights(1), weights(2), weights(3)};
        shared.fades[warp][lane] = {fades[0], fades[1]};
    }

    __device__ __forceinline__ void add_values(const Keys& keys) {
        Keys v;
#pragma unroll
        for (int i = 0; i < KEYS; i++) v[i / 8][i % 8] = transposed(keys[i / 8][i % 8]);
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++) {
            const uint4 w = shared.weights[octet][lane];
            const float2 fades = shared.fades[octet][lane];
#pragma unroll
            for (int k = 0; k < 8; k += 2) {
                float (&c)[4] = sums[octet][k / 2];
                c[0] *= fades.x, c[1] *= fades.y, c[2] *= fades.x, c[3] *= fades.y;
                multiply_add(c, {v[0][k], v[0][k + 1], v[1][k], v[1][k + 1]}, w.x, w.y);
                multiply_add(c, {v[2][k], v[2][k + 1], v[3][k], v[3][k + 1]}, w.z, w.w);
            }
        }
    }
};

}  // namespace moe
