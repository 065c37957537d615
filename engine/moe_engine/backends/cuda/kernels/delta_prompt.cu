// A gated DeltaNet layer over one sequence's prompt, in the chunked (WY) form.
// The convolution is applied as its inputs are read. Products have f16 inputs and f32 sums, and the
// state stays in f32.
//
// With S the state before a chunk, and kept[t] the share of it that is left after row t:
//   error[j]  = rate[j] * (value[j] - kept[j] * S key[j])
//   result[t] = kept[t] * S query[t] + sum of error[j] * to_result[j][t]
//   change[t] = sum of error[j] * to_change[j][t]
//   next S    = kept[last] * S + sum of change[t] key[t]^T
// Only S and the errors depend on earlier chunks, so all else is prepared in parallel.
//
// Keys and queries have unit length and decays are only multiplied, so nothing that is prepared
// exceeds DELTA_CHUNK. The state and the errors are scaled into f16's range, value by value.
#include "halves.cuh"
#include "launches.h"
#include "reduce.cuh"
#include "tables.h"

using namespace moe;

constexpr int HISTORY = CONV_TAPS - 1, CHUNK = DELTA_CHUNK;
constexpr int QUERY = 0, KEY = 1;
constexpr int PITCH = DELTA_DIM + 8;  // of halves; the padding spreads rows over the banks

// A chunk's queries and keys, for a key head.
struct alignas(16) Directions {
    u16 at[2][CHUNK][DELTA_DIM];
};

// What a chunk's rows do to each other, for a value head.
struct alignas(16) Mixing {
    u16 to_result[CHUNK][CHUNK], to_change[CHUNK][CHUNK];
    float kept[CHUNK], rate[CHUNK];
};

static_assert(sizeof(Directions) == DELTA_DIRECTIONS_BYTES && sizeof(Mixing) == DELTA_MIXING_BYTES);

struct Layer {
    Convolution c;
    DeltaRule d;
};

// The convolution's inputs. Rows before the tile's first are in the state, and rows from `end` on
// repeat the last one.
struct Inputs {
    const float *x, *history;
    int channels, end;

    __device__ Inputs(const Convolution& c, int end)
        : x(c.x),
          history((const float*)(c.rows->state + c.state_offset)),
          channels(c.channels),
          end(end) {}

    __device__ const float* row(int r) const {
        const float* at = (r < 0 ? history + HISTORY * channels : x) + min(r, end - 1) * channels;
        assume_global(at);
        return at;
    }
};

MOE_INLINE float convolved(float4 taps, float oldest, float older, float old, float input) {
    const float x = fmaf(taps.w, input, fmaf(taps.z, old, fmaf(taps.y, older, taps.x * oldest)));
    return __fdividef(x, 1 + power_of_two(-1.44269504f * x));
}

// A thread for each channel. `to` gets the convolution's state as it is after `end` rows. It may be
// the sequence's own state, once no other kernel needs that.
extern "C" __global__ void keep_history(u8* to, int end, Convolution c) {
    const int channel = blockIdx.x * blockDim.x + threadIdx.x;
    const Inputs inputs(c, end);
    float* history = (float*)(to + c.state_offset) + channel;
    for (int j = 0; j < HISTORY; j++)
        history[j * inputs.channels] = inputs.row(end - HISTORY + j)[channel];
}

// Where a lane points `load_matrices`, for a product with 16 rows of keys or queries.
MOE_INLINE const u16* as_columns(const u16 (&rows)[CHUNK][PITCH], int d) {
    const int lane = threadIdx.x % 32;
    return &rows[lane % 8 + lane / 16 * 8][d + lane / 8 % 2 * 8];
}

using Dots = float[2][CHUNK][CHUNK];  // of each query or key t with each key j

// By half a warp, whose lane j follows row j's error through the later rows. `out` may be null.
MOE_INLINE void prepare_mixing(Mixing* out, const Dots& dots, float keep, float rate) {
    const int j = threadIdx.x % CHUNK;
    float changes[CHUNK], results[CHUNK], kept = 1, faded = 1;
#pragma unroll
    for (int t = 0; t < CHUNK; t++) {
        float recalled = 0, result = 0;
#pragma unroll
        for (int i = 0; i < t; i++) {
            recalled = fmaf(dots[KEY][t][i], changes[i], recalled);
            result = fmaf(dots[QUERY][t][i], changes[i], result);
        }
        changes[t] = (t == j) - __shfl_xor_sync(WARP, rate, j ^ t) * recalled;
        const float row_keeps = __shfl_xor_sync(WARP, keep, j ^ t);
        if (t > j) faded *= row_keeps;
        else kept *= row_keeps;
        results[t] = faded * fmaf(dots[QUERY][t][t], changes[t], result);
    }
    if (!out) return;
#pragma unroll
    for (int t = 0; t < CHUNK; t++) changes[t] *= faded;
#pragma unroll
    for (int t = 0; t < CHUNK; t += 8) {
        *(uint4*)&out->to_result[j][t] = eight_halves(results + t);
        *(uint4*)&out->to_change[j][t] = eight_halves(changes + t);
    }
    out->kept[j] = kept, out->rate[j] = rate;
}

