// How a block of `attend_prefill` brings keys and values to shared memory, and scores the keys.
#pragma once
#include "kv_pieces.cuh"
#include "launches.h"

namespace moe {

// The warps that share a head, each with DIMS of its dimensions.
constexpr int PARTS = (HEAD_DIM + PREFILL_WARP_DIMS - 1) / PREFILL_WARP_DIMS,
              DIMS = HEAD_DIM / PARTS;
constexpr int THREADS = 2 * PREFILL_QUERIES;
constexpr int KEYS = HEAD_DIM < 128 ? 64 : 8192 / HEAD_DIM;  // of a step
constexpr int PIECES = KEYS * HEAD_DIM / 8 / THREADS;        // that a thread moves in a step

// A warp's 16 queries by a step's keys, as `multiply_add` lays them out.
using Scores = float[KEYS / 8][4];

constexpr bool IS_FLOAT = Kv::ID == KvF32::ID || Kv::ID == KvF16::ID;

// Pieces are dealt out to the threads in turn.
MOE_INLINE int piece_token(int i) { return threadIdx.x / (HEAD_DIM / 8) + i * (KEYS / PIECES); }
MOE_INLINE int piece_dim() { return threadIdx.x % (HEAD_DIM / 8) * 8; }

// Where a step's keys or values lie.
struct Step {
    const u8* tile;
    u32 first;  // its first token in the tile

    __device__ Place place(u32 at, int more = 0) const {
        return {tile, first * HEAD_DIM + at, more};
    }
    __device__ Place piece(int i) const { return place(8 * threadIdx.x, 8 * THREADS * i); }
};

// A step's keys or values on their way to shared memory, as halves.
struct Halves {
    struct alignas(16) Shared {
        u16 at[KEYS][HEAD_DIM + 8];
    };
    Piece pieces[PIECES];

    MOE_INLINE uint4* own_piece(Shared& shared, int i) {
        return (uint4*)&shared.at[piece_token(i)][piece_dim()];
    }

    __device__ void fetch(Step step) {
#pragma unroll
        for (int i = 0; i < PIECES; i++) pieces[i].fetch(step.piece(i));
    }

    __device__ void clear_from(int token) {
#pragma unroll
        for (int i = 0; i < PIECES; i++)
            if (piece_token(i) >= token) pieces[i].clear();
    }

    __device__ void store(Shared& shared) const {
#pragma unroll
        for (int i = 0; i < PIECES; i++) *own_piece(shared, i) = pieces[i].halves();
    }
};

// Scores keys as halves.
struct HalfScorer : Halves {
    u32 q[DIMS / 16][4];

    // Floats go straight to shared memory, since there are no registers for them.
    __device__ void fetch(Step step, Shared& shared) {
        if constexpr (Kv::ID == KvF16::ID) {
#pragma unroll
            for (int i = 0; i < PIECES; i++)
                start_copy(own_piece(shared, i), &step.piece(i).entry<uint4>(8));
        } else {
            Halves::fetch(step);
            if (IS_FLOAT) Halves::store(shared);
        }
    }

    __device__ void store(Shared& shared) const {
        if (IS_FLOAT) finish_copies();
        else Halves::store(shared);
    }

    // Takes the lane's upper (0) or lower (1) query, and gives the unit of its scores.
    __device__ float load_query(const float* query, int half, int part) {
#pragma unroll
        for (int d = 0; d < DIMS / 8; d++) {
            const float2 v = *(const float2*)(query + part * DIMS + 8 * d + threadIdx.x % 4 * 2);
            q[d / 2][d % 2 * 2 + half] = two_halves(v.x, v.y);
        }
        return 1;
    }

    __device__ void score(Scores& scores, const Shared& shared, int part) const {
        const int lane = threadIdx.x % 32;
        const u16* own = shared.at[lane % 8 + lane / 16 * 8] + part * DIMS + lane / 8 % 2 * 8;
#pragma unroll
        for (int i = 0; i < KEYS / 2; i++) scores[i / 4][i % 4] = 0;
#pragma unroll
        for (int d = 0; d < DIMS / 16; d++)
#pragma unroll
            for (int n = 0; n < KEYS / 8; n += 2) {
                u32 b[4];
                load_matrices(b, own + 8 * n * (HEAD_DIM + 8) + 16 * d);
                multiply_add(scores[n], q[d], b[0], b[1]);
                multiply_add(scores[n + 1], q[d], b[2], b[3]);
            }
    }
};

// Scores keys whose format is integers with a scale for each run of 32, without decoding them. A
// query is rounded to 16 bits and multiplied a byte at a time. On a GeForce both products together
// take half the time of one in halves.
//
// A product starts from the bits of ROUNDER, and so ends as a float without a conversion. What
// that adds to a score depends on the key alone, and the score starts from its negative.
template <class Format>
struct ByteScorer {
    static constexpr int RUNS = HEAD_DIM / 32, OWN_RUNS = DIMS / 32;
    static constexpr bool IN_BYTES = Format::ID == KvQ8::ID;
    struct alignas(16) TwoKeys {
        float scales[RUNS][2], starts[2][2];  // a start for each part
    };
    struct alignas(16) Shared {
        u8 codes[KEYS][HEAD_DIM + 16];
        TwoKeys pairs[KEYS / 2];
    };
    static_assert(KEYS * RUNS <= THREADS);
    typename Codes<Format>::Stored codes[PIECES];
    u32 scale;
    u32 high[OWN_RUNS][4], low[OWN_RUNS][4];

