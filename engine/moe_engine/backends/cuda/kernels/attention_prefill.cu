// Attention for a prefill's rows on the tensor cores, straight from the KV pages.
#include "attention_scores.cuh"

using namespace moe;

static_assert(PARTS <= 2);

// A score may pass a query's top by this much before that is raised, which then seldom happens.
constexpr float TOP_SLACK = 8;

// Weighing after the next fetch gives that more time, but these heads lack the registers for it.
constexpr bool WEIGHS_EARLY = HEAD_DIM == 256;

using Weights = u32[KEYS / 16][4];

// The running softmax of a warp's 16 queries. A lane has a share of two: its `half` 0 and 1.
struct Softmax {
    float unit[2], top[2];  // in exponents of 2
    float total[2], sums[DIMS / 8][4] = {};

    // Whether a query's top is raised depends on its own scores alone.
    __device__ void raise_tops(const Scores& scores) {
        float best[2] = {scores[0][0], scores[0][2]};
#pragma unroll
        for (int i = 0; i < KEYS / 2; i++)
            best[i % 4 / 2] = fmaxf(best[i % 4 / 2], scores[i / 4][i % 4]);
        best[0] *= unit[0], best[1] *= unit[1];
        if (!__any_sync(WARP, best[0] > top[0] + TOP_SLACK || best[1] > top[1] + TOP_SLACK)) return;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const float highest = across<4>(best[half], Larger{});
            const float new_top = highest > top[half] + TOP_SLACK ? highest : top[half];
            const float fade = power_of_two(top[half] - new_top);
            top[half] = new_top, total[half] *= fade;
#pragma unroll
            for (int d = 0; d < DIMS / 8; d++)
                sums[d][2 * half] *= fade, sums[d][2 * half + 1] *= fade;
        }
    }

    __device__ void weigh(Weights& weights, const Scores& scores) {
        raise_tops(scores);
#pragma unroll
        for (int i = 0; i < KEYS / 4; i++) {
            const int half = i % 2;
            const float* pair = scores[i / 2] + 2 * half;
            const float even = power_of_two(fmaf(pair[0], unit[half], -top[half])),
                        odd = power_of_two(fmaf(pair[1], unit[half], -top[half]));
            total[half] += even + odd;
            weights[i / 4][i % 4] = two_halves(even, odd);
        }
    }

    __device__ void add(const Weights& weights, const Halves::Shared& values, int part) {
        const int lane = threadIdx.x % 32;
#pragma unroll
        for (int n = 0; n < KEYS / 16; n++) {
            const u16* own = values.at[16 * n + lane % 16] + part * DIMS + lane / 16 * 8;
#pragma unroll
            for (int d = 0; d < DIMS / 8; d += 2) {
                u32 b[4];
                load_matrices_transposed(b, own + 8 * d);
                multiply_add(sums[d], weights[n], b[0], b[1]);
                multiply_add(sums[d + 1], weights[n], b[2], b[3]);
            }
        }
    }

    // Both point at the lane's first dimension. `gate` is null if there is none.
    __device__ void write(float* out, const float* gate, int half, float factor) const {
        auto result = [&](float sum, float g) {
            return __fdividef(sum * factor, 1 + power_of_two(-LOG2_E * g));
        };
        float2 gates[DIMS / 8];
#pragma unroll
        for (int d = 0; d < DIMS / 8; d++)
            gates[d] = gate ? *(const float2*)(gate + 8 * d) : float2{INFINITY, INFINITY};
#pragma unroll
        for (int d = 0; d < DIMS / 8; d++)
            *(float2*)(out + 8 * d) = {result(sums[d][2 * half], gates[d].x),
                                       result(sums[d][2 * half + 1], gates[d].y)};
    }
};

// Gives both warps of a head the sums of their scores, with the same bits. A barrier comes between
// `give` and `add_other`.
struct Exchange {
    float4 at[KEYS / 8][PARTS > 1 ? THREADS : 1];

    __device__ void give(const Scores& scores) {
        for (int n = 0; n < KEYS / 8; n++)
            at[n][threadIdx.x] = {scores[n][0], scores[n][1], scores[n][2], scores[n][3]};
    }

    __device__ void add_other(Scores& scores) const {
        for (int n = 0; n < KEYS / 8; n++) {
            const float4 other = at[n][threadIdx.x ^ 32];
            scores[n][0] += other.x, scores[n][1] += other.y;
            scores[n][2] += other.z, scores[n][3] += other.w;
        }
    }
};

// `age` is that of the lane's first key in the step, for its query `half`.
MOE_INLINE void hide_unseen(Scores& scores, const Attention& a, int half, int age) {
#pragma unroll
    for (int i = 0; i < KEYS / 4; i++)
        if (!is_seen(a, age - (i / 2 * 8 + i % 2))) scores[i / 2][2 * half + i % 2] = -INFINITY;
}

