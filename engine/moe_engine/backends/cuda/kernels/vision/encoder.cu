// The image encoder, which is compiled when the first image arrives. Products and attention take
// halves on the tensor cores and sum in f32. The residual stays f32.
#include "reduce.cuh"
#include "vision.h"

using namespace moe;

// Copies of 16 bytes to shared memory, which from Ampere on run beside the arithmetic.
#if __CUDA_ARCH__ >= 800 && !defined(AS_TURING)
constexpr int STAGES = 3;

MOE_INLINE void start_copy(u16* to, const u16* from) {
    asm volatile(
        "cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(u32(__cvta_generic_to_shared(to))),
        "l"(from)
        : "memory");
}
MOE_INLINE void end_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int Unfinished>
MOE_INLINE void await_groups() {
    asm volatile("cp.async.wait_group %0;" ::"n"(Unfinished) : "memory");
}
#else
constexpr int STAGES = 2;  // so that two blocks fit in Turing's shared memory

MOE_INLINE void start_copy(u16* to, const u16* from) { *(uint4*)to = *(const uint4*)from; }
MOE_INLINE void end_group() {}
template <int Unfinished>
MOE_INLINE void await_groups() {}
#endif

// Two halves, where a value too large for one stays finite.
MOE_INLINE u32 narrowed(float low, float high) {
    return two_halves(fminf(fmaxf(low, -65504.0f), 65504.0f),
                      fminf(fmaxf(high, -65504.0f), 65504.0f));
}

// `gelu` with the card's approximate power and quotient, which are finer than a half.
MOE_INLINE float quick_gelu(float x) {
    return __fdividef(x, 1.0f + power_of_two(x * fmaf(x * x, -0.10294324f, -2.30220819f)));
}

// Grid: (padded rows). The padding is zeros, and `width` is even.
extern "C" __global__ void vision_matrix(u32* __restrict__ out, const u8* __restrict__ data,
                                         int format, int rows, int width, int padded_width) {
    const i64 row = blockIdx.x;
#pragma unroll 4
    for (int k = 2 * threadIdx.x; k < padded_width; k += 2 * blockDim.x) {
        const i64 at = row * width + k;
        out[(row * padded_width + k) / 2] =
            row < rows && k < width
                ? narrowed(stored_weight(data, format, at), stored_weight(data, format, at + 1))
                : 0;
    }
}

// A thread for each value, the padding included.
extern "C" __global__ void vision_vector(float* out, const u8* data, int format, int count,
                                         int padded_count) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < padded_count) out[i] = i < count ? stored_weight(data, format, i) : 0.0f;
}

// Grid: (patches from `first` on), with PATCH_VALUES / 2 threads.
extern "C" __global__ void vision_patches(u32* out, const u8* rgb, int columns, int first) {
    const Patch patch = patch_at(first + blockIdx.x, columns);
    const int k = 2 * threadIdx.x;
    out[(i64(blockIdx.x) * PATCH_VALUES + k) / 2] =
        two_halves(pixel_value(rgb, columns, patch, k), pixel_value(rgb, columns, patch, k + 1));
}

// Grid: (patches).
extern "C" __global__ void vision_positions(float* out, const float* table, int side, int width,
                                            int rows, int columns) {
    const Patch patch = patch_at(blockIdx.x, columns);
    for (int d = threadIdx.x; d < width; d += blockDim.x)
        out[i64(blockIdx.x) * width + d] = table_value(table, side, width, rows, columns, patch, d);
}

// Grid: (rows / 4), with a warp for each row.
extern "C" __global__ void vision_norm(u32* __restrict__ out, const float* __restrict__ x,
                                       const float* __restrict__ weight,
                                       const float* __restrict__ bias, int width, float epsilon) {
    const i64 row = blockIdx.x * 4 + threadIdx.x / 32;
    const int lane = threadIdx.x % 32;
    x += row * width;
    float total = 0, squares = 0;
#pragma unroll 4
    for (int d = lane; d < width; d += 32) total += x[d];
    const float mean = across<32>(total, Add{}) / width;
#pragma unroll 4
    for (int d = lane; d < width; d += 32) squares = fmaf(x[d] - mean, x[d] - mean, squares);
    const float factor = 1.0f / sqrtf(across<32>(squares, Add{}) / width + epsilon);
    auto normed = [&](int d) { return fmaf((x[d] - mean) * factor, weight[d], bias[d]); };
#pragma unroll 3
    for (int d = 2 * lane; d < width; d += 64)
        out[(row * width + d) / 2] = narrowed(normed(d), normed(d + 1));
}

