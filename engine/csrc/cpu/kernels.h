// The single-threaded inner loops, which exist once for each instruction set.
#pragma once
#include "entries.h"
#include "formats.h"
#include "indexer.h"
#include "latent.h"
#include "tables.h"

namespace moe {

// Half a span of int8 numbers, transposed so that a vector lane sums one group. Group g is in half
// g / 2 % 2, at lane g / 4 + 4 * (g % 2), and codes[i][lane] holds its numbers 4i to 4i + 3.
struct alignas(32) Packed {
    u32 codes[4][8];
    float scale[8];
    float sum[8];  // of the codes
};

MOE_INLINE int packed_count(int width) { return (width + SPAN - 1) / SPAN * 2; }

// One row of activations. Float formats use the first form and the others the second.
struct Input {
    const float* values;
    const Packed* packed;
};

struct Matrix {
    const u8* data;
    int format, rows, width;
    const float* bias = nullptr;  // [rows]

    __attribute__((always_inline)) Matrix slice(int first, int most) const {
        u64 bytes = 0;
        with_format(format, [&](auto f) { bytes = row_bytes<decltype(f)>(width); });
        return {data + first * bytes, format, rows - first < most ? rows - first : most, width,
                bias ? bias + first : nullptr};
    }
};

// Attention is cut at fixed positions, so that its sums do not depend on the batch.
constexpr int ATTENTION_SPLIT = 512, MAX_QUERIES = 32, MAX_HEAD_DIM = 512;

// Queries of one sequence and one KV head, against one split of its positions.
struct AttentionTask {
    const Attention* layer;
    const float* queries;  // [rows, heads, dim], rotated and scaled
    int first_row, rows, kv_head, split;
    float* partials;      // [queries, dim + 8]: the weighted sum, the top score, the sum of weights
    Selection selection;  // if it leaves groups out, there is one row, and splits count its entries
};

// Split s of a row's latent attention takes its pages s, s + LATENT_SPLITS and so on.
constexpr int LATENT_SPLITS = 32;

struct Kernels {
    const char* name;
    void (*pack)(const float* values, int width, Packed* out);
    // out[input * stride + row]; `panel` has room for packed_count(width) a row.
    void (*multiply)(Matrix weights, const Input* inputs, int count, float* out, int stride,
                     Packed* panel);
    void (*dequantise)(Matrix weights, float* out);
    void (*norm)(const float* x, const float* weight, int width, float epsilon, float* out);
    void (*activate_all)(const float* gate, const float* up, int count, int activation, float* out);
    void (*cap_all)(float* values, int count, float limit);
    void (*gate)(const float* logits, int count, float* values);
    void (*add_scaled)(float* total, const float* x, float factor, int count);
    void (*prepare_attention)(const Attention& layer, int row, float* queries);
    void (*attend)(const AttentionTask& task);
    // From [heads, LATENT_WIDTH], rotated and scaled, to [heads, LATENT_PARTIAL].
    void (*attend_latent)(const Latent& layer, const Row& row, int split, const float* queries,
                          float* partials);
    // The same from [heads, LATENT_RANK].
    void (*attend_entries)(const SeenEntries& seen, int heads, int split, const float* queries,
                           float* partials);
    void (*convolve)(const Convolution& layer, int first_channel, int channels);
    void (*delta_rule)(const DeltaRule& layer, int value_head);
};

}  // namespace moe
