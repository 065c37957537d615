// The routed experts of a decode step, in one kernel, so that the cached ones are computed while
// the others cross the bus.
//
// Warps take their work from two queues: chunks to upload, and slices to multiply. A slice waits
// only for chunks and for earlier slices, which running warps have taken. The first blocks empty
// the queue of chunks before they take a slice. Loads from RAM hold up all other loads of their
// multiprocessor, so the other blocks keep out of that.
#include "link.cuh"
#include "slices.cuh"

using namespace moe;

constexpr int CHUNK_LOADS = 16;  // by each lane
constexpr int CHUNK_BYTES = 32 * CHUNK_LOADS * sizeof(uint4);
constexpr int GATE = 0, UP = 1, DOWN = 2, BIASES = 3;  // among a job's offsets
constexpr int PAIRS_AT_ONCE = 2;

// The first block brings the host's plan into VRAM, while the others round the rows.
extern "C" __global__ void await_plan(Link* link, Mailbox* box, u64 timeout_ns, Progress* progress,
                                      const float* u, u8* rounded, int rows, ExpertShapes s) {
    const int hidden = s.hidden, used = s.used;
    if (blockIdx.x) {
        const int i = (blockIdx.x - 1) * blockDim.x + threadIdx.x, groups = hidden / GROUP;
        const int stride = padded_groups(hidden);
        RoundedGroups(rounded, rows * stride)
            .round(i < rows * groups, i / groups * stride + place_of(i % groups), u + i * GROUP);
        return;
    }
    for (int i = threadIdx.x; 4 * i < sizeof(Progress); i += blockDim.x) ((u32*)progress)[i] = 0;
    if (threadIdx.x == 0) {
        await_ticket(link, box, &box->planned, ++link->ticket, timeout_ns);
        link->planned_at = nanoseconds();
    }
    __syncthreads();
    const int bytes = sizeof(Plan) - (MAX_PAIRS - rows * used) * sizeof(Job);
    for (int i = threadIdx.x; 16 * i < bytes; i += blockDim.x)
        ((uint4*)&link->plan)[i] =
            link->failed ? uint4{} : load_fresh((const uint4*)&box->plan + i);
}

// The next of a queue, for a whole warp.
MOE_INLINE u32 take(u32* next) {
    return __shfl_sync(WARP, threadIdx.x % 32 ? 0 : atomicAdd(next, 1u), 0);
}

// Counts work as done, once all that the warp has written can be seen.
MOE_INLINE void report(u32* done, u32 count) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) add_release(done, count);
}

MOE_INLINE void await_count(const u32* done, u32 count) {
    while (load_acquire(done) < count)  // which empties the multiprocessor's cache
        while (*(const volatile u32*)done < count) nap();
}

// The sizes of the three matrices and their biases, and the chunks that carry them. A part's first
// chunk starts at a whole line, and rewrites some of its neighbour's bytes with the same values.
struct Parts {
    u32 bytes[6] = {}, chunks[6];

    __device__ Parts(const ExpertShapes& s, bool has_biases) {
        const int formats[] = {int(s.gate_format), int(s.up_format), int(s.down_format)};
#pragma unroll
        for (int m = 0; m < 3; m++) {
            const u32 rows = m == DOWN ? s.hidden : s.width, width = m == DOWN ? s.width : s.hidden;
            with_format(formats[m],
                        [&](auto f) { bytes[m] = rows * row_bytes<decltype(f)>(width); });
            bytes[BIASES + m] = has_biases ? 4 * rows : 0;
        }
#pragma unroll
        for (int part = 0; part < 6; part++)
            chunks[part] = bytes[part] ? (bytes[part] + 127 + CHUNK_BYTES - 1) / CHUNK_BYTES : 0;
    }

    __device__ u32 chunks_of(bool down) const {
        return down ? chunks[DOWN] + chunks[BIASES + DOWN]
                    : chunks[GATE] + chunks[UP] + chunks[BIASES + GATE] + chunks[BIASES + UP];
    }
};

