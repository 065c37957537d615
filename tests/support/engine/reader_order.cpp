// Prints the order in which a Reader starts its reads, on a disk that ends each one when told to.
// A read is named by a letter, which is its sector's number modulo 256.
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <map>

#include "reader.h"

using namespace moe;

static std::mutex mutex;
static std::condition_variable changed;
static std::string started, ended;

extern "C" ssize_t pread(int, void*, size_t length, off_t offset) {
    std::unique_lock lock(mutex);
    const char name = offset / SECTOR;
    started += name;
    changed.notify_all();
    changed.wait(lock, [&] { return ended.find(name) != ended.npos; });
    return length;
}

static void await_starts(size_t count) {
    std::unique_lock lock(mutex);
    changed.wait(lock, [&] { return started.size() >= count; });
}

static void end(const char* names) {
    std::lock_guard lock(mutex);
    ended += names;
    changed.notify_all();
}

// Prints how many of a long guess's six pieces start before any has ended.
static void guess_a_long_read(const char* path) {
    std::vector<u8> buffer(6 << 20);
    Reader reader({path}, 32, false);
    ReadGroup guess, needed;
    reader.submit(guess, 'a' * SECTOR, buffer.size(), buffer.data(), GUESS);
    await_starts(3);
    reader.submit(needed, 'N' * SECTOR, SECTOR, buffer.data());
    await_starts(4);
    reader.cancel(guess);
    end("aN");
    reader.wait(guess), reader.wait(needed);
    std::printf("started %s\n", started.c_str());
}

int main(int, char** arguments) {
    if (arguments[1] == std::string("long")) return guess_a_long_read(arguments[0]), 0;
    std::map<char, ReadGroup> groups;
    // One read ahead may run: as half of two threads, or as a guess among many.
    const Urgency ahead = arguments[1] == std::string("guess") ? GUESS : AHEAD;
    Reader reader({arguments[0]}, ahead == GUESS ? 8 : 2, false);
    auto submit = [&](char name, Urgency urgency) {
        reader.submit(groups[name], name * SECTOR, SECTOR, nullptr, urgency);
    };
    for (char name : {'a', 'b', 'c', 'd'}) submit(name, ahead);
    await_starts(1);
    submit('N', NEEDED);  // passes the queue, and finds a thread
    await_starts(2);
    end("a");
    reader.wait(groups['a']);  // its thread must now stay idle
    reader.hurry(groups['d']);
    await_starts(3);
    reader.cancel(groups['b']);
    end("Nbcd");
    for (auto& [name, group] : groups)
        if (reader.wait(group) == ECANCELED) std::printf("cancelled %c, ", name);
    std::printf("started %s, read %d\n", started.c_str(), int(reader.bytes_read() / SECTOR));
}
