#include "thread_pool.h"

#include "spin.h"

namespace moe {

// Longer than the gap between two decode steps, since waking a thread takes 50 us or more.
constexpr double SPIN_SECONDS = 0.002;

ThreadPool::ThreadPool(int threads) { resize(threads); }

ThreadPool::~ThreadPool() { resize(1); }

void ThreadPool::resize(int threads) {
    stopping_ = true;
    wake();
    for (auto& worker : workers_) worker.join();
    workers_.clear();
    stopping_ = false;
    for (int i = 1; i < threads; i++) workers_.emplace_back([this] { work(); });
}

void ThreadPool::wake() {
    if (sleepers_ == 0) return;
    alarm_++;
    alarm_.notify_all();
}

void ThreadPool::run(int count, Function function, const void* context) {
    if (count == 0) return;
    count_ = count, function_ = function, context_ = context;
    unfinished_.store(count, std::memory_order_relaxed);
    unclaimed_ = count;
    wake();
    take_tasks();
    while (!spin_until([&] { return unfinished_ == 0; }, 1.0)) {
    }
}

void ThreadPool::take_tasks() {
    for (int left = unclaimed_; left > 0;) {
        if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
        function_(context_, count_ - left);
        unfinished_--;
        left = unclaimed_;
    }
}

void ThreadPool::work() {
    auto needed = [&] { return unclaimed_ > 0 || stopping_; };
    while (!stopping_) {
        take_tasks();
        if (spin_until(needed, SPIN_SECONDS)) continue;
        int alarm = alarm_;
        sleepers_++;
        if (!needed()) alarm_.wait(alarm);
        sleepers_--;
    }
}

}  // namespace moe
