// Latent attention: storing latents, and attending to them straight from the KV pages.
#include "latent.cuh"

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
    LatentWarp<2> warp;
    static_assert(LatentWarp<2>::QUERIES == LATENT_PREFILL_QUERIES);
    const int heads = a.heads, count = a.count * heads, start = a.rows[0].position;
    const int first = (gridDim.x - 1 - blockIdx.x) * LATENT_PREFILL_QUERIES;  // the longest first
    auto query = [&](int half) { return min(first + warp.query(half), count - 1); };
    auto index = [&](int half) { return query(half) % heads * a.count + query(half) / heads; };
#pragma unroll
    for (int half = 0; half < 2; half++)
        warp.load_query(half, {latents, turned}, index(half), a.scale);
    const int newest[2] = {start + query(0) / heads, start + query(1) / heads};
    const int length = start + (min(first + LATENT_PREFILL_QUERIES, count) - 1) / heads + 1;
    warp.attend(SeenLatents{a.rows[0].pages, a.page_offset}, 0, 1, length, newest);
#pragma unroll
    for (int half = 0; half < 2; half++)
        if (first + warp.query(half) < count)
            warp.store_sums(half, latents + index(half) * LATENT_RANK, 1 / warp.total[half]);
}

// Grid: (splits, blocks of LATENT_DECODE_HEADS, rows). Split s takes pages s, s + splits and so on,
// so its sums depend on its row's length alone. `partials` has a LATENT_PARTIAL for each split of
// each query.
extern "C" __global__ void __launch_bounds__(LATENT_THREADS, 2)
    attend_latent_split(float* partials, const float* latents, const float* turned, Latent a) {
    const Row& row = a.rows[blockIdx.z];
    const int position = row.position, first = blockIdx.y * LATENT_DECODE_HEADS;
    const int end = min(first + LATENT_DECODE_HEADS, int(a.heads));
    if (blockIdx.x * PAGE_TOKENS > position) return;
    const SeenLatents seen = {row.pages, a.page_offset};
    auto index = [&](int head) { return head * a.count + blockIdx.z; };
    auto partial = [&](int head) {
        return partials + (index(head) * gridDim.x + blockIdx.x) * LATENT_PARTIAL;
    };
    if constexpr (Kv::ID == KvF32::ID) {  // which is chosen for its precision
        for (int head = first + threadIdx.x / 32; head < end; head += LATENT_THREADS / 32) {
            UnroundedWarp<LATENT_WIDTH> warp({latents, turned}, index(head), a.scale);
            warp.attend(seen, blockIdx.x, gridDim.x, position + 1);
            warp.store_sums(partial(head), 1.0f);
            if (threadIdx.x % 32 == 0)
                *(float2*)(partial(head) + LATENT_RANK) = {warp.top, warp.total};
        }
    } else {
        LatentWarp<4> warp;
        static_assert(LatentWarp<4>::QUERIES == LATENT_DECODE_HEADS);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int head = min(first + warp.query(half), end - 1);
            warp.load_query(half, {latents, turned}, index(head), a.scale);
        }
        const int newest[2] = {position, position};
        warp.attend(seen, blockIdx.x, gridDim.x, position + 1, newest);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int head = first + warp.query(half);
            if (head >= end) continue;
            warp.store_sums(half, partial(head), 1.0f);
            if (warp.part() == 0 && warp.lane() % 4 == 0)
                *(float2*)(partial(head) + LATENT_RANK) = {warp.top[half], warp.total[half]};
        }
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
