// Latent attention for long prompts. A run of latents is expanded to each head's keys and values,
// which halves the arithmetic for a query and a key.
//
// A head's expansion is its plain key and then its value. All products have f16 inputs and f32
// sums, and no result depends on where a tile of rows or a run of keys begins.
#include "formats.h"
#include "halves.cuh"
#include "kv.cuh"
#include "latent.h"
#include "launches.h"

using namespace moe;

// Grid: (a head's groups of weights / threads, heads). A head's part of the matrix has `rows` rows.
// It goes to that head's part of `out`, [heads, expanded_dim, LATENT_RANK], transposed if asked.
extern "C" __global__ void unpack_expansion(u16* out, int expanded_dim, const u8* weights,
                                            int format, int rows, int width, int transposed) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x, groups = width / GROUP;
    const int row = transposed ? i % rows : i / groups;
    const u32 k = GROUP * (transposed ? i / rows : i % groups);
    float w[GROUP];
    with_format(format, [&](auto f) {
        using F = decltype(f);
        const u8* stored = weights + u64(blockIdx.y * rows + row) * row_bytes<F>(width);
        if constexpr (F::IS_FLOAT) {
            for (int j = 0; j < GROUP; j++)
                w[j] = F::value(((const typename F::Stored*)stored)[k + j]);
        } else {
            const Group group = group_of<F>(stored, k / SPAN, k / GROUP % 16);
            for (int j = 0; j < GROUP; j++) w[j] = weight_of<F>(group, j);
        }
    });
    out += blockIdx.y * expanded_dim * LATENT_RANK;
    if (transposed)
        for (int j = 0; j < GROUP; j++) out[(k + j) * LATENT_RANK + row] = to_half(w[j]);
    else
        for (int j = 0; j < GROUP; j += 8)
            *(uint4*)(out + row * LATENT_RANK + k + j) = eight_halves(w + j);
}

// A thread for each 32 values of `out`, [count, LATENT_WIDTH]. The parts that RoPE has turned stay
// in the KV format's rotation, as the queries' do.
extern "C" __global__ void unpack_latents(u16* out, int first_key, int count, Latent a) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    const int key = i / (LATENT_WIDTH / 32), d = i % (LATENT_WIDTH / 32) * 32;
    if (key >= count) return;
    const StoredRow stored = key_at(SeenLatents{a.rows[0].pages, a.page_offset}, first_key + key);
    assume_global(stored.tile);
    float x[32];
    for (int j = 0; j < 32; j += 8)
        Kv::load(stored.tile, stored.dim, 0, stored.first + d + j, x + j);
    if (is_rotated(Kv::ID) && d < LATENT_RANK) rotate(x);
    for (int j = 0; j < 32; j += 8) *(uint4*)(out + 32 * i + j) = eight_halves(x + j);
}

// out[count, outputs] = latents weights^T. Grid: (tiles of keys, tiles of outputs). Each of four
// warps takes 64 keys by 64 outputs.
extern "C" __global__ void __launch_bounds__(EXPANSION_TILE, 2)
    expand_latents(u16* out, const u16* latents, const u16* weights, int count, int outputs) {
    constexpr int DEPTH = 32, PITCH = DEPTH + 8;  // the padding spreads rows over the banks
    alignas(16) __shared__ u16 xs[2][EXPANSION_TILE][PITCH], ws[2][EXPANSION_TILE][PITCH];
    const int lane = threadIdx.x % 32, m0 = threadIdx.x / 64 * 64, n0 = threadIdx.x / 32 % 2 * 64;
    const int first_key = blockIdx.x * EXPANSION_TILE, first_output = blockIdx.y * EXPANSION_TILE;
    // Each 32 rows of weights are dealt out so that a lane ends with eight neighbouring outputs.
    const int line = threadIdx.x / 4, column = threadIdx.x % 4 * 8;
    const int dealt = line % 8 / 2 * 8 + line / 8 * 2 + line % 2;
    auto stage = [&](int b, int k) {
#pragma unroll
        for (int at = 0; at < EXPANSION_TILE; at += 32) {
            const int key = min(first_key + at + line, count - 1);
            start_copy(&xs[b][at + line][column], latents + key * LATENT_WIDTH + k + column);
            start_copy(&ws[b][at + line][column],
                       weights + (first_output + at + dealt) * LATENT_RANK + k + column);
        }
    };

    float sums[4][8][4] = {};
    stage(0, 0);
#pragma unroll 2
    for (int k = 0; k < LATENT_RANK; k += DEPTH) {
        const int b = k / DEPTH % 2;
        finish_copies();
        __syncthreads();
        if (k + DEPTH < LATENT_RANK) stage(b ^ 1, k + DEPTH);
        if (first_key + m0 >= count) continue;
#pragma unroll
        for (int step = 0; step < DEPTH; step += 16) {
            u32 x[4][4], w[4];
#pragma unroll
            for (int m = 0; m < 4; m++)
                load_matrices(x[m], &xs[b][m0 + 16 * m + lane % 16][step + lane / 16 * 8]);
#pragma unroll
            for (int n = 0; n < 8; n += 2) {
                load_matrices(
                    w, &ws[b][n0 + 8 * n + lane % 8 + lane / 16 * 8][step + lane / 8 % 2 * 8]);
#pragma unroll
                for (int m = 0; m < 4; m++) {
                    multiply_add(sums[m][n], x[m], w[0], w[1]);
                    multiply_add(sums[m][n + 1], x[m], w[2], w[3]);
                }
            }
        }
    }

#pragma unroll
    for (int part = 0; part < 8; part++) {
        const i64 key = first_key + m0 + 8 * part + lane / 4;
        if (key >= count) break;
#pragma unroll
        for (int n = 0; n < 8; n += 4) {
            float own[8];
            for (int i = 0; i < 8; i++) own[i] = sums[part / 2][n + i / 2][part % 2 * 2 + i % 2];
            *(uint4*)(out + key * outputs + first_output + n0 + 8 * n + lane % 4 * 8) =
                eight_halves(own);
        }
    }
}