constexpr int TILE = 128, DEPTH = 32;

// Where a row's piece of eight halves lies. Eight neighbouring rows so fall in different banks.
MOE_INLINE int swizzled(int row, int piece) { return row * DEPTH + (piece ^ (row / 2 % 4)) * 8; }

// x [rows, width] times weights [outputs, width], plus a bias. Sizes but `rows` are multiples of
// 32. `out` is f32, or halves after a GELU. Each of 4 warps takes 64 rows by 64 outputs.
// Grid: (tiles of rows in a band, tiles of outputs, bands), so that blocks that run together share
// both operands in L2.
extern "C" __global__ void __launch_bounds__(128, 2)
    vision_product(void* out, const u16* x, const u16* weights, const float* bias, int rows,
                   int outputs, int width, int ending) {
    alignas(128) __shared__ u16 tiles[STAGES][2][TILE * DEPTH];
    const int first_row = (blockIdx.z * gridDim.x + blockIdx.x) * TILE;
    const int first_output = blockIdx.y * TILE, steps = width / DEPTH;
    if (first_row >= rows) return;
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const int m0 = warp / 2 * 64, n0 = warp % 2 * 64;

    auto fetch = [&](int step, int stage) {
        const int piece = threadIdx.x % 4, k = step * DEPTH + 8 * piece;
        if (step < steps) {
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const int line = 32 * i + threadIdx.x / 4;
                start_copy(tiles[stage][0] + swizzled(line, piece),
                           x + i64(min(first_row + line, rows - 1)) * width + k);
                start_copy(tiles[stage][1] + swizzled(line, piece),
                           weights + i64(min(first_output + line, outputs - 1)) * width + k);
            }
        }
        end_group();
    };

    for (int step = 0; step < STAGES - 1; step++) fetch(step, step);

    // The sums start from what they are added to. Read at the end, each value would wait for the
    // store before it.
    float sums[4][8][4] = {};
    auto output_of = [&](int n) { return first_output + n0 + 8 * n + lane % 4 * 2; };
    auto row_of = [&](int part) { return first_row + m0 + 8 * part + lane / 4; };
    if (ending == VISION_ADD) {
#pragma unroll
        for (int part = 0; part < 8; part++) {
            const float* rest = (const float*)out + i64(min(row_of(part), rows - 1)) * outputs;
#pragma unroll
            for (int n = 0; n < 8; n++) {
                const float2 pair = *(const float2*)(rest + min(output_of(n), outputs - 2));
                sums[part / 2][n][part % 2 * 2] = pair.x;
                sums[part / 2][n][part % 2 * 2 + 1] = pair.y;
            }
        }
    }
    if (bias) {
#pragma unroll
        for (int n = 0; n < 8; n++) {
            const float2 offset = *(const float2*)(bias + min(output_of(n), outputs - 2));
#pragma unroll
            for (int i = 0; i < 16; i++) sums[i / 4][n][i % 4] += i % 2 ? offset.y : offset.x;
        }
    }

    for (int step = 0, stage = 0; step < steps; step++, stage = (stage + 1) % STAGES) {
        await_groups<STAGES - 2>();
        __syncthreads();  // this stage is whole, and nobody reads the one before it any more
        fetch(step + STAGES - 1, (stage + STAGES - 1) % STAGES);
#pragma unroll
        for (int piece = 0; piece < 4; piece += 2) {
            u32 a[4][4], b[4][4];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const int row = m0 + 16 * i + lane % 16;
                const int output = n0 + 16 * i + lane % 8 + lane / 16 * 8;
                load_matrices(a[i], tiles[stage][0] + swizzled(row, piece + lane / 16));
                load_matrices(b[i], tiles[stage][1] + swizzled(output, piece + lane / 8 % 2));
            }
#pragma unroll
            for (int m = 0; m < 4; m++)
#pragma unroll
                for (int n = 0; n < 8; n++)
                    multiply_add(sums[m][n], a[m], b[n / 2][n % 2 * 2], b[n / 2][n % 2 * 2 + 1]);
        }
    }

    auto store = [&](auto write) {
#pragma unroll
        for (int part = 0; part < 8; part++) {
            const i64 start = i64(row_of(part)) * outputs;
#pragma unroll
            for (int n = 0; n < 8; n++) {
                const float* pair = sums[part / 2][n] + part % 2 * 2;
                if (row_of(part) < rows && output_of(n) < outputs)
                    write((start + output_of(n)) / 2, pair[0], pair[1]);
            }
        }
    };
    if (ending == VISION_TANH_GELU) {
        store([&](i64 at, float low, float high) {
            ((u32*)out)[at] = narrowed(quick_gelu(low), quick_gelu(high));
        });
    } else if (ending == VISION_EXACT_GELU) {
        store([&](i64 at, float low, float high) {
            ((u32*)out)[at] = narrowed(exact_gelu(low), exact_gelu(high));
        });
    } else {
        store([&](i64 at, float low, float high) { ((float2*)out)[at] = {low, high}; });
    }
}

