#include "row_table.h"

#include <algorithm>

#include "spin.h"
#include "streams.h"

namespace moe {

static u64 buffer_bytes(const Range& range) {
    return (range.offset % SECTOR + range.length + SECTOR - 1) / SECTOR * SECTOR;
}

RowTable::RowTable(const std::vector<std::string>& paths, Cpu& cpu, TableShape shape,
                   int cached_rows)
    : reader(paths, ROUNDS, true),
      cpu_(cpu),
      shape_(shape),
      cached_ids_(cached_rows, NO_ROW),
      cache_(cached_rows * shape.row_bytes),
      sectors_((u8*)std::aligned_alloc(SECTOR, ROUNDS * round_bytes(shape.row_bytes)), std::free) {
    if (!sectors_) throw std::bad_alloc();
    thread_ = std::thread([this] { work(); });
}

RowTable::~RowTable() {
    give_up();
    state_ = STOPPING;
    state_.notify_all();
    thread_.join();
}

u64 RowTable::bytes_for(u64 row_bytes, u64 cached_rows, u64 batch_rows) {
    return cached_rows * (row_bytes + sizeof(u64)) + batch_rows * (row_bytes + sizeof(Wanted)) +
           ROUNDS * round_bytes(row_bytes);
}

// Room for the longest read, and a full round of lone rows.
u64 RowTable::round_bytes(u64 row_bytes) {
    return LONGEST_READ + Aio::MOST * (row_bytes / SECTOR + 2) * SECTOR;
}

void RowTable::fetch(const u64* ids, size_t count, u8* delivery, u64 largest_gap) {
    give_up();
    const u64 size = shape_.row_bytes;
    batch_.clear(), batch_.reserve(count * size), batch_.resize(count * size);
    missing_.clear(), missing_.reserve(count);
    for (size_t i = 0; i < count; i++)
        if (cached_ids_[ids[i] % cached_ids_.size()] == ids[i])
            std::copy_n(cached(ids[i]), size, &batch_[i * size]);
        else missing_.push_back({ids[i], u32(i), 0});
    delivery_ = delivery, largest_gap_ = largest_gap;
    if (delivery) __atomic_store_n((u32*)delivery, 0, __ATOMIC_SEQ_CST);
    gathered_ = reads_ended_ = 0;
    state_ = GATHERING;
    state_.notify_all();
}

void RowTable::wait() {
    state_.wait(GATHERING);
    reader.check(error_);
}

void RowTable::decode(size_t first, size_t count, float* out) {
    u32 gathered;
    while ((gathered = gathered_) < first + count) gathered_.wait(gathered);
    if (gathered == ENDED) wait();
    if ((first + count) * shape_.row_bytes > batch_.size())
        throw std::out_of_range("these rows were not fetched");
    cpu_.for_rows(count, shape_.width,
                  [&](size_t row) { decode_rows(first + row, 1, out + row * shape_.width); });
}

size_t RowTable::arrived() const {
    return std::min<size_t>(gathered_, batch_.size() / shape_.row_bytes);
}

double RowTable::seconds_until(size_t count) {
    u32 gathered;
    while ((gathered = gathered_) < count && reads_ended_ < TELLING_READS) gathered_.wait(gathered);
    if (gathered >= count) return 0;
    const double each = (now_seconds() - reading_since_) / reads_ended_;
    auto left = [&](const Wanted& w) {
        return w.place == w.first && gathered <= w.first && w.first < count;
    };
    return each * std::ranges::count_if(missing_, left);
}

// Waits only for the reads that have started, whose rows still reach the cache.
void RowTable::give_up() {
    given_up_ = true;
    state_.wait(GATHERING);
    given_up_ = false;
}

void RowTable::work() {
    for (;;) {
        state_.wait(IDLE);
        if (state_ == STOPPING) return;
        error_ = gather();
        if (delivery_) {
            decode_rows(0, batch_.size() / shape_.row_bytes,
                        (float*)(delivery_ + DELIVERY_HEADER_BYTES));
            __atomic_store_n((u32*)delivery_, 1, __ATOMIC_RELEASE);
        }
        gathered_ = ENDED;
        gathered_.notify_all();
        state_ = IDLE;
        state_.notify_all();
    }
}

// Groups the missing rows into reads, and orders those as the batch needs them.
void RowTable::plan_reads() {
    const u64 size = shape_.row_bytes;
    std::ranges::sort(missing_, {}, &Wanted::id);
    for (auto first = missing_.begin(), end = first; first < missing_.end(); first = end) {
        u32 earliest = first->place;
        for (end = first + 1; end < missing_.end(); end++) {
            const bool near = (end->id - end[-1].id) * size <= size + largest_gap_;
            if (!near || (end->id - first->id) * size > LONGEST_READ) break;
            earliest = std::min(earliest, end->place);
        }
        for (auto w = first; w < end; w++) w->first = earliest;
    }
    std::ranges::sort(missing_, {}, [](const Wanted& w) { return std::pair(w.first, w.id); });
}

int RowTable::gather() {
    plan_reads();
    reading_since_ = now_seconds();
    const Wanted *next = missing_.data(), *last = next + missing_.size();
    Round rounds[ROUNDS];
    int error = 0;
    auto goes_on = [&] { return next < last && !error && !given_up_; };
    for (int i = 0, running = 0; running || goes_on(); i = (i + 1) % ROUNDS) {
        Round& round = rounds[i];
        if (round.first) running--, error = std::max(error, finish(round));
        if (round.first && round.end < last && !error) {
            reads_ended_ += round.reads;
            gathered_ = round.end->first;
            gathered_.notify_all();
        }
        round = {};
        if (!goes_on()) continue;
        round.sectors = sectors_.get() + i * round_bytes(shape_.row_bytes);
        start(round, next, last);
        running++, next = round.end;
    }
    return error;
}

const RowTable::Wanted* RowTable::end_of_read(const Wanted* first, const Wanted* last) {
    return std::find_if(first, last, [&](const Wanted& w) { return w.first != first->first; });
}

Range RowTable::range_of(const Wanted* first, const Wanted* end, u8* sectors) const {
    const u64 size = shape_.row_bytes;
    return {shape_.offset + first->id * size, (end[-1].id + 1 - first->id) * size, sectors};
}

void RowTable::start(Round& round, const Wanted* first, const Wanted* last) {
    // A few rows go one to a thread, since some file systems serve a round's reads in turn.
    const int most = std::clamp<size_t>(missing_.size() / ROUNDS, 1, Aio::MOST);
    Range ranges[Aio::MOST];
    round.first = round.end = first;
    for (u64 used = 0; round.reads < most && round.end < last;) {
        const Wanted* end = end_of_read(round.end, last);
        const Range range = range_of(round.end, end, round.sectors + used);
        used += buffer_bytes(range);
        if (used > round_bytes(shape_.row_bytes)) break;
        ranges[round.reads++] = range, round.end = end;
    }
    reader.submit_together(round.group, {ranges, size_t(round.reads)});
}

int RowTable::finish(Round& round) {
    if (int error = reader.wait(round.group)) return error;
    const u64 size = shape_.row_bytes;
    u8* sectors = round.sectors;
    for (const Wanted *first = round.first, *end; first < round.end; first = end) {
        end = end_of_read(first, round.end);
        const Range range = range_of(first, end, sectors);
        for (const Wanted* w = first; w < end; w++) {
            const u8* row = sectors + range.offset % SECTOR + (w->id - first->id) * size;
            std::copy_n(row, size, &batch_[w->place * size]);
            std::copy_n(row, size, cached(w->id));
            cached_ids_[w->id % cached_ids_.size()] = w->id;
        }
        sectors += buffer_bytes(range);
    }
    return 0;
}

void RowTable::decode_rows(size_t first, size_t count, float* out) const {
    for (size_t i = first; i < first + count; i++, out += shape_.width) {
        cpu_.kernels.dequantise({&batch_[i * shape_.row_bytes], shape_.format, 1, shape_.width},
                                out);
        for (int j = 0; j < shape_.width; j++) out[j] *= shape_.scale;
    }
}

}  // namespace moe
