// The two recurrences of a gated DeltaNet layer for one sequence's prompt, with the bits of
// deltanet.cu. The state still advances a token at a time: the matrix form would round by where its
// chunks begin, and so by where a prompt is cut or resumed.
#include "reduce.cuh"
#include "tables.h"

using namespace moe;

constexpr int HISTORY = CONV_TAPS - 1;
constexpr int RUN_ROWS = 32;  // that a thread convolves, as in delta_prompt.py
static_assert(RUN_ROWS >= HISTORY, "only the first run may read the old state");

// Grid: (channels / 4 / threads, runs). A thread takes four channels through a run of rows. The
// first run reads the old state, so it is the one to write the new.
extern "C" __global__ void convolve_prompt(Convolution c) {
    const int quad = blockIdx.x * blockDim.x + threadIdx.x, quads = c.channels / 4;
    const int count = c.count, first = blockIdx.y * RUN_ROWS, end = min(first + RUN_ROWS, count);
    if (quad >= quads) return;
    const float4* x = (const float4*)c.x + quad;
    auto state = [&](u8* base) { return (float4*)(base + c.state_offset) + quad; };
    float4 taps[4], window[HISTORY];
    for (int i = 0; i < 4; i++) taps[i] = ((const float4*)c.taps)[4 * quad + i];
    for (int j = 0; j < HISTORY; j++)
        window[j] = first ? x[i64(first - HISTORY + j) * quads] : state(c.rows->state)[j * quads];

    float4 next = x[i64(first) * quads];
    for (int row = first; row < end; row++) {
        const float4 v = next, *w = window;
        u8* snapshot = c.rows[row].snapshot;
        next = x[i64(min(row + 1, end - 1)) * quads];
        auto tap = [](float4 t, float oldest, float older, float old, float input) {
            return silu(fmaf(t.w, input, fmaf(t.z, old, fmaf(t.y, older, t.x * oldest))));
        };
        ((float4*)c.out)[i64(row) * quads + quad] = {
            tap(taps[0], w[0].x, w[1].x, w[2].x, v.x), tap(taps[1], w[0].y, w[1].y, w[2].y, v.y),
            tap(taps[2], w[0].z, w[1].z, w[2].z, v.z), tap(taps[3], w[0].w, w[1].w, w[2].w, v.w)};
        window[0] = window[1], window[1] = window[2], window[2] = v;
        if (snapshot)
            for (int j = 0; j < HISTORY; j++) state(snapshot)[j * quads] = window[j];
    }
    if (first) return;
    for (int j = 0; j < HISTORY; j++)
        state(c.rows->state)[j * quads] =
            end == count ? window[j] : x[i64(count - HISTORY + j) * quads];
}

constexpr int TEAM_VALUES = 8;  // that eight threads keep: 2, 4 or 8
constexpr int BLOCKS = 2;       // on a multiprocessor
constexpr int TEAMS = 16, VALUES = TEAMS * TEAM_VALUES, QUADS = DELTA_DIM / 4;
using Keys = float4[4];  // a thread's 16 of a head's 128