// Grid: (blocks of `block_queries`, kv_heads). Query n is head n % HEADS_PER_KV of row
// n / HEADS_PER_KV. A warp takes 16 queries, and one without any still moves keys and values. Keys
// come in steps at fixed positions, so a row's result does not depend on how the prompt was cut.
//
// A step's keys and values are fetched while the values of the step before are added. All loads
// start there, since a wait for older loads also waits for any newer ones.
extern "C" __global__ void __launch_bounds__(THREADS, HEAD_DIM < 128 ? 2 : 1)
    attend_prefill(const float* queries, int block_queries, Attention a) {
    __shared__ Scorer<Kv>::Shared shared_keys;
    __shared__ Halves::Shared shared_values;
    __shared__ Exchange exchange;
    const Row row = a.rows[0];
    const u32 warp = __shfl_sync(WARP, threadIdx.x / 32, 0);  // shows the compiler it is uniform
    const int lane = threadIdx.x % 32, part = warp % PARTS, window = a.window;
    const int first = (gridDim.x - 1 - blockIdx.x) * block_queries;  // the longest start first
    const int end = min(first + block_queries, int(a.count) * HEADS_PER_KV);
    const int own = first + warp / PARTS * 16;  // the warp's first query
    auto query = [&](int half) { return own + lane / 4 + 8 * half; };
    auto position = [&](u32 n) { return int(row.position) + int(n / HEADS_PER_KV); };
    auto number = [&](u32 n) { return blockIdx.y * HEADS_PER_KV + n % HEADS_PER_KV; };
    auto head = [&](u32 n) { return n / HEADS_PER_KV * a.heads + number(n); };
    const int length = position(end - 1) + 1;

    Scorer<Kv> scorer;
    Halves values;
    auto step_at = [&](int key) {
        return Step{kv_tile(a, row, key, blockIdx.y), u32(key) % PAGE_TOKENS};
    };
    auto fetch = [&](Step step) {
        scorer.fetch(step, shared_keys);
        values.fetch({step.tile + a.kv_heads * Kv::tile_bytes(HEAD_DIM), step.first});
    };
    int key = first_seen(a, position(first)) / KEYS * KEYS;
    fetch(step_at(key));

    Softmax softmax;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const int n = min(query(half), end - 1);
        const float unit = scorer.load_query(queries + head(n) * HEAD_DIM, half, part);
        softmax.unit[half] = fmaxf(unit * LOG2_E, 1e-30f);  // so that hidden keys stay at -INFINITY
        softmax.top[half] = a.sinks ? a.sinks[number(n)] * LOG2_E : LOWEST_TOP;
        softmax.total[half] = a.sinks && lane % 4 == 0;
    }

    for (; key < length; key += KEYS) {
        scorer.store(shared_keys);
        if (key + KEYS > length) values.clear_from(length - key);
        __syncthreads();
        values.store(shared_values);
        const int least_age = position(own) - (key + KEYS - 1), most_age = position(own + 15) - key;
        const bool sees_some = own < end && most_age >= 0 && least_age < window;
        Scores scores;
        Weights weights;
        auto weigh = [&] {
            if (least_age < 0 || most_age >= window)
                for (int half = 0; half < 2; half++)
                    hide_unseen(scores, a, half, position(query(half)) - key - lane % 4 * 2);
            softmax.weigh(weights, scores);
        };
        if (sees_some) {
            scorer.score(scores, shared_keys, part);
            if constexpr (PARTS > 1) exchange.give(scores);
            if (WEIGHS_EARLY) weigh();
        }
        const Step next = step_at(key + KEYS < length ? key + KEYS : key);
        __syncthreads();
        fetch(next);
        if (!sees_some) continue;
        if constexpr (PARTS > 1) exchange.add_other(scores);
        if (!WEIGHS_EARLY) weigh();
        softmax.add(weights, shared_values, part);
    }
    finish_copies();

    const bool gated = a.gated && !is_rotated(Kv::ID);  // or else by `finish_heads`
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const float factor = 1 / across<4>(softmax.total[half], Add{});
        if (query(half) >= end) continue;
        const i64 at = head(query(half)) * HEAD_DIM, d = part * DIMS + lane % 4 * 2;
        softmax.write(a.out + at + d, gated ? a.q + 2 * at + HEAD_DIM + d : nullptr, half, factor);
    }
}

// Grid: (rows * heads), with a thread for each dimension. Rotates results back, and gates them.
extern "C" __global__ void finish_heads(Attention a) {
    write_output(a, blockIdx.x, threadIdx.x, a.out[i64(blockIdx.x) * HEAD_DIM + threadIdx.x]);
}
