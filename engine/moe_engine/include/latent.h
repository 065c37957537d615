// Latent attention (MLA), as both devices take it. `Latent` in ops/tensors.py has the maths.
//
// In a KV page a layer has one tile, LATENT_WIDTH wide. A token's row is the key of every head, and
// its first LATENT_RANK values are also the value.
#pragma once
#include "kv_formats.h"
#include "tables.h"

namespace moe {

constexpr int LATENT_RANK = 512, LATENT_ROTATED = 64, LATENT_WIDTH = LATENT_RANK + LATENT_ROTATED;
// What a split of the positions gives a head: the weighted sum, the top score, the sum of weights.
constexpr int LATENT_PARTIAL = LATENT_RANK + 8;
constexpr int LATENT_HEAD_GROUP = 4;  // heads come in whole groups, which the CPU takes together

// Of the GPU's blocks.
constexpr int LATENT_THREADS = 256, LATENT_PREFILL_QUERIES = 64;
constexpr int LATENT_MOST_SPLITS = 64;

struct Latent {
    const Row* rows;
    const float* q;            // [rows, heads, plain_dim + LATENT_ROTATED]
    const float* kv;           // [rows, LATENT_WIDTH]
    const float* norm;         // [LATENT_RANK]
    const float* frequencies;  // [LATENT_ROTATED / 2]
    i64 count, heads, plain_dim;
    i64 kv_format, page_offset;
    double scale, epsilon;
};

// A row's values are those from `first` on, of a tile that is `dim` wide.
struct StoredRow {
    u8* tile;
    int dim, first;
};

// The loops over keys take anything that has a `key_at`. This is a sequence's latents.
struct SeenLatents {
    u8* const* pages;
    i64 page_offset;
};

MOE_INLINE StoredRow key_at(const SeenLatents& s, int position) {
    return {s.pages[position / PAGE_TOKENS] + s.page_offset, LATENT_WIDTH,
            position % PAGE_TOKENS * LATENT_WIDTH};
}

}  // namespace moe
