// One row's attention to its chosen positions, by a warp on the tensor cores.
//
// Rows share no keys, so they go from global memory straight to registers, four groups at a step.
// Scores are [entries, heads] and sums [dimensions, heads], which wastes nothing on eight heads.
#pragma once
#include "halves.cuh"
#include "indexer.h"
#include "kv_pieces.cuh"

namespace moe {

// A lane scores two entries of group `line / 2`, and has all four values of group `quarter`. Its
// scores and sums are those of heads `2 * quarter` and the next, in each octet of heads.
struct SelectedWarp {
    static constexpr int STEP = 4 * GROUP_TOKENS, OCTETS = (HEADS_PER_KV + 7) / 8;
    static constexpr int WIDE = HEAD_DIM > 64 ? 2 : 1, OWN = 8 * WIDE;  // pieces and values at once
    static constexpr int KEY_LOADS = HEAD_DIM / 4 / OWN, VALUE_LOADS = HEAD_DIM / 8 / OWN;
    static constexpr float TOP_SLACK = 8;  // by which a score may pass `top` before that is raised
    using Queries = uint4[OCTETS][KEY_LOADS * WIDE][32];  // each lane reads only what it wrote

    Queries& queries;
    const int lane = threadIdx.x % 32, line = lane / 4, quarter = lane % 4;
    Piece keys[KEY_LOADS][2][WIDE], values[VALUE_LOADS][GROUP_TOKENS][WIDE];
    u32 weights[OCTETS][2];
    float sums[OCTETS][HEAD_DIM / 16][4] = {}, top[OCTETS][2], total[OCTETS][2] = {};

    // The first entries, within a step, of the lane's groups.
    __device__ int key_group() const { return line / 2 * GROUP_TOKENS; }
    __device__ int value_group() const { return quarter * GROUP_TOKENS; }

    __device__ __forceinline__ void load_queries(const float* heads) {
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++) {
            const float* own = heads + min(8 * octet + line, HEADS_PER_KV - 1) * HEAD_DIM;
#pragma unroll
            for (int i = 0; i < KEY_LOADS * WIDE; i++) {
                const int d = (i / WIDE * 4 + quarter) * OWN + i % WIDE * 8;
                const float4 x = *(const float4*)(own + d), y = *(const float4*)(own + d + 4);
                const float eight[8] = {x.x, x.y, x.z, x.w, y.x, y.y, y.z, y.w};
                queries[octet][i][lane] = eight_halves(eight);
            }
            top[octet][0] = top[octet][1] = LOWEST_TOP;
        }
    }

    __device__ __forceinline__ void fetch_keys(Place group) {
        const u32 own = group.at + line % 2 * HEAD_DIM + quarter * OWN;
#pragma unroll
        for (int i = 0; i < 2 * KEY_LOADS; i++)
            fetch(keys[i / 2][i % 2], {group.tile, own, i % 2 * 2 * HEAD_DIM + i / 2 * 4 * OWN});
    }

    __device__ __forceinline__ void fetch_values(Place group) {
        const u32 own = group.at + line * OWN;
#pragma unroll
        for (int i = 0; i < GROUP_TOKENS * VALUE_LOADS; i++)
            fetch(values[i / 4][i % 4], {group.tile, own, i % 4 * HEAD_DIM + i / 4 * 8 * OWN});
    }