// Gives the bytes that it copied.
MOE_INLINE u32 copy_chunk(const Job& job, const Parts& parts, bool down, u32 chunk) {
    u32 first = 0, end = 0;  // in 16 bytes
#pragma unroll
    for (int part = 0; part < 6; part++) {
        if ((part % 3 == DOWN) != down) continue;
        if (chunk < parts.chunks[part]) {
            first = job.offsets[part] / 128 * 8 + chunk * 32 * CHUNK_LOADS;
            end = (job.offsets[part] + parts.bytes[part] + 15) / 16;
        }
        chunk -= parts.chunks[part];
    }
    const u32 own = first + threadIdx.x % 32;
    const uint4* from = (const uint4*)job.source + own;
    uint4* to = (uint4*)job.slot + own;
    uint4 lines[CHUNK_LOADS];
#pragma unroll
    for (int i = 0; i < CHUNK_LOADS; i++)
        if (own + 32 * i < end) lines[i] = load_fresh(from + 32 * i);
#pragma unroll
    for (int i = 0; i < CHUNK_LOADS; i++)
        if (own + 32 * i < end) to[32 * i] = lines[i];
    return first < end ? min(CHUNK_BYTES, 16 * int(end - first)) : 0;
}

// All the jobs' down matrices go last, so that little is left to compute after the last byte.
MOE_INLINE void upload(const Job* jobs, u32 count, Link* link, Progress* progress,
                       const Parts& parts, float bus_ns_per_byte) {
    const u32 early = count * parts.chunks_of(false), all = early + count * parts.chunks_of(true);
    for (u32 chunk = take(&progress->next_chunk); chunk < all;) {
        const u32 next = threadIdx.x % 32 ? 0 : atomicAdd(&progress->next_chunk, 1u);
        const bool down = chunk >= early;
        const u32 index = down ? chunk - early : chunk, each = parts.chunks_of(down);
        const u32 bytes = copy_chunk(jobs[index / each], parts, down, index % each);
        if (bus_ns_per_byte > 0 && threadIdx.x % 32 == 0)
            occupy_bus(&link->bus_free_at[0], u64(bytes * bus_ns_per_byte));
        report(&progress->chunks_done[down][index / each], 1);
        chunk = __shfl_sync(WARP, next, 0);
    }
}

// Rows of activations, as floats and rounded.
struct Activations {
    float* floats;
    RoundedGroups rounded;
    int width;

    __device__ Activations(float* floats, u8* memory, int rows, int width)
        : floats(floats), rounded(memory, rows * padded_groups(width)), width(width) {}

    // Rounds the floats of a row, by a whole warp.
    __device__ void round(int row) const {
        for (int first = 0; first < width / GROUP; first += 32) {
            const int g = first + threadIdx.x % 32;
            rounded.round(g < width / GROUP, row * padded_groups(width) + place_of(g),
                          floats + row * width + g * GROUP);
        }
    }
};

// Two rows of activations, for `quantised_rows`. They may be the same.
struct TwoRows {
    const Activations& x;
    int rows[2];

    struct Reader {
        const uint4* own_codes;
        const float2* both_factors[2];

        __device__ uint4 codes(int, int g) const { return own_codes[place_of(g)]; }
        __device__ float4 factors(int, int g) const {
            const float2 a = both_factors[0][place_of(g)], b = both_factors[1][place_of(g)];
            return {a.x, a.y, b.x, b.y};
        }
        __device__ void next_span() {
            own_codes += SPAN_GROUPS;
            for (const float2*& factors : both_factors) factors += SPAN_GROUPS;
        }
    };

    __device__ Reader reader(u32 first, u32 second) const {
        auto at = [&](bool t) { return row(t) * padded_groups(x.width) + place_of(first); };
        const auto [codes, factors] = x.rounded;
        return {kept(codes + at(second)), {kept(factors + at(0)), kept(factors + at(1))}};
    }

    __device__ int row(bool second) const { return second ? rows[1] : rows[0]; }
};

