// Where each expert's bytes are: in the file, and in the slots that the cache has assigned.
#pragma once
#include <array>
#include <vector>

#include "cpu/kernels.h"
#include "experts/cache.h"
#include "reader.h"

namespace moe {

// The gate, up or down matrices of one layer's experts, or their biases.
struct Part {
    int format, rows, width;
    u64 file_offset, file_stride, bytes;
    u64 slot_offset;  // of the sectors that hold it; a slot is laid out alike in both tiers
};

struct LayerLayout {
    int pool;
    std::vector<Part> parts;  // the three matrices, then any biases in the same order
    int activation;           // for `activate`
};

struct SlotAddress {
    u64 own, on_gpu;  // these differ only for RAM, and only on some drivers
};

struct Copy {
    u64 target, source, bytes;
    Tier to;
};

// An expert is read and computed in two stages: its gate and up matrices, then its down matrix.
enum Stage { INWARD, OUTWARD };

struct Hits {
    u64 vram = 0, ram = 0, disk = 0;
};

// One caller at a time.
class ExpertStore {
public:
    ExpertStore(Reader& reader, std::vector<LayerLayout> layers, const std::vector<u64>& slot_bytes,
                int experts_per_layer, int working_slots);
    ~ExpertStore() { stop_reading_ahead(); }

    ExpertCache cache;
    Hits hits;
    std::vector<u64> uses;     // by expert, while decoding
    std::vector<int> journal;  // of those uses, while `tracing`
    bool tracing = false;
    const int experts_per_layer;

    const LayerLayout& layout(int expert) const { return layers_.at(expert / experts_per_layer); }
    SlotAddress address(Tier tier, int expert) const;
    u32 part_offset(int expert, int part) const;  // 0 for a bias that it lacks
    Matrix matrix_in_ram(int expert, int part) const;

    // Whether its bytes are in a tier. One that is still on its way has a slot, but is not cached.
    bool cached(int expert) const;
    // Whether it would be in neither tier without reading ahead.
    bool is_missing(int expert) const { return ahead_[expert] == HELD || !has_slot(expert); }
    std::vector<u8> places(int layer) const;  // the cache's, without those on their way
    // Where decoding found it. One that a guess has just uploaded counts as in RAM.
    void count_hit(int expert, bool is_early = false);

    // Holds these experts, and starts to read those that are in neither tier.
    void acquire(const std::vector<int>& experts);
    bool loading(int expert) const { return loading_[expert]; }
    bool has_arrived(int expert) const;  // or failed
    bool has_arrived(int expert, Stage stage) const;
    u64 turn(int expert) const { return reads_[expert].turn; }  // the disk serves the lowest first
    // Both throw ReadError.
    void await(int expert);
    void await_inward(int expert);
    void release(const std::vector<int>& experts);

    // Says which experts a prompt at this layer will acquire next, in order, in place of what was
    // said before. Those on disk are read while nothing else needs the disk, and are held until
    // they are acquired: `most` at a time, if RAM has room. A read that has failed by then is tried
    // again.
    void read_ahead(const std::vector<int>& experts, int layer, int most);
    void stop_reading_ahead();
    bool is_sweeping() const { return ahead_urgency_ == AHEAD && !expected_.empty(); }
    // The same for a decode step's guesses. It waits for no read.
    void read_guesses(std::vector<int> experts);
    int held_ahead() const;

    int warm(int most);  // reads experts into spare RAM; gives their number
    std::vector<Copy> start_moves(double bytes_up, double bytes_down);

    void grow(Tier tier, int pool, const std::vector<SlotAddress>& slots);
    std::vector<Copy> shrink(Tier tier, int pool, int slots);

private:
    enum Ahead : u8 { UNEXPECTED, EXPECTED, HELD };

    struct Reads {
        ReadGroup stages[2];
        u64 turn = 0;
    };

    bool has_slot(int expert) const {
        return cache.slot(VRAM, expert) != NO_SLOT || cache.slot(RAM, expert) != NO_SLOT;
    }
    void start_read(int expert, Urgency urgency);
    int hurry(int expert);
    void cancel(int expert);
    int settle(int expert);
    std::vector<int> cancel_all_but(const std::vector<int>& experts);
    void expect(std::vector<int> experts, Urgency urgency);
    void continue_ahead();
    void end_ahead(int expert);
    std::vector<Copy> copies(const std::vector<Move>& moves) const;

    Reader& reader_;
    std::vector<LayerLayout> layers_;
    std::vector<std::array<std::vector<SlotAddress>, 2>> slots_;  // [pool][tier][slot]
    std::vector<Reads> reads_;                                    // by expert
    u64 turns_ = 0;
    std::vector<char> loading_;  // by expert: its reads have started, and nobody has awaited them
    std::vector<Ahead> ahead_;   // by expert
    std::vector<int> expected_;  // as given to `read_ahead`
    size_t next_expected_ = 0;
    Urgency ahead_urgency_ = AHEAD;
    int sweep_layer_ = NO_LAYER, most_held_ = 0;  // as given to `read_ahead`
    int borrowed_ = 0;                            // the most that this sweep has held ahead
    std::vector<int> held_ahead_;                 // how many, by pool
};

// Keeps experts acquired until it goes out of scope.
class Lease {
public:
    Lease(ExpertStore& store, std::vector<int> experts)
        : store_(store), experts_(std::move(experts)) {
        store_.acquire(experts_);
    }
    ~Lease() { store_.release(experts_); }
    Lease(const Lease&) = delete;

private:
    ExpertStore& store_;
    std::vector<int> experts_;
};

}  // namespace moe
