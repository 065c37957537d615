// Parallel reads of the model's files that stay out of the page cache.
#pragma once
#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <span>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "aio.h"
#include "exact.h"

namespace moe {

constexpr u64 SECTOR = 4096;
constexpr u64 SHARD_STRIDE = 1ull << 44;  // offsets count from a multiple of this in each file

struct ReadError : std::runtime_error {
    using std::runtime_error::runtime_error;
};

// A read ahead starts only while no needed read is queued or running, and few run at a time. So a
// needed read never queues behind one, and shares the disk with little. A guess is a read
// ahead that runs alone, since a needed one may come at any moment. A long one runs half of its
// pieces at a time, since a disk needs several to reach its rate.
enum Urgency { NEEDED, AHEAD, GUESS };

// Counts a set of reads. It must outlive them.
struct ReadGroup {
    int pending = 0, error = 0;
};

// The time in which at least one of some overlapping spans has been open.
class BusyClock {
public:
    void open();
    void close();
    double seconds();

private:
    std::mutex mutex_;
    int open_ = 0;
    double seconds_ = 0, since_ = 0;
};

struct Range {
    u64 offset, length;
    u8* buffer;
};

class Reader {
public:
    Reader(const std::vector<std::string>& paths, int threads, bool try_direct);
    ~Reader();

    // Reads the whole sectors around the range. `buffer` is aligned to SECTOR, and the first byte
    // of the range lands at `offset % SECTOR`.
    void submit(ReadGroup& group, u64 offset, u64 length, u8* buffer, Urgency urgency = NEEDED);
    // The same for up to Aio::MOST small ranges that are needed, all of which one thread takes.
    void submit_together(ReadGroup& group, std::span<const Range> ranges);
    int hurry(ReadGroup& group);    // its queued reads become needed; gives its error so far
    void cancel(ReadGroup& group);  // its queued reads ahead fail with ECANCELED; wait for the rest
    int wait(ReadGroup& group);     // gives an errno value, or 0
    static bool has_ended(const ReadGroup& group);  // takes no lock, so it may be polled
    void check(int error) const;

    bool direct() const;  // for every file
    u64 bytes_read();
    double busy_seconds() { return busy_.seconds(); }
    static double any_busy_seconds();  // with a read of any of the process's readers in flight

private:
    struct Read {
        ReadGroup* group;
        u64 start, needed;
        u8* buffer;
        int most_running;  // of the reads ahead, with this one
        int together = 1;  // the reads from this one on that go to the same thread
    };
    struct File {
        File(const std::string& path, bool try_direct);
        File(const File&) = delete;
        ~File();
        int fd = -1, error = 0;
        bool direct = false;
    };
    int perform(const Read& read) const;
    void perform_together(Aio& aio, std::span<const Read> reads, int* errors) const;
    bool may_start_ahead() const;
    void retire(const Read& read, int error);
    void work();

    std::deque<File> files_;
    std::atomic<u64> last_failed_ = 0;  // an index of files_
    bool stopping_ = false;
    std::mutex mutex_;
    std::condition_variable submitted_, finished_;
    std::deque<Read> queues_[2];  // NEEDED and AHEAD, as are those running
    int running_[2] = {};
    u64 bytes_ahead_ = 0;  // of the reads ahead that are running
    const int most_ahead_;
    int in_flight_ = 0;  // queued or running
    u64 bytes_ = 0;
    BusyClock busy_;
    std::vector<std::thread> threads_;
};

}  // namespace moe