// Lane l gets the sums of the slice's rows l / 4 and l / 4 + 8, with row l % 2 of x.
MOE_INLINE void multiply(float (&out)[2], Rows slice, int format, const TwoRows& x) {
    const int lane = threadIdx.x % 32;
    with_format(format, [&](auto f) {
        using F = decltype(f);
        if constexpr (F::IS_FLOAT) {
#pragma unroll 1
            for (int row = 0; row < SLICE_ROWS; row++) {
                float sums[PAIRS_AT_ONCE];
                float_row<F>(sums, slice.matrix, slice.first + row, slice.width,
                             [&](int t) { return x.x.floats + x.row(t) * slice.width; });
                const float sum = lane % 2 ? sums[1] : sums[0];
                for (int r = 0; r < 2; r++) out[r] = row == 8 * r + lane / 4 ? sum : out[r];
            }
        } else {
            float sums[2][2];
            if (x.rows[0] == x.rows[1]) quantised_rows<F, 1>(sums, slice, x);
            else quantised_rows<F, PAIRS_AT_ONCE>(sums, slice, x);
            out[0] = sums[0][0], out[1] = sums[1][0];
        }
    });
}

// A slice of a job's gate and up matrices, or a run of slices of its down matrix.
struct Task {
    u32 job, first;  // `first` counts slices
    bool down;
};

// The cached jobs come first, and within each kind of job the down matrices last. Past the end the
// job is `job_count`, and `first` counts from there.
MOE_INLINE Task task_at(u32 index, u32 upload_count, u32 job_count, u32 run,
                        const ExpertShapes& s) {
#pragma unroll
    for (int stage = 0; stage < 4; stage++) {
        const bool cached = stage < 2, down = stage % 2;
        const u32 jobs = cached ? job_count - upload_count : upload_count;
        const u32 each = down && cached ? run : 1;
        const u32 tasks = u32(down ? s.hidden : s.width) / SLICE_ROWS / each;
        if (index < jobs * tasks)
            return {(cached ? upload_count : 0) + index / tasks, index % tasks * each, down};
        index -= jobs * tasks;
    }
    return {job_count, index};
}

MOE_INLINE int format_of(int matrix, const ExpertShapes& s) {
    return matrix == GATE ? s.gate_format : matrix == UP ? s.up_format : s.down_format;
}

MOE_INLINE Rows slice_of(const Job& job, int matrix, int slice, const ExpertShapes& s) {
    return {job.slot + job.offsets[matrix], slice * SLICE_ROWS, SLICE_ROWS,
            int(matrix == DOWN ? s.width : s.hidden)};
}

MOE_INLINE void fetch(const Job& job, int matrix, int slice, const ExpertShapes& s) {
    with_format(format_of(matrix, s),
                [&](auto f) { fetch_start<decltype(f)>(slice_of(job, matrix, slice, s)); });
}

// For all the job's pairs. The down matrix's sums go to `results`, and the activation of the other
// two's to the floats of `middles`.
MOE_INLINE void compute_slice(const Job& job, bool down, int slice, const Activations& inputs,
                              const Activations& middles, float* results, const ExpertShapes& s) {
    const int lane = threadIdx.x % 32, count = job.count, row = slice * SLICE_ROWS + lane / 4;
    const Activations x = down ? middles : inputs;
    const u32 divisor = down ? 1 : s.used;
    for (int done = 0; done < count; done += PAIRS_AT_ONCE) {
        const u32 pairs[] = {job.pairs[done], job.pairs[min(done + 1, count - 1)]};
        const TwoRows rows{x, {int(pairs[0] / divisor), int(pairs[1] / divisor)}};
        float sums[2] = {}, gates[2];
#pragma unroll 1
        for (int m = down ? DOWN : GATE; m <= (down ? DOWN : UP); m++) {
            gates[0] = sums[0], gates[1] = sums[1];
            multiply(sums, slice_of(job, m, slice, s), format_of(m, s), rows);
            if (const u32 bias = job.offsets[BIASES + m])
                for (int r = 0; r < 2; r++)
                    sums[r] += ((const float*)(job.slot + bias))[row + 8 * r];
        }
        const int pair = lane % 2 ? pairs[1] : pairs[0];
        float* out = down ? results + pair * int(s.hidden) : middles.floats + pair * middles.width;
        for (int r = 0; r < 2; r++) {
            if (!down) sums[r] = activate(gates[r], sums[r], s.activation);
            if (lane % 4 < min(PAIRS_AT_ONCE, count - done)) out[row + 8 * r] = sums[r];
        }
    }
}

