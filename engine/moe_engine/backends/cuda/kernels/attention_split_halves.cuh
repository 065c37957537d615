// A split of a decode step's attention on the tensor cores, for several rows of a sequence at once.
//
// Pages go from global memory straight to registers, each value to one warp: the warps share out a
// page's keys to score them, and then the values' dimensions. Every warp serves all the queries, in
// tiles of 16. Nothing that a query's sums are made of depends on its place in a tile, and a page
// that it does not see leaves them as they are. So a row has the same bits in any company.
#pragma once
#include "attention_splits.cuh"
#include "kv_pieces.cuh"

namespace moe::in_halves {

constexpr int RUNS = HEAD_DIM / 32;  // of 32 dimensions, which four lanes hold as a piece each
constexpr int WARPS = RUNS < 8 ? RUNS : 8;
constexpr int OCTETS = PAGE_TOKENS / 8;  // of 8 positions
constexpr int OWN_OCTETS = OCTETS / WARPS, OWN_RUNS = RUNS / WARPS;
constexpr int MOST_QUERIES = HEAD_DIM > 256 ? 32 : 64;  // that shared memory has room for
constexpr int ROWS = MOST_QUERIES / HEADS_PER_KV < 8 ? MOST_QUERIES / HEADS_PER_KV : 8;
constexpr int TILES = (ROWS * HEADS_PER_KV + 15) / 16;
// Whether there are registers for the next page's pieces beside this page's decoded ones.
constexpr bool FETCHES_EARLY = HEAD_DIM == 128 || HEAD_DIM == 256;

// Queries and weights lie as the lanes want them for `multiply_add`.
struct alignas(16) Shared {
    uint4 queries[TILES][2 * RUNS][32];
    uint4 weights[TILES][OCTETS / 2][32];
    float by_warp[16 * TILES][WARPS];  // each query's top scores in a page, and at last its totals
};

MOE_INLINE void multiply(float (&c)[4], uint4 a, u32 b0, u32 b1) {
    multiply_add(c, {a.x, a.y, a.z, a.w}, b0, b1);
}

// A lane's piece i of a key starts so far after its first. They come in pairs, for wider loads.
MOE_INLINE int key_dim(int i) { return i / 2 * 64 + i % 2 * 8; }

// Query n is head n % HEADS_PER_KV of the block's row n / HEADS_PER_KV.
struct Split {
    const Attention& a;
    Shared& shared;
    const int start, length, count;  // the first row's position, the last one's + 1, the queries
    const int lane = threadIdx.x % 32, warp = __shfl_sync(WARP, threadIdx.x / 32, 0);
    Piece keys[OWN_OCTETS][RUNS], values[OCTETS][OWN_RUNS];
    float scores[TILES][OWN_OCTETS][4];
    float sums[TILES][4 * OWN_RUNS][4] = {}, top[TILES][2], total[TILES][2] = {};

    __device__ int query(int tile, int half) const { return 16 * tile + 8 * half + lane / 4; }
    __device__ int position(int n) const { return start + n / HEADS_PER_KV; }
    __device__ i64 head(int n) const {
        return (blockIdx.z + n / HEADS_PER_KV) * a.heads + blockIdx.y * HEADS_PER_KV +
               n % HEADS_PER_KV;
    }

    __device__ void load_queries(const float* queries, int tile) {
        const float* upper = queries + head(min(query(tile, 0), count - 1)) * HEAD_DIM;
        const float* lower = queries + head(min(query(tile, 1), count - 1)) * HEAD_DIM;
        auto pair = [](float x, float y) { return two_halves(x * LOG2_E, y * LOG2_E); };
#pragma unroll
        for (int i = 0; i < 2 * OWN_RUNS; i++) {
            const int step = 2 * OWN_RUNS * warp + i,
                      d = key_dim(step / 2) + lane % 4 * 16 + i % 2 * 4;
            const float4 u = *(const float4*)(upper + d), l = *(const float4*)(lower + d);
            shared.queries[tile][step][lane] = {pair(u.x, u.y), pair(l.x, l.y), pair(u.z, u.w),
                                                pair(l.z, l.w)};
        }
        top[tile][0] = top[tile][1] = LOWEST_TOP;
    }

