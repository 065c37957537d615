#include "row_table.h"

#include <algorithm>

#include "streams.h"

namespace moe {

RowTable::RowTable(const std::vector<std::string>& paths, const Cpu& cpu, TableShape shape,
                   int cached_rows)
    : reader(paths, ROUNDS, true),
      kernels_(cpu.kernels),
      shape_(shape),
      cached_ids_(cached_rows, NO_ROW),
      cache_(cached_rows * shape.row_bytes),
      sectors_((u8*)std::aligned_alloc(SECTOR, READS_AT_ONCE * read_bytes(shape.row_bytes)),
               std::free) {
    if (!sectors_) throw std::bad_alloc();
    thread_ = std::thread([this] { work(); });
}

RowTable::~RowTable() {
    state_.wait(GATHERING);
    state_ = STOPPING;
    state_.notify_all();
    thread_.join();
}

u64 RowTable::bytes_for(u64 row_bytes, u64 cached_rows, u64 batch_rows) {
    return cached_rows * (row_bytes + sizeof(u64)) + batch_rows * (row_bytes + sizeof(Wanted)) +
           READS_AT_ONCE * read_bytes(row_bytes);
}

void RowTable::fetch(const u64* ids, size_t count, u8* delivery) {
    state_.wait(GATHERING);
    const u64 size = shape_.row_bytes;
    batch_.clear(), batch_.reserve(count * size), batch_.resize(count * size);
    missing_.clear(), missing_.reserve(count);
    for (size_t i = 0; i < count; i++)
        if (cached_ids_[ids[i] % cached_ids_.size()] == ids[i])
            std::copy_n(cached(ids[i]), size, &batch_[i * size]);
        else missing_.push_back({ids[i], u32(i), 0});
    delivery_ = delivery;
    if (delivery) __atomic_store_n((u32*)delivery, 0, __ATOMIC_SEQ_CST);
    gathered_ = 0;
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
    decode_rows(first, count, out);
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

// As the batch needs them, with a row's repeats right behind it.
void RowTable::order_missing() {
    std::ranges::sort(missing_, {}, [](const Wanted& w) { return std::pair(w.id, w.place); });
    for (size_t i = 0; i < missing_.size(); i++) {
        const bool repeats = i && missing_[i].id == missing_[i - 1].id;
        missing_[i].first = repeats ? missing_[i - 1].first : missing_[i].place;
    }
    std::ranges::sort(missing_, {}, &Wanted::first);
}

int RowTable::gather() {
    order_missing();
    const Wanted *next = missing_.data(), *last = next + missing_.size();
    Round rounds[ROUNDS];
    int error = 0;
    for (int i = 0, running = 0; running || (next < last && !error); i = (i + 1) % ROUNDS) {
        Round& round = rounds[i];
        if (round.first) running--, error = std::max(error, finish(round));
        if (round.first && round.end < last && !error) {
            gathered_ = round.end->first;
            gathered_.notify_all();
        }
        round = {};
        if (next == last || error) continue;
        round.sectors = sectors_.get() + i * Aio::MOST * read_bytes(shape_.row_bytes);
        start(round, next, last);
        running++, next = round.end;
    }
    return error;
}

// Calls visit(wanted, whether its row is a new one, the row's offset, its sectors).
template <class Visit>
void RowTable::for_each(const Round& round, Visit visit) const {
    u8* sectors = round.sectors;
    for (const Wanted* w = round.first; w < round.end; w++) {
        const bool fresh = w == round.first || w->id != w[-1].id;
        if (fresh && w > round.first) sectors += read_bytes(shape_.row_bytes);
        visit(*w, fresh, shape_.offset + w->id * shape_.row_bytes, sectors);
    }
}

void RowTable::start(Round& round, const Wanted* first, const Wanted* last) {
    // A few rows go one to a thread, since some file systems serve a round's reads in turn.
    const int most = std::clamp<size_t>(missing_.size() / ROUNDS, 1, Aio::MOST);
    round.first = round.end = first;
    for (int reads = 0; reads < most && round.end < last; reads++)
        for (const u64 id = round.end->id; round.end < last && round.end->id == id;) round.end++;
    Range ranges[Aio::MOST], *end = ranges;
    for_each(round, [&](Wanted, bool fresh, u64 offset, u8* sectors) {
        if (fresh) *end++ = {offset, shape_.row_bytes, sectors};
    });
    reader.submit_together(round.group, {ranges, end});
}

int RowTable::finish(Round& round) {
    if (int error = reader.wait(round.group)) return error;
    const u64 size = shape_.row_bytes;
    for_each(round, [&](Wanted w, bool fresh, u64 offset, const u8* sectors) {
        std::copy_n(sectors + offset % SECTOR, size, &batch_[w.place * size]);
        if (!fresh) return;
        std::copy_n(sectors + offset % SECTOR, size, cached(w.id));
        cached_ids_[w.id % cached_ids_.size()] = w.id;
    });
    return 0;
}

void RowTable::decode_rows(size_t first, size_t count, float* out) const {
    for (size_t i = first; i < first + count; i++, out += shape_.width) {
        kernels_.dequantise({&batch_[i * shape_.row_bytes], shape_.format, 1, shape_.width}, out);
        for (int j = 0; j < shape_.width; j++) out[j] *= shape_.scale;
    }
}

}  // namespace moe
