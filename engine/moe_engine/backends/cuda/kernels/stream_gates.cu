// What a block reads from the residual streams: `read_streams` in ops/streams.py. A stream's
// `width` is a multiple of SPAN. Without `total`, no kernel touches the branch or the injections.
#include "fours.cuh"
#include "matvec.cuh"
#include "rounded.cuh"
#include "scaled_halves.cuh"
#include "streams.h"

using namespace moe;

// A decode step takes two launches. Its rows are the grid's first dimension, so that the blocks
// which read the same weights run together.

// `width` floats in shared memory, behind the room for their rounded form.
MOE_INLINE float* shared_floats(int width) {
    return (float*)(dynamic_shared() + padded_groups(width) * ROUNDED_GROUP_BYTES);
}

// Those floats as an activation, once the whole block has written them.
MOE_INLINE auto shared_input(int width) {
    const auto input = inputs_from([=](int) { return shared_floats(width); }, 1, width);
    __syncthreads();
    input.round();
    return input;
}

// Normalises a stream, and multiplies it by its own columns of the targets. So a target's `out` is
// [rows, streams, outputs], and has yet to be summed over the streams.
// Grid: (rows, streams, the slices of both targets).
extern "C" __global__ void __launch_bounds__(TEAM, 6)
    project_streams(float* normal, const float* x, const float* weight, int width, float epsilon,
                    Targets targets) {
    const int streams = gridDim.y, stream = blockIdx.y, run = blockIdx.x * streams + stream;
    const bool is_second = blockIdx.z >= targets.at[0].blocks;
    const Target target = is_second ? targets.at[1] : targets.at[0];
    const int first = (blockIdx.z - (is_second ? targets.at[0].blocks : 0)) * SLICE_ROWS;
    Slice slice(target.weights, target.format, width, first * streams + stream,
                min(SLICE_ROWS, int(target.rows) - first));
    const u32 own_bytes = slice.row_size;
    slice.row_size *= streams;
    if (const int row = threadIdx.x / 8; row < slice.rows)
        for (u32 at = threadIdx.x % 8 * 128; at < own_bytes; at += 8 * 128)
            prefetch(slice.data + row * slice.row_size + at);

    float* own = shared_floats(width);
    float squares = 0;
#pragma unroll 5
    for (int k = 4 * threadIdx.x; k < width; k += 4 * TEAM) {
        const float4 v = four(x, run, width, k);
        four(own, 0, width, k) = times(v, four(weight, stream, width, k));
        squares += dot(v, v);
    }
    const float factor = 1.0f / sqrtf(across_block(squares, Add{}, 0.0f) / width + epsilon);
    for (int k = 4 * threadIdx.x; k < width; k += 4 * TEAM) {
        const float4 v = four(own, 0, width, k) = times(four(own, 0, width, k), factor);
        if (blockIdx.z == 0) four(normal, run, width, k) = v;
    }
    slice.multiply<1>(shared_input(width), [&](int row, int, float sum) {
        if (target.bias && stream == 0) sum += target.bias[first + row];
        target.out[run * target.rows + first + row] = sum;
    });
}

// Takes what `project_streams` has left. Grid: (rows, width / SLICE_ROWS), with up to four teams
// that take the streams in turn.
extern "C" __global__ void __launch_bounds__(4 * TEAM, 2)
    gate_streams(float* out, float* total, float* shares, const float* normal, const float* low,
                 const float* injections, const u8* up, const float* bias, int format, int rank,
                 int streams, int width) {
    __shared__ float gates[TEAM];  // by stream, then by column
    const int r = blockIdx.x, first = blockIdx.y * SLICE_ROWS, i = threadIdx.x;
    auto slice_of = [&](int s) { return Slice(up, format, rank, s * width + first, SLICE_ROWS); };
    auto summed = [&](const float* parts, int outputs, int k) {
        float sum = 0;
#pragma unroll 4
        for (int s = 0; s < streams; s++) sum += parts[(r * streams + s) * outputs + k];
        return sum;
    };
    const int team = i / TEAM, teams = blockDim.x / TEAM;
    for (int s = team; s < streams; s += teams) slice_of(s).fetch();
    const bool has_gate = i < streams * SLICE_ROWS;
    const int output = i / SLICE_ROWS * width + first + i % SLICE_ROWS;
    const float value = has_gate ? normal[r * streams * width + output] : 0;
    for (int k = i; k < rank; k += blockDim.x)
        shared_floats(rank)[k] = silu(summed(low, rank, k) * (1.0f / streams));
    if (total && blockIdx.y == 0 && i < streams)
        shares[r * streams + i] = stream_share(summed(injections, streams, i), streams);

    const auto input = shared_input(rank);
#pragma unroll 1
    for (int s = team; s < streams; s += teams)
        slice_of(s).multiply<1>(
            input, [&](int row, int, float sum) { gates[s * SLICE_ROWS + row] = sum; });
    __syncthreads();
    if (has_gate) gates[i] = value * sigmoid(bias ? gates[i] + bias[output] : gates[i]);
    __syncthreads();
    if (i >= SLICE_ROWS) return;
    float sum = 0;
    for (int s = 0; s < streams; s++) sum += gates[s * SLICE_ROWS + i];
    out[r * width + first + i] = sum * (1.0f / streams);
    if (total) total[r * width + first + i] = 0;
}

