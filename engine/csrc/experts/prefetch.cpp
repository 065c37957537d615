#include "experts/prefetch.h"

#include <algorithm>
#include <numeric>
#include <random>

namespace moe {

// A right guess saves at least one matrix's read. A wrong one costs a miss half of one at most, and
// only if that comes meanwhile. Guesses that are right less often are still judged, but not read.
constexpr double LEAST_RIGHT_SHARE = 0.2;
constexpr double JUDGED_GUESSES = 128;  // about so many count as recent

void Prefetcher::set_router(int layer, Matrix weights, Scoring scoring) {
    routers_.resize(std::max<size_t>(routers_.size(), layer + 1));
    routers_.at(layer) = Router{weights, scoring};
}

void Prefetcher::note_input(int layer, const float* u, int rows, int hidden) {
    if (!depth) return;
    steps_ += layer == 0;
    input_.assign(u, u + rows * hidden);
    rows_ = rows;
}

void Prefetcher::guess_after(int layer, const std::vector<int>& chosen) {
    if (!depth || store_.is_sweeping()) return;
    judge(layer, chosen);
    if (layer + 1 >= int(routers_.size())) return store_.stop_reading_ahead();  // the step ends
    std::vector<int> experts = guess(RAM, layer, depth);
    for (int expert : experts)
        if (!std::ranges::count(open_, expert)) open_.push_back(expert);
    // An earlier guess that this layer does not repeat stays only if it has been read.
    for (int expert : open_)
        if (store_.cached(expert) && !std::ranges::count(experts, expert))
            experts.push_back(expert);
    if (right_share_ < LEAST_RIGHT_SHARE) experts.clear();
    store_.read_guesses(std::move(experts));
}

std::vector<int> Prefetcher::guess_uploads(int layer) {
    return guess(VRAM, layer, std::min(depth, 1));
}

void Prefetcher::judge(int layer, const std::vector<int>& chosen) {
    auto is_due = [&](int expert) { return expert / store_.experts_per_layer <= layer; };
    for (int expert : open_) {
        if (!is_due(expert)) continue;
        const bool is_right = std::ranges::count(chosen, expert);
        guesses++, right += is_right;
        right_share_ += (is_right - right_share_) / JUDGED_GUESSES;
    }
    std::erase_if(open_, is_due);
}

// What the layers after this one would choose and the tier lacks, the nearest layer's first.
std::vector<int> Prefetcher::guess(Tier tier, int layer, int layers_ahead) {
    const int each = rows_ * store_.experts_per_layer;
    logits_.resize(layers_ahead * each);
    std::vector<int> layers, experts;
    std::vector<CpuProduct> products;
    const int end = std::min<int>(layer + 1 + layers_ahead, routers_.size());
    for (int next = layer + 1; next < end; next++) {
        if (!routers_[next] || !lacks_experts(tier, next)) continue;
        products.push_back({routers_[next]->weights, &logits_[layers.size() * each]});
        layers.push_back(next);
    }
    if (layers.empty()) return experts;
    undo_norm_weights(layer);
    cpu_.linear(input_.data(), rows_, products);
    for (size_t i = 0; i < layers.size(); i++) {
        const int distance = layers[i] - layer;
        std::vector<int> found = missing_choices(tier, layers[i], products[i].out, distance);
        if (is_spoiling()) found = spoiled(tier, found, distance);
        experts.insert(experts.end(), found.begin(), found.end());
    }
    return experts;
}

void Prefetcher::undo_norm_weights(int layer) {
    const auto found = input_factors_.find(layer);
    if (found == input_factors_.end()) return;
    const size_t hidden = input_.size() / rows_;
    for (size_t row = 0; row < input_.size(); row += hidden)
        for (size_t i = 0; i < hidden; i++) input_[row + i] *= found->second[i];
}

// Whether the tier lacks it, and the one below has it.
bool Prefetcher::is_missing(Tier tier, int expert) const {
    if (tier == RAM) return store_.is_missing(expert);
    return store_.cache.slot(VRAM, expert) == NO_SLOT && store_.cached(expert);
}

bool Prefetcher::lacks_experts(Tier tier, int layer) const {
    const int count = store_.experts_per_layer;
    for (int expert = layer * count; expert < (layer + 1) * count; expert++)
        if (is_missing(tier, expert)) return true;
    return false;
}

// The likeliest come first. Each further layer leaves out another eighth of a row's choices: on the
// trained starter, those would be right less than a third of the time.
std::vector<int> Prefetcher::missing_choices(Tier tier, int layer, const float* logits,
                                             int distance) const {
    const int count = store_.experts_per_layer;
    const int best = is_spoiling() ? used_ : std::max(used_ - (distance - 1) * used_ / 8, 1);
    std::vector<int> chosen(rows_ * best), order(chosen.size()), experts;
    std::vector<float> weights(chosen.size());
    cpu_.route(chosen.data(), weights.data(), logits, rows_, count, best, routers_[layer]->scoring);
    for (float& weight : weights) weight = fmaxf(weight, 0);  // never NaN
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, [&](int a, int b) { return weights[a] > weights[b]; });
    for (int pair : order) {
        const int expert = layer * count + chosen[pair];
        if (is_missing(tier, expert) && !std::ranges::count(experts, expert))
            experts.push_back(expert);
    }
    return experts;
}

// An expert has the same luck all through a step, so that three tries do not find more than one.
// As on the trained starter, each further layer finds a fifth fewer, with as many wrong ones.
std::vector<int> Prefetcher::spoiled(Tier tier, const std::vector<int>& experts,
                                     int distance) const {
    const int count = store_.experts_per_layer;
    std::vector<int> result;
    for (int expert : experts) {
        std::minstd_rand luck((u64(steps_) << 20 | expert) * 0x9e3779b97f4a7c15 >> 33);
        auto happens = [&](double chance) { return luck() < chance * luck.max(); };
        const bool is_kept = happens(kept_share * pow(0.8, distance - 1));
        luck.discard(2 * distance);
        const bool adds_wrong = happens(wrong_share);
        const size_t place = result.size() + (is_kept && happens(0.5));
        if (is_kept) result.push_back(expert);
        for (int i = 0, start = luck() % count; adds_wrong && i < count; i++) {
            const int wrong = expert / count * count + (start + i) % count;
            if (!is_missing(tier, wrong) || std::ranges::count(experts, wrong)) continue;
            result.insert(result.begin() + place, wrong);
            break;
        }
    }
    return result;
}

}  // namespace moe
