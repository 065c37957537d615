// Storing keys and values, and attention for the rows of a decode step.
#include "attention_split_f32.cuh"
#include "attention_split_halves.cuh"

using namespace moe;

constexpr int PREPARE_WARPS = 4;
constexpr int LANE_DIMS = HEAD_DIM / 32;  // a warp holds a head, with dimension d in lane d % 32
using Head = float[LANE_DIMS];
using SharedHead = float[LANE_DIMS][33];

MOE_INLINE void normalise(Head& x, const float* weight, float epsilon) {
    float squares = 0;
    for (int j = 0; j < LANE_DIMS; j++) squares = fmaf(x[j], x[j], squares);
    const float factor = 1.0f / sqrtf(across<32>(squares, Add{}) / HEAD_DIM + epsilon);
    for (int j = 0; j < LANE_DIMS; j++) x[j] *= weight[32 * j + threadIdx.x % 32] * factor;
}

MOE_INLINE void share(SharedHead& shared, const Head& x) {
    __syncwarp();
    for (int j = 0; j < LANE_DIMS; j++) shared[j][threadIdx.x % 32] = x[j];
    __syncwarp();
}

// Grid: (rows, any number of blocks that share a row's heads). Normalises and rotates queries and
// keys, and stores keys and values.
extern "C" __global__ void __launch_bounds__(32 * PREPARE_WARPS)
    prepare_attention(float* queries, Attention a) {
    __shared__ float2 turns[HEAD_DIM / 2];  // each pair's cosine and sine
    __shared__ SharedHead heads_of_warps[PREPARE_WARPS];
    const i64 r = blockIdx.x;
    const Row& row = a.rows[r];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const int heads = a.heads, kv_heads = a.kv_heads, pairs = a.rotated / 2;
    const float magnitude = a.magnitude, scale = a.scale, epsilon = a.epsilon;
    SharedHead& shared = heads_of_warps[warp];
    for (int pair = threadIdx.x; pair < pairs; pair += 32 * PREPARE_WARPS)
        sine_and_cosine(rope_position(row, pair) * a.frequencies[pair], turns[pair].y,
                        turns[pair].x);
    __syncthreads();

    for (int head = blockIdx.y * PREPARE_WARPS + warp; head < heads + 2 * kv_heads;
         head += gridDim.y * PREPARE_WARPS) {
        const int tile = head - heads;
        const bool is_query = tile < 0, is_value = tile >= kv_heads;
        const float* source = is_query   ? a.q + (r * heads + head) * (1 + a.gated) * HEAD_DIM
                              : is_value ? a.v + (r * kv_heads + tile - kv_heads) * HEAD_DIM
                                         : a.k + (r * kv_heads + tile) * HEAD_DIM;
        Head x;
        for (int j = 0; j < LANE_DIMS; j++) x[j] = source[32 * j + lane];
        if (!is_value) {
            if (const float* weight = is_query ? a.q_norm : a.k_norm) normalise(x, weight, epsilon);
            share(shared, x);
#pragma unroll
            for (int j = 0; j < LANE_DIMS; j++) {
                const int d = 32 * j + lane;
                if (d >= 2 * pairs) break;
                const bool second = a.adjacent ? d % 2 : d >= pairs;
                const u32 twin = a.adjacent ? d ^ 1 : second ? d - pairs : d + pairs;
                const float2 turn = turns[a.adjacent ? d / 2 : second ? d - pairs : d];
                const float other = shared[twin / 32][twin % 32];
                x[j] = fmaf(x[j], turn.x, (second ? other : -other) * turn.y) * magnitude;
            }
        }
        for (int j = 0; j < LANE_DIMS; j++) x[j] = spread(x[j]);
        if (is_query) {
            float* query = queries + (r * heads + head) * HEAD_DIM + lane;
            for (int j = 0; j < LANE_DIMS; j++) query[32 * j] = x[j] * scale;
            continue;
        }
        share(shared, x);
        if (lane < LANE_DIMS)
            Kv::store(kv_tile(a, row, row.position, tile), HEAD_DIM, row.position % PAGE_TOKENS,
                      32 * lane, shared[lane]);
    }
}

constexpr bool IN_F32 = Kv::ID == KvF32::ID;
constexpr int SPLIT_THREADS = IN_F32 ? THREADS : 32 * in_halves::WARPS;
constexpr int SPLIT_BLOCKS = IN_F32 && HEADS_PER_KV <= 8 ? 2 : 1;

// Grid: (splits, kv_heads, rows). The splits take a row's pages in turn, so its sums depend on its
// own length alone. `partials` is [rows, heads, splits, PARTIAL].
extern "C" __global__ void __launch_bounds__(SPLIT_THREADS, SPLIT_BLOCKS)
    attend_split(float* partials, const float* queries, Attention a) {
    if constexpr (IN_F32) attend_in_f32(partials, queries, a);
    else in_halves::attend(partials, queries, a);
}

constexpr int MERGE_THREADS = 64, MOST_SPLITS = 256, LOADS_AT_ONCE = 32;

// Grid: (HEAD_DIM / MERGE_THREADS, heads, rows), with a thread for each dimension.
extern "C" __global__ void merge_splits(const float* partials, int splits, Attention a) {
    __shared__ float factors[MOST_SPLITS];
    const int i = threadIdx.x, position = a.rows[blockIdx.z].position;
    const int used =
        min(splits, position / PAGE_TOKENS + 1 - first_seen(a, position) / PAGE_TOKENS);
    const i64 head = blockIdx.z * a.heads + blockIdx.y;
    partials += head * splits * PARTIAL;
    const float sink = a.sinks ? a.sinks[blockIdx.y] : -INFINITY;
    float2 own[MOST_SPLITS / MERGE_THREADS];  // top scores and totals
    float top = sink, total = 0;
#pragma unroll
    for (int j = 0; j < MOST_SPLITS / MERGE_THREADS; j++) {
        const int s = j * MERGE_THREADS + i;
        own[j] =
            s < used ? *(const float2*)(partials + s * PARTIAL + HEAD_DIM) : float2{-INFINITY, 0};
        top = fmaxf(top, own[j].x);
    }
    top = across_block(top, Larger{}, -INFINITY);
#pragma unroll
    for (int j = 0; j < MOST_SPLITS / MERGE_THREADS; j++) {
        const float factor = factors[j * MERGE_THREADS + i] = softmax_term(own[j].x - top);
        total = fmaf(factor, own[j].y, total);
    }
    total = across_block(total, Add{}, 0.0f) + softmax_term(sink - top);
    const int d = blockIdx.x * MERGE_THREADS + i;
    float sum = 0;
    for (int first = 0; first < used; first += LOADS_AT_ONCE) {
        float x[LOADS_AT_ONCE];
#pragma unroll
        for (int s = 0; s < LOADS_AT_ONCE; s++)
            x[s] = first + s < used ? partials[(first + s) * PARTIAL + d] : 0;
#pragma unroll
        for (int s = 0; s < LOADS_AT_ONCE; s++) sum = fmaf(factors[first + s], x[s], sum);
    }
    write_output(a, head, d, sum / total);
}
