// The formats whose codes are looked up: among 16 levels, or in a grid of magnitudes that then get
// their signs. A run is 32 weights: groups 2r and 2r + 1.
#pragma once
#include "codebooks.h"
#include "groups.h"

namespace moe {

// The levels that the low (g = 0) or high nibbles name. Both share all but the last step.
MOE_INLINE Words look_up(Words levels, Words nibbles, u32 g) {
    auto four = [&](u32 digits) {
        return pick_bytes(pick_bytes(levels.at[0], levels.at[1], digits),
                          pick_bytes(levels.at[2], levels.at[3], digits),
                          0x3210 | (digits >> 1 & 0x4444));
    };
    for (u32& word : nibbles.at)
        word = pick_bytes(four(word), four(word >> 16), 0x6420 + 0x1111 * g);
    return nibbles;
}

template <int Id, int Weights, int Bytes>
struct SignedCodes : Quantised<Id, Weights, Bytes, 0, 1> {
    static constexpr bool SIGNED = true;
};

struct IQ4_NL : SignedCodes<20, 32, 18> {
    MOE_INLINE Words levels() { return {{MOE_IQ4_NL_LEVELS}}; }
    MOE_INLINE Group group(const u8* block, u32 g) {
        return {look_up(levels(), load_unaligned(block + 2), g), load_half(block), 0};
    }
};

struct IQ4_XS : SignedCodes<23, 256, 136> {
    MOE_INLINE Group group(const u8* block, u32 g) {
        const u32 run = g >> 1;
        u32 scale =
            (block[4 + run / 2] >> 4 * (run & 1) & 15) | (load_u16(block + 2) >> 2 * run & 3) << 4;
        return {look_up(IQ4_NL::levels(), load_unaligned(block + 8 + 16 * run), g & 1),
                load_half(block) * centred(scale, 32), 0};
    }
};

// Its levels are twice the values of E2M1, so its scale is half of what the exponent byte says.
struct MXFP4 : Quantised<39, 32, 17, 12, 1> {
    MOE_INLINE Words levels() {
        Words w = {{MOE_MXFP4_LEVELS}};
        for (u32& word : w.at) word = ((word & 0x1f1f1f1f) + ZERO * 0x01010101u) & 0x1f1f1f1f;
        return w;
    }
    MOE_INLINE Group group(const u8* block, u32 g) {
        const u32 exponent = block[0];
        return {look_up(levels(), load_unaligned(block + 1), g),
                from_bits(exponent < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23), 0};
    }
};

template <int Id, int Bytes>
struct Gridded : SignedCodes<Id, 256, Bytes> {
    static constexpr bool HAS_GRID = true;
};

// Bit i of `signs` negates magnitude i, which is never 0. The scale is d * unit * (2 * step + 1).
MOE_INLINE Group grid_group(const u8* block, Words magnitudes, u32 signs, u32 step, float unit) {
    const Words ones = spread_bits(signs);
    for (int i = 0; i < 4; i++)
        magnitudes.at[i] = (magnitudes.at[i] ^ ones.at[i] * 255) + ones.at[i];
    return {magnitudes, load_half(block) * unit * centred(2 * step + 1, 0), 0};
}

MOE_INLINE Words two_entries(u64 first, u64 second) {
    return {{u32(first), u32(first >> 32), u32(second), u32(second >> 32)}};
}

// Sixteen signs from twice seven. Each eighth makes the number of negatives even.
MOE_INLINE u32 with_parity(u32 first, u32 second) {
    const u32 signs = (first & 127) | (second & 127) << 8;
    u32 parity = signs ^ signs << 4;
    parity ^= parity << 2;
    return signs | ((parity ^ parity << 1) & 0x8080);
}

// A run's word has four times seven signs, then the step of its scale.
MOE_INLINE Group xxs_group(const u8* block, Words magnitudes, const u8* word, u32 g, float unit) {
    const u32 bits = load_two_u16(word), signs = bits >> 14 * (g & 1);
    return grid_group(block, magnitudes, with_parity(signs, signs >> 7), bits >> 28, unit);
}

MOE_INLINE u32 nibble(const u8* p, u32 i) { return p[i >> 1] >> 4 * (i & 1) & 15; }

struct IQ2_XXS : Gridded<16, 66> {
    static constexpr float UNIT = 0.125f;
    MOE_INLINE Group group(const u8* block, u32 g) {
        const u8* run = block + 2 + 8 * (g >> 1);
        const u32 both = load_u16(run + 2 * (g & 1));
        Words magnitudes = two_entries(IQ2_XXS_GRID[both & 255], IQ2_XXS_GRID[both >> 8]);
        return xxs_group(block, magnitudes, run + 4, g, UNIT);
    }
};

struct IQ2_XS : Gridded<17, 74> {
    static constexpr bool SCALE_PER_GROUP = true;
    static constexpr float UNIT = 0.125f;
    MOE_INLINE Group group(const u8* block, u32 g) {
        const u32 a = load_u16(block + 2 + 4 * g), b = load_u16(block + 4 + 4 * g);
        return grid_group(block, two_entries(IQ2_XS_GRID[a & 511], IQ2_XS_GRID[b & 511]),
                          with_parity(a >> 9, b >> 9), nibble(block + 66, g), UNIT);
    }
};

struct IQ2_S : Gridded<22, 82> {
    static constexpr bool SCALE_PER_GROUP = true;
    static constexpr float UNIT = 0.125f;
    MOE_INLINE Group group(const u8* block, u32 g) {
        const u32 low = load_u16(block + 2 + 2 * g), high = nibble(block + 66, g);
        Words magnitudes = two_entries(IQ2_S_GRID[(low & 255) | (high & 3) << 8],
                                       IQ2_S_GRID[low >> 8 | high >> 2 << 8]);
        return grid_group(block, magnitudes, load_u16(block + 34 + 2 * g), nibble(block + 74, g),
                          UNIT);
    }
};

struct IQ3_XXS : Gridded<18, 98> {
    static constexpr float UNIT = 0.25f;
    MOE_INLINE Group group(const u8* block, u32 g) {
        const u32 indices = load_two_u16(block + 2 + 4 * g);
        Words magnitudes;
        for (int i = 0; i < 4; i++) magnitudes.at[i] = IQ3_XXS_GRID[indices >> 8 * i & 255];
        return xxs_group(block, magnitudes, block + 66 + 4 * (g >> 1), g, UNIT);
    }
};

struct IQ3_S : Gridded<21, 110> {
    static constexpr float UNIT = 1.0f;
    MOE_INLINE Group group(const u8* block, u32 g) {
        const u32 low = load_two_u16(block + 2 + 4 * g), high = nibble(block + 66, g);
        Words magnitudes;
        for (int i = 0; i < 4; i++)
            magnitudes.at[i] = IQ3_S_GRID[(low >> 8 * i & 255) | (high >> i & 1) << 8];
        return grid_group(block, magnitudes, load_u16(block + 74 + 2 * g),
                          nibble(block + 106, g >> 1), UNIT);
    }
};

// An entry of IQ1_GRID is eight nibbles, each 4 * (level + 1) for a level of -1, 0 or 1. A weight
// is its level plus or minus an eighth, times d * (2 * step + 1).
template <int Id, int Bytes>
struct Ternary : Quantised<Id, 256, Bytes, 0, 1> {
    static constexpr bool HAS_MINIMUM = true, HAS_GRID = true;
    static constexpr float UNIT = 0.25f;