// Grid: (key_heads, chunks of the rows from `first` to `end`). Each of four warps convolves eight
// rows of queries or keys. Rows past the end neither change the state nor fade it.
extern "C" __global__ void __launch_bounds__(DELTA_PREPARE_THREADS)
    prepare_delta(Directions* directions, Mixing* mixings, int first, int end, Layer layer) {
    alignas(16) __shared__ u16 halves[2][CHUNK][PITCH];
    alignas(16) __shared__ Dots dots;
    const DeltaRule& d = layer.d;
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, part = warp % 2;
    const int key_heads = d.key_heads, heads = d.value_heads, sharing = heads / key_heads;
    const int start = first + blockIdx.y * CHUNK, own = warp / 2 * 8;
    const int quad = (part * key_heads + blockIdx.x) * (DELTA_DIM / 4) + lane;
    const Inputs inputs(layer.c, end);

    float4 x[HISTORY + 8], taps[4];
#pragma unroll
    for (int i = 0; i < HISTORY + 8; i++)
        x[i] = ((const float4*)inputs.row(start + own - HISTORY + i))[quad];
    for (int i = 0; i < 4; i++) taps[i] = ((const float4*)layer.c.taps)[4 * quad + i];
    Directions& out = directions[blockIdx.y * key_heads + blockIdx.x];
#pragma unroll
    for (int t = 0; t < 8; t++) {
        const float4* w = x + t;
        const float4 v = {convolved(taps[0], w[0].x, w[1].x, w[2].x, w[3].x),
                          convolved(taps[1], w[0].y, w[1].y, w[2].y, w[3].y),
                          convolved(taps[2], w[0].z, w[1].z, w[2].z, w[3].z),
                          convolved(taps[3], w[0].w, w[1].w, w[2].w, w[3].w)};
        const float squares = fmaf(v.w, v.w, fmaf(v.z, v.z, fmaf(v.y, v.y, v.x * v.x)));
        const float f = __fdividef(1, sqrtf(across<32>(squares, Add{}) + float(d.epsilon)));
        *(uint2*)&out.at[part][own + t][4 * lane] = *(uint2*)&halves[part][own + t][4 * lane] = {
            two_halves(v.x * f, v.y * f), two_halves(v.z * f, v.w * f)};
    }
    __syncthreads();

    if (warp < 2) {
        float sums[2][4] = {};
#pragma unroll
        for (int k = 0; k < DELTA_DIM; k += 16) {
            u32 a[4], b[4];
            load_matrices(a, &halves[part][lane % 16][k + lane / 16 * 8]);
            load_matrices(b, as_columns(halves[KEY], k));
            multiply_add(sums[0], a, b[0], b[1]);
            multiply_add(sums[1], a, b[2], b[3]);
        }
#pragma unroll
        for (int i = 0; i < 8; i += 2)
            *(float2*)&dots[part][lane / 4 + i % 4 * 4][i / 4 * 8 + lane % 4 * 2] = {
                sums[i / 4][i % 4], sums[i / 4][i % 4 + 1]};
    }
    __syncthreads();

    for (int pair = 2 * warp; pair < sharing; pair += DELTA_PREPARE_THREADS / CHUNK) {
        const int n = pair + lane / CHUNK, row = start + lane % CHUNK;
        const int head = d.grouped ? blockIdx.x * sharing + n : n * key_heads + blockIdx.x;
        float keep = 1, rate = 0;
        if (n < sharing && row < end) {
            const float step = softplus(d.alpha[row * heads + head] + d.bias[head]);
            keep = softmax_term(d.decay[head] * step), rate = sigmoid(d.beta[row * heads + head]);
        }
        prepare_mixing(n < sharing ? mixings + blockIdx.y * heads + head : nullptr, dots, keep,
                       rate);
    }
}

