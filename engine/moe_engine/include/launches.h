// What Python and the CUDA kernels must agree on for a launch: sizes of blocks, and arguments.
#pragma once
#include "mailbox.h"

namespace moe {

// Products in decoding's arithmetic.
constexpr int SLICE_ROWS = 16;           // of a quantised matrix
constexpr int TEAM = 128;                // threads that share a slice in matvec.cuh
constexpr int SLICE_WARPS = 16;          // at most, of a block whose warps each take slices
constexpr int WIDE_SLICE_WARPS = 12;     // the same for 8 activations, which need more registers
constexpr int ROUNDED_GROUP_BYTES = 24;  // for a group of activations

constexpr int GEMM_TILE = 128;          // the rows, and the outputs, of a block of `gemm`
constexpr int PREFILL_QUERIES = 128;    // of a block of `attend_prefill`
constexpr int PREFILL_WARP_DIMS = 256;  // a larger head takes two warps, and halves the queries
constexpr int DELTA_BLOCK_VALUES = 16;  // of a block of `delta_rule`

// A DeltaNet layer over a prompt (delta_prompt.cu).
constexpr int DELTA_CHUNK = 16;  // rows that meet the state together
constexpr int DELTA_PREPARE_THREADS = 128, DELTA_SCAN_THREADS = 256;
constexpr int DELTA_DIRECTIONS_BYTES = 8192, DELTA_MIXING_BYTES = 1152;

// The heads of a block in a decode step: of `attend_latent_split`, and of `attend_entries_step`.
constexpr int LATENT_STEP_HEADS = 24, ENTRY_STEP_HEADS = 8;

// Latent attention over expanded keys and values (latent_expanded.cu).
constexpr int EXPANSION_TILE = 128;    // keys, outputs and threads of a block of `expand_latents`
constexpr int EXPANDED_QUERIES = 128;  // of a block of `attend_expanded`
constexpr int EXPANDED_PLAIN_DIM = 192, EXPANDED_VALUE_DIM = 256;  // of a head, at most

// One of the matrices that a launch of `linear_*` multiplies the same activations by.
struct Target {
    const u8* weights;
    const float* bias;  // [rows], or null
    float* out;         // [count, rows]
    i64 format, rows;
    i64 slice_rows, blocks;  // its blocks follow those of the targets before it
};

constexpr int MAX_TARGETS = 4;

struct Targets {
    Target at[MAX_TARGETS];
};

// One matrix product of a prefill: rows `first` to `end` of `out`, which is `outputs` wide.
struct Product {
    const u8* weights;
    const float* bias;  // [outputs], or null
    float* out;
    int format, outputs, first, end;
};

constexpr int MAX_PRODUCTS = 32;

struct Products {
    Product at[MAX_PRODUCTS];
};

// What all the routed experts of a layer have in common, for a decode step.
struct ExpertShapes {
    i64 hidden, width, used, activation;
    i64 gate_format, up_format, down_format;
};

// How far `compute_experts` has come. Its two queues have cache lines of their own.
struct Progress {
    u32 next_chunk;
    alignas(128) u32 next_task;
    alignas(128) u32 chunks_done[2][MAX_PAIRS];  // by job: before the down matrix, and of it
    u32 slices_done[MAX_PAIRS];                  // by job, of the gate and up matrices
};

}  // namespace moe
