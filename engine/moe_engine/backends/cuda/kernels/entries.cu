// Compressed attention, and the mixed streams and routing by token that come with it.
#include "entries.h"

#include "latent_step.cuh"
#include "launches.h"
#include "mixed_streams.h"
#include "selection.cuh"

using namespace moe;

// The pointwise ops. Grid: (rows, columns / threads).

struct Angles {
    MOE_INLINE void of(float angle, float& sine, float& cosine) {
        sine_and_cosine(angle, sine, cosine);
    }
};

MOE_INLINE int column() { return blockIdx.y * blockDim.x + threadIdx.x; }

struct StoreInto {
    EntryStore store;
    Entries entries;
};

extern "C" __global__ void copy_columns(int columns, ColumnCopy op) {
    if (column() < columns) apply(op, blockIdx.x, column());
}

extern "C" __global__ void weigh_streams(int columns, StreamWeighing op) {
    if (column() < columns) apply(op, blockIdx.x, column());
}

extern "C" __global__ void sum_streams(int columns, StreamSum op) {
    if (column() < columns) apply(op, blockIdx.x, column());
}

extern "C" __global__ void mix_streams(int columns, StreamMixing op) {
    if (column() < columns) apply(op, blockIdx.x, column());
}

extern "C" __global__ void route_by_token(int columns, TokenRouting op) {
    if (column() < columns) apply(op, blockIdx.x, column());
}

extern "C" __global__ void pool_tokens(int columns, Pooling op) {
    if (column() < columns) apply(op, blockIdx.x, column());
}

extern "C" __global__ void store_entries(int columns, StoreInto op) {
    if (column() < columns) apply<Angles>(op.store, op.entries, blockIdx.x, column());
}

extern "C" __global__ void turn_heads(int columns, HeadTurn op) {
    if (column() < columns) apply<Angles>(op, blockIdx.x, column());
}

// The choice of entries. `scores` is [rows, pitch], and a row's candidates start it.

struct ChoiceAmong {
    EntryChoice choice;
    Entries keys;
};

// Eight values of an index key, from dimension `d` on.
MOE_INLINE void load_index_key(const StoredRow& key, int d, float* out) {
    assume_global(key.tile);
    if (Kv::ID == KvF32::ID) KvF32::load(key.tile, key.dim, 0, key.first + d, out);
    else KvF16::load(key.tile, key.dim, 0, key.first + d, out);
}

// Grid: (any number, rows). A thread takes one candidate at a time, in f32.
extern "C" __global__ void __launch_bounds__(ENTRY_SCORE_THREADS)
    score_entries(float* scores, int pitch, ChoiceAmong op) {
    __shared__ float4 queries[MOST_INDEX_HEADS * INDEX_DIM / 4];
    const EntryChoice& c = op.choice;
    const i64 r = blockIdx.y;
    const Candidates candidates = Candidates::of(c, op.keys, r);
    const int first = blockIdx.x * ENTRY_SCORE_THREADS, heads = c.heads;
    if (candidates.count <= c.kept || first >= candidates.count) return;
    for (int i = threadIdx.x; i < heads * INDEX_DIM / 4; i += ENTRY_SCORE_THREADS)
        queries[i] = ((const float4*)(c.queries + r * heads * INDEX_DIM))[i];
    __syncthreads();
    for (int i = first + threadIdx.x; i < candidates.count; i += gridDim.x * ENTRY_SCORE_THREADS) {
        const StoredRow stored = entry_at(op.keys, c.rows[r], candidate(candidates, i));
        float key[INDEX_DIM], score = 0;
#pragma unroll
        for (int d = 0; d < INDEX_DIM; d += 8) load_index_key(stored, d, key + d);
        for (int h = 0; h < heads; h++) {
            float4 dot = {};
#pragma unroll
            for (int d = 0; d < INDEX_DIM; d += 4) {
                const float4 q = queries[(h * INDEX_DIM + d) / 4];
                dot = {fmaf(q.x, key[d], dot.x), fmaf(q.y, key[d + 1], dot.y),
                       fmaf(q.z, key[d + 2], dot.z), fmaf(q.w, key[d + 3], dot.w)};
            }
            score += c.weights[r * heads + h] * fmaxf((dot.x + dot.y) + (dot.z + dot.w), 0.0f);
        }
        scores[r * pitch + i] = score;
    }
}

