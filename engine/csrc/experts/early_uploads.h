// Uploads the experts that the next layer is guessed to choose, while the GPU runs that layer's
// mixer and the bus would be idle. It changes no result.
//
// The service's thread decides, and a second thread, the copier, makes the driver's calls. One
// expert is on its way at a time. No kernel waits for it, so a late copy cannot hold up the graph.
#pragma once
#include <atomic>
#include <deque>
#include <functional>
#include <optional>
#include <vector>

#include "experts/split.h"
#include "experts/store.h"
#include "mailbox.h"

namespace moe {

class EarlyUploads {
public:
    EarlyUploads(ExpertStore& store, const Pace& bus) : store_(store), bus_(bus) {}

    // Between steps. `begin_step` gives whether a copier would have anything to do.
    bool begin_step(int rows, int layers);
    void end_step();

    // For the service's thread. After each layer it calls `expect`, then `advance` for as long as
    // the bus is idle, and `meet` when the next layer has chosen.
    bool has_time_after(int layer) const;
    // The guesses are experts in RAM, the likeliest first. The GPU may still read those `in_use`.
    void expect(int layer, const std::vector<int>& guesses, const std::vector<int>& in_use);
    void advance();
    void meet(const std::vector<int>& chosen);
    bool has_brought(int expert) const;  // for this layer, perhaps not whole yet
    bool is_on_its_way(int expert) const { return expert == on_its_way_; }

    // For the copier. Each call of `await_copy` says that the last copy has ended, and it gives
    // nothing once the step is over.
    std::optional<Copy> await_copy(const std::function<bool()>& is_over);

    u64 count = 0, right = 0, bytes = 0;

private:
    enum Handover { NO_COPY, OFFERED, COPYING, COPIED };
    static constexpr int NONE = -1;

    double copy_seconds(int layer) const;
    void offer(int expert);
    void collect();
    void release_held();

    ExpertStore& store_;
    const Pace& bus_;
    // How long the bus is idle after each layer: by the step's rows, then by layer.
    std::vector<Pace> pauses_[MAX_ROWS + 1];
    int rows_ = 0, layers_ = 0, layer_ = NO_LAYER, on_its_way_ = NONE;
    double idle_since_ = 0, offered_at_ = 0;
    std::deque<int> guesses_;
    std::vector<int> held_, brought_;
    Copy copy_{};
    std::atomic<Handover> handover_ = NO_COPY;
    std::atomic<bool> has_copier_ = false;
};

}  // namespace moe
