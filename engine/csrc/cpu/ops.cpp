#include "cpu/ops.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>

#include "kv_formats.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace moe {

namespace portable {
extern const Kernels kernels;
}
namespace avx2 {
extern const Kernels kernels;
}
namespace avx_vnni {
extern const Kernels kernels;
}
namespace avx512_vnni {
extern const Kernels kernels;
}

std::vector<const Kernels*> usable_kernels() {
    std::vector<const Kernels*> usable;
#ifdef MOE_HAS_avx2
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512vl") &&
            __builtin_cpu_supports("avx512bw"))
            usable.push_back(&avx512_vnni::kernels);
#ifdef MOE_HAS_avx_vnni
        unsigned a, b, c, d;
        if (__get_cpuid_count(7, 1, &a, &b, &c, &d) && a & 1 << 4)
            usable.push_back(&avx_vnni::kernels);
#endif
        usable.push_back(&avx2::kernels);
    }
#endif
    usable.push_back(&portable::kernels);
    return usable;
}

static const Kernels& choose_kernels(const std::string& name) {
    for (const Kernels* kernels : usable_kernels())
        if (name.empty() || name == kernels->name) return *kernels;
    throw std::invalid_argument("this CPU cannot run the instruction set " + name);
}

void Activations::assign(Cpu& cpu, const float* values, int rows, int width) {
    size_t each = packed_count(width);
    if (packed_.size() < rows * each) packed_.resize(rows * each);
    inputs_.resize(rows);
    cpu.for_rows(rows, width, [&](int r) {
        inputs_[r] = {values + size_t(r) * width, &packed_[r * each]};
        cpu.kernels.pack(inputs_[r].values, width, &packed_[r * each]);
    });
}

Cpu::Cpu(int threads, const std::string& instruction_set)
    : kernels(choose_kernels(instruction_set)), pool(threads) {}

void Cpu::multiply(Matrix weights, const Input* inputs, int count, float* out, int stride) const {
    thread_local std::vector<Packed> panel;
    size_t needed = size_t(weights.rows) * packed_count(weights.width);
    if (panel.size() < needed) panel.resize(needed);
    kernels.multiply(weights, inputs, count, out, stride, panel.data());
    for (int i = 0; weights.bias && i < count; i++)
        kernels.add_scaled(out + size_t(i) * stride, weights.bias, 1.0f, weights.rows);
}

void Cpu::merge_splits(const float* partial, size_t pitch, int splits, int dim, float sink,
                       float* out) const {
    float top = sink;
    for (int s = 0; s < splits; s++) top = std::max(top, partial[s * pitch + dim]);
    float total = softmax_term(sink - top);
    std::fill_n(out, dim, 0.0f);
    for (int s = 0; s < splits; s++, partial += pitch) {
        const float factor = softmax_term(partial[dim] - top);
        total += factor * partial[dim + 1];
        kernels.add_scaled(out, partial, factor, dim);
    }
    for (int d = 0; d < dim; d++) out[d] /= total;
}

void Cpu::linear(const float* x, int rows, const std::vector<CpuProduct>& products) {
    constexpr int SLICE = 64;
    activations_.assign(*this, x, rows, products[0].weights.width);
    auto slices = [](const CpuProduct& p) { return (p.weights.rows + SLICE - 1) / SLICE; };
    int tasks = 0;
    for (const CpuProduct& p : products) tasks += slices(p);
    pool.run(tasks, [&](int task) {
        const CpuProduct* p = products.data();
        for (; task >= slices(*p); p++) task -= slices(*p);
        multiply(p->weights.slice(task * SLICE, SLICE), activations_.inputs(), rows,
                 p->out + task * SLICE, p->weights.rows);
    });
}

void Cpu::dequantise(Matrix weights, float* out) {
    for_rows(weights.rows, weights.width,
             [&](i64 r) { kernels.dequantise(weights.slice(r, 1), out + r * weights.width); });
}

void Cpu::norm(float* out, const float* x, const float* weight, const float* gate, int rows,
               int width, float epsilon) {
    for_rows(rows, width, [&](i64 r) {
        float* normal = out + r * width;
        kernels.norm(x + r * width, weight, width, epsilon, normal);
        if (gate) kernels.activate_all(gate + r * width, normal, width, SWIGLU, normal);
    });
}

void Cpu::activate(float* out, const float* gate, const float* up, int activation, int rows,
                   int width) {
    for_rows(rows, width, [&](i64 r) {
        kernels.activate_all(gate + r * width, up + r * width, width, activation, out + r * width);
    });
}