// 16 values by 8 * N columns, across a warp. A lane has a share of two neighbouring values, as the
// tensor cores' sums lie: [n][2 * half + i] is column 8 * n + 2 * (lane % 4) + i of value `half`.
template <int N>
using Sums = float[N][4];

// Powers of two that bring each of the lane's values below 2^11, where DELTA_CHUNK times as much
// still fits f16.
struct Scales {
    float down[2], up[2];

    template <int N>
    __device__ __forceinline__ explicit Scales(const Sums<N>& x) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float largest[2] = {1e-30f, 1e-30f};
#pragma unroll
            for (int i = 0; i < 2 * N; i++)
                largest[i % 2] = fmaxf(largest[i % 2], fabsf(x[i / 2][2 * half + i % 2]));
            const u32 exponent = to_bits(across<4>(fmaxf(largest[0], largest[1]), Larger{})) >> 23;
            up[half] = from_bits((exponent - 10) << 23);
            down[half] = from_bits((254 + 10 - exponent) << 23);
        }
    }

    // Sixteen columns, as the left side of a product.
    __device__ __forceinline__ void convert(u32 (&a)[4], const float (*x)[4]) const {
#pragma unroll
        for (int i = 0; i < 4; i++)
            a[i] = two_halves(x[i / 2][i % 2 * 2] * down[i % 2],
                              x[i / 2][i % 2 * 2 + 1] * down[i % 2]);
    }
};

MOE_INLINE void multiply_mixing(Sums<2>& out, const u32 (&a)[4],
                                const u16 (&mixing)[CHUNK][CHUNK]) {
    u32 b[4];
    load_matrices_transposed(b, &mixing[threadIdx.x % 16][threadIdx.x % 32 / 16 * 8]);
    multiply_add(out[0], a, b[0], b[1]);
    multiply_add(out[1], a, b[2], b[3]);
}

// All that a chunk needs, in shared memory.
struct Staged {
    u16 directions[2][CHUNK][PITCH];
    float inputs[HISTORY + CHUNK][DELTA_DIM + 4];  // of the values' convolution
    Mixing mixing;

    __device__ __forceinline__ void start(const Directions* prepared, const Mixing* own,
                                          const Inputs& all, int first_row, int channel) {
        constexpr int WARPS = DELTA_SCAN_THREADS / 32;
        const int i = threadIdx.x;
#pragma unroll
        for (int part = 0; part < 2; part++)
            start_copy(&directions[part][i / 16][i % 16 * 8], (const uint4*)prepared->at[part] + i);
#pragma unroll
        for (int at = 0; at < HISTORY + CHUNK; at += WARPS)
            if (const int r = at + i / 32; r < HISTORY + CHUNK)
                start_copy(&inputs[r][i % 32 * 4],
                           all.row(first_row - HISTORY + r) + channel + i % 32 * 4);
        if (i < sizeof(Mixing) / 16) start_copy((uint4*)&mixing + i, (const uint4*)own + i);
    }
};

using Value = float[DELTA_DIM];  // of the state

// By the whole block. It writes whole lines, since a snapshot may lie across PCIe.
MOE_INLINE void store_state(Value* out, const Sums<DELTA_DIM / 8>& s, Staged (&spent)[2]) {
    using Lines = float[DELTA_DIM / 2][DELTA_DIM + 8];
    static_assert(sizeof(Lines) <= sizeof(spent));
    Lines& lines = *(Lines*)spent;
    const int i = threadIdx.x;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        __syncthreads();
#pragma unroll
        for (int n = 0; n < DELTA_DIM / 8; n++)
            *(float2*)&lines[i / 4][8 * n + i % 4 * 2] = {s[n][2 * half], s[n][2 * half + 1]};
        __syncthreads();
        for (int line = i / 32; line < DELTA_DIM / 2; line += DELTA_SCAN_THREADS / 32)
            ((float4*)out[2 * line + half])[i % 32] = ((const float4*)lines[line])[i % 32];
    }
}

