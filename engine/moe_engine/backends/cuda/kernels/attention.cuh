// Attention kernels are compiled for the model's HEAD_DIM, its HEADS_PER_KV and the KV_FORMAT.
#pragma once
#include "kv.cuh"
#include "kv_pages.h"

namespace moe {

// Tile `index` of the page that holds this position: the keys' heads, then the values'.
MOE_INLINE u8* kv_tile(const Attention& a, const Row& row, int position, int index) {
    u8* tile = layer_page(a, row, position) + index * Kv::tile_bytes(HEAD_DIM);
    assume_global(tile);
    return tile;
}

// `age` is the query's position less the key's. A key ahead of the query counts as very old.
MOE_INLINE bool is_seen(const Attention& a, int age) { return u32(age) < u32(a.window); }

// By whole warps. `head` is row * heads + the head's number.
MOE_INLINE void write_output(const Attention& a, i64 head, int d, float value) {
    value = spread(value);
    a.out[head * HEAD_DIM + d] =
        a.gated ? value * sigmoid(a.q[(2 * head + 1) * HEAD_DIM + d]) : value;
}

}  // namespace moe
