#include "experts/compute.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <numeric>

#include "spin.h"

namespace moe {

constexpr int WAVE_EXPERTS = 16;  // computed together, while the next wave is read
constexpr int WAVE_PAIRS = 512;   // bounds the buffers, unless one expert has more

template <class T>
static T* at_least(std::vector<T>& buffer, size_t size) {
    if (buffer.size() < size) buffer.resize(size);
    return buffer.data();
}

void Choices::assign(int first_expert, int expert_count, const int* chosen, int pair_count) {
    pairs_.resize(pair_count);
    std::iota(pairs_.begin(), pairs_.end(), 0);
    std::sort(pairs_.begin(), pairs_.end(),
              [&](int a, int b) { return std::pair(chosen[a], a) < std::pair(chosen[b], b); });
    all.clear();
    for (int start = 0, end = 0; start < pair_count; start = end) {
        int index = chosen[pairs_[start]];
        if (index < 0 || index >= expert_count)
            throw std::logic_error("the router chose no valid expert");
        while (end < pair_count && chosen[pairs_[end]] == index) end++;
        all.push_back({first_expert + index, {&pairs_[start], size_t(end - start)}});
    }
}

int Choices::drop(const std::function<bool(const Choice&)>& unwanted) {
    const int dropped = std::erase_if(all, unwanted);
    int* next = pairs_.data();  // the rest stay side by side
    for (Choice& choice : all) {
        std::memmove(next, choice.pairs.data(), choice.pairs.size_bytes());
        choice.pairs = {next, choice.pairs.size()};
        next += choice.pairs.size();
    }
    return dropped;
}

std::vector<int> experts_of(std::span<const Choice> choices) {
    std::vector<int> experts;
    for (const Choice& choice : choices) experts.push_back(choice.expert);
    return experts;
}

static std::span<const Choice> take_wave(std::span<const Choice>& left) {
    size_t count = 0, pairs = 0;
    while (count < left.size() && count < WAVE_EXPERTS) {
        pairs += left[count].pairs.size();
        if (count && pairs > WAVE_PAIRS) break;
        count++;
    }
    auto wave = left.first(count);
    left = left.subspan(count);
    return wave;
}

void ExpertCompute::skip_tail(Choices& choices, const float* weights) {
    if (required_ >= used_) return;
    auto in_tail = [&](int pair) {
        const float* row = weights + pair / used_ * used_;
        return std::count_if(row, row + used_, [&](float w) { return w > weights[pair]; }) >=
               required_;
    };
    skipped += choices.drop([&](const Choice& c) {
        return !store_.cached(c.expert) && std::ranges::all_of(c.pairs, in_tail);
    });
}

void ExpertCompute::add_experts(int layer, float* x, const float* u, int rows, const int* chosen,
                                const float* weights, float scale, bool decoding) {
    const int first = layer * store_.experts_per_layer,
              hidden = store_.layout(first).parts[0].width;
    choices_.assign(first, store_.experts_per_layer, chosen, rows * used_);
    if (decoding) skip_tail(choices_, weights);
    if (decoding)
        for (const Choice& choice : choices_.all)
            store_.count_hit(choice.expert), store_.cache.touch(choice.expert);
    double seconds_before = seconds;
    u64 bytes_before = bytes;

    std::span<const Choice> left = choices_.all, wave = take_wave(left);
    auto lease = std::make_unique<Lease>(store_, experts_of(wave));
    set_input(u, rows, hidden);
    while (!wave.empty()) {
        auto next = take_wave(left);
        auto next_lease = std::make_unique<Lease>(store_, experts_of(next));
        if (decoding && next.empty()) {  // all that was guessed for this layer has been acquired
            prefetcher.note_input(layer, u, rows, hidden);
            prefetcher.guess_after(layer, experts_of(choices_.all));
        }
        std::span<const int> pairs(wave.front().pairs.begin(), wave.back().pairs.end());
        float* results = at_least(results_, pairs.size() * hidden);
        compute(wave, results);
        int parts = pairs.size() > 64 ? cpu_.pool.size() : 1;
        cpu_.pool.run(parts, [&](int part) {
            for (size_t i = 0; i < pairs.size(); i++)
                if (i64 row = pairs[i] / used_; row % parts == part)
                    cpu_.kernels.add_scaled(x + row * hidden, results + i * hidden,
                                            scale * weights[pairs[i]], hidden);
        });
        wave = next, lease = std::move(next_lease);
    }
    if (decoding) decode_seconds += seconds - seconds_before, decode_bytes += bytes - bytes_before;
}

int ExpertCompute::compute_some(const std::vector<int>& experts, const float* u, int rows,
                                const int* chosen, float* out) {
    if (experts.empty()) return 0;
    cpu_.pool.wake();
    const int count = store_.experts_per_layer;
    choices_.assign(experts[0] / count * count, count, chosen, rows * used_);
    choices_.drop([&](const Choice& c) { return !std::ranges::binary_search(experts, c.expert); });
    set_input(u, rows, store_.layout(experts[0]).parts[0].width);
    compute(choices_.all, out);
    int pairs = 0;
    for (const Choice& choice : choices_.all) pairs += choice.pairs.size();
    return pairs;
}

void ExpertCompute::compute(std::span<const Choice> choices, float* out,
                            const std::function<void()>& meanwhile) {
    std::vector<Work> ready, late;
    for (const Choice& choice : choices) {
        (store_.loading(choice.expert) ? late : ready).push_back({&choice, out});
        out += choice.pairs.size() * store_.layout(choice.expert).parts[2].rows;
    }
    if (!ready.empty()) run_inward(ready), run_outward(ready);
    auto has_arrived = [&](const Work& work) { return store_.has_arrived(work.choice->expert); };
    if (meanwhile && !std::ranges::all_of(late, has_arrived)) meanwhile();
    std::ranges::sort(late, {}, [&](const Work& work) { return store_.turn(work.choice->expert); });
    for (Work& work : late) run_as_it_arrives(work);
}

// Two thirds of the arithmetic so run while the down matrix is still being read.
void ExpertCompute::run_as_it_arrives(Work& work) {
    const int expert = work.choice->expert;
    spin_until([&] { return store_.has_arrived(expert, INWARD); }, read_spin_seconds);
    store_.await_inward(expert);
    run_inward({&work, 1});
    spin_until([&] { return store_.has_arrived(expert, OUTWARD); }, read_spin_seconds);
    store_.await(expert);
    run_outward({&work, 1});
}

// Long slices stream better, but each thread needs several to finish with the others.
int ExpertCompute::slice_rows(std::span<const Work> works) const {
    return int(works.size()) < cpu_.pool.size() ? 16 : 32;
}

void ExpertCompute::run_inward(std::span<Work> works) {
    double start = now_seconds();
    gathered_.clear();
    for (Work& work : works) {
        work.first = gathered_.size();
        for (int pair : work.choice->pairs) gathered_.push_back(input_.inputs()[pair / used_]);
        for (int part = 0; part < 3; part++)
            work.parts[part] = store_.matrix_in_ram(work.choice->expert, part);
        bytes += store_.cache.slot_bytes(work.choice->expert);
    }
    const int width = works[0].parts[0].rows;
    const int activation = store_.layout(works[0].choice->expert).activation;
    float* gate = at_least(gate_, gathered_.size() * width);
    float* up = at_least(up_, gathered_.size() * width);

    const int slice = slice_rows(works), slices = width / slice;
    cpu_.pool.run(works.size() * slices, [&](int task) {
        const Work& work = works[task / slices];
        int row = task % slices * slice, count = work.choice->pairs.size();
        size_t at = size_t(work.first) * width + row;
        cpu_.multiply(work.parts[0].slice(row, slice), &gathered_[work.first], count, gate + at,
                      width);
        cpu_.multiply(work.parts[1].slice(row, slice), &gathered_[work.first], count, up + at,
                      width);
        for (int t = 0; t < count; t++, at += width)
            cpu_.kernels.activate_all(gate + at, up + at, slice, activation, up + at);
    });
    middle_.assign(cpu_, up, gathered_.size(), width);
    seconds += now_seconds() - start;
}

void ExpertCompute::run_outward(std::span<const Work> works) {
    double start = now_seconds();
    const int hidden = works[0].parts[2].rows;
    const int slice = 4 * slice_rows(works), slices = (hidden + slice - 1) / slice;
    cpu_.pool.run(works.size() * slices, [&](int task) {
        const Work& work = works[task / slices];
        int row = task % slices * slice;
        cpu_.multiply(work.parts[2].slice(row, slice), middle_.inputs() + work.first,
                      work.choice->pairs.size(), work.out + row, hidden);
    });
    seconds += now_seconds() - start;
}

}  // namespace moe