// Grid: (value_heads). Takes the sequence's state through the prepared rows, and leaves it in `to`.
// Values are independent, so each warp keeps 16 of them in registers.
extern "C" __global__ void __launch_bounds__(DELTA_SCAN_THREADS, 2)
    scan_delta(u8* to, const Directions* directions, const Mixing* mixings, int first, int end,
               Layer layer) {
    __shared__ Staged buffers[2];
    __shared__ float4 taps[DELTA_DIM];
    const DeltaRule& d = layer.d;
    const int lane = threadIdx.x % 32, head = blockIdx.x;
    const int key_heads = d.key_heads, heads = d.value_heads;
    const int value = threadIdx.x / 4 * 2, column = lane % 4 * 2;  // the lane's first of each
    const int channel = (2 * key_heads + head) * DELTA_DIM;
    const Inputs inputs(layer.c, end);
    directions += key_head_of(d, head), mixings += head;
    if (first < end) buffers[0].start(directions, mixings, inputs, first, channel);
    if (threadIdx.x < DELTA_DIM)
        taps[threadIdx.x] = ((const float4*)layer.c.taps)[channel + threadIdx.x];

    auto values_in = [&](u8* state) { return (Value*)(state + d.state_offset) + head * DELTA_DIM; };
    Sums<DELTA_DIM / 8> s;
#pragma unroll
    for (int i = 0; i < DELTA_DIM / 4; i++) {
        const float2 pair = *(float2*)&values_in(d.rows->state)[value + i % 2][i / 2 * 8 + column];
        s[i / 2][i % 2 * 2] = pair.x, s[i / 2][i % 2 * 2 + 1] = pair.y;
    }

    for (int start = first, turn = 0; start < end; start += CHUNK, turn ^= 1) {
        const Staged& chunk = buffers[turn];
        const Scales state_scales(s);
        finish_copies();
        __syncthreads();  // one buffer is full, and the other is free
        directions += key_heads, mixings += heads;
        if (start + CHUNK < end)
            buffers[turn ^ 1].start(directions, mixings, inputs, start + CHUNK, channel);

        Sums<2> recalled[2] = {};  // by queries and by keys
        u32 a[4], b[4];
#pragma unroll
        for (int k = 0; k < DELTA_DIM; k += 16) {
            state_scales.convert(a, s + k / 8);
#pragma unroll
            for (int part = 0; part < 2; part++) {
                load_matrices(b, as_columns(chunk.directions[part], k));
                multiply_add(recalled[part][0], a, b[0], b[1]);
                multiply_add(recalled[part][1], a, b[2], b[3]);
            }
        }

        Sums<2> errors;
#pragma unroll
        for (int n = 0; n < 2; n++) {
            float2 x[HISTORY + 2];
#pragma unroll
            for (int i = 0; i < HISTORY + 2; i++)
                x[i] = *(const float2*)&chunk.inputs[8 * n + column + i][value];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const int half = i / 2, t = 8 * n + column + i % 2;
                auto input = [&](int j) { return half ? x[i % 2 + j].y : x[i % 2 + j].x; };
                const float v =
                    convolved(taps[value + half], input(0), input(1), input(2), input(3));
                const float kept = chunk.mixing.kept[t] * state_scales.up[half];
                errors[n][i] = chunk.mixing.rate[t] * fmaf(-kept, recalled[KEY][n][i], v);
                recalled[QUERY][n][i] *= kept;
            }
        }

        const Scales error_scales(errors);
        Sums<2> results = {}, changes = {};
        error_scales.convert(a, errors);
        multiply_mixing(results, a, chunk.mixing.to_result);
        multiply_mixing(changes, a, chunk.mixing.to_change);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int n = i / 2, row = start + 8 * n + column + i % 2;
            auto result = [&](int half) {
                const int at = 2 * half + i % 2;
                return fmaf(results[n][at], error_scales.up[half], recalled[QUERY][n][at]) *
                       0.08838834764831845f;  // 1 / sqrt(DELTA_DIM)
            };
            if (row < end)
                *(float2*)(d.out + (row * heads + head) * DELTA_DIM + value) = {result(0),
                                                                                result(1)};
            a[i] = two_halves(changes[n][i % 2 * 2], changes[n][i % 2 * 2 + 1]);
        }

        const float kept = chunk.mixing.kept[CHUNK - 1];
#pragma unroll
        for (int k = 0; k < DELTA_DIM; k += 16) {
            Sums<2> added = {};
            load_matrices_transposed(b, &chunk.directions[KEY][lane % 16][k + lane / 16 * 8]);
            multiply_add(added[0], a, b[0], b[1]);
            multiply_add(added[1], a, b[2], b[3]);
#pragma unroll
            for (int i = 0; i < 8; i++) {
                float& own = s[k / 8 + i / 4][i % 4];
                own = fmaf(added[i / 4][i % 4], error_scales.up[i % 4 / 2], own * kept);
            }
        }
    }

    store_state(values_in(to), s, buffers);
}
