// Linux's asynchronous reads. One thread hands the disk several at once and sleeps once, which
// costs far less than a thread for each. The sandbox refuses io_uring.
#pragma once
#include <linux/aio_abi.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>

#include "exact.h"

namespace moe {

// For one thread. It asks the kernel for nothing until it is used.
class Aio {
public:
    static constexpr int MOST = 16;

    Aio() = default;
    Aio(const Aio&) = delete;
    ~Aio() { close(); }

    // `got` takes the bytes read, or a negated errno value. It stays as it is where the kernel
    // does not take the read.
    void add(int fd, u8* buffer, u64 length, u64 offset, i64* got) {
        iocb& read = reads_[count_++] = {};
        read.aio_lio_opcode = IOCB_CMD_PREAD, read.aio_fildes = fd, read.aio_data = u64(got);
        read.aio_buf = u64(buffer), read.aio_nbytes = length, read.aio_offset = offset;
    }

    // Returns when none of the added reads is running any more.
    void run() {
        iocb* reads[MOST];
        for (int i = 0; i < count_; i++) reads[i] = &reads_[i];
        long running = count_ && open() ? syscall(SYS_io_submit, context_, long(count_), reads) : 0;
        count_ = 0;
        while (running > 0) {
            io_event events[MOST] = {};
            const long ended =
                syscall(SYS_io_getevents, context_, running, running, events, nullptr);
            if (ended < 0 && errno != EINTR) return close();
            for (long i = 0; i < ended; i++, running--) *(i64*)events[i].data = events[i].res;
        }
    }

private:
    bool open() {
        if (!tried_ && syscall(SYS_io_setup, long(MOST), &context_)) context_ = 0;
        tried_ = true;
        return context_;
    }

    void close() {  // waits for any running reads
        if (context_) syscall(SYS_io_destroy, context_);
        context_ = 0;
    }

    aio_context_t context_ = 0;
    bool tried_ = false;
    iocb reads_[MOST];
    int count_ = 0;
};

}  // namespace moe
