// Sparse attention's choice of positions. Each complete group of tokens has one key. A row attends
// to the groups whose keys score best, and to the tokens after the last complete group.
#pragma once
#include "kv_formats.h"
#include "tables.h"

namespace moe {

constexpr int INDEX_HEADS = 4, INDEX_DIM = 128, GROUP_TOKENS = 4;
constexpr int PAGE_GROUPS = PAGE_TOKENS / GROUP_TOKENS;
constexpr int SCORE_TILE_ROWS = 16, SCORE_TILE_PAGES = 64;  // of a block of `score_groups_prefill`
constexpr int SELECT_THREADS = 512;
constexpr int SELECTED_PREFILL_ROWS = 2;  // of a block of `attend_selected_prefill`

struct Indexer {
    const Row* rows;
    float* queries;     // [rows, INDEX_HEADS, INDEX_DIM]; normalised and turned in place; or null
    const float* keys;  // [rows, INDEX_DIM], of single tokens
    const float *q_norm, *k_norm;  // [INDEX_DIM]
    const float* frequencies;      // [rotated / 2]
    i64 count, rotated;
    i64 key_format;    // KvF16's or KvF32's
    i64 page_offset;   // of [PAGE_GROUPS, INDEX_DIM]
    i64 state_offset;  // of an OpenGroup for each dimension
    double epsilon, magnitude;
};

// One dimension of the group that the latest token belongs to.
struct OpenGroup {
    float sum;       // of its tokens' keys
    float position;  // by which RoPE turns its first token
};

MOE_INLINE OpenGroup* open_group_in(const Indexer& x, u8* state) {
    return (OpenGroup*)(state + x.state_offset);
}

MOE_INLINE bool began_in_state(const Row& row) { return row.position % GROUP_TOKENS > row.before; }

// Row r's group up to that row. The state must still be as it was before the call's rows.
MOE_INLINE OpenGroup open_group_at(const Indexer& x, i64 r, int d) {
    const Row& row = x.rows[r];
    const bool older = began_in_state(row);
    const i64 first = r - (older ? row.before : row.position % GROUP_TOKENS);
    OpenGroup group = {0.0f, rope_position(x.rows[first], d % int(x.rotated / 2))};
    if (older) group = open_group_in(x, row.state)[d];
    for (i64 t = first; t <= r; t++) group.sum += x.keys[t * INDEX_DIM + d];
    return group;
}

MOE_INLINE u8* page_of_keys(const Indexer& x, const Row& row, int page) {
    return row.pages[page] + x.page_offset;
}

// Takes 32 values from dimension `d` on, of the key of the group that ends with this row.
MOE_INLINE void store_group_key(const Indexer& x, const Row& row, int d, const float* values) {
    u8* keys = page_of_keys(x, row, row.position / PAGE_TOKENS);
    const int group = row.position % PAGE_TOKENS / GROUP_TOKENS;
    if (x.key_format == KvF32::ID) KvF32::store(keys, INDEX_DIM, group, d, values);
    else KvF16::store(keys, INDEX_DIM, group, d, values);
}

MOE_INLINE int complete_groups(int position) { return (position + 1) / GROUP_TOKENS; }

// The positions that one row attends to, in ascending order.
struct Selection {
    const int* groups;  // ascending; only read if some are left out
    int kept, left_out, count;

    MOE_INLINE Selection of(const int* groups, int kept, int position) {
        const int over = complete_groups(position) - kept, left_out = over > 0 ? over : 0;
        return {groups, kept, left_out, position + 1 - left_out * GROUP_TOKENS};
    }
};

MOE_INLINE int selected_position(const Selection& s, int i) {
    if (!s.left_out || i >= s.kept * GROUP_TOKENS) return i + s.left_out * GROUP_TOKENS;
    return s.groups[i / GROUP_TOKENS] * GROUP_TOKENS + i % GROUP_TOKENS;
}

}  // namespace moe