    MOE_INLINE Group from_entries(u32 first, u32 second, float d, u32 step, float zero) {
        const float scale = d * UNIT * centred(2 * step + 1, 0);
        return {bit_field({{first, first >> 4, second, second >> 4}}, 0, 15), scale, scale * zero};
    }
};

// A run's 16 bits have the high three of each index, the step, and the sign of the eighth.
struct IQ1_S : Ternary<19, 50> {
    MOE_INLINE Group group(const u8* block, u32 g) {
        const u32 low = load_u16(block + 2 + 2 * g), run = load_u16(block + 34 + (g & ~1u));
        const u32 high = run >> 6 * (g & 1);
        return from_entries(IQ1_GRID[(low & 255) | (high & 7) << 8],
                            IQ1_GRID[low >> 8 | (high >> 3 & 7) << 8], load_half(block),
                            run >> 12 & 7, run >> 15 ? 4.5f : 3.5f);
    }
};

// Each index has a nibble with its high three bits and the sign of its eighth, which therefore goes
// into the codes. Each of the last four u16 has four steps, and then a nibble of d.
struct IQ1_M : Ternary<29, 56> {
    static constexpr bool SCALE_PER_GROUP = true;
    static constexpr float ZERO_CODE = 4.5f;

    MOE_INLINE u16 d_bits(const u8* block) {
        u32 bits = 0;
        for (int i = 0; i < 4; i++) bits |= load_u16(block + 48 + 2 * i) >> 12 << 4 * i;
        return u16(bits);
    }

    MOE_INLINE Group group(const u8* block, u32 g) {
        const u32 low = load_u16(block + 2 * g), high = block[32 + g];
        auto entry = [](u32 byte, u32 rest) {
            return IQ1_GRID[byte | (rest & 7) << 8] | (rest & 8 ? 0 : 0x11111111);
        };
        const u32 step = load_u16(block + 48 + 2 * (g >> 2)) >> 3 * (g & 3) & 7;
        return from_entries(entry(low & 255, high), entry(low >> 8, high >> 4),
                            from_half(d_bits(block)), step, ZERO_CODE);
    }
};

}  // namespace moe
