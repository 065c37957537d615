// How many of a layer's misses to upload, while the CPU computes the rest.
#pragma once
#include <algorithm>

#include "exact.h"

namespace moe {

// Seconds a byte, following recent measurements.
class Pace {
public:
    explicit Pace(double seconds_per_byte) : value(seconds_per_byte) {}

    void record(double bytes, double seconds) {
        // A stall from elsewhere, such as a descheduled thread, should not swing it.
        double sample = std::min(seconds / bytes, 3 * value);
        value += (sample - value) * std::max(0.02, 1.0 / ++samples_);
        unused = 0;
    }

    double value;
    int unused = 0;  // layers with misses since the last measurement

private:
    int samples_ = 0;
};

// Both paces are measured while decoding, so they include what each takes from the other.
class Split {
public:
    explicit Split(double fixed_share) : fixed_share_(fixed_share) {}  // negative to adapt

    int uploads(int misses) {
        if (misses == 0) return 0;
        if (fixed_share_ >= 0) {
            owed_ += misses * fixed_share_;
            int count = std::min(int(owed_), misses);
            owed_ -= count;
            return count;
        }
        auto seconds = [&](int count) { return std::max(count * bus.value, (misses - count) * cpu.value); };
        int best = 0;
        for (int count = 1; count <= misses; count++)
            if (seconds(count) <= seconds(best)) best = count;
        if (++bus.unused > REMEASURE_AFTER) bus.unused = 0, best = std::max(best, 1);
        else if (++cpu.unused > REMEASURE_AFTER) cpu.unused = 0, best = std::min(best, misses - 1);
        return best;
    }

    Pace bus{1 / 12e9}, cpu{1 / 12e9};

private:
    static constexpr int REMEASURE_AFTER = 64;
    double fixed_share_, owed_ = 0;
};

}  // namespace moe