void Cpu::soft_cap(float* values, float limit, int rows, int width) {
    for_rows(rows, width, [&](i64 r) { kernels.cap_all(values + r * width, width, limit); });
}

void Cpu::add(float* total, const float* x, const float* gate, float scale, int rows, int width) {
    for_rows(rows, width, [&](i64 r) {
        kernels.add_scaled(total + r * width, x + r * width,
                           gate ? scale * sigmoid(gate[r]) : scale, width);
    });
}

void Cpu::route(int* experts, float* weights, const float* logits, int rows, int count, int used,
                const Scoring& scoring) {
    for_rows(rows, 8 * count, [&](i64 r) {
        std::vector<float> scores(count), biased(count);
        for (int e = 0; e < count; e++) {
            const float logit = fmaxf(logits[r * count + e], -3e38f);  // never NaN
            biased[e] = scores[e] = router_score(logit, scoring.score);
            if (scoring.choice_bias) biased[e] = fmaxf(scores[e] + scoring.choice_bias[e], -3e38f);
        }
        std::vector<int> order(count);
        std::iota(order.begin(), order.end(), 0);
        std::partial_sort(order.begin(), order.begin() + used, order.end(), [&](int a, int b) {
            return biased[a] > biased[b] || (biased[a] == biased[b] && a < b);
        });
        order.resize(used);
        std::sort(order.begin(), order.end());
        float top = -INFINITY, total = 0, *weight = weights + r * used;
        for (int e : order) top = std::max(top, scores[e]);
        for (int i = 0; i < used; i++) {
            const float score = scores[order[i]];
            total += weight[i] = scoring.score == LOGIT ? exact_exp(score - top) : score;
        }
        for (int i = 0; i < used; i++) {
            experts[r * used + i] = order[i], weight[i] /= total;
            if (scoring.scales) weight[i] *= scoring.scales[order[i]];
        }
    });
}

void Cpu::attention(const Attention& a, float* queries, const int* groups, int kept) {
    for_rows(a.count, (a.heads + a.kv_heads) * a.dim,
             [&](int r) { kernels.prepare_attention(a, r, queries); });
    if (!a.heads) return;
    int most = MAX_QUERIES / (a.heads / a.kv_heads);
    for (int r = 0, rows; r < a.count; r += rows) {
        rows = std::min<int>(most, a.rows[r].after + 1);
        Selection selection = {};
        if (groups) {  // rows go together only while they see everything
            const int position = a.rows[r].position;
            selection = Selection::of(groups + i64(r) * kept, kept, position);
            rows = std::clamp((kept + 1) * GROUP_TOKENS - 1 - position, 1, rows);
        }
        attend_tile(a, queries, r, rows, selection);
    }
}

void Cpu::attend_tile(const Attention& a, const float* queries, int first_row, int rows,
                      Selection selection) {
    const int dim = a.dim, group = a.heads / a.kv_heads;
    const int position = a.rows[first_row].position - selection.left_out * GROUP_TOKENS;
    const int first_split = first_seen(a, position) / ATTENTION_SPLIT;
    const int splits = (position + rows - 1) / ATTENTION_SPLIT + 1 - first_split;
    const size_t each = rows * group * (dim + 8);
    partials_.resize(std::max<size_t>(partials_.size(), a.kv_heads * splits * each));
    pool.run(a.kv_heads * splits, [&](int task) {
        kernels.attend({&a, queries, first_row, rows, task / splits, first_split + task % splits,
                        &partials_[task * each], selection});
    });
    for_rows(rows * a.heads, splits * dim, [&](int i) {
        int r = i / a.heads, head = i % a.heads;
        const float* partial =
            &partials_[head / group * splits * each + (r * group + head % group) * (dim + 8)];
        i64 at = first_row * a.heads + i;
        float* out = a.out + at * dim;
        merge_splits(partial, each, splits, dim, a.sinks ? a.sinks[head] : -INFINITY, out);
        for (int d = 0; is_rotated(a.kv_format) && d < dim; d += 32) rotate(out + d);
        if (a.gated) kernels.gate(a.q + (2 * at + 1) * dim, dim, out);
    });
}

void Cpu::convolve(const Convolution& c) {
    constexpr int SLICE = 512;
    pool.run((c.channels + SLICE - 1) / SLICE, [&](int task) {
        kernels.convolve(c, task * SLICE, std::min<int>(SLICE, c.channels - task * SLICE));
    });
}

void Cpu::delta_rule(const DeltaRule& d) {
    pool.run(d.value_heads, [&](int head) { kernels.delta_rule(d, head); });
}

}  // namespace moe
