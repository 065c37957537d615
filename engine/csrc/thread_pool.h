// Threads for loops that last microseconds. They spin briefly between loops and then sleep.
#pragma once
#include <atomic>
#include <thread>
#include <vector>

namespace moe {

class ThreadPool {
public:
    explicit ThreadPool(int threads);  // the caller of `run` counts as one
    ~ThreadPool();

    void resize(int threads);  // between loops
    int size() const { return int(workers_.size()) + 1; }

    // Calls task(0) .. task(count - 1) and returns when all have. One caller at a time.
    template <class Task>
    void run(int count, const Task& task) {
        if (count == 1) return void(task(0));
        run(count, [](const void* context, int i) { (*(const Task*)context)(i); }, &task);
    }

    // Gets sleeping threads spinning, ahead of work that should not wait for them.
    void wake();

private:
    using Function = void (*)(const void*, int);
    void run(int count, Function function, const void* context);
    void take_tasks();
    void work();

    // A thread reads the task only after it has claimed an index, and the loop cannot end before
    // that index is done. So nobody waits for a thread that is asleep or descheduled.
    alignas(64) std::atomic<int> unclaimed_{0};
    int count_ = 0;
    Function function_ = nullptr;
    const void* context_ = nullptr;
    alignas(64) std::atomic<int> unfinished_{0};
    alignas(64) std::atomic<int> sleepers_{0}, alarm_{0};
    std::atomic<bool> stopping_{false};
    std::vector<std::thread> workers_;
};

}  // namespace moe
