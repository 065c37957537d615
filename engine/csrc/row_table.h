// A table that stays on disk, and whose rows are wanted in no order. A thread gathers a batch of
// them while the caller computes. It has its own reader, so experts never queue behind a batch.
#pragma once
#include <cstdlib>
#include <memory>

#include "cpu/ops.h"
#include "reader.h"

namespace moe {

struct TableShape {
    u64 offset, row_bytes;
    int format, width;
    float scale;  // of every value
};

// One caller at a time.
class RowTable {
public:
    // Small reads need a deep queue to reach an SSD's rate. They go in rounds, each of which one
    // of the reader's threads takes, and the later rounds run while the oldest is waited for.
    static constexpr int ROUNDS = 32;

    RowTable(const std::vector<std::string>& paths, Cpu& cpu, TableShape shape, int cached_rows);
    ~RowTable();

    // Starts a batch, and gives up the rest of the last. With a `delivery` it also decodes the rows
    // to there, behind a ticket that turns from 0 to 1 even if a read fails (see streams.h).
    // Rows that lie at most `largest_gap` bytes apart share a read.
    void fetch(const u64* ids, size_t count, u8* delivery, u64 largest_gap);
    void wait();  // for the batch; throws ReadError
    // Some of it, as soon as that has come. It takes the CPU's threads, since a GPU waits for it.
    void decode(size_t first, size_t count, float* out);

    size_t arrived() const;  // the batch's rows before this one are there
    // How long the batch's first `count` rows will still take, at the pace of its reads so far. It
    // waits until there have been enough to tell.
    double seconds_until(size_t count);

    // The RAM that it takes with batches of at most this many rows.
    static u64 bytes_for(u64 row_bytes, u64 cached_rows, u64 batch_rows);

    Reader reader;

private:
    struct Wanted {
        u64 id;            // in the table
        u32 place, first;  // in the batch: its own, and the earliest that its read serves
    };
    struct Round {
        const Wanted *first = nullptr, *end = nullptr;
        u8* sectors = nullptr;
        int reads = 0;
        ReadGroup group;
    };
    static constexpr u64 NO_ROW = ~0ull;
    static constexpr u32 ENDED = ~0u;
    static constexpr u32 TELLING_READS = 8 * ROUNDS * Aio::MOST;
    static constexpr u64 LONGEST_READ = 128 << 10;  // from its first row's start to its last's
    static u64 round_bytes(u64 row_bytes);

    void give_up();
    void work();
    void plan_reads();
    int gather();  // this and `finish` give an errno value, or 0
    void start(Round& round, const Wanted* first, const Wanted* last);
    int finish(Round& round);
    static const Wanted* end_of_read(const Wanted* first, const Wanted* last);
    Range range_of(const Wanted* first, const Wanted* end, u8* sectors) const;
    void decode_rows(size_t first, size_t count, float* out) const;
    u8* cached(u64 id) { return &cache_[id % cached_ids_.size() * shape_.row_bytes]; }

    Cpu& cpu_;
    const TableShape shape_;
    std::vector<u64> cached_ids_;  // a row has one place in the cache
    std::vector<u8> cache_, batch_;
    std::vector<Wanted> missing_;  // settled once `gathered_` has left 0
    std::unique_ptr<u8, decltype(&std::free)> sectors_;
    u8* delivery_ = nullptr;
    u64 largest_gap_ = 0;
    int error_ = 0;
    std::atomic<u32> gathered_ = ENDED;  // the batch's rows before this one are there
    std::atomic<u32> reads_ended_ = 0;
    double reading_since_ = 0;
    std::atomic<bool> given_up_ = false;
    enum State { IDLE, GATHERING, STOPPING };
    std::atomic<State> state_ = IDLE;
    std::thread thread_;
};

}  // namespace moe