// The same on the tensor cores. Grid: (tiles of candidates, rows / warps), with a warp for each
// row. As in `score_groups_prefill`, a lane holds eight neighbouring dimensions of each 32.
extern "C" __global__ void __launch_bounds__(ENTRY_SCORE_THREADS)
    score_entries_prefill(float* scores, int pitch, ChoiceAmong op) {
    constexpr int TILES = INDEX_HEAD_GROUP / 16, STEPS = INDEX_DIM / 16;
    const EntryChoice& c = op.choice;
    const i64 r = blockIdx.y * (ENTRY_SCORE_THREADS / 32) + threadIdx.x / 32;
    if (r >= c.count) return;
    const Candidates candidates = Candidates::of(c, op.keys, r);
    const int lane = threadIdx.x % 32, first = blockIdx.x * ENTRY_SCORE_TILE,
              end = min(first + ENTRY_SCORE_TILE, candidates.count);
    if (candidates.count <= c.kept || first >= end) return;

    for (int group = 0; group < c.heads; group += INDEX_HEAD_GROUP) {
        u32 q[TILES][STEPS][4];
        float weights[TILES][2];
#pragma unroll
        for (int n = 0; n < 2 * TILES; n++) {
            const i64 head = r * c.heads + group + 8 * n + lane / 4;
            weights[n / 2][n % 2] = c.weights[head];
#pragma unroll
            for (int step = 0; step < STEPS; step++) {
                const float4 v = *(const float4*)(c.queries + head * INDEX_DIM + step / 2 * 32 +
                                                  lane % 4 * 8 + step % 2 * 4);
                q[n / 2][step][n % 2] = two_halves(v.x, v.y);
                q[n / 2][step][2 + n % 2] = two_halves(v.z, v.w);
            }
        }
        for (int i = first; i < end; i += 8) {
            const int entry = candidate(candidates, min(i + lane / 4, end - 1));
            const StoredRow stored = entry_at(op.keys, c.rows[r], entry);
            float dots[TILES][4] = {}, key[INDEX_DIM / 4];
#pragma unroll
            for (int d = 0; d < INDEX_DIM; d += 32)
                load_index_key(stored, d + lane % 4 * 8, key + d / 4);
            __syncwarp();
#pragma unroll
            for (int step = 0; step < STEPS; step++) {
                const float* k = key + 4 * step;
#pragma unroll
                for (int tile = 0; tile < TILES; tile++)
                    multiply_add(dots[tile], q[tile][step], two_halves(k[0], k[1]),
                                 two_halves(k[2], k[3]));
            }
            float2 sum = {};
#pragma unroll
            for (int n = 0; n < 2 * TILES; n++) {
                sum.x += weights[n / 2][n % 2] * fmaxf(dots[n / 2][n % 2 * 2], 0.0f);
                sum.y += weights[n / 2][n % 2] * fmaxf(dots[n / 2][n % 2 * 2 + 1], 0.0f);
            }
            for (int bit = 4; bit < 32; bit *= 2) {
                sum.x += __shfl_xor_sync(WARP, sum.x, bit);
                sum.y += __shfl_xor_sync(WARP, sum.y, bit);
            }
            if (lane < 4) {
                float2& both = *(float2*)(scores + r * pitch + i + 2 * lane);
                both = group ? float2{both.x + sum.x, both.y + sum.y} : sum;
            }
        }
    }
}

// Grid: (rows). The ranks of a row's runs follow those of its candidates.
extern "C" __global__ void __launch_bounds__(SELECT_THREADS)
    choose_entries(u32* scores, int pitch, ChoiceAmong op) {
    const EntryChoice& c = op.choice;
    const i64 r = blockIdx.x;
    const Candidates candidates = Candidates::of(c, op.keys, r);
    const int count = candidates.count, runs = (count + RUN_ENTRIES - 1) / RUN_ENTRIES;
    if (count <= c.kept) return;
    u32* ranks = scores + r * pitch;
    int* chosen = c.chosen + r * c.pitch;
    for (int i = threadIdx.x; i < count; i += SELECT_THREADS)
        ranks[i] = rank_of(from_bits(ranks[i]));
    __syncthreads();
    select_best(ranks, count, chosen, c.kept);
    __syncthreads();
    for (int i = threadIdx.x; i < c.kept; i += SELECT_THREADS)
        chosen[i] = candidate(candidates, chosen[i]);
    if (!c.rates_runs || runs <= c.kept_runs) return;
    for (int run = threadIdx.x; run < runs; run += SELECT_THREADS)
        ranks[count + run] = rank_of_run(ranks, run, count);
    __syncthreads();
    select_best(ranks + count, runs, c.runs + r * c.pitch, c.kept_runs);
}