    __device__ void fetch_keys(const u8* tile) {
        const u32 own = (8 * OWN_OCTETS * warp + lane / 4) * HEAD_DIM + lane % 4 * 16;
#pragma unroll
        for (int n = 0; n < OWN_OCTETS; n++)
#pragma unroll
            for (int run = 0; run < RUNS; run += 2)
                fetch_two(keys[n] + run, {tile, own, 8 * n * HEAD_DIM + key_dim(run)}, 8);
    }

    __device__ void fetch_values(const u8* tile) {
        const u32 own = lane / 4 * HEAD_DIM + 32 * OWN_RUNS * warp + lane % 4 * 8;
#pragma unroll
        for (int n = 0; n < OCTETS; n++)
#pragma unroll
            for (int run = 0; run < OWN_RUNS; run++)
                values[n][run].fetch({tile, own, 8 * n * HEAD_DIM + 32 * run});
    }

    // `first` is the page's first position.
    __device__ void score(const uint4 (&k)[OWN_OCTETS][RUNS], int tile, int first) {
        float even[OWN_OCTETS][4] = {}, odd[OWN_OCTETS][4] = {};
#pragma unroll
        for (int run = 0; run < RUNS; run++)
#pragma unroll
            for (int n = 0; n < OWN_OCTETS; n++) {
                multiply(even[n], shared.queries[tile][2 * run][lane], k[n][run].x, k[n][run].y);
                multiply(odd[n], shared.queries[tile][2 * run + 1][lane], k[n][run].z, k[n][run].w);
            }
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int age =
                position(query(tile, half)) - (first + 8 * OWN_OCTETS * warp + lane % 4 * 2);
            float best = LOWEST_TOP;
#pragma unroll
            for (int i = 0; i < 2 * OWN_OCTETS; i++) {
                const int n = i / 2, j = 2 * half + i % 2;
                const bool seen = is_seen(a, age - (8 * n + i % 2));
                scores[tile][n][j] = seen ? even[n][j] + odd[n][j] : -INFINITY;
                best = fmaxf(best, scores[tile][n][j]);
            }
            best = across<4>(best, Larger{});
            if (lane % 4 == 0) shared.by_warp[query(tile, half)][warp] = best;
        }
    }

    __device__ void weigh(int tile) {
        u32 weights[OWN_OCTETS][2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float new_top = top[tile][half];
#pragma unroll
            for (int w = 0; w < WARPS; w++)
                new_top = fmaxf(new_top, shared.by_warp[query(tile, half)][w]);
            const float fade = power_of_two(top[tile][half] - new_top);
            top[tile][half] = new_top, total[tile][half] *= fade;
#pragma unroll
            for (int d = 0; d < 4 * OWN_RUNS; d++)
                sums[tile][d][2 * half] *= fade, sums[tile][d][2 * half + 1] *= fade;
#pragma unroll
            for (int n = 0; n < OWN_OCTETS; n++) {
                const float even = power_of_two(scores[tile][n][2 * half] - new_top),
                            odd = power_of_two(scores[tile][n][2 * half + 1] - new_top);
                total[tile][half] += even + odd;
                weights[n][half] = two_halves(even, odd);
            }
        }
#pragma unroll
        for (int n = 0; n < OWN_OCTETS; n++) {
            const int octet = OWN_OCTETS * warp + n;
            uint2* both = (uint2*)&shared.weights[tile][octet / 2][lane];
            both[octet % 2] = {weights[n][0], weights[n][1]};
        }
    }

    __device__ void add_values(const u32 (&v)[OCTETS][4 * OWN_RUNS], int tile) {
#pragma unroll
        for (int n = 0; n < OCTETS; n += 2)
#pragma unroll
            for (int d = 0; d < 4 * OWN_RUNS; d++)
                multiply(sums[tile][d], shared.weights[tile][n / 2][lane], v[n][d], v[n + 1][d]);
    }

