// Keys and values for the tensor cores, in pieces of eight values. `fetch` only starts a piece's
// loads, so that a kernel can do other work before it decodes them.
#pragma once
#include "attention.cuh"

namespace moe {

// A place in a tile, counted in values: token * HEAD_DIM + dimension. `more` is a constant, kept
// apart so that a thread's loads share one address. Adding it to `at` must carry nothing into
// bit 5.
struct Place {
    const u8* tile;
    u32 at;
    int more = 0;

    // Of an array in the tile that starts at this byte, and has an entry for each `values`.
    template <class Entry>
    __device__ const Entry& entry(int values, int start = 0) const {
        const Entry* own = (const Entry*)(tile + start) + at / values;
        assume_global(own);
        return own[more / values];
    }
};

// What lies past a sequence's end may be any bits. Such keys only need their scores replaced, but
// such values need `clear`, since no weight makes a NaN harmless.
template <class Format>
struct PieceOf;

template <>
struct PieceOf<KvF32> {
    uint4 rounded;

    __device__ void fetch(Place p) {
        const float4 low = p.entry<float4>(4), high = p.entry<float4>(4, 16);
        rounded = {two_halves(low.x, low.y), two_halves(low.z, low.w), two_halves(high.x, high.y),
                   two_halves(high.z, high.w)};
    }
    __device__ void clear() { rounded = {}; }
    __device__ uint4 halves() const { return rounded; }
};

template <>
struct PieceOf<KvF16> {
    uint4 stored;

    __device__ void fetch(Place p) { stored = p.entry<uint4>(8); }
    __device__ void clear() { stored = {}; }
    __device__ uint4 halves() const { return stored; }
};

// The other formats are small integers and a scale. `biased` gives a byte for each integer, plus
// 128, and `scale` gives a half.
template <class Format>
struct Codes;

constexpr u32 TILE_VALUES = PAGE_TOKENS * HEAD_DIM, BYTE_SIGNS = 0x80808080;

template <>
struct Codes<KvQ8> {
    using Stored = uint2;
    MOE_INLINE Stored fetch(Place p) { return p.entry<uint2>(8); }
    MOE_INLINE uint2 biased(Stored codes) { return {codes.x ^ BYTE_SIGNS, codes.y ^ BYTE_SIGNS}; }
    MOE_INLINE u32 fetch_scale(Place p) { return p.entry<u16>(32, TILE_VALUES); }
    MOE_INLINE u32 scale(u32 stored) { return stored; }
};

template <>
struct Codes<KvQ4> {
    using Stored = u32;
    MOE_INLINE Stored fetch(Place p) { return p.entry<u32>(8); }
    MOE_INLINE uint2 biased(Stored codes) {
        const u32 even = (codes & 0x0f0f0f0f) + 0x78787878,
                  odd = (codes >> 4 & 0x0f0f0f0f) + 0x78787878;
        return {__byte_perm(even, odd, 0x5140), __byte_perm(even, odd, 0x7362)};
    }
    MOE_INLINE u32 fetch_scale(Place p) { return p.entry<u16>(32, TILE_VALUES / 2); }
    MOE_INLINE u32 scale(u32 stored) { return stored; }
};

template <>
struct Codes<KvTq3> {
    using Stored = uint2;  // the low 16 bits, and the high 8
    MOE_INLINE Stored fetch(Place p) { return {p.entry<u16>(8), p.entry<u8>(8, TILE_VALUES / 4)}; }
    MOE_INLINE u32 four_levels(u32 codes) {
        const u32 pairs = (codes & 0x3f) | (codes & 0xfc0) << 2;
        const u32 nibbles = (pairs & 0x0707) | (pairs & 0x3838) << 1;
        return __byte_perm(u32(KvTq3::LEVELS), u32(KvTq3::LEVELS >> 32), nibbles);
    }
    MOE_INLINE uint2 biased(Stored codes) {
        return {four_levels(codes.x), four_levels(codes.x >> 12 | codes.y << 4)};
    }
    MOE_INLINE u32 fetch_scale(Place p) { return p.entry<u16>(32, TILE_VALUES / 8 * 3); }
    MOE_INLINE u32 scale(u32 stored) { return stored; }
};

template <>
struct Codes<KvFp4> {
    using Stored = u32;
    MOE_INLINE Stored fetch(Place p) { return p.entry<u32>(8); }
    MOE_INLINE u32 four_levels(u32 codes) {  // 128 plus or minus KvFp4::LEVELS
        const u32 above = __byte_perm(0x83828180, 0x8c888684, codes & 0x7777),
                  below = __byte_perm(0x7d7e7f80, 0x74787a7c, codes & 0x7777);
        return __byte_perm(above, below, 0x3210 | (codes & 0x8888) >> 1);
    }
    MOE_INLINE uint2 biased(Stored codes) { return {four_levels(codes), four_levels(codes >> 16)}; }
    MOE_INLINE u32 fetch_scale(Place p) { return p.entry<u8>(16, TILE_VALUES / 2); }
    MOE_INLINE u32 scale(u32 stored) { return to_half(0.5f * from_e4m3(stored)); }
};

template <class Format>
struct PieceOf {
    typename Codes<Format>::Stored codes;
    u32 scale;

    __device__ void fetch(Place p) {
        codes = Codes<Format>::fetch(p);
        scale = Codes<Format>::fetch_scale(p);
    }

    __device__ void clear() { scale = 0; }

    // A byte below 0x64 makes the half 1024 + byte, and 0x6480 is 1024 + 128.
    __device__ uint4 halves() const {
        const uint2 bytes = Codes<Format>::biased(codes);
        const u32 scales = __byte_perm(Codes<Format>::scale(scale), 0, 0x1010);
        auto pair = [&](u32 word, u32 choice) {
            const u32 raised = __byte_perm(word, 0x64646464, choice);
            return multiply_halves(subtract_halves(raised, 0x64806480), scales);
        };
        return {pair(bytes.x, 0x4140), pair(bytes.x, 0x4342), pair(bytes.y, 0x4140),
                pair(bytes.y, 0x4342)};
    }
};

using Piece = PieceOf<Kv>;

// Two pieces, of which the second lies `apart` values after the first. Neighbours start at a
// multiple of 16.
template <class Format>
MOE_INLINE void fetch_two(PieceOf<Format>* pieces, Place p, int apart) {
    if constexpr (Format::ID == KvQ8::ID)
        if (apart == 8) {
            const uint4 both = p.entry<uint4>(16);
            const u32 scale = Codes<Format>::fetch_scale(p);
            pieces[0] = {{both.x, both.y}, scale}, pieces[1] = {{both.z, both.w}, scale};
            return;
        }
    pieces[0].fetch(p), pieces[1].fetch({p.tile, p.at, p.more + apart});
}

// On the tensor cores scores are exponents of 2.
constexpr float LOG2_E = 1.44269504f, LN_2 = 0.693147181f;
constexpr float LOWEST_TOP = -3e38f;  // finite, since a query may see none of the first keys

}  // namespace moe
