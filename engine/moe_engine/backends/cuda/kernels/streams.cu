// Residual streams, and the n-grams that are added to them. Widths are multiples of 4.
#include "fours.cuh"
#include "link.cuh"
#include "streams.h"

using namespace moe;

// Of this block's run in each, by the whole block.
MOE_INLINE float dot_of_runs(const float* a, const float* b, int width) {
    float total = 0;
    for (int k = 4 * threadIdx.x; k < width; k += 4 * blockDim.x)
        total += dot(four(a, blockIdx.x, width, k), four(b, blockIdx.x, width, k));
    return across_block(total, Add{}, 0.0f);
}

// Grid: (rows * streams).
extern "C" __global__ void spread_rows(float* out, const float* x, int streams, int width) {
    for (int k = 4 * threadIdx.x; k < width; k += 4 * blockDim.x)
        four(out, blockIdx.x, width, k) = four(x, blockIdx.x / streams, width, k);
}

// Grid: (runs). The runs take the `weight_rows` rows of the weight in turn.
extern "C" __global__ void grouped_norm(float* out, const float* x, const float* weight,
                                        const float* gate, int weight_rows, int width,
                                        float epsilon) {
    const i64 run = blockIdx.x;
    weight += blockIdx.x % weight_rows * width;
    for (int k = 4 * threadIdx.x; k < width; k += 4 * blockDim.x) prefetch(weight + k);
    const float factor = 1.0f / sqrtf(dot_of_runs(x, x, width) / width + epsilon);
    for (int k = 4 * threadIdx.x; k < width; k += 4 * blockDim.x) {
        const float4 v = times(times(four(x, run, width, k), factor), four(weight, 0, width, k));
        four(out, run, width, k) = gate ? times(v, sigmoids(four(gate, run, width, k))) : v;
    }
}

// Grid: (rows * streams).
extern "C" __global__ void add_to_streams(float* x, const float* total, const float* shares,
                                          int streams, int width) {
    const float share = shares[blockIdx.x];
    for (int k = 4 * threadIdx.x; k < width; k += 4 * blockDim.x) {
        float4& stream = four(x, blockIdx.x, width, k);
        stream = plus(stream, times(four(total, blockIdx.x / streams, width, k), share));
    }
}

// Grid: (rows). Waits until the host has read a decode step's rows of the table into pinned RAM.
extern "C" __global__ void await_table_rows(float* out, const u8* delivery, int width, Link* link,
                                            Mailbox* box, u64 timeout_ns) {
    if (threadIdx.x == 0) await_ticket(link, box, (const u32*)delivery, 1, timeout_ns);
    __syncthreads();
    const uint4* rows = (const uint4*)(delivery + DELIVERY_HEADER_BYTES);
    for (int i = threadIdx.x; i < width / 4; i += blockDim.x)
        ((uint4*)out)[blockIdx.x * width / 4 + i] = load_fresh(rows + blockIdx.x * width / 4 + i);
}

// Grid: (rows * streams).
extern "C" __global__ void gate_by_match(float* out, const float* keys, const float* queries,
                                         const float* value, int streams, int width) {
    const float gate = match_gate(dot_of_runs(keys, queries, width), width);
    for (int k = 4 * threadIdx.x; k < width; k += 4 * blockDim.x)
        four(out, blockIdx.x, width, k) = times(four(value, blockIdx.x / streams, width, k), gate);
}

// Grid: (channels / threads, rows). It only reads the state, which the next kernel then advances.
extern "C" __global__ void add_spaced_convolution(int spacing, Convolution c) {
    const int channel = blockIdx.x * blockDim.x + threadIdx.x;
    const i64 r = blockIdx.y;
    if (channel >= c.channels) return;
    float sum = 0;
    for (int j = 0; j < CONV_TAPS; j++)
        sum += c.taps[channel * CONV_TAPS + j] *
               earlier_input(c, spacing, r, (CONV_TAPS - 1 - j) * spacing)[channel];
    c.out[r * c.channels + channel] += silu(sum);
    if (u8* snapshot = c.rows[r].snapshot)
        keep_inputs(c, spacing, r, snapshot, channel, channel + 1);
}

// Grid: (channels / threads, rows that may start a sequence).
extern "C" __global__ void keep_spaced_inputs(int spacing, Convolution c) {
    const int channel = blockIdx.x * blockDim.x + threadIdx.x;
    const Row& row = c.rows[blockIdx.y];
    if (channel < c.channels && !row.before)
        keep_inputs(c, spacing, blockIdx.y + row.after, row.state, channel, channel + 1);
}
