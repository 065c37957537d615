// Latent attention: storing latents, and attending to them straight from the KV pages.
#define HEAD_DIM LATENT_WIDTH  // of the tiles that pieces come from
#include "latent_step.cuh"
#include "launches.h"

// After latent.h, which has their width.
#include "kv_pieces.cuh"

using namespace moe;

// One block for each row, of LATENT_RANK threads. Stores the row's latent, and sorts its queries
// by head into their plain parts, unless `plain` is null, and their rotated ones.
extern "C" __global__ void prepare_latent(float* plain, float* turned, Latent a) {
    __shared__ float latent[LATENT_WIDTH], cosines[LATENT_ROTATED / 2], sines[LATENT_ROTATED / 2];
    const i64 r = blockIdx.x;
    const int i = threadIdx.x, d = i % LATENT_ROTATED;
    const Row& row = a.rows[r];
    if (i < LATENT_ROTATED / 2)
        sine_and_cosine(rope_position(row, i) * a.frequencies[i], sines[i], cosines[i]);
    const float* kv = a.kv + r * LATENT_WIDTH;
    const float squares = across_block(kv[i] * kv[i], Add{}, 0.0f);  // which also shares the angles
    auto turn = [&](const float* x) {
        return spread(fmaf(x[d], cosines[d / 2], (d % 2 ? x[d - 1] : -x[d + 1]) * sines[d / 2]));
    };
    latent[i] = spread(kv[i] * a.norm[i] / sqrtf(squares / LATENT_RANK + float(a.epsilon)));
    if (i < LATENT_ROTATED) latent[LATENT_RANK + i] = turn(kv + LATENT_RANK);
    __syncthreads();
    if (i < LATENT_WIDTH / 32)
        Kv::store(latent_tile(a, row, row.position), LATENT_WIDTH, row.position % PAGE_TOKENS,
                  32 * i, latent + 32 * i);

    for (int head = i / LATENT_ROTATED; head < a.heads; head += LATENT_RANK / LATENT_ROTATED) {
        const float* q = a.q + (r * a.heads + head) * (a.plain_dim + LATENT_ROTATED);
        const i64 query = head * a.count + r;
        turned[query * LATENT_ROTATED + d] = turn(q + a.plain_dim);
        if (!plain) continue;
        for (int k = d; k < a.plain_dim; k += LATENT_ROTATED) plain[query * a.plain_dim + k] = q[k];
    }
}

// A thread for each value. For the KV formats that are rotated.
extern "C" __global__ void spread_latents(float* latents) {
    float& value = latents[i64(blockIdx.x) * blockDim.x + threadIdx.x];
    value = spread(value);
}

// One block for each LATENT_PREFILL_QUERIES of a sequence's queries, where query n is head
// n % heads of row n / heads. Replaces `latents`, the queries, with their weighted sums.
extern "C" __global__ void __launch_bounds__(LATENT_THREADS)
    attend_latent_prefill(float* latents, const float* turned, Latent a) {
    LatentWarp<LATENT_WIDTH> warp;
    const int heads = a.heads, count = a.count * heads, start = a.rows[0].position;
    const int first = (gridDim.x - 1 - blockIdx.x) * LATENT_PREFILL_QUERIES;  // the longest first
    auto query = [&](int half) { return min(first + warp.query(half), count - 1); };
    auto index = [&](int half) { return query(half) % heads * a.count + query(half) / heads; };
#pragma unroll
    for (int half = 0; half < 2; half++)
        warp.load_query(half, {latents, turned}, index(half), a.scale);
    const int newest[2] = {start + query(0) / heads, start + query(1) / heads};
    const int length = start + (min(first + LATENT_PREFILL_QUERIES, count) - 1) / heads + 1;
    warp.attend(SeenLatents{a.rows[0].pages, a.page_offset}, length, newest);
#pragma unroll
    for (int half = 0; half < 2; half++)
        if (first + warp.query(half) < count)
            warp.store_sums(half, latents + index(half) * LATENT_RANK, 1 / warp.total[half]);
}

using Step = LatentStep<LATENT_WIDTH, LATENT_STEP_HEADS / 8>;

// A lane's share of a step's keys, on its way from a page.
struct Fetched {
    Piece at[Step::KEYS / 8][2];

    __device__ __forceinline__ void fetch(const Step& step, const u8* tile, int key) {
        const u32 own = (key % PAGE_TOKENS + step.line) * LATENT_WIDTH + step.first_dimension();
#pragma unroll
        for (int i = 0; i < Step::KEYS / 8; i++)
            fetch_two(at[i], {tile, own, 8 * i * LATENT_WIDTH}, 8);
    }

    // Keys from `count` on become zeros.
    __device__ __forceinline__ void decode(Step::Keys& keys, const Step& step, int count) {
#pragma unroll
        for (int i = 0; i < Step::KEYS / 4; i++) {
            Piece& piece = at[i / 2][i % 2];
            if (step.line + i / 2 * 8 >= count) piece.clear();
            const uint4 halves = piece.halves();
            u32* to = keys[i / 2] + i % 2 * 4;
            to[0] = halves.x, to[1] = halves.y, to[2] = halves.z, to[3] = halves.w;
        }
    }
};

