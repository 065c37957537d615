// The two recurrences of a gated DeltaNet layer, for decoding.
#include "launches.h"
#include "reduce.cuh"
#include "tables.h"

using namespace moe;

constexpr int HISTORY = CONV_TAPS - 1;

// Grid: (channels / threads, rows). A sequence's first thread takes all the rows that read the old
// state, so that it can safely write the new one.
extern "C" __global__ void convolve(Convolution c) {
    const int channel = blockIdx.x * blockDim.x + threadIdx.x;
    const Row* row = c.rows + blockIdx.y;
    const int before = row->before, after = row->after;
    if (channel >= c.channels || (before > 0 && before < HISTORY)) return;
    const float* x = c.x + blockIdx.y * c.channels + channel;
    const float4 taps = ((const float4*)c.taps)[channel];
    auto state = [&](u8* base, int j) {
        return (float*)(base + c.state_offset) + j * c.channels + channel;
    };

    float window[HISTORY];
    for (int j = 0; j < HISTORY; j++)
        window[j] = before ? x[(j - HISTORY) * c.channels] : *state(row->state, j);
    for (int t = 0; t < (before ? 1 : min(HISTORY, after + 1)); t++) {
        const float input = x[t * c.channels];
        c.out[(blockIdx.y + t) * c.channels + channel] = silu(fmaf(
            taps.w, input, fmaf(taps.z, window[2], fmaf(taps.y, window[1], taps.x * window[0]))));
        window[0] = window[1], window[1] = window[2], window[2] = input;
        if (u8* snapshot = row[t].snapshot)
            for (int j = 0; j < HISTORY; j++) *state(snapshot, j) = window[j];
    }
    if (before) return;
    for (int j = 0; j < HISTORY; j++)
        *state(row->state, j) =
            after < HISTORY ? window[j] : x[(after + 1 - HISTORY + j) * c.channels];
}

constexpr int VALUES = DELTA_BLOCK_VALUES, STAGED = 16, QUADS = DELTA_DIM / 4;

MOE_INLINE float dot(const float4 (&a)[4], const float4 (&b)[4]) {
    float sums[4];
    for (int i = 0; i < 4; i++)
        sums[i] = fmaf(a[i].w, b[i].w, fmaf(a[i].z, b[i].z, fmaf(a[i].y, b[i].y, a[i].x * b[i].x)));
    return across<8>((sums[0] + sums[1]) + (sums[2] + sums[3]), Add{});
}

// Grid: (value_heads * DELTA_DIM / VALUES, rows that may start a sequence), with 8 * VALUES
// threads. The values of a head are independent. Eight threads keep one value's 128 keys in
// registers through all of the sequence's rows.
extern "C" __global__ void __launch_bounds__(8 * VALUES) delta_rule(DeltaRule d) {
    __shared__ float4 qk[STAGED][2][QUADS];
    __shared__ float v[STAGED][VALUES], keeps[STAGED], rates[STAGED];
    __shared__ u8* snapshots[STAGED];
    const Row* rows = d.rows + blockIdx.y;
    if (rows->before) return;
    const int count = rows->after + 1, lane = threadIdx.x % 8, team = threadIdx.x / 8;
    const int head = blockIdx.x / (DELTA_DIM / VALUES), first_value = blockIdx.x * VALUES;
    const int key_head = key_head_of(d, head);
    auto column = [&](u8* base) {
        return (float4*)(base + d.state_offset) + (first_value + team) * QUADS + lane;
    };

    float4 s[4], x[4];
    for (int i = 0; i < 4; i++) s[i] = column(rows->state)[8 * i];
    for (int start = 0; start < count; start += STAGED) {
        const i64 r = blockIdx.y + min(start + team, count - 1);  // the row that this team stages
        const float* heads = d.qkv + r * (2 * d.key_heads + d.value_heads) * DELTA_DIM;
        float4 raw[2][4];
        for (int part = 0; part < 2; part++)
            for (int i = 0; i < 4; i++)
                raw[part][i] =
                    ((const float4*)heads)[(part * d.key_heads + key_head) * QUADS + lane + 8 * i];
        const float2 values =
            ((const float2*)(heads + 2 * d.key_heads * DELTA_DIM + first_value))[lane];
        const float alpha = d.alpha[r * d.value_heads + head],
                    beta = d.beta[r * d.value_heads + head];
        __syncthreads();
        for (int part = 0; part < 2; part++) {
            const float f = 1.0f / sqrtf((dot(raw[part], raw[part]) + float(d.epsilon)) *
                                         (part ? 1 : DELTA_DIM));
            for (int i = 0; i < 4; i++)
                qk[team][part][lane + 8 * i] = {raw[part][i].x * f, raw[part][i].y * f,
                                                raw[part][i].z * f, raw[part][i].w * f};
        }
        v[team][2 * lane] = values.x, v[team][2 * lane + 1] = values.y;
        if (lane == 0) {
            keeps[team] = softmax_term(d.decay[head] * softplus(alpha + d.bias[head]));
            rates[team] = sigmoid(beta);
            snapshots[team] = d.rows[r].snapshot;
        }
        __syncthreads();

        for (int t = 0; t < min(STAGED, count - start); t++) {
            for (int i = 0; i < 4; i++) x[i] = qk[t][1][lane + 8 * i];
            const float keep = keeps[t], change = rates[t] * (v[t][team] - keep * dot(s, x));
            for (int i = 0; i < 4; i++) {
                s[i] = {fmaf(x[i].x, change, s[i].x * keep), fmaf(x[i].y, change, s[i].y * keep),
                        fmaf(x[i].z, change, s[i].z * keep), fmaf(x[i].w, change, s[i].w * keep)};
                x[i] = qk[t][0][lane + 8 * i];
            }
            const float out = dot(s, x);
            if (lane == 0)
                d.out[(blockIdx.y + start + t) * d.value_heads * DELTA_DIM + first_value + team] =
                    out;
            if (snapshots[t])
                for (int i = 0; i < 4; i++) column(snapshots[t])[8 * i] = s[i];
        }
    }
    for (int i = 0; i < 4; i++) column(rows->state)[8 * i] = s[i];
}
