// Routed experts on CPU threads, straight from their RAM slots.
#pragma once
#include <functional>
#include <span>
#include <vector>

#include "cpu/ops.h"
#include "experts/prefetch.h"
#include "experts/store.h"

namespace moe {

// An expert and the pairs that chose it, in order. A pair is row * experts_used + choice.
struct Choice {
    int expert;
    std::span<const int> pairs;
};

// A layer's routing, regrouped by expert in ascending order.
class Choices {
public:
    void assign(int first_expert, int expert_count, const int* chosen, int pair_count);
    int drop(const std::function<bool(const Choice&)>& unwanted);  // gives their number
    std::vector<Choice> all;

private:
    std::vector<int> pairs_;
};

std::vector<int> experts_of(std::span<const Choice> choices);

class ExpertCompute {
public:
    ExpertCompute(Cpu& cpu, ExpertStore& store, int used, int required)
        : prefetcher(cpu, store, used),
          cpu_(cpu),
          store_(store),
          used_(used),
          required_(required) {}

    // Drops the experts that are in neither tier, unless they are among a row's `required` best.
    void skip_tail(Choices& choices, const float* weights);

    // The whole layer without a GPU: x += scale * weight * expert(u), in the experts' order.
    void add_experts(int layer, float* x, const float* u, int rows, const int* chosen,
                     const float* weights, float scale, bool decoding);

    // `compute` for some experts of a layer, in ascending order. Gives the number of their pairs.
    // It only reads the store, so another thread may go on streaming the other experts.
    int compute_some(const std::vector<int>& experts, const float* u, int rows, const int* chosen,
                     float* out);

    void set_input(const float* u, int rows, int hidden) { input_.assign(cpu_, u, rows, hidden); }

    // Writes one row of `out` for each pair, in order. The experts must be acquired and not in
    // VRAM alone. Those that are still being read go last, each stage as it arrives, and
    // `meanwhile` is called once if it must wait for them.
    void compute(std::span<const Choice> choices, float* out,
                 const std::function<void()>& meanwhile = {});

    Prefetcher prefetcher;
    // Before it sleeps for a read. Spinning cost the CPU back end 6%, whose reads need its cores.
    double read_spin_seconds = 0;

    double seconds = 0;  // spent computing, without the waits for the disk
    u64 bytes = 0;       // of the experts computed in that time
    u64 decode_bytes = 0, skipped = 0;
    double decode_seconds = 0;

private:
    struct Work {
        const Choice* choice;
        float* out;
        int first;  // row in `gate_` and `up_`
        Matrix parts[3];
    };
    void run_as_it_arrives(Work& work);
    void run_inward(std::span<Work> works);  // leaves `middle_` for `run_outward`
    void run_outward(std::span<const Work> works);
    int slice_rows(std::span<const Work> works) const;

    Cpu& cpu_;
    ExpertStore& store_;
    int used_, required_;
    Choices choices_;
    Activations input_, middle_;
    std::vector<Input> gathered_;
    std::vector<float> gate_, up_, results_;
};

}  // namespace moe