// Counts a slice of a job's gate and up matrices as done. Two slices share a scale, so the warp
// that ends the last one rounds them all, which counts as one more.
MOE_INLINE void end_middle_slice(const Job& job, u32* done, const Activations& middles) {
    const u32 slices = middles.width / SLICE_ROWS;
    __syncwarp();
    const u32 before = threadIdx.x % 32 ? 0 : fetch_add_release(done, 1);
    if (__shfl_sync(WARP, before, 0) + 1 < slices) return;
    await_count(done, slices);
#pragma unroll 1
    for (int i = 0; i < job.count; i++) middles.round(job.pairs[i]);
    report(done, 1);
}

// `results` is [pairs, hidden], and `middle` [pairs, width]. All the blocks should run at once.
// When it ends, the CPU's results are in the mailbox too.
extern "C" __global__ void __launch_bounds__(32 * SLICE_WARPS, 1)
    compute_experts(Link* link, Mailbox* box, u64 timeout_ns, Progress* progress, float* u,
                    u8* rounded_u, int rows, float* middle, u8* rounded_middle, float* results,
                    int uploading_blocks, int down_run, float bus_ns_per_byte, ExpertShapes s) {
    __shared__ Job jobs[MAX_PAIRS];
    __shared__ u32 chunks[2];  // of each job: before the down matrix, and of it
    const Plan& plan = link->plan;
    for (int i = threadIdx.x; 8 * i < rows * int(s.used) * sizeof(Job); i += blockDim.x)
        ((u64*)jobs)[i] = ((const u64*)plan.jobs)[i];
    const u32 upload_count = plan.upload_count, job_count = plan.job_count;
    const Parts parts(s, plan.jobs[0].offsets[BIASES]);
    if (threadIdx.x < 2) chunks[threadIdx.x] = parts.chunks_of(threadIdx.x);
    __syncthreads();
    if (upload_count && blockIdx.x < uploading_blocks) {
        upload(jobs, upload_count, link, progress, parts, bus_ns_per_byte);
        if (threadIdx.x == 0) {
            box->upload_nanoseconds = nanoseconds() - link->planned_at;
            *(volatile u32*)&box->uploaded = link->ticket;
        }
    }

    const Activations inputs(u, rounded_u, rows, s.hidden);
    const Activations middles(middle, rounded_middle, rows * int(s.used), s.width);
    for (;;) {
        const Task task = task_at(take(&progress->next_task), upload_count, job_count, down_run, s);
        if (task.job == job_count) {
            // One thread asks, since reads of one address across the bus take turns.
            if (task.first == 0 && threadIdx.x % 32 == 0 && plan.cpu_pair_count)
                await_ticket(link, box, &box->computed, link->ticket, timeout_ns);
            return;
        }
        const Job& job = jobs[task.job];
        const bool cached = task.job >= upload_count;
        const int end = task.first + (task.down && cached ? down_run : 1);
        if (cached) fetch(job, task.down ? DOWN : UP, task.first, s);
        u32* slices_done = &progress->slices_done[task.job];
        if (task.down) await_count(slices_done, u32(s.width) / SLICE_ROWS + 1);
        if (!cached) await_count(&progress->chunks_done[task.down][task.job], chunks[task.down]);
#pragma unroll 1
        for (int slice = task.first; slice < end; slice++) {
            if (slice + 1 < end) fetch(job, DOWN, slice + 1, s);
            compute_slice(job, task.down, slice, inputs, middles, results, s);
        }
        if (!task.down) end_middle_slice(job, slices_done, middles);
    }
}
