// Finds out which of an expert's two use counts better foretells its next use.
//
// Worth, which decays slowly, does for the trained starter at every cache size, and for the
// benchmark traces once a third of their experts are cached. With a fifth cached, heat misses a
// tenth less on those traces.
#pragma once
#include <algorithm>
#include <functional>
#include <vector>

namespace moe {

class CountTrial {
public:
    // Imagines two caches of `slots`, which hold the experts with the highest of each count.
    void begin(std::vector<double> heats, std::vector<double> worths, int slots) {
        heat_.begin(heats, slots), worth_.begin(worths, slots);
        is_open_ = true;
    }

    void end() { is_open_ = false; }

    // Takes an expert's counts from before this use.
    void note_use(double heat, double worth) {
        if (is_open_) heat_.misses += heat < heat_.least, worth_.misses += worth < worth_.least;
    }

    bool favours_heat() const { return heat_.misses < worth_.misses; }

private:
    static constexpr double REMEMBERED_TRIALS = 32;

    struct Imagined {
        double least = 0;  // of the counts that it holds
        double misses = 0;

        void begin(std::vector<double>& counts, int slots) {
            std::ranges::nth_element(counts, counts.begin() + slots - 1, std::greater{});
            least = counts[slots - 1];
            misses *= 1 - 1 / REMEMBERED_TRIALS;
        }
    };

    Imagined heat_, worth_;
    bool is_open_ = false;
};

}  // namespace moe