MOE_INLINE float part_of_dot(const Keys& a, const Keys& b) {
    float sums[4];
    for (int i = 0; i < 4; i++)
        sums[i] = fmaf(a[i].w, b[i].w, fmaf(a[i].z, b[i].z, fmaf(a[i].y, b[i].y, a[i].x * b[i].x)));
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// The dot product for the value in this thread's slot 0. Slot j has value (j ^ lane) % TEAM_VALUES,
// so each exchange halves the sums that a thread carries, in the order of `across`.
MOE_INLINE float own_dot(const Keys (&s)[TEAM_VALUES], const Keys& x) {
    float parts[TEAM_VALUES];
#pragma unroll
    for (int j = 0; j < TEAM_VALUES; j++) parts[j] = part_of_dot(s[j], x);
#pragma unroll
    for (int bit = 1; bit < 8; bit *= 2)
#pragma unroll
        for (int j = 0; j < TEAM_VALUES; j += 2 * bit)
            parts[j] += __shfl_xor_sync(WARP, parts[(j + bit) % TEAM_VALUES], bit);
    return parts[0];
}

// Grid: (value_heads * DELTA_DIM / VALUES), with 8 * TEAMS threads. Each key and query that a
// thread reads from shared memory serves TEAM_VALUES values. Each team stages one row of TEAMS.
extern "C" __global__ void __launch_bounds__(8 * TEAMS, BLOCKS) delta_prompt(DeltaRule d) {
    struct alignas(16) Step {
        float keep, rate;
        u8* snapshot;
    };
    __shared__ float4 qk[TEAMS][2][QUADS];
    __shared__ float v[TEAMS][VALUES + 8];  // the padding spreads a warp's teams over the banks
    __shared__ Step steps[TEAMS];
    const int count = d.count, lane = threadIdx.x % 8, team = threadIdx.x / 8;
    const int head = blockIdx.x / (DELTA_DIM / VALUES), first_value = blockIdx.x * VALUES;
    const int key_head = key_head_of(d, head), key_heads = d.key_heads, heads = d.value_heads;
    const int own = team * TEAM_VALUES + lane % TEAM_VALUES;  // of the block's values
    const int row_width = (2 * key_heads + heads) * DELTA_DIM;
    auto column = [&](u8* base, int slot) {
        return (float4*)(base + d.state_offset) + (first_value + (own ^ slot)) * QUADS + lane;
    };
    Keys s[TEAM_VALUES], x;
    auto save = [&](u8* base) {
#pragma unroll
        for (int i = 0; i < 4 * TEAM_VALUES; i++) column(base, i / 4)[i % 4 * 8] = s[i / 4][i % 4];
    };
#pragma unroll
    for (int i = 0; i < 4 * TEAM_VALUES; i++)
        s[i / 4][i % 4] = column(d.rows->state, i / 4)[i % 4 * 8];

    for (int start = 0; start < count; start += TEAMS) {
        const i64 r = min(start + team, count - 1);
        const float* queries = d.qkv + r * row_width + key_head * DELTA_DIM;
        const float* values = d.qkv + r * row_width + 2 * key_heads * DELTA_DIM + first_value;
        if (r + TEAMS < count) {
            prefetch(queries + TEAMS * row_width + lane / 4 * key_heads * DELTA_DIM +
                     lane % 4 * 32);
            prefetch(values + TEAMS * row_width + lane * 32 % VALUES);
        }
        const float alpha = d.alpha[r * heads + head], beta = d.beta[r * heads + head];
        u8* snapshot = d.rows[r].snapshot;
        __syncthreads();
        for (int i = lane; i < VALUES; i += 8) v[team][i] = values[i];
        for (int part = 0; part < 2; part++) {
            for (int i = 0; i < 4; i++)
                x[i] = ((const float4*)queries)[part * key_heads * QUADS + lane + 8 * i];
            const float squares = across<8>(part_of_dot(x, x), Add{});
            const float f = 1.0f / sqrtf((squares + float(d.epsilon)) * (part ? 1 : DELTA_DIM));
            for (int i = 0; i < 4; i++)
                qk[team][part][lane + 8 * i] = {x[i].x * f, x[i].y * f, x[i].z * f, x[i].w * f};
        }
        if (lane == 0)
            steps[team] = {softmax_term(d.decay[head] * softplus(alpha + d.bias[head])),
                           sigmoid(beta), snapshot};
        __syncthreads();

        const int staged = min(TEAMS, count - start);
        for (int t = 0; t < staged; t++) {
            for (int i = 0; i < 4; i++) x[i] = qk[t][1][lane + 8 * i];
            const Step step = steps[t];
            const float keep = step.keep;
            const float own_change = step.rate * (v[t][own] - keep * own_dot(s, x));
#pragma unroll
            for (int j = 0; j < TEAM_VALUES; j++) {
                const float change = j ? __shfl_xor_sync(WARP, own_change, j) : own_change;
                for (int i = 0; i < 4; i++) {
                    const float4 k = x[i], old = s[j][i];
                    s[j][i] = {fmaf(k.x, change, old.x * keep), fmaf(k.y, change, old.y * keep),
                               fmaf(k.z, change, old.z * keep), fmaf(k.w, change, old.w * keep)};
                }
            }
            for (int i = 0; i < 4; i++) x[i] = qk[t][0][lane + 8 * i];
            const float result = own_dot(s, x);
            if (lane < TEAM_VALUES)
                d.out[i64(start + t) * (heads * DELTA_DIM) + (first_value + own)] = result;
            if (step.snapshot) save(step.snapshot);
        }
    }
    save(d.rows->state);
}
