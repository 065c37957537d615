// The routed experts of a decode step. Grid: (slices of the matrix, jobs of the plan).
#include "link.cuh"
#include "matvec.cuh"

using namespace moe;

struct Shapes {
    i64 hidden, width, used;
    i64 formats[3];
};

// Copies the whole lines around these bytes from the job's RAM slot. Neighbouring blocks may write
// the same bytes twice, which does no harm. The whole block must take part.
MOE_INLINE u32 upload(const Job& job, const Slice& slice) {
    const u32 offset = slice.data - job.slot,
              end = (offset + slice.rows * slice.row_size + 15) / 16;
    const uint4* from = (const uint4*)job.source;
    uint4* to = (uint4*)job.slot;
    for (u32 i = offset / 128 * 8 + threadIdx.x; i < end; i += 6 * blockDim.x) {
        uint4 lines[6];
#pragma unroll
        for (int j = 0; j < 6; j++)
            if (i + j * blockDim.x < end) lines[j] = load_fresh(from + i + j * blockDim.x);
#pragma unroll
        for (int j = 0; j < 6; j++)
            if (i + j * blockDim.x < end) to[i + j * blockDim.x] = lines[j];
    }
    return slice.rows * slice.row_size;
}

// One team takes the gate's rows and the other the up matrix's. A block that needs an upload
// fetches its own rows and a share of the down matrix, so cached experts do not wait for it.
template <int N>
MOE_INLINE void gate_and_up(float* middle, const float* u, Link* link, float bus_ns_per_byte,
                            const Shapes& s) {
    __shared__ float sums[2][N][SLICE_ROWS];
    const Job& job = link->plan.jobs[blockIdx.y];
    if (blockIdx.y >= link->plan.job_count) return;
    const int hidden = s.hidden, used = s.used, team = threadIdx.x / TEAM,
              first = blockIdx.x * SLICE_ROWS;
    const Slice gate(job.slot + job.offsets[0], s.formats[0], hidden, first, SLICE_ROWS);
    const Slice up(job.slot + job.offsets[1], s.formats[1], hidden, first, SLICE_ROWS);
    const Slice own = team ? up : gate;
    const int each = (hidden + gridDim.x - 1) / gridDim.x,
              start = min(int(blockIdx.x) * each, hidden - 1);
    const Slice down(job.slot + job.offsets[2], s.formats[2], s.width, start,
                     min(each, hidden - start));
    if (job.source) {
        u32 bytes = upload(job, gate) + upload(job, up) + upload(job, down);
        if (bus_ns_per_byte > 0 && threadIdx.x == 0)
            occupy_bus(&link->bus_free_at[0], u64(bytes * bus_ns_per_byte));
    } else {
        own.fetch();
        if (N == 1 && team) down.fetch();
    }
    const int count = N == 1 ? 1 : job.count;
    auto inputs = inputs_from([&](int t) { return N == 1 ? u : u + job.pairs[t] / used * hidden; },
                              count, hidden);
    inputs.round();
    own.template multiply<N>(inputs, [&](int row, int t, float sum) { sums[team][t][row] = sum; });
    __syncthreads();
    const int t = threadIdx.x / SLICE_ROWS, row = threadIdx.x % SLICE_ROWS;
    if (t < count)
        middle[job.pairs[t] * s.width + first + row] = silu(sums[0][t][row]) * sums[1][t][row];
}

template <int N>
MOE_INLINE void down(float* results, const float* middle, const Link* link, Mailbox* box,
                     const Shapes& s) {
    const Job& job = link->plan.jobs[blockIdx.y];
    if (blockIdx.y >= link->plan.job_count) return;
    if (blockIdx.x + blockIdx.y + threadIdx.x == 0 && link->plan.upload_count)
        box->upload_nanoseconds = nanoseconds() - link->planned_at;
    const int width = s.width, first = blockIdx.x * SLICE_ROWS;
    const Slice slice(job.slot + job.offsets[2], s.formats[2], width, first, SLICE_ROWS);
    slice.fetch();
    auto inputs = inputs_from([&](int t) { return middle + job.pairs[t] * width; },
                              N == 1 ? 1 : job.count, width);
    inputs.round();
    slice.template multiply<N>(inputs, [&](int row, int t, float sum) {
        results[job.pairs[t] * s.hidden + first + row] = sum;
    });
}

extern "C" __global__ void __launch_bounds__(2 * TEAM, 3)
    gate_and_up_one(float* middle, const float* u, Link* link, float bus_ns_per_byte,
                    Shapes shapes) {
    gate_and_up<1>(middle, u, link, bus_ns_per_byte, shapes);
}

extern "C" __global__ void __launch_bounds__(2 * TEAM, 3)
    gate_and_up_many(float* middle, const float* u, Link* link, float bus_ns_per_byte,
                     Shapes shapes) {
    gate_and_up<MAX_ROWS>(middle, u, link, bus_ns_per_byte, shapes);
}

extern "C" __global__ void __launch_bounds__(TEAM, 8)
    down_one(float* results, const float* middle, const Link* link, Mailbox* box, Shapes shapes) {
    down<1>(results, middle, link, box, shapes);
}

extern "C" __global__ void __launch_bounds__(TEAM, 6)
    down_many(float* results, const float* middle, const Link* link, Mailbox* box, Shapes shapes) {
    down<MAX_ROWS>(results, middle, link, box, shapes);
}
