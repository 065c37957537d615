// What the weight formats are decoded with, and into.
#pragma once
#include "exact.h"

namespace moe {

struct Words {
    u32 at[4];
};

struct Group {
    Words codes;  // one a byte
    float scale, minimum;
};

#ifdef __CUDACC_RTC__
MOE_INLINE Words load_aligned(const u8* p) {
    uint4 v = *(const uint4*)p;
    return {{v.x, v.y, v.z, v.w}};
}

// Touches no aligned 16 bytes that hold none of those wanted.
MOE_INLINE Words load_unaligned(const u8* p) {
    u32 offset = u32(u64(p));
    const u8* first = p - (offset & 15);
    Words a = load_aligned(first), b = load_aligned(first + (offset & 15 ? 16 : 0));
    u32 w[8] = {a.at[0], a.at[1], a.at[2], a.at[3], b.at[0], b.at[1], b.at[2], b.at[3]};
    for (int i = 0; i < 6; i++) w[i] = offset & 8 ? w[i + 2] : w[i];
    for (int i = 0; i < 5; i++) w[i] = offset & 4 ? w[i + 1] : w[i];
    Words out;
    for (int i = 0; i < 4; i++) out.at[i] = __funnelshift_r(w[i], w[i + 1], offset * 8);
    return out;
}

MOE_INLINE u32 pick_bytes(u32 low, u32 high, u32 digits) { return __byte_perm(low, high, digits); }
#else
MOE_INLINE Words load_unaligned(const u8* p) {
    Words out;
    __builtin_memcpy(&out, p, sizeof out);
    return out;
}

MOE_INLINE Words load_aligned(const u8* p) { return load_unaligned(p); }

// Byte i is the one of these eight that the low three bits of hex digit i name.
MOE_INLINE u32 pick_bytes(u32 low, u32 high, u32 digits) {
    const u64 both = low | u64(high) << 32;
    auto pick = [=](int i) { return u32(u8(both >> 8 * (digits >> 4 * i & 7))) << 8 * i; };
    return pick(0) | pick(1) | pick(2) | pick(3);
}
#endif

MOE_INLINE u32 load_u16(const u8* p) { return *(const u16*)p; }
MOE_INLINE u32 load_two_u16(const u8* p) { return load_u16(p) | load_u16(p + 2) << 16; }
MOE_INLINE float load_half(const u8* p) { return from_half(*(const u16*)p); }

// Bits `shift` and up of each byte, under `mask`.
MOE_INLINE Words bit_field(Words w, int shift, u32 mask) {
    for (int i = 0; i < 4; i++) w.at[i] = w.at[i] >> shift & mask * 0x01010101u;
    return w;
}

MOE_INLINE Words with_high_bits(Words low, Words high, int shift = 4) {
    for (int i = 0; i < 4; i++) low.at[i] |= high.at[i] << shift;
    return low;
}

// The low 16 bits, one a byte.
MOE_INLINE Words spread_bits(u32 bits) {
    Words out;
    for (int i = 0; i < 4; i++) out.at[i] = (bits >> 4 * i & 15) * 0x00204081u & 0x01010101u;
    return out;
}

// `group(block, g)` decodes group g of a block. Groups g and g ^ PAIR come from the same bytes,
// so one GPU thread takes both.
template <int Id, int Weights, int Bytes, int Zero, int Pair>
struct Quantised {
    static constexpr int ID = Id, WEIGHTS = Weights, BYTES = Bytes, ZERO = Zero, PAIR = Pair;
    static constexpr bool IS_FLOAT = false, SIGNED = false, HAS_MINIMUM = false, HAS_GRID = false;
    static constexpr bool SCALE_PER_GROUP = false;  // or else groups 2i and 2i + 1 share theirs
};

}  // namespace moe
