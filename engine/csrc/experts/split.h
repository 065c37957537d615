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
        value += (sample - value) * std::max({0.02, 1.0 / ++samples_, std::min(age_ / 256.0, 0.5)});
        age_ = waited_ = 0;
    }

    // Call it at each layer with misses. The slower way is tried now and then, at about 1% of the
    // time that the misses take, in case it has become the faster one.
    bool due(const Pace& other) {
        age_ += age_ < 256;
        if (++waited_ < 64 * std::max(1.0, value / other.value)) return false;
        waited_ = 0;
        return true;
    }

    double value;

private:
    u64 samples_ = 0;
    int age_ = 0, waited_ = 0;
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
        auto seconds = [&](int count) {
            return std::max(count * bus.value, (misses - count) * cpu.value);
        };
        int best = 0;
        for (int count = 1; count <= misses; count++)
            if (seconds(count) <= seconds(best)) best = count;
        if (bus.due(cpu)) return std::max(best, 1);
        if (cpu.due(bus)) return std::min(best, misses - 1);
        return best;
    }

    Pace bus{1 / 12e9}, cpu{1 / 12e9};

private:
    double fixed_share_, owed_ = 0;
};

}  // namespace moe
