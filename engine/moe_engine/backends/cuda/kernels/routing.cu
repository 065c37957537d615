// Choosing experts, the exchange with the expert service, and adding up the results.
#include "link.cuh"

using namespace moe;

constexpr int MAX_EXPERTS = 1024;

// A better score gives a larger key, and among equal scores so does a lower number. None is 0.
MOE_INLINE u64 rank_key(float score, int expert) {
    const u32 bits = to_bits(fmaxf(score, -3e38f) + 0.0f);  // neither NaN nor -0
    return u64(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | (MAX_EXPERTS - expert);
}

MOE_INLINE int count_above(const u64* keys, int count, u64 key) {
    int above = 0;
#pragma unroll 8
    for (int other = 0; other < count; other++) above += keys[other] > key;
    return above;
}

// Gives the `used` best experts, the best first. The whole block must take part.
//
// The experts are dealt into 32 groups. Whoever is below `used` of the groups' leaders is out, and
// that leaves few more than `used` to be ranked against each other.
MOE_INLINE void choose_best(int* best, const u64* keys, int count, int used) {
    __shared__ u64 leaders[32], finalists[MAX_USED * MAX_EXPERTS / 32], lowest;
    __shared__ int finalist_count;
    const int i = threadIdx.x;
    if (i < 32) {
        u64 leader = 0;
        for (int e = i; e < count; e += 32) leader = Larger{}(leader, keys[e]);
        leaders[i] = leader;
        __syncwarp();
        if (count_above(leaders, 32, leader) == used - 1) lowest = leader, finalist_count = 0;
    }
    __syncthreads();
    for (int e = i; e < count; e += blockDim.x)
        if (keys[e] >= lowest) finalists[atomicAdd(&finalist_count, 1)] = keys[e];
    __syncthreads();
    for (int f = i; f < finalist_count; f += blockDim.x) {
        const int rank = count_above(finalists, finalist_count, finalists[f]);
        if (rank < used) best[rank] = MAX_EXPERTS - u32(finalists[f]);
    }
    __syncthreads();
}

// One block for each row. With a mailbox, also posts the row's choice and activation.
// `choice_bias` and `scales` are [count], or null.
extern "C" __global__ void route(int* experts, float* weights, const float* logits, int count,
                                 int used, int kind, const float* choice_bias,
                                 const float* scales, Mailbox* box, const Link* link,
                                 const float* u, int hidden, int layer) {
    __shared__ float scores[MAX_EXPERTS];
    __shared__ u64 keys[MAX_EXPERTS];
    __shared__ int best[MAX_USED];
    const int row = blockIdx.x, i = threadIdx.x;
    for (int e = i; e < count; e += blockDim.x) {
        const float logit = fmaxf(logits[row * count + e], -3e38f);  // never NaN
        const float score = router_score(logit, kind);
        scores[e] = score, keys[e] = rank_key(choice_bias ? score + choice_bias[e] : score, e);
    }
    if (box)
        for (int k = i; k < hidden / 4; k += blockDim.x)
            ((float4*)activations_of(box))[row * hidden / 4 + k] =
                ((const float4*)u)[row * hidden / 4 + k];
    __syncthreads();
    choose_best(best, keys, count, used);
    if (i < 32) {
        const int expert = best[min(i, used - 1)];
        const float score = scores[expert];
        const float top = choice_bias ? across<32>(score, Larger{}) : scores[best[0]];
        const float term = i >= used ? 0.0f : kind == LOGIT ? exact_exp(score - top) : score;
        float weight = term / across<32>(term, Add{});
        if (scales) weight *= scales[expert];
        int pair = row * used;
        for (int other = 0; other < used; other++) pair += best[other] < expert;
        if (i < used) experts[pair] = expert, weights[pair] = weight;
        if (i < used && box) box->experts[pair] = expert, box->weights[pair] = weight;
    }
    if (!box) return;
    __syncthreads();
    if (i == 0) {
        u32 ticket = link->ticket + 1;
        box->layer = layer;
        __threadfence_system();
        *(volatile u32*)&box->requested[row] = ticket;
    }
}

// Grid: (hidden / threads, rows). `results` is [pairs, hidden], for the pairs that the GPU
// computed.
extern "C" __global__ void add_results(float* total, const float* results, const float* weights,
                                       float scale, int hidden, int used, const Link* link,
                                       Mailbox* box) {
    const int k = blockIdx.x * blockDim.x + threadIdx.x, row = blockIdx.y;
    if (k >= hidden) return;
    float values[MAX_USED], sum = total[row * hidden + k];
#pragma unroll
    for (int i = 0; i < MAX_USED; i++) {
        const int pair = row * used + min(i, used - 1), on_cpu = link->plan.cpu_result[pair];
        const float* from =
            on_cpu ? results_of(box, hidden) + (on_cpu - 1) * hidden : results + pair * hidden;
        values[i] = i < used && on_cpu != SKIPPED ? *(const volatile float*)(from + k) : 0.0f;
    }
#pragma unroll
    for (int i = 0; i < MAX_USED; i++)
        if (i < used) sum = fmaf(scale * weights[row * used + i], values[i], sum);
    total[row * hidden + k] = sum;
}

// One thread, ahead of a copy, under an imitated bus limit.
extern "C" __global__ void pace_copy(Link* link, int downwards, u64 duration_ns) {
    occupy_bus(&link->bus_free_at[downwards], duration_ns);
}
