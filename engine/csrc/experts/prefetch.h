// Guesses a decode step's next experts, by running the next layers' routers on this layer's input,
// and has those on disk read meanwhile, or lists them for early uploads. It changes no result.
#pragma once
#include <map>
#include <optional>
#include <vector>

#include "cpu/ops.h"
#include "experts/store.h"

namespace moe {

class Prefetcher {
public:
    Prefetcher(Cpu& cpu, ExpertStore& store, int used) : cpu_(cpu), store_(store), used_(used) {}

    // Its weights must stay in RAM. A layer without a router gets no guesses.
    void set_router(int layer, Matrix weights, Scoring scoring);
    // Factors that take a layer's norm weights out of its input again, for routers that have their
    // own folded in. They must stay in RAM too.
    void set_input_factors(int layer, const float* factors) { input_factors_[layer] = factors; }

    void note_input(int layer, const float* u, int rows, int hidden);  // copies it
    // Call this while the experts that the layer chose are held, since it may evict any others.
    void guess_after(int layer, const std::vector<int>& chosen);
    // Instead, for early uploads: the next layer's experts that are in RAM alone, likeliest first.
    std::vector<int> guess_uploads(int layer);

    int depth = 0;               // the layers that it looks ahead
    u64 guesses = 0, right = 0;  // of experts on disk
    // For benchmarks on stand-ins, where every guess is right: the chances that one for the next
    // layer is kept, and that a wrong one comes with it. Further layers keep fewer.
    double kept_share = 1, wrong_share = 0;

private:
    struct Router {
        Matrix weights;
        Scoring scoring;
    };
    void judge(int layer, const std::vector<int>& chosen);
    std::vector<int> guess(Tier tier, int layer, int layers_ahead);
    void undo_norm_weights(int layer);
    bool is_spoiling() const { return kept_share < 1 || wrong_share > 0; }
    bool is_missing(Tier tier, int expert) const;
    bool lacks_experts(Tier tier, int layer) const;
    std::vector<int> missing_choices(Tier tier, int layer, const float* logits, int distance) const;
    std::vector<int> spoiled(Tier tier, const std::vector<int>& experts, int distance) const;

    Cpu& cpu_;
    ExpertStore& store_;
    const int used_;
    std::vector<std::optional<Router>> routers_;  // by layer
    std::map<int, const float*> input_factors_;   // likewise
    std::vector<float> input_, logits_;
    int rows_ = 0;
    std::vector<int> open_;   // guesses whose layers have not come yet
    double right_share_ = 1;  // of recent guesses
    u32 steps_ = 0;
};

}  // namespace moe
