#include "reader.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "spin.h"

namespace moe {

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

Reader::Reader(const std::vector<std::string>& paths, int threads, bool try_direct) {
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

void Reader::submit(ReadGroup& group, u64 offset, u64 length, u8* buffer) {
    {
        std::lock_guard lock(mutex_);
        if (in_flight_++ == 0) busy_since_ = now_seconds();
        group.pending++;
        queue_.push_back({&group, offset - offset % SECTOR, offset % SECTOR + length, buffer});
    }
    submitted_.notify_one();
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

double Reader::busy_seconds() {
    std::lock_guard lock(mutex_);
    return busy_seconds_;
}

int Reader::perform(const Read& read) const {
    if (read.start / SHARD_STRIDE >= files_.size()) return ENODATA;
    const File& file = files_[read.start / SHARD_STRIDE];
    const u64 start = read.start % SHARD_STRIDE,
              length = (read.needed + SECTOR - 1) / SECTOR * SECTOR;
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

void Reader::work() {
    std::unique_lock lock(mutex_);
    for (;;) {
        submitted_.wait(lock, [&] { return stopping_ || !queue_.empty(); });
        if (queue_.empty()) return;
        Read read = queue_.front();
        queue_.pop_front();
        lock.unlock();
        int error = perform(read);
        lock.lock();
        if (error) read.group->error = error, last_failed_ = read.start / SHARD_STRIDE;
        else bytes_ += read.needed;
        if (--in_flight_ == 0) busy_seconds_ += now_seconds() - busy_since_;
        if (--read.group->pending == 0) finished_.notify_all();
    }
}

}  // namespace moe
