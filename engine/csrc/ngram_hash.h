// Finds tokens' rows in a table of n-grams. `NgramHash` in models/ngram_table.py has the meanings.
#pragma once
#include <vector>

#include "exact.h"

namespace moe {

// `ids` begins with the tokens that the first n-grams reach back to. `out` is [tokens, heads].
inline void hash_ngrams(u64* out, const std::vector<u64>& ids, const std::vector<u64>& multipliers,
                        const std::vector<u64>& sizes, const std::vector<u64>& offsets,
                        size_t layers, u64 boundary, bool cuts) {
    const size_t length = multipliers.size() / layers, reach = length - 1;
    const size_t heads_per_ngram = sizes.size() / (layers * reach);
    for (size_t at = reach; at < ids.size(); at++) {
        for (size_t layer = 0, head = 0; layer < layers; layer++) {
            u64 mixed = ids[at] * multipliers[layer * length];
            bool is_cut = false;
            for (size_t age = 1; age <= reach; age++) {
                is_cut |= cuts && ids[at - age] == boundary;
                mixed ^= (is_cut ? boundary : ids[at - age]) * multipliers[layer * length + age];
                for (size_t i = 0; i < heads_per_ngram; i++, head++)
                    *out++ = mixed % sizes[head] + offsets[head];
            }
        }
    }
}

}  // namespace moe
