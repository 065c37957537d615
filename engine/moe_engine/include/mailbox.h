// The pinned memory through which a decode graph and the expert service talk at each MoE layer.
//
// Each side writes its data, fences, and then writes the ticket, which counts layers from 1.
// A pair is one row's choice of one expert, numbered row * experts_used + choice.
#pragma once
#include "exact.h"

namespace moe {

constexpr int MAX_ROWS = 8, MAX_USED = 16, MAX_PAIRS = MAX_ROWS * MAX_USED;

// An expert for the GPU to compute.
struct Job {
    u8* slot;
    const u8* source;  // if not null, a slot in RAM that must be copied to `slot` first
    u32 offsets[6];    // of gate, up and down in a slot, then of their biases or 0
    u32 count;
    u8 pairs[MAX_ROWS];
};

constexpr u8 SKIPPED = 255;

struct Plan {
    u32 job_count, upload_count, cpu_pair_count, unused;
    u8 cpu_result[MAX_PAIRS];  // by pair: 1 + its row among the CPU's results, 0, or SKIPPED
    Job jobs[MAX_PAIRS];       // uploads first
};

// Followed by the activations, [MAX_ROWS, hidden], and the CPU's results, [MAX_PAIRS, hidden].
struct Mailbox {
    alignas(128) u32 requested[MAX_ROWS];  // from here on the GPU writes
    u32 layer;
    u32 uploaded;            // the ticket of the last layer whose uploads have ended, or nearly
    u32 upload_nanoseconds;  // that they took
    u32 timed_out;
    int experts[MAX_PAIRS];
    float weights[MAX_PAIRS];

    alignas(128) u32 planned;  // from here on the host writes
    alignas(128) u32 computed;
    alignas(128) Plan plan;
};

// The GPU's end of the mailbox. It is in VRAM, and zero at the start.
struct Link {
    u32 ticket;  // of the last plan
    u32 failed;
    u64 planned_at;
    u64 bus_free_at[2];  // up and down, under an imitated PCIe limit
    alignas(64) Plan plan;
};

MOE_INLINE float* activations_of(Mailbox* box) { return (float*)(box + 1); }
MOE_INLINE float* results_of(Mailbox* box, int hidden) {
    return activations_of(box) + MAX_ROWS * hidden;
}

}  // namespace moe
