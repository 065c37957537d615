// Waiting for something that is microseconds away.
#pragma once
#include <chrono>
#include <thread>

namespace moe {

inline double now_seconds() {
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch())
        .count();
}

// False if `ready` did not hold in time. Yields, so that a thread that shares the core can run.
template <class Ready>
bool spin_until(Ready ready, double seconds) {
    for (double deadline = 0;;) {
        for (int i = 0; i < 256; i++) {
            if (ready()) return true;
#ifdef __x86_64__
            __builtin_ia32_pause();
#endif
        }
        if (!deadline) deadline = now_seconds() + seconds;
        else if (now_seconds() > deadline) return false;
        std::this_thread::yield();
    }
}

}  // namespace moe