struct AttentionTo {
    EntryAttention layer;
    Entries window, entries;
};

// What turns a query's sums into its result, once the sink has taken its share.
MOE_INLINE float factor_beside(float sink, float top, float total) {
    return 1.0f / (total + exact_exp(sink - top));
}

// Grid: (rows, blocks of ENTRY_STEP_HEADS), for a decode step.
extern "C" __global__ void __launch_bounds__(LATENT_RANK / 2)
    attend_entries_step(const __grid_constant__ AttentionTo op) {
    using Step = LatentStep<LATENT_RANK, ENTRY_STEP_HEADS / 8>;
    const EntryAttention& a = op.layer;
    const SeenEntries seen = SeenEntries::of(a, op.window, op.entries, blockIdx.x);
    const int first = blockIdx.y * ENTRY_STEP_HEADS;
    const int heads = min(ENTRY_STEP_HEADS, int(a.heads) - first);
    float* q = a.q + (blockIdx.x * a.heads + first) * LATENT_RANK;
    const float* sinks = a.sinks + first;
    if constexpr (Kv::ID == KvF32::ID) {  // which is chosen for its precision
        for (int head = threadIdx.x / 32; head < heads; head += Step::WARPS) {
            UnroundedWarp<LATENT_RANK> warp({q, nullptr}, head, a.scale);
            warp.attend(seen, 0, 1, seen.length);
            warp.store_sums(q + head * LATENT_RANK,
                            factor_beside(sinks[head], warp.top, warp.total));
        }
    } else {
        // Finding a key takes two reads, so a thread for each key does that ahead of the steps.
        constexpr int FOUND = LATENT_RANK / 2;
        __shared__ StoredRow found[FOUND];
        __shared__ Step::Shared shared;
        Step step{shared};
        step.load_queries({q, nullptr}, [&](int head) { return min(head, heads - 1); }, a.scale);
        for (int key = 0; key < seen.length; key += Step::KEYS) {
            if (key % FOUND == 0) {
                found[threadIdx.x] = key_at(seen, min(key + threadIdx.x, seen.length - 1));
                __syncthreads();
            }
            Step::Keys keys;
#pragma unroll
            for (int i = 0; i < Step::KEYS / 4; i++) {
                const StoredRow stored = found[key % FOUND + step.line + i / 2 * 8];
                const int d = stored.first + step.first_dimension() + i % 2 * 8;
                float x[8];
                assume_global(stored.tile);
                Kv::load(stored.tile, stored.dim, 0, d, x);
                for (int j = 0; j < 4; j++)
                    keys[i / 2][i % 2 * 4 + j] = two_halves(x[2 * j], x[2 * j + 1]);
            }
            step.add(keys, seen.length - key);
        }
        step.finish([&](int head, int d, float4 sums, float2 softmax) {
            if (head >= heads) return;
            const float f = factor_beside(sinks[head], softmax.x, softmax.y);
            *(float4*)(q + head * LATENT_RANK + d) = {sums.x * f, sums.y * f, sums.z * f,
                                                      sums.w * f};
        });
    }
}

// Grid: (rows, blocks of LATENT_PREFILL_QUERIES heads).
extern "C" __global__ void __launch_bounds__(LATENT_THREADS)
    attend_entries_prefill(const __grid_constant__ AttentionTo op) {
    const EntryAttention& a = op.layer;
    const SeenEntries seen = SeenEntries::of(a, op.window, op.entries, blockIdx.x);
    const int first = blockIdx.y * LATENT_PREFILL_QUERIES,
              end = min(first + LATENT_PREFILL_QUERIES, int(a.heads));
    float* q = a.q + blockIdx.x * a.heads * LATENT_RANK;
    LatentWarp<LATENT_RANK> warp;
#pragma unroll
    for (int half = 0; half < 2; half++)
        warp.load_query(half, {q, nullptr}, min(first + warp.query(half), end - 1), a.scale);
    const int newest[2] = {seen.length - 1, seen.length - 1};
    warp.attend(seen, seen.length, newest);  // after its barriers, no warp reads `q`
#pragma unroll
    for (int half = 0; half < 2; half++)
        if (const int head = first + warp.query(half); head < end)
            warp.store_sums(half, q + head * LATENT_RANK,
                            factor_beside(a.sinks[head], warp.top[half], warp.total[half]));
}