// Grid: (splits, blocks of LATENT_STEP_HEADS, rows). Split s takes pages s, s + splits and so on,
// so its sums depend on its row's length alone. `partials` has a LATENT_PARTIAL for each split of
// each query.
extern "C" __global__ void __launch_bounds__(LATENT_WIDTH / 2, 1)
    attend_latent_split(float* partials, const float* latents, const float* turned, Latent a) {
    const Row& row = a.rows[blockIdx.z];
    const int length = row.position + 1, first = blockIdx.y * LATENT_STEP_HEADS;
    const int heads = min(LATENT_STEP_HEADS, int(a.heads) - first);
    if (blockIdx.x * PAGE_TOKENS >= length) return;
    auto index = [&](int head) { return (first + min(head, heads - 1)) * a.count + blockIdx.z; };
    auto partial = [&](int head) {
        return partials + (index(head) * gridDim.x + blockIdx.x) * LATENT_PARTIAL;
    };
    if constexpr (Kv::ID == KvF32::ID) {  // which is chosen for its precision
        for (int head = threadIdx.x / 32; head < heads; head += Step::WARPS) {
            UnroundedWarp<LATENT_WIDTH> warp({latents, turned}, index(head), a.scale);
            warp.attend(SeenLatents{row.pages, a.page_offset}, blockIdx.x, gridDim.x, length);
            warp.store_sums(partial(head), 1.0f);
            if (threadIdx.x % 32 == 0)
                *(float2*)(partial(head) + LATENT_RANK) = {warp.top, warp.total};
        }
    } else {
        __shared__ Step::Shared shared;
        auto after = [&](int key) {
            key += Step::KEYS;
            return key % PAGE_TOKENS ? key : key + (gridDim.x - 1) * PAGE_TOKENS;
        };
        auto tile_of = [&](int key) { return latent_tile(a, row, min(key, length - 1)); };
        Step step{shared};
        Fetched fetched;
        int key = blockIdx.x * PAGE_TOKENS;
        fetched.fetch(step, tile_of(key), key);
        step.load_queries({latents, turned}, index, a.scale);
        for (; key < length; key = after(key)) {
            const u8* next_tile = tile_of(after(key));
            Step::Keys keys;
            fetched.decode(keys, step, length - key);
            if (after(key) < length) fetched.fetch(step, next_tile, after(key));
            step.add(keys, length - key);
        }
        step.finish([&](int head, int d, float4 sums, float2 softmax) {
            if (head >= heads) return;
            *(float4*)(partial(head) + d) = sums;
            if (d == 0) *(float2*)(partial(head) + LATENT_RANK) = softmax;
        });
    }
}

// Grid: (LATENT_RANK / 128, heads, rows), with LATENT_THREADS threads.
extern "C" __global__ void merge_latent_splits(float* latents, const float* partials, int splits,
                                               Latent a) {
    constexpr int WARPS = LATENT_THREADS / 32;
    static_assert(LATENT_MOST_SPLITS <= LATENT_THREADS);
    __shared__ float factors[LATENT_THREADS];
    __shared__ float4 exchange[WARPS][32];
    const int i = threadIdx.x, d = 128 * blockIdx.x + i % 32 * 4;
    const int used = min(splits, int(a.rows[blockIdx.z].position) / PAGE_TOKENS + 1);
    const i64 query = blockIdx.y * a.count + blockIdx.z;
    partials += query * splits * LATENT_PARTIAL;
    const float2 own = i < used ? *(const float2*)(partials + i * LATENT_PARTIAL + LATENT_RANK)
                                : float2{-INFINITY, 0};
    factors[i] = softmax_term(own.x - across_block(own.x, Larger{}, -INFINITY));
    const float total = across_block(factors[i] * own.y, Add{}, 0.0f);
    float4 sum = {};
    auto add = [&](float factor, float4 v) {
        sum = {fmaf(factor, v.x, sum.x), fmaf(factor, v.y, sum.y), fmaf(factor, v.z, sum.z),
               fmaf(factor, v.w, sum.w)};
    };
#pragma unroll 4
    for (int s = i / 32; s < used; s += WARPS)
        add(factors[s], *(const float4*)(partials + s * LATENT_PARTIAL + d));
    exchange[i / 32][i % 32] = sum;
    __syncthreads();
    if (i >= 32) return;
    for (int warp = 1; warp < WARPS; warp++) add(1.0f, exchange[warp][i]);
    *(float4*)(latents + query * LATENT_RANK + d) = {sum.x / total, sum.y / total, sum.z / total,
                                                     sum.w / total};
}

// Grid: (rows, heads). From [heads, rows, width] to [rows, heads, width].
extern "C" __global__ void gather_heads(float* out, const float* by_head, int width) {
    const i64 from = i64(blockIdx.y) * gridDim.x + blockIdx.x,
              to = i64(blockIdx.x) * gridDim.y + blockIdx.y;
    for (int k = threadIdx.x; k < width / 4; k += blockDim.x)
        ((float4*)(out + to * width))[k] = ((const float4*)(by_head + from * width))[k];
}
