// How `int8_gemm` brings a step's activations and weights into shared memory.
#pragma once
#include "group_pairs.cuh"
#include "rounded.cuh"

namespace moe {

// A block has TILE rows of activations and TILE lines of weights, as in int8_gemm.py, and a thread
// for each line.
constexpr int TILE = 128;
constexpr int PARTS = 4;  // of 16 rows, and of 16 lines, that a warp multiplies
constexpr int STEP_PIECES = sizeof(Rounded) / 16;

MOE_INLINE u32 lane() { return threadIdx.x % 32; }

// The shuffle tells the compiler that all lanes agree, so what follows from it costs no registers.
MOE_INLINE u32 warp() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

// DEPTH columns of a tile's activations. To spread over the banks, every second four rows swap a
// pair's groups, and the pairs are padded.
struct XTile {
    static constexpr int PLANE = 2 * TILE + 4;
    uint4 codes[2 * PLANE];  // by pair, row and group
    Factors factors[TILE][2];
};

// The warps take turns at 16 rows each, so that they share a tile that is not full.
MOE_INLINE int row_of_part(int part) { return 32 * part + 16 * (threadIdx.x / 32 % 2); }

// Copies a tile's activations. Four threads have the codes of a row, and one has its factors.
struct Activations {
    const uint4* x;
    int rows;
    // In pieces of 16 bytes. Working these out in each step would cost a tenth of its instructions.
    u32 codes_from[PARTS], factors_from, codes_to;

    // `starts` has the place in x of each row of the tile.
    __device__ __forceinline__ Activations(const Rounded* x, const u32* starts, int rows)
        : x((const uint4*)x), rows(rows) {
        // The two warps that multiply a part copy half of it each.
        const u32 row = row_of_part(0) + threadIdx.x / 64 * 8 + lane() / 4, g = lane() % 4;
        for (int part = 0; part < PARTS; part++)
            codes_from[part] = starts[32 * part + row] * STEP_PIECES + g;
        factors_from = starts[threadIdx.x] * STEP_PIECES + 4;
        codes_to = kept(g / 2 * XTile::PLANE + 2 * row + (g % 2 ^ row / 4 % 2));
    }

    __device__ __forceinline__ void start_codes(XTile& tile, u32 step, int part) const {
        start_copy(tile.codes + codes_to + 64 * part, x + step * STEP_PIECES + codes_from[part]);
    }

    __device__ __forceinline__ void start_factors(XTile& tile, u32 step) const {
        start_copy(tile.factors[threadIdx.x], x + step * STEP_PIECES + factors_from);
    }
};

// Whether groups 2i and 2i + 1 have one scale and one minimum.
template <class F>
constexpr bool PAIRED = !F::SCALE_PER_GROUP;
template <class F>
constexpr int RUNS = PAIRED<F> ? 2 : 4;  // of a step, each with a scale of its own

// Whether the tensor cores take the minimums away, which saves a fifth of the FMAs.
template <class F>
constexpr bool SPLIT_MINIMUMS = F::HAS_MINIMUM && PAIRED<F> && HAS_BFLOATS;

// Whether the bytes for DEPTH weights are copied ahead into shared memory, and how many pieces of
// 16 they can lie in. The other formats spread them over a large block, and are decoded from L2.
template <class F>
constexpr bool SMALL_BLOCKS = F::WEIGHTS == PAIR_DEPTH;
template <class F>
constexpr int PIECES = SMALL_BLOCKS<F>     ? (2 * F::BYTES + 30) / 16
                       : F::ID == Q4_K::ID ? 3
                       : F::ID == Q5_K::ID ? 5
                                           : 0;

// Where a line's codes lie among 16. This order gives each lane four neighbouring outputs, and
// eight neighbouring threads all the banks.
MOE_INLINE u32 place_of(u32 line) { return ((line & ~14u) | (line & 12) >> 1) ^ (line & 2) * 6; }

// DEPTH columns of a tile's weights, as signed bytes.
template <class F>
struct WTile {
    uint4 codes[4][TILE];              // by group and place
    float4 scales[RUNS<F>][TILE / 4];  // by run and line
    union {
        float4 minimums[F::HAS_MINIMUM ? RUNS<F> : 1][F::HAS_MINIMUM ? TILE / 4 : 1];  // likewise
        u32 split_minimums[SPLIT_MINIMUMS<F> ? TILE : 1][2];  // negated, by place and pair
    };
    uint4 stored[PIECES<F> ? TILE : 1][PIECES<F> | 1];  // the next step's, as in the file

