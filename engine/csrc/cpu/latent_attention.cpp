#include "cpu/latent_attention.h"

#include <algorithm>

#include "kv_formats.h"

namespace moe {

static void spread(const Latent& a, float* x, int width) {
    for (int d = 0; is_rotated(a.kv_format) && d < width; d += 32) rotate(x + d);
}

// Stores a row's latent, and puts each query's rotated part at the end of its row of `queries`.
static void prepare(const Cpu& cpu, const Latent& a, i64 r, float* queries) {
    const Row& row = a.rows[r];
    float cosines[LATENT_ROTATED / 2], sines[LATENT_ROTATED / 2];
    for (int i = 0; i < LATENT_ROTATED / 2; i++)
        sincosf(rope_position(row, i) * a.frequencies[i], sines + i, cosines + i);
    auto turn = [&](const float* x, float* out) {
        for (int i = 0; i < LATENT_ROTATED / 2; i++) {
            out[2 * i] = x[2 * i] * cosines[i] - x[2 * i + 1] * sines[i];
            out[2 * i + 1] = x[2 * i + 1] * cosines[i] + x[2 * i] * sines[i];
        }
    };
    for (i64 h = r * a.heads; h < (r + 1) * a.heads; h++)
        turn(a.q + h * (a.plain_dim + LATENT_ROTATED) + a.plain_dim,
             queries + h * LATENT_WIDTH + LATENT_RANK);

    float latent[LATENT_WIDTH];
    cpu.kernels.norm(a.kv + r * LATENT_WIDTH, a.norm, LATENT_RANK, a.epsilon, latent);
    turn(a.kv + r * LATENT_WIDTH + LATENT_RANK, latent + LATENT_RANK);
    spread(a, latent, LATENT_WIDTH);
    u8* tile = row.pages[row.position / PAGE_TOKENS] + a.page_offset;
    with_kv_format(a.kv_format, [&]<class K>(K) {
        for (int d = 0; d < LATENT_WIDTH; d += 32)
            K::store(tile, LATENT_WIDTH, row.position % PAGE_TOKENS, d, latent + d);
    });
}

// Multiplies each head by its own rows of the matrix. The pitches are from one head to the next.
static void head_products(Cpu& cpu, const Latent& a, const float* x, int x_pitch,
                          const CpuProduct& product, int out_pitch) {
    constexpr int ROWS = 32, SLICE = 128;  // of a task
    const Matrix& weights = product.weights;
    const int outputs = weights.rows / a.heads, slices = (outputs + SLICE - 1) / SLICE;
    const int each = packed_count(weights.width);
    cpu.pool.run((a.count + ROWS - 1) / ROWS * a.heads * slices, [&](int task) {
        const int first = task % slices * SLICE, head = task / slices % a.heads;
        const i64 row = task / slices / a.heads * ROWS, count = std::min<i64>(ROWS, a.count - row);
        thread_local std::vector<Packed> packed;
        packed.resize(std::max<size_t>(packed.size(), ROWS * each));
        Input inputs[ROWS];
        for (int r = 0; r < count; r++) {
            inputs[r] = {x + ((row + r) * a.heads + head) * x_pitch, &packed[r * each]};
            cpu.kernels.pack(inputs[r].values, weights.width, &packed[r * each]);
        }
        cpu.multiply(weights.slice(head * outputs + first, std::min(SLICE, outputs - first)),
                     inputs, count, product.out + (row * a.heads + head) * out_pitch + first,
                     a.heads * out_pitch);
    });
}

static void attend_rows(Cpu& cpu, const SharedKeyQueries& q, int first, int count,
                        const SeenCount& length, const AttendSplit& attend) {
    thread_local std::vector<float> buffer;
    const size_t each = q.heads * LATENT_PARTIAL;
    buffer.resize(std::max(buffer.size(), count * LATENT_SPLITS * each));
    float* partials = buffer.data();  // [rows, LATENT_SPLITS, heads, LATENT_PARTIAL]
    float* queries = q.values + i64(first) * q.heads * q.width;
    auto splits = [&](int r) {
        return std::min(LATENT_SPLITS, (length(first + r) - 1) / PAGE_TOKENS + 1);
    };
    cpu.pool.run(count * LATENT_SPLITS, [&](int task) {
        const int r = task / LATENT_SPLITS, split = task % LATENT_SPLITS;
        if (split < splits(r))
            attend(first + r, split, queries + r * q.heads * q.width, partials + task * each);
    });
    cpu.for_rows(count * q.heads, LATENT_SPLITS * LATENT_RANK, [&](int i) {
        const int r = i / q.heads, head = i % q.heads;
        const float* partial = partials + r * LATENT_SPLITS * each + head * LATENT_PARTIAL;
        const float sink = q.sinks ? q.sinks[head] : -INFINITY;
        cpu.merge_splits(partial, each, splits(r), LATENT_RANK, sink, queries + i * q.width);
    });
}

void attend_in_splits(Cpu& cpu, const SharedKeyQueries& queries, const SeenCount& length,
                      const AttendSplit& attend) {
    constexpr int ROWS_AT_ONCE = 4;  // bounds the partial sums
    for (int r = 0; r < queries.rows; r += ROWS_AT_ONCE)
        attend_rows(cpu, queries, r, std::min(ROWS_AT_ONCE, queries.rows - r), length, attend);
}

void latent_attention(Cpu& cpu, const Latent& a, const CpuProduct& to_latent,
                      const CpuProduct& from_latent) {
    float* queries = to_latent.out;
    cpu.for_rows(a.count, (a.heads + 1) * LATENT_WIDTH,
                 [&](int r) { prepare(cpu, a, r, queries); });
    if (!a.heads) return;
    head_products(cpu, a, a.q, a.plain_dim + LATENT_ROTATED, to_latent, LATENT_WIDTH);
    cpu.for_rows(a.count * a.heads, LATENT_WIDTH, [&](i64 head) {
        float* query = queries + head * LATENT_WIDTH;
        spread(a, query, LATENT_WIDTH);
        for (int d = 0; d < LATENT_WIDTH; d++) query[d] *= float(a.scale);
    });
    attend_in_splits(
        cpu, {queries, int(a.count), int(a.heads), LATENT_WIDTH, nullptr},
        [&](int r) { return int(a.rows[r].position) + 1; },
        [&](int r, int split, const float* own, float* partials) {
            cpu.kernels.attend_latent(a, a.rows[r], split, own, partials);
        });
    cpu.for_rows(a.count * a.heads, LATENT_RANK,
                 [&](i64 head) { spread(a, queries + head * LATENT_WIDTH, LATENT_RANK); });
    head_products(cpu, a, queries, LATENT_WIDTH, from_latent, from_latent.weights.rows / a.heads);
}

}  // namespace moe