// Grid: (patches from `first` on). `out` is [3 * heads, patches, VISION_HEAD]: queries, keys and
// values. Queries are scaled for a softmax in base 2.
extern "C" __global__ void vision_heads(u32* __restrict__ out, const float* __restrict__ qkv,
                                        const float* __restrict__ turns, int first, int patches,
                                        int columns, int heads, int dim) {
    const int index = first + blockIdx.x;
    const Patch patch = patch_at(index, columns);
    const float query_scale = 1.44269504f / sqrtf(float(dim));
    for (int i = 2 * threadIdx.x; i < 3 * heads * VISION_HEAD; i += 2 * blockDim.x) {
        const int h = i / VISION_HEAD, d = i % VISION_HEAD;
        const float* head = qkv + (i64(blockIdx.x) * 3 * heads + h) * dim;
        auto value = [&](int d) {
            if (h >= 2 * heads) return head[d];
            return turned_value(head, dim, turns, patch, d) * (h < heads ? query_scale : 1.0f);
        };
        out[((i64(h) * patches + index) * VISION_HEAD + d) / 2] =
            d < dim ? narrowed(value(d), value(d + 1)) : 0;
    }
}

constexpr int KEYS = 64, PIECES = VISION_HEAD / 8, PITCH = VISION_HEAD + 8;