    // `left` counts the entries from the step's first on.
    __device__ __forceinline__ void score(int left) {
        float even[OCTETS][4] = {}, odd[OCTETS][4] = {};
#pragma unroll
        for (int i = 0; i < KEY_LOADS * WIDE; i++) {
            const uint4 upper = keys[i / WIDE][0][i % WIDE].halves(),
                        lower = keys[i / WIDE][1][i % WIDE].halves();
#pragma unroll
            for (int octet = 0; octet < OCTETS; octet++) {
                const uint4 q = queries[octet][i][lane];
                multiply_add(even[octet], {upper.x, lower.x, upper.y, lower.y}, q.x, q.y);
                multiply_add(odd[octet], {upper.z, lower.z, upper.w, lower.w}, q.z, q.w);
            }
        }
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++) {
#pragma unroll
            for (int j = 0; j < 4; j++) {
                const bool exists = key_group() + line % 2 + j / 2 * 2 < left;
                even[octet][j] = exists ? (even[octet][j] + odd[octet][j]) * LOG2_E : -INFINITY;
            }
            weigh(octet, even[octet]);
        }
    }

    __device__ __forceinline__ void add_values(int left) {
#pragma unroll
        for (int i = 0; i < VALUE_LOADS * WIDE; i++) {
            uint4 v[GROUP_TOKENS];
#pragma unroll
            for (int t = 0; t < GROUP_TOKENS; t++) {
                Piece& piece = values[i / WIDE][t][i % WIDE];
                if (value_group() + t >= left) piece.clear();
                v[t] = piece.halves();
            }
            add_two_dimensions(4 * i, v[0].x, v[1].x, v[2].x, v[3].x);
            add_two_dimensions(4 * i + 1, v[0].y, v[1].y, v[2].y, v[3].y);
            add_two_dimensions(4 * i + 2, v[0].z, v[1].z, v[2].z, v[3].z);
            add_two_dimensions(4 * i + 3, v[0].w, v[1].w, v[2].w, v[3].w);
        }
    }

    __device__ __forceinline__ void store(float* heads) const {
#pragma unroll
        for (int n = 0; n < 2 * OCTETS; n++) {
            const int octet = n / 2, j = n % 2, head = 8 * octet + 2 * quarter + j;
            const float factor = 1 / across_lines(total[octet][j], Add{});
            if (head >= HEADS_PER_KV) continue;
#pragma unroll
            for (int m = 0; m < HEAD_DIM / 16; m += 2) {
                const float *low = sums[octet][m], *high = sums[octet][m + 1];
                const int d = (2 * m / OWN * 8 + line) * OWN + 2 * m % OWN;
                *(float4*)(heads + head * HEAD_DIM + d) = {low[j] * factor, low[2 + j] * factor,
                                                           high[j] * factor, high[2 + j] * factor};
            }
        }
    }

    MOE_INLINE void fetch(Piece* neighbours, Place p) {
        if constexpr (WIDE == 2) fetch_two(neighbours, p, 8);
        else neighbours->fetch(p);
    }

    __device__ __forceinline__ void weigh(int octet, const float (&scores)[4]) {
        const float best[2] = {fmaxf(scores[0], scores[2]), fmaxf(scores[1], scores[3])};
        float (&tops)[2] = top[octet];
        if (__any_sync(WARP, best[0] > tops[0] + TOP_SLACK || best[1] > tops[1] + TOP_SLACK)) {
#pragma unroll
            for (int j = 0; j < 2; j++) {
                const float new_top = fmaxf(tops[j], across_lines(best[j], Larger{}));
                const float fade = power_of_two(tops[j] - new_top);
                tops[j] = new_top, total[octet][j] *= fade;
#pragma unroll
                for (int i = 0; i < HEAD_DIM / 8; i++) sums[octet][i / 2][i % 2 * 2 + j] *= fade;
            }
        }
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const float first = power_of_two(scores[2 * half] - tops[0]),
                        second = power_of_two(scores[2 * half + 1] - tops[1]);
            total[octet][0] += first, total[octet][1] += second;
            weights[octet][half] = transposed(two_halves(first, second));
        }
    }

    // Takes a pair of halves from each of the group's values.
    __device__ __forceinline__ void add_two_dimensions(int m, u32 v0, u32 v1, u32 v2, u32 v3) {
        const u32 a[4] = {__byte_perm(v0, v1, 0x5410), __byte_perm(v0, v1, 0x7632),
                          __byte_perm(v2, v3, 0x5410), __byte_perm(v2, v3, 0x7632)};
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++)
            multiply_add(sums[octet][m], a, weights[octet][0], weights[octet][1]);
    }
};

}  // namespace moe