// A prefill multiplies on the tensor cores, and never stores the normalised streams as floats.

// A thread's 16 values of a stream, which `members` threads in whole warps hold. They lie as
// `round_pair` takes them. Those past the stream's end are zeros.
struct Held {
    int member, members, width;
    float4 values[4] = {};

    __device__ int pair_at(int i) const { return (i / 2 * members + member) / 4 * PAIR_DEPTH; }
    __device__ int at(int i) const { return pair_at(i) + i % 2 * GROUP + member % 4 * 4; }
    __device__ bool has(int i) const { return pair_at(i) < width; }
    __device__ float4 load(const float* x, i64 run, int i) const {
        return has(i) ? four(x, run, width, at(i)) : float4{};
    }

    // In each form that is not null. The whole block must take part, and hold one row.
    __device__ __forceinline__ void store(Rounded* rounded, u16* halves, float* scales,
                                          i64 run) const {
        for (int i = 0; rounded && i < 4; i += 2) {
            const float4 pair[2] = {values[i], values[i + 1]};
            round_pair(has(i) ? rounded + run * steps_in(width) : nullptr, pair_at(i), pair);
        }
        if (!halves) return;
        float largest = 0;
        for (int i = 0; i < 4; i++) largest = fmaxf(largest, largest_in(values[i]));
        const float inverse = scale_row(scales, largest);
        for (int i = 0; i < 4; i++)
            if (has(i)) *(uint2*)(halves + run * width + at(i)) = four_halves(values[i], inverse);
    }
};

// Also stores each stream's factor. A block for each row, with as many warps for each stream.
extern "C" __global__ void __launch_bounds__(1024)
    streams_to_operand(Rounded* rounded, u16* halves, float* scales, float* factors, const float* x,
                       const float* weight, int streams, int width, float epsilon) {
    __shared__ float warp_squares[32];
    const int members = blockDim.x / streams, stream = threadIdx.x / members, warps = members / 32;
    const i64 run = i64(blockIdx.x) * streams + stream;
    Held held{int(threadIdx.x) % members, members, width};
    float squares = 0;
    for (int i = 0; i < 4; i++) held.values[i] = held.load(x, run, i);
    for (int i = 0; i < 4; i++) {
        squares += dot(held.values[i], held.values[i]);
        held.values[i] = times(held.values[i], held.load(weight, stream, i));
    }
    warp_squares[threadIdx.x / 32] = across<32>(squares, Add{});
    __syncthreads();
    squares = 0;
    for (int w = 0; w < warps; w++) squares += warp_squares[stream * warps + w];
    const float factor = 1.0f / sqrtf(squares / width + epsilon);
    if (held.member == 0) factors[run] = factor;
    for (int i = 0; i < 4; i++) held.values[i] = times(held.values[i], factor);
    held.store(rounded, halves, scales, run);
}

// Grid: (rows).
extern "C" __global__ void scaled_silu(float* x, int width, float scale) {
    for (int k = 4 * threadIdx.x; k < width; k += 4 * blockDim.x) {
        const float4 v = times(four(x, blockIdx.x, width, k), scale);
        four(x, blockIdx.x, width, k) = times(v, sigmoids(v));
    }
}

// Stores the gated mean in each form that is not null. A block for each row.
extern "C" __global__ void __launch_bounds__(512)
    blend_streams(float* out, Rounded* rounded, u16* halves, float* scales, float* total,
                  float* shares, const float* x, const float* factors, const float* weight,
                  const float* gates, const float* injections, int streams, int width) {
    const i64 r = blockIdx.x, first = r * streams;
    Held held{int(threadIdx.x), int(blockDim.x), width};
    for (int s = 0; s < streams; s++) {
        const float factor = factors[first + s] * (1.0f / streams);
        auto share = [=](float gate) { return __fdividef(factor, 1.0f + __expf(-gate)); };
        float4 stream[4], g[4];
        for (int i = 0; i < 4; i++)
            stream[i] = held.load(x, first + s, i), g[i] = held.load(gates, first + s, i);
        for (int i = 0; i < 4; i++) {
            const float4 gated =
                times(stream[i], {share(g[i].x), share(g[i].y), share(g[i].z), share(g[i].w)});
            held.values[i] = plus(held.values[i], times(gated, held.load(weight, s, i)));
        }
    }
    if (total && held.member < streams)
        shares[first + held.member] = stream_share(injections[first + held.member], streams);
    for (int i = 0; i < 4; i++) {
        if (out && held.has(i)) four(out, r, width, held.at(i)) = held.values[i];
        if (total && held.has(i)) four(total, r, width, held.at(i)) = {};
    }
    held.store(rounded, halves, scales, r);
}
