#include "reader.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "spin.h"

namespace moe {

// A drive of 7 GB/s gets through this in 1.2 ms, several times its latency, so it is kept busy.
constexpr u64 MOST_BYTES_AHEAD = 8 << 20;
constexpr u64 PIECE_BYTES = 1 << 20;  // a read of twice as much or more is cut up

void BusyClock::open() {
    std::lock_guard lock(mutex_);
    if (open_++ == 0) since_ = now_seconds();
}

void BusyClock::close() {
    std::lock_guard lock(mutex_);
    if (--open_ == 0) seconds_ += now_seconds() - since_;
}

double BusyClock::seconds() {
    std::lock_guard lock(mutex_);
    return seconds_ + (open_ ? now_seconds() - since_ : 0);
}

static BusyClock any_busy;

static u64 whole_sectors(u64 bytes) { return (bytes + SECTOR - 1) / SECTOR * SECTOR; }

// Some file systems accept the flag and refuse the reads.
static int open_direct(const std::string& path) {
    alignas(SECTOR) u8 probe[SECTOR];
    int fd = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_DIRECT);
    if (fd < 0 || pread(fd, probe, SECTOR, 0) >= 0) return fd;
    close(fd);
    return -1;
}

Reader::File::File(const std::string& path, bool try_direct) {
    if (try_direct) fd = open_direct(path);
    direct = fd >= 0;
    if (!direct) fd = open(path.c_str(), O_RDONLY | O_CLOEXEC);
    if (fd < 0) error = errno;
    else posix_fadvise(fd, 0, 0, POSIX_FADV_RANDOM);
}

Reader::File::~File() {
    if (fd >= 0) close(fd);
}

Reader::Reader(const std::vector<std::string>& paths, int threads, bool try_direct)
    : most_ahead_((threads + 1) / 2) {
    for (const std::string& path : paths) files_.emplace_back(path, try_direct);
    for (; last_failed_ < files_.size(); last_failed_++) check(files_[last_failed_].error);
    for (int i = 0; i < threads; i++) threads_.emplace_back([this] { work(); });
}

Reader::~Reader() {
    {
        std::lock_guard lock(mutex_);
        stopping_ = true;
    }
    submitted_.notify_all();
    for (auto& thread : threads_) thread.join();
}

void Reader::submit(ReadGroup& group, u64 offset, u64 length, u8* buffer, Urgency urgency) {
    const u64 start = offset - offset % SECTOR, needed = offset % SECTOR + length;
    const u64 pieces = std::max<u64>(needed / PIECE_BYTES, 1);
    const int most = urgency == GUESS ? std::clamp<int>(pieces / 2, 1, most_ahead_) : most_ahead_;
    {
        std::lock_guard lock(mutex_);
        if (in_flight_ == 0) busy_.open(), any_busy.open();
        in_flight_ += pieces, group.pending += pieces;
        for (u64 piece = 0, at = 0; piece < pieces; piece++, at += PIECE_BYTES) {
            const u64 bytes = piece + 1 < pieces ? PIECE_BYTES : needed - at;
            queues_[std::min(urgency, AHEAD)].push_back(
                {&group, start + at, bytes, buffer + at, most});
        }
    }
    submitted_.notify_one();
}

void Reader::submit_together(ReadGroup& group, std::span<const Range> ranges) {
    {
        std::lock_guard lock(mutex_);
        if (in_flight_ == 0) busy_.open(), any_busy.open();
        int left = ranges.size();
        in_flight_ += left, group.pending += left;
        for (auto [offset, length, buffer] : ranges) {
            const u64 lead = offset % SECTOR;
            queues_[NEEDED].push_back({&group, offset - lead, lead + length, buffer, 0, left--});
        }
    }
    submitted_.notify_one();
}

int Reader::hurry(ReadGroup& group) {
    std::lock_guard lock(mutex_);
    auto own = [&](const Read& read) { return read.group == &group; };
    std::ranges::copy_if(queues_[AHEAD], std::back_inserter(queues_[NEEDED]), own);
    std::erase_if(queues_[AHEAD], own);
    submitted_.notify_one();
    return group.error;
}

void Reader::cancel(ReadGroup& group) {
    std::lock_guard lock(mutex_);
    auto own = [&](const Read& read) { return read.group == &group; };
    for (const Read& read : queues_[AHEAD])
        if (own(read)) retire(read, ECANCELED);
    std::erase_if(queues_[AHEAD], own);
}

