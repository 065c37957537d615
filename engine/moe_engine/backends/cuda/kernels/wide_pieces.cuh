// Neighbouring pieces of one token, in as few loads as their format allows.
#pragma once
#include "kv_pieces.cuh"

namespace moe {

template <class Format, int COUNT>
struct Pieces {
    PieceOf<Format> at[COUNT];

    __device__ void fetch(Place p) {
#pragma unroll
        for (u32 i = 0; i < COUNT; i++) at[i].fetch({p.tile, p.at + 8 * i, p.more});
    }
};

template <>
struct Pieces<KvQ8, 2> {
    PieceOf<KvQ8> at[2];

    __device__ void fetch(Place p) {
        const uint4 codes = p.entry<uint4>(16);
        at[0].codes = {codes.x, codes.y}, at[1].codes = {codes.z, codes.w};
        at[0].scale = at[1].scale = Codes<KvQ8>::fetch_scale(p);
    }
};

}  // namespace moe
