#include "reader.h"

#include <fcntl.h>
#include <unistd.h>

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

Reader::Reader(const std::string& path, int threads, bool try_direct) {
    if (try_direct) fd_ = open_direct(path);
    direct_ = fd_ >= 0;
    if (!direct_) fd_ = open(path.c_str(), O_RDONLY | O_CLOEXEC);
    if (fd_ < 0) check(errno);
    posix_fadvise(fd_, 0, 0, POSIX_FADV_RANDOM);
    for (int i = 0; i < threads; i++) threads_.emplace_back([this] { work(); });
}

Reader::~Reader() {
    {
        std::lock_guard lock(mutex_);
        stopping_ = true;
    }
    submitted_.notify_all();
    for (auto& thread : threads_) thread.join();
    close(fd_);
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
    if (error) throw ReadError(error == ENODATA ? "the file has shrunk" : std::strerror(error));
}

u64 Reader::bytes_read() {
    std::lock_guard lock(mutex_);
    return bytes_;
}

double Reader::busy_seconds() {
    std::lock_guard lock(mutex_);
    return busy_seconds_;
}

int Reader::perform(const Read& read) const {
    u64 length = (read.needed + SECTOR - 1) / SECTOR * SECTOR;
    for (u64 done = 0; done < read.needed;) {
        ssize_t got = pread(fd_, read.buffer + done, length - done, read.start + done);
        if (got < 0 && errno == EINTR) continue;
        if (got < 0) return errno;
        done += got;
        if (done < read.needed && (got == 0 || (direct_ && done % SECTOR))) return ENODATA;
    }
    if (!direct_) posix_fadvise(fd_, read.start, length, POSIX_FADV_DONTNEED);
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
        if (error) read.group->error = error;
        else bytes_ += read.needed;
        if (--in_flight_ == 0) busy_seconds_ += now_seconds() - busy_since_;
        if (--read.group->pending == 0) finished_.notify_all();
    }
}

}  // namespace moe