    // Takes this thread's line.
    __device__ __forceinline__ void put(const Group (&groups)[4]) {
        auto less_zero = [](u32 codes) {
            return F::ZERO ? (codes + (128 - F::ZERO) * 0x01010101u) ^ 0x80808080 : codes;
        };
        const u32 line = threadIdx.x, place = place_of(line);
#pragma unroll
        for (int g = 0; g < 4; g++) {
            const u32* c = groups[g].codes.at;
            codes[g][place] = {less_zero(c[0]), less_zero(c[1]), less_zero(c[2]), less_zero(c[3])};
        }
#pragma unroll
        for (int run = 0; run < RUNS<F>; run++) {
            const Group& w = groups[run * 4 / RUNS<F>];
            ((float*)scales[run])[line] = w.scale;
            if constexpr (SPLIT_MINIMUMS<F>) split_minimums[place][run] = split(-w.minimum);
            else if constexpr (F::HAS_MINIMUM) ((float*)minimums[run])[line] = w.minimum;
        }
    }
};

constexpr int W_TILE_BYTES = 185 * TILE;  // enough for Q8_0, which takes the most

// What a step copies of a line: the pieces of 16 bytes from `first` to `end`, counted from `at`.
struct Pieces {
    const u8* at;
    u32 first, end;

    __device__ __forceinline__ bool has(u32 piece) const { return piece >= first && piece < end; }
};

// The 32 lines that a warp copies and decodes. Those past the matrix's end hold anything.
template <class F>
struct Weights {
    static_assert(sizeof(WTile<F>) <= W_TILE_BYTES);
    const u8* first;
    u32 width;
    int lines;  // that the matrix has from the first on

    __device__ __forceinline__ const u8* start_of(u32 line) const {
        return first + line * row_bytes<F>(width);
    }

    __device__ __forceinline__ bool has_second_pair(u32 step) const {
        return step * DEPTH + PAIR_DEPTH < width;
    }

    // Four threads have a line, and copy up to two pieces each.
    __device__ __forceinline__ void start_copies(WTile<F>& tile, u32 step) const {
        if constexpr (PIECES<F> == 0) return prefetch_next_span(step);
        const u32 line = lane() / 4, member = lane() % 4;
        uint4* to = tile.stored[threadIdx.x / 32 * 32 + line] + member;
        const u8* from;
        int rooms[2];  // the lines that want each of the two
#pragma unroll
        for (int i = 0; i < 32; i += 8, from += 8 * row_bytes<F>(width)) {
            // Lines that are 8 apart are aligned alike, unless a block's bytes are odd.
            if (i == 0 || F::BYTES % 2) {
                const Pieces pieces = pieces_of(line + i, step);
                from = pieces.at + 16 * member;
                for (int half = 0; half < 2; half++)
                    rooms[half] = pieces.has(member + 4 * half) ? lines - line : 0;
            }
#pragma unroll
            for (int half = 0; 4 * half < PIECES<F>; half++)
                if (i < rooms[half])
                    start_copy(to + i * (PIECES<F> | 1) + 4 * half, from + 64 * half);
        }
    }

    __device__ __forceinline__ Pieces pieces_of(u32 line, u32 step) const {
        if constexpr (SMALL_BLOCKS<F>) {
            const u8* at = start_of(line) + step * 2 * F::BYTES;
            const u32 lead = u64(at) % 16, bytes = (has_second_pair(step) ? 2 : 1) * F::BYTES;
            return {at - lead, 0, (lead + bytes + 15) / 16};
        }
        // The factors and any high bits serve a whole span. Two pieces of nibbles follow.
        const u8* at = start_of(line) + (step / 4 * F::BYTES + step % 4 * 32);
        return {at, step % 4 ? PIECES<F> - 2u : 0, PIECES<F>};
    }

    __device__ __forceinline__ void prefetch_next_span(u32 step) const {
        const u32 next = row_bytes<F>(step / 4 * SPAN + SPAN) + 64 * (step % 4);
        if (int(lane()) < lines && next < row_bytes<F>(width)) prefetch(start_of(lane()) + next);
    }

    // Group g of the step, in this thread's line. Past the line's end this gives the last pair
    // again, which then meets zeros.
    __device__ __forceinline__ Group read(const WTile<F>& tile, u32 step, u32 g) const {
        const u8* stored = (const u8*)tile.stored[PIECES<F> ? threadIdx.x : 0];
        const u32 in_span = step % 4 * 4 | g;
        if constexpr (SMALL_BLOCKS<F>) {
            const u32 at = u32(u64(start_of(lane())) + step * 2 * F::BYTES) % 16 +
                           (g >= 2 && has_second_pair(step) ? F::BYTES : 0);
            if constexpr (F::ID == Q8_0::ID) {
                Group both[2];
                q8_0_groups(both, (const u8*)((const uint4*)stored + at / 16), at);
                return both[g % 2];
            }
            return F::group(stored + at, g % 2);
        } else if constexpr (PIECES<F> > 0) {
            Words codes = k_nibbles(stored + 16 * (PIECES<F> - 2), g);
            if constexpr (F::ID == Q5_K::ID)
                codes = with_high_bits(
                    codes, bit_field(load_aligned(stored + 16 + 16 * (g % 2)), in_span / 2, 1));
            return k_group(stored, in_span, codes);
        } else {
            return group_of<F>(start_of(min(int(lane()), lines - 1)), step / 4, in_span);
        }
    }
};

}  // namespace moe