constexpr int KEY_DIM = EXPANDED_PLAIN_DIM + LATENT_ROTATED, VALUE_DIM = EXPANDED_VALUE_DIM;
constexpr int KEYS = 32, THREADS = 2 * EXPANDED_QUERIES;

// Starts to copy a block's rows, DIM wide. Those past `last` repeat that one, and the values past
// `width` repeat the last eight.
template <int DIM, int PITCH>
MOE_INLINE void stage_rows(u16 (*to)[PITCH], int column, const u16* from, int pitch, int width,
                           int last) {
#pragma unroll
    for (int first = 0; first < KEYS; first += THREADS / 8) {
        const int t = first + threadIdx.x / 8;
        const u16* row = from + min(t, last) * pitch;
#pragma unroll
        for (int at = 0; at < DIM; at += 64) {
            const int d = at + threadIdx.x % 8 * 8;
            start_copy(&to[t][column + d], row + min(d, width - 8));
        }
    }
}

// Grid: (blocks of EXPANDED_QUERIES rows, heads). A warp takes 16 rows, and a lane two of those.
//
// Attends to the run of `count` keys from `first_key` on. Until a block has seen its last run,
// `out` has its weighted sums, and `carried` each lane's top score and sum of weights. A head that
// is narrower than the widest is padded.
extern "C" __global__ void __launch_bounds__(THREADS)
    attend_expanded(float* out, float2* carried, const float* turned, const u16* latents,
                    const u16* expanded, int value_dim, int first_key, int count, Latent a) {
    alignas(16) __shared__ u16 keys[KEYS][KEY_DIM + 8], values[KEYS][VALUE_DIM + 8];
    const int lane = threadIdx.x % 32, head = blockIdx.y, heads = a.heads, rows = a.count;
    const int plain_dim = a.plain_dim, pitch = heads * (plain_dim + value_dim);
    const int first = (gridDim.x - 1 - blockIdx.x) * EXPANDED_QUERIES;  // the longest start first
    const int own = first + threadIdx.x / 32 * 16;                      // the warp's first row
    const int start = a.rows[0].position - first_key;  // keys are numbered within the run
    const int length = start + min(first + EXPANDED_QUERIES, rows), end = min(length, count);
    if (length <= 0) return;
    auto row = [&](int half) { return own + lane / 4 + 8 * half; };
    auto query = [&](int half) { return i64(min(row(half), rows - 1)) * heads + head; };

    expanded += head * (plain_dim + value_dim);
    auto stage_keys = [&](int key) {
        const int last = count - 1 - key;
        stage_rows<EXPANDED_PLAIN_DIM>(keys, 0, expanded + i64(key) * pitch, pitch, plain_dim,
                                       last);
        stage_rows<LATENT_ROTATED>(keys, EXPANDED_PLAIN_DIM,
                                   latents + key * LATENT_WIDTH + LATENT_RANK, LATENT_WIDTH,
                                   LATENT_ROTATED, last);
    };
    stage_keys(0);

    u32 q[KEY_DIM / 16][4];
    float sums[VALUE_DIM / 8][4] = {}, top[2] = {-3e38f, -3e38f}, total[2] = {};
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const float scale = a.scale;
        const float* plain = a.q + query(half) * (plain_dim + LATENT_ROTATED) + lane % 4 * 2;
        const float* rest =
            turned + i64(head * rows + min(row(half), rows - 1)) * LATENT_ROTATED + lane % 4 * 2;
#pragma unroll
        for (int d = 0; d < KEY_DIM; d += 8) {
            float2 v = {};
            if (d >= EXPANDED_PLAIN_DIM) v = *(const float2*)(rest + d - EXPANDED_PLAIN_DIM);
            else if (d < plain_dim) v = *(const float2*)(plain + d);
            q[d / 16][d / 8 % 2 * 2 + half] = two_halves(v.x * scale, v.y * scale);
        }
        if (!first_key || row(half) >= rows) continue;
        const float2 softmax = carried[4 * query(half) + lane % 4];
        top[half] = softmax.x, total[half] = softmax.y;
#pragma unroll
        for (int d = 0; d < VALUE_DIM / 8; d++)
            if (8 * d < value_dim) {
                const float2 v = *(float2*)(out + query(half) * value_dim + 8 * d + lane % 4 * 2);
                sums[d][2 * half] = v.x, sums[d][2 * half + 1] = v.y;
            }
    }

    for (int key = 0; key < end; key += KEYS) {
        const bool sees_any = own < rows && key < start + own + 16;
        finish_copies();
        __syncthreads();  // the keys have come, and the last values are spent
        stage_rows<VALUE_DIM>(values, 0, expanded + i64(key) * pitch + plain_dim, pitch, value_dim,
                              count - 1 - key);
        float scores[KEYS / 8][4] = {};
        u32 b[4];
        if (sees_any) {
#pragma unroll
            for (int d = 0; d < KEY_DIM / 16; d++)
#pragma unroll
                for (int n = 0; n < KEYS / 8; n += 2) {
                    load_matrices(
                        b, &keys[8 * n + lane % 8 + lane / 16 * 8][16 * d + lane / 8 % 2 * 8]);
                    multiply_add(scores[n], q[d], b[0], b[1]);
                    multiply_add(scores[n + 1], q[d], b[2], b[3]);
                }
        }
        finish_copies();
        __syncthreads();  // the values have come, and the keys are spent
        if (key + KEYS < end) stage_keys(key + KEYS);
        if (!sees_any) continue;

        if (key + KEYS > start + own) {
#pragma unroll
            for (int i = 0; i < KEYS / 2; i++)
                if (key + i / 4 * 8 + lane % 4 * 2 + i % 2 > start + row(i % 4 / 2))
                    scores[i / 4][i % 4] = -INFINITY;
        }
        u32 weights[KEYS / 16][4];
        float fades[2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float new_top = top[half];
#pragma unroll
            for (int n = 0; n < KEYS / 4; n++)
                new_top = fmaxf(new_top, scores[n / 2][2 * half + n % 2]);
            new_top = across<4>(new_top, Larger{});
            fades[half] = __expf(top[half] - new_top);
            top[half] = new_top, total[half] *= fades[half];
#pragma unroll
            for (int n = 0; n < KEYS / 8; n++) {
                const float even = __expf(scores[n][2 * half] - new_top),
                            odd = __expf(scores[n][2 * half + 1] - new_top);
                total[half] += even + odd;
                weights[n / 2][n % 2 * 2 + half] = two_halves(even, odd);
            }
        }
        if (fades[0] != 1 || fades[1] != 1) {  // seldom, after the first blocks
#pragma unroll
            for (int i = 0; i < VALUE_DIM / 2; i++) sums[i / 4][i % 4] *= fades[i % 4 / 2];
        }
        __syncwarp();  // the lanes may have parted, and the tensor cores need them together
#pragma unroll
        for (int n = 0; n < KEYS / 16; n++)
#pragma unroll
            for (int d = 0; d < VALUE_DIM / 8; d += 2) {
                load_matrices_transposed(b, &values[16 * n + lane % 16][8 * d + lane / 16 * 8]);
                multiply_add(sums[d], weights[n], b[0], b[1]);
                multiply_add(sums[d + 1], weights[n], b[2], b[3]);
            }
    }

#pragma unroll
    for (int half = 0; half < 2; half++) {
        const float whole = across<4>(total[half], Add{}), factor = length > count ? 1 : 1 / whole;
        if (row(half) >= rows) continue;
        carried[4 * query(half) + lane % 4] = {top[half], total[half]};
#pragma unroll
        for (int d = 0; d < VALUE_DIM / 8; d++)
            if (8 * d < value_dim)
                *(float2*)(out + query(half) * value_dim + 8 * d + lane % 4 * 2) = {
                    sums[d][2 * half] * factor, sums[d][2 * half + 1] * factor};
    }
}