    // Codes that are bytes already go straight to shared memory, which saves registers.
    __device__ void fetch(Step step, Shared& shared) {
        if constexpr (IN_BYTES) {
            constexpr int PER_KEY = HEAD_DIM / 16;
            u8* own = shared.codes[threadIdx.x / PER_KEY] + threadIdx.x % PER_KEY * 16;
#pragma unroll
            for (int i = 0; i < PIECES / 2; i++)
                start_copy(own + i * (THREADS / PER_KEY) * (HEAD_DIM + 16),
                           &step.place(16 * threadIdx.x, 16 * THREADS * i).entry<uint4>(16));
        } else {
#pragma unroll
            for (int i = 0; i < PIECES; i++) codes[i] = Codes<Format>::fetch(step.piece(i));
        }
        scale = Codes<Format>::fetch_scale(step.place(32 * threadIdx.x % (KEYS * HEAD_DIM)));
    }

    __device__ void store(Shared& shared) const {
        if (IN_BYTES) finish_copies();
#pragma unroll
        for (int i = 0; i < PIECES && !IN_BYTES; i++) {
            const uint2 bytes = Codes<Format>::biased(codes[i]);
            *(uint2*)&shared.codes[piece_token(i)][piece_dim()] = {bytes.x ^ BYTE_SIGNS,
                                                                   bytes.y ^ BYTE_SIGNS};
        }
        const u32 key = threadIdx.x / RUNS, run = threadIdx.x % RUNS;
        if (KEYS * RUNS < THREADS && key >= KEYS) return;
        TwoKeys& pair = shared.pairs[key / 2];
        const float own = from_half(Codes<Format>::scale(scale));
        const float start = across<OWN_RUNS>(own, Add{}) * -(ROUNDER + ROUNDER / 256);
        pair.scales[run][key % 2] = own;
        if (run % OWN_RUNS == 0) pair.starts[run / OWN_RUNS][key % 2] = start;
    }

    __device__ float load_query(const float* query, int half, int part) {
        const float4* own = (const float4*)query + threadIdx.x % 4;
        float largest = 0;
#pragma unroll
        for (int d = 0; d < HEAD_DIM / 16; d++) largest = fmaxf(largest, largest_in(own[4 * d]));
        const Rounding rounding = int8_rounding(across<4>(largest, Larger{}));
        const float factor = 256 * rounding.inverse;
        // With 128 added, the second byte is the nearest, and the first is the rest plus 128.
        auto bits = [&](float x) { return to_bits(fmaf(x, factor, ROUNDER + 128)); };
#pragma unroll
        for (int d = 0; d < DIMS / 16; d++) {
            const float4 v = own[part * DIMS / 4 + 4 * d];
            const u32 left = __byte_perm(bits(v.x), bits(v.y), 0x5140),
                      right = __byte_perm(bits(v.z), bits(v.w), 0x5140);
            high[d / 2][d % 2 * 2 + half] = __byte_perm(left, right, 0x7632);
            low[d / 2][d % 2 * 2 + half] = __byte_perm(left, right, 0x5410) ^ BYTE_SIGNS;
        }
        return rounding.scale;
    }

    __device__ void add_run(float (&scores)[4], int run, u32 b0, u32 b1, float2 scales) const {
        const int bits = to_bits(ROUNDER);
        int highs[4] = {bits, bits, bits, bits}, lows[4] = {bits, bits, bits, bits};
        multiply_add_bytes(highs, high[run], b0, b1);
        multiply_add_bytes(lows, low[run], b0, b1);
#pragma unroll
        for (int j = 0; j < 4; j++) {
            const float dot = fmaf(from_bits(lows[j]), 1.0f / 256, from_bits(highs[j]));
            scores[j] = fmaf(dot, j % 2 ? scales.y : scales.x, scores[j]);
        }
    }

    __device__ void score(Scores& scores, const Shared& shared, int part) const {
        const int lane = threadIdx.x % 32;
        const u8* own = shared.codes[lane % 8] + part * DIMS + lane / 8 * 16;
        const TwoKeys* pairs = shared.pairs + lane % 4;
#pragma unroll
        for (int n = 0; n < KEYS / 8; n++) {
            const float2 start = *(const float2*)pairs[4 * n].starts[part];
            scores[n][0] = scores[n][2] = start.x, scores[n][1] = scores[n][3] = start.y;
#pragma unroll
            for (int run = 0; run < OWN_RUNS; run += 2) {
                u32 b[4];
                load_matrices(b, (const u16*)(own + 8 * n * (HEAD_DIM + 16) + 32 * run));
                const float4 s = *(const float4*)pairs[4 * n].scales[part * OWN_RUNS + run];
                add_run(scores[n], run, b[0], b[1], {s.x, s.y});
                add_run(scores[n], run + 1, b[2], b[3], {s.z, s.w});
            }
        }
    }
};

template <class Format>
struct Scorer : HalfScorer {};
template <>
struct Scorer<KvQ8> : ByteScorer<KvQ8> {};
template <>
struct Scorer<KvQ4> : ByteScorer<KvQ4> {};
template <>
struct Scorer<KvTq3> : ByteScorer<KvTq3> {};

}  // namespace moe