// Patches `first` to `first + rows` attend to all. `out` is [rows, heads, dim].
// Grid: (tiles of queries, heads). A warp takes 32 queries, and a lane four of those.
extern "C" __global__ void __launch_bounds__(128, 2)
    vision_attend(u32* out, const u16* stored, int first, int rows, int patches, int heads,
                  int dim) {
    alignas(16) __shared__ u16 kv[2][2][KEYS][PITCH];
    const int lane = threadIdx.x % 32;
    auto query = [&](int part) {
        return int(blockIdx.x) * TILE + int(threadIdx.x) / 32 * 32 + 8 * part + lane / 4;
    };
    auto vector = [&](int kind, int patch) {
        return stored + (i64(kind * heads + blockIdx.y) * patches + patch) * VISION_HEAD;
    };
    auto fetch = [&](int key) {  // keys past the end repeat the last one, and get no weight
        if (key < patches) {
#pragma unroll
            for (int i = 0; i < KEYS * PIECES; i += 128) {
                const int t = (i + threadIdx.x) / PIECES, d = (i + threadIdx.x) % PIECES * 8;
                for (int part = 0; part < 2; part++)
                    start_copy(&kv[key / KEYS % 2][part][t][d],
                               vector(1 + part, min(key + t, patches - 1)) + d);
            }
        }
        end_group();
    };

    fetch(0);
    u32 q[2][PIECES / 2][4];
    float sums[2][PIECES][4] = {}, top[4], total[4] = {};
#pragma unroll
    for (int part = 0; part < 4; part++) {
        const u32* own = (const u32*)vector(0, first + min(query(part), rows - 1));
#pragma unroll
        for (int d = 0; d < PIECES; d++)
            q[part / 2][d / 2][d % 2 * 2 + part % 2] = own[4 * d + lane % 4];
        top[part] = -INFINITY;
    }

    for (int key = 0; key < patches; key += KEYS) {
        await_groups<0>();
        __syncthreads();
        fetch(key + KEYS);
        const auto &keys = kv[key / KEYS % 2][0], &values = kv[key / KEYS % 2][1];

        float scores[2][KEYS / 8][4] = {};
        u32 b[4];
#pragma unroll
        for (int d = 0; d < PIECES / 2; d++)
#pragma unroll
            for (int n = 0; n < KEYS / 8; n += 2) {
                load_matrices(b,
                              &keys[8 * n + lane % 8 + lane / 16 * 8][16 * d + lane / 8 % 2 * 8]);
#pragma unroll
                for (int m = 0; m < 2; m++) {
                    multiply_add(scores[m][n], q[m][d], b[0], b[1]);
                    multiply_add(scores[m][n + 1], q[m][d], b[2], b[3]);
                }
            }
        if (key + KEYS > patches) {
#pragma unroll
            for (int n = 0; n < KEYS / 8; n++)
#pragma unroll
                for (int i = 0; i < 4; i++)
                    if (key + 8 * n + lane % 4 * 2 + i % 2 >= patches)
                        scores[0][n][i] = scores[1][n][i] = -INFINITY;
        }

        u32 weights[2][KEYS / 16][4];
#pragma unroll
        for (int part = 0; part < 4; part++) {
            const int m = part / 2, at = part % 2 * 2;
            float new_top = top[part];
#pragma unroll
            for (int n = 0; n < KEYS / 8; n++)
                new_top = fmaxf(new_top, fmaxf(scores[m][n][at], scores[m][n][at + 1]));
            new_top = across<4>(new_top, Larger{});
            const float fade = power_of_two(top[part] - new_top);
            top[part] = new_top, total[part] *= fade;
#pragma unroll
            for (int n = 0; n < KEYS / 8; n++) {
                const float even = power_of_two(scores[m][n][at] - new_top);
                const float odd = power_of_two(scores[m][n][at + 1] - new_top);
                total[part] += even + odd;
                weights[m][n / 2][n % 2 * 2 + part % 2] = two_halves(even, odd);
            }
#pragma unroll
            for (int d = 0; d < PIECES; d++) sums[m][d][at] *= fade, sums[m][d][at + 1] *= fade;
        }

#pragma unroll
        for (int n = 0; n < KEYS / 16; n++)
#pragma unroll
            for (int d = 0; d < PIECES; d += 2) {
                load_matrices_transposed(b, &values[16 * n + lane % 16][8 * d + lane / 16 * 8]);
#pragma unroll
                for (int m = 0; m < 2; m++) {
                    multiply_add(sums[m][d], weights[m][n], b[0], b[1]);
                    multiply_add(sums[m][d + 1], weights[m][n], b[2], b[3]);
                }
            }
    }

#pragma unroll
    for (int part = 0; part < 4; part++) {
        const float factor = 1 / across<4>(total[part], Add{});
        u32* to = out + (i64(query(part)) * heads + blockIdx.y) * dim / 2 + lane % 4;
#pragma unroll
        for (int d = 0; d < PIECES; d++)
            if (query(part) < rows && 8 * d < dim)
                to[4 * d] = two_halves(sums[part / 2][d][part % 2 * 2] * factor,
                                       sums[part / 2][d][part % 2 * 2 + 1] * factor);
    }
}