    // A row's splits are numbered from the one that has its oldest page.
    __device__ void store(float* partials, int tile, int half) const {
        const int n = query(tile, half);
        if (n >= count) return;
        const u32 oldest = first_seen(a, position(n)) / PAGE_TOKENS;
        const u32 number = (blockIdx.x + gridDim.x - oldest % gridDim.x) % gridDim.x;
        float* partial = partials + (head(n) * gridDim.x + number) * PARTIAL;
#pragma unroll
        for (int d = 0; d < 4 * OWN_RUNS; d += 2) {
            const float *low = sums[tile][d] + 2 * half, *high = sums[tile][d + 1] + 2 * half;
            const int at = 32 * (OWN_RUNS * warp + d / 4) + lane % 4 * 8 + d % 4 * 2;
            *(float4*)(partial + at) = {low[0], low[1], high[0], high[1]};
        }
        if (warp || lane % 4) return;
        float all = 0;
        for (int w = 0; w < WARPS; w++) all += shared.by_warp[n][w];
        *(float2*)(partial + HEAD_DIM) = {top[tile][half] * LN_2, all};
    }
};

// Split s takes the pages whose number is s modulo the splits. Of each ROWS rows of a sequence, the
// first one's block serves all.
MOE_INLINE void attend(float* partials, const float* queries, const Attention& a) {
    __shared__ Shared shared;
    const Row row = a.rows[blockIdx.z];
    if (u32(row.before) % ROWS) return;
    const int start = row.position, rows = min(int(row.after) + 1, ROWS), length = start + rows;
    const u32 splits = gridDim.x, oldest = first_seen(a, start) / PAGE_TOKENS;
    int first = (oldest + (blockIdx.x + splits - oldest % splits) % splits) * PAGE_TOKENS;
    if (first >= length) return;

    Split s{a, shared, start, length, rows * HEADS_PER_KV};
    auto for_tiles = [&](auto work) {
#pragma unroll
        for (int tile = 0; tile < TILES; tile++)
            if (tile == 0 || 16 * tile < s.count) work(tile);
    };
    const int to_values = a.kv_heads * Kv::tile_bytes(HEAD_DIM);
    const int stride = splits * PAGE_TOKENS;
    const u8* page = kv_tile(a, row, first, blockIdx.y);
    s.fetch_keys(page);
    s.fetch_values(page + to_values);
    for_tiles([&](int tile) { s.load_queries(queries, tile); });
    __syncthreads();

    for (; first < length; first += stride) {
        const int next = first + stride;
        page = kv_tile(a, row, min(next, length - 1), blockIdx.y);

        uint4 k[OWN_OCTETS][RUNS];
#pragma unroll
        for (int i = 0; i < OWN_OCTETS * RUNS; i++)
            k[i / RUNS][i % RUNS] = s.keys[i / RUNS][i % RUNS].halves();
        if (FETCHES_EARLY && next < length) s.fetch_keys(page);
        for_tiles([&](int tile) { s.score(k, tile, first); });
        if (!FETCHES_EARLY && next < length) s.fetch_keys(page);
        __syncthreads();

        for_tiles([&](int tile) { s.weigh(tile); });
        u32 v[OCTETS][4 * OWN_RUNS];
#pragma unroll
        for (int i = 0; i < OCTETS * OWN_RUNS; i++) {
            Piece& fetched = s.values[i / OWN_RUNS][i % OWN_RUNS];
            if (i / OWN_RUNS * 8 >= length - first - s.lane / 4) fetched.clear();
            const uint4 piece = fetched.halves();
            u32* four = v[i / OWN_RUNS] + i % OWN_RUNS * 4;
            four[0] = transposed(piece.x), four[1] = transposed(piece.y);
            four[2] = transposed(piece.z), four[3] = transposed(piece.w);
        }
        if (FETCHES_EARLY && next < length) s.fetch_values(page + to_values);
        __syncthreads();
        for_tiles([&](int tile) { s.add_values(v, tile); });
        if (!FETCHES_EARLY && next < length) s.fetch_values(page + to_values);
    }

    for_tiles([&](int tile) {
        for (int half = 0; half < 2; half++) {
            const float total = across<4>(s.total[tile][half], Add{});
            if (s.lane % 4 == 0) shared.by_warp[s.query(tile, half)][s.warp] = total;
        }
    });
    __syncthreads();
    for_tiles([&](int tile) { s.store(partials, tile, 0), s.store(partials, tile, 1); });
}

}  // namespace moe::in_halves
