#include "experts/early_uploads.h"

#include <algorithm>

#include "spin.h"

namespace moe {

constexpr double FIRST_PAUSE_SECONDS = 200e-6;  // until it has been measured
// Of a copy, that must fit into the pause. On an H200, 0.15 and 1 were up to 3% slower.
constexpr double LEAST_PART = 0.5;
constexpr double PATIENCE = 2;  // with a chosen expert's copy, in multiples of its usual time

bool EarlyUploads::begin_step(int rows, int layers) {
    rows_ = rows, layers_ = layers;
    while (int(pauses_[rows].size()) < layers) pauses_[rows].emplace_back(FIRST_PAUSE_SECONDS);
    for (int layer = 0; layer < layers; layer++)
        if (has_time_after(layer)) return true;
    return false;
}

void EarlyUploads::end_step() {
    has_copier_ = false;
    collect();
    if (on_its_way_ != NONE) {  // the copier has failed
        store_.cache.drop(VRAM, on_its_way_);
        store_.cache.release(std::exchange(on_its_way_, NONE));
        handover_ = NO_COPY;
    }
    release_held();
    brought_.clear();
}

double EarlyUploads::copy_seconds(int layer) const {
    return bus_.value * store_.cache.slot_bytes(layer * store_.experts_per_layer);
}

bool EarlyUploads::has_time_after(int layer) const {
    if (layer + 1 >= layers_) return false;
    return pauses_[rows_][layer].value > LEAST_PART * copy_seconds(layer + 1);
}

void EarlyUploads::expect(int layer, const std::vector<int>& guesses,
                          const std::vector<int>& in_use) {
    layer_ = layer, idle_since_ = 0;
    guesses_.assign(guesses.begin(), guesses.end());
    brought_.clear();
    held_ = in_use;
    for (int expert : held_) store_.cache.hold(expert);
}

void EarlyUploads::advance() {
    if (layer_ == NO_LAYER) return;
    if (!idle_since_) idle_since_ = now_seconds();
    collect();
    if (guesses_.empty() || on_its_way_ != NONE || !has_copier_) return;
    const double left = idle_since_ + pauses_[rows_][layer_].value - now_seconds();
    if (left < LEAST_PART * copy_seconds(layer_ + 1)) return guesses_.clear();
    offer(guesses_.front());
    guesses_.pop_front();
}

void EarlyUploads::offer(int expert) {
    ExpertCache& cache = store_.cache;
    const SlotAddress source = store_.address(RAM, expert);
    if (!source.on_gpu || has_brought(expert) || cache.admit(VRAM, expert) == NO_SLOT) return;
    // It is still cold, so without a hold the next guess would take its slot.
    cache.hold(expert);
    held_.push_back(expert);
    cache.hold(on_its_way_ = expert);
    brought_.push_back(expert);
    copy_ = {store_.address(VRAM, expert).own, source.own, cache.slot_bytes(expert), VRAM};
    count++, bytes += copy_.bytes;
    offered_at_ = now_seconds();
    handover_ = OFFERED;
}

void EarlyUploads::collect() {
    if (handover_ != COPIED) return;
    store_.cache.release(std::exchange(on_its_way_, NONE));
    handover_ = NO_COPY;
}

void EarlyUploads::meet(const std::vector<int>& chosen) {
    if (layer_ == NO_LAYER) return;
    if (idle_since_) pauses_[rows_][layer_].record(1, now_seconds() - idle_since_);
    if (std::ranges::count(chosen, on_its_way_)) {
        const double deadline = offered_at_ + PATIENCE * copy_seconds(layer_ + 1);
        spin_until([&] { return handover_ == COPIED; }, deadline - now_seconds());
    }
    collect();
    for (int expert : brought_) right += std::ranges::count(chosen, expert);
    release_held();
}

void EarlyUploads::release_held() {
    for (int expert : std::exchange(held_, {})) store_.cache.release(expert);
    layer_ = NO_LAYER;
}

bool EarlyUploads::has_brought(int expert) const { return std::ranges::count(brought_, expert); }

std::optional<Copy> EarlyUploads::await_copy(const std::function<bool()>& is_over) {
    if (handover_ == COPYING) handover_ = COPIED;
    has_copier_ = true;
    while (!spin_until([&] { return handover_ == OFFERED || is_over(); }, 1.0)) {
    }
    if (handover_ != OFFERED) return {};
    handover_ = COPYING;
    return copy_;
}

}  // namespace moe