bool Reader::has_ended(const ReadGroup& group) {
    return __atomic_load_n(&group.pending, __ATOMIC_ACQUIRE) == 0;
}

int Reader::wait(ReadGroup& group) {
    std::unique_lock lock(mutex_);
    finished_.wait(lock, [&] { return group.pending == 0; });
    return group.error;
}

void Reader::check(int error) const {
    if (!error) return;
    std::string shard = files_.size() > 1 ? "shard " + std::to_string(last_failed_ + 1) + ": " : "";
    throw ReadError(shard + (error == ENODATA ? "the file has shrunk" : std::strerror(error)));
}

bool Reader::direct() const { return std::ranges::all_of(files_, &File::direct); }

u64 Reader::bytes_read() {
    std::lock_guard lock(mutex_);
    return bytes_;
}

double Reader::any_busy_seconds() { return any_busy.seconds(); }

int Reader::perform(const Read& read) const {
    if (read.start / SHARD_STRIDE >= files_.size()) return ENODATA;
    const File& file = files_[read.start / SHARD_STRIDE];
    const u64 start = read.start % SHARD_STRIDE, length = whole_sectors(read.needed);
    for (u64 done = 0; done < read.needed;) {
        ssize_t got = pread(file.fd, read.buffer + done, length - done, start + done);
        if (got < 0 && errno == EINTR) continue;
        if (got < 0) return errno;
        done += got;
        if (done < read.needed && (got == 0 || (file.direct && done % SECTOR))) return ENODATA;
    }
    if (!file.direct) posix_fadvise(file.fd, start, length, POSIX_FADV_DONTNEED);
    return 0;
}

// Whatever does not come whole that way is read in the plain way, which also finds the error.
void Reader::perform_together(Aio& aio, std::span<const Read> reads, int* errors) const {
    i64 got[Aio::MOST] = {};
    for (size_t i = 0; i < reads.size() && reads.size() > 1; i++) {
        const Read& read = reads[i];
        const u64 shard = read.start / SHARD_STRIDE;
        if (shard >= files_.size() || !files_[shard].direct) continue;
        const u64 start = read.start % SHARD_STRIDE;
        aio.add(files_[shard].fd, read.buffer, whole_sectors(read.needed), start, &got[i]);
    }
    aio.run();
    for (size_t i = 0; i < reads.size(); i++)
        errors[i] = got[i] >= i64(reads[i].needed) ? 0 : perform(reads[i]);
}

bool Reader::may_start_ahead() const {
    if (queues_[AHEAD].empty() || running_[NEEDED]) return false;
    return running_[AHEAD] < queues_[AHEAD].front().most_running && bytes_ahead_ < MOST_BYTES_AHEAD;
}

void Reader::retire(const Read& read, int error) {
    if (error) read.group->error = error;
    if (--in_flight_ == 0) busy_.close(), any_busy.close();
    if (__atomic_sub_fetch(&read.group->pending, 1, __ATOMIC_RELEASE) == 0) finished_.notify_all();
}

// Each thread that takes a read wakes one more while there is work that may start.
void Reader::work() {
    auto has_work = [&] { return !queues_[NEEDED].empty() || may_start_ahead(); };
    Aio aio;
    std::unique_lock lock(mutex_);
    for (;;) {
        submitted_.wait(lock, [&] { return stopping_ || has_work(); });
        if (!has_work()) return;
        const Urgency urgency = queues_[NEEDED].empty() ? AHEAD : NEEDED;
        std::deque<Read>& queue = queues_[urgency];
        Read reads[Aio::MOST];
        const int count = queue.front().together;
        for (int i = 0; i < count; i++, queue.pop_front()) reads[i] = queue.front();
        const u64 ahead = urgency == AHEAD ? reads[0].needed : 0;
        running_[urgency]++, bytes_ahead_ += ahead;
        const bool more = has_work();
        lock.unlock();
        if (more) submitted_.notify_one();
        int errors[Aio::MOST];
        perform_together(aio, {reads, size_t(count)}, errors);
        lock.lock();
        running_[urgency]--, bytes_ahead_ -= ahead;
        for (int i = 0; i < count; i++) {
            if (errors[i]) last_failed_ = reads[i].start / SHARD_STRIDE;
            else bytes_ += reads[i].needed;
            retire(reads[i], errors[i]);
        }
    }
}

}  // namespace moe
