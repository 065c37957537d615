// Which expert is in which slot. Policy only: it moves no bytes.
//
// Experts are ranked by heat, their use count with exponential decay. Unlike LRU, that still hits
// when a tier is smaller than one token's experts. Copies in both tiers cost nothing while RAM has
// room, and are the first to go when it has none, so the tiers turn exclusive as RAM gets short.
// The exception is VRAM's coldest few, which are written back ahead of time so that an upload can
// take their slot at once.
//
// RAM holds the experts of many more steps than VRAM does, so it evicts by worth: the same count,
// with a slower decay. Where few experts are cached, it evicts by heat if that has done better.
#pragma once
#include <set>
#include <utility>
#include <vector>

#include "exact.h"
#include "experts/count_trial.h"

namespace moe {

enum Tier { VRAM, RAM };
constexpr int NO_SLOT = -1;
constexpr int NO_LAYER = -1;

struct Move {
    int expert;
    Tier from, to;
    int from_slot, to_slot;
};

// Experts are numbered layer * experts_per_layer + index. Layers whose experts are the same size
// share a pool of slots. One caller at a time.
class ExpertCache {
public:
    // `working_slots` of a pool's RAM slots stay claimable while moves are in flight.
    ExpertCache(const std::vector<int>& pool_of_layer, const std::vector<u64>& slot_bytes,
                int experts_per_layer, int working_slots);

    int slot(Tier tier, int expert) const { return entries_[expert].slot[tier]; }
    int pool_of(int expert) const { return entries_[expert].pool; }
    double heat(int expert) const { return entries_[expert].heat; }
    u64 slot_bytes(int expert) const { return pools_[pool_of(expert)].slot_bytes; }
    int slot_count(Tier tier) const;
    int cached_count(Tier tier) const;
    bool has_room_for_all(Tier tier) const;
    std::vector<u8> places(int layer) const;  // by expert, with bit 1 << tier set where it is

    void next_step();
    void touch(int expert);
    // Counts the experts of a prompt's last tokens, the latest first, as if a step had chosen each.
    void seed(const std::vector<std::vector<int>>& recent);

    // Ranks the experts that have not been used lately: these first, and in this order.
    void prefer(const std::vector<int>& experts);

    // A held expert is not evicted. Holds nest.
    void hold(int expert) { entries_[expert].holds++; }
    void release(int expert) { entries_[expert].holds--; }
    int spare_holds(int expert) const { return spare_holds(pools_[pool_of(expert)]); }
    int most_ahead(int pool) const { return most_ahead(pools_[pool]); }

    // Gives the expert a slot that the caller must fill, or NO_SLOT if nothing can make way.
    // RAM first takes from the layers up to `passed`, which a prompt has no more use for.
    int admit(Tier tier, int expert, int passed = NO_LAYER);
    void drop(Tier tier, int expert);

    // The hottest uncached experts for which RAM has room, at the cost of unused ones at most.
    std::vector<int> worth_loading(int most) const;

    // Promotions and write-backs for the bus's idle time. They count from `finish_moves` on.
    std::vector<Move> start_moves(double bytes_up, double bytes_down);
    void finish_moves();

    // Changes a pool's slot count. Nothing may be held. The moves must be made at once, in order.
    std::vector<Move> resize(Tier tier, int pool, int slots);

    // Whether every slot is free or has exactly one owner, and every ranking is up to date.
    bool consistent() const;

private:
    enum Place { NOWHERE, ONLY_VRAM, ONLY_RAM, BOTH };
    static constexpr int NONE = -1;
    using Ranking = std::set<std::pair<double, int>>;  // coldest first

    struct Entry {
        int pool;
        double heat, worth;  // log2 of the sum of 2^(step / half-life) over its uses
        int slot[2] = {NO_SLOT, NO_SLOT};
        int holds = 0;
        bool moving = false;
    };

    struct Pool {
        u64 slot_bytes;
        int experts = 0, slots[2] = {};
        std::vector<int> layers, free[2];
        Ranking at[4];                 // by Place
        double cold_line = -INFINITY;  // VRAM's experts up to this heat keep a copy in RAM
    };

    bool is_small() const;
    double unused_heat(int expert) const;
    // How many of a pool's experts may be held in RAM beside the working set: for reading ahead,
    // and for anything else.
    int most_ahead(const Pool& pool) const;
    int spare_holds(const Pool& pool) const;

    Place place(int expert) const;
    template <class Change>
    void update(int expert, Change change);
    void add_uses(int expert, double for_heat, double for_worth);
    int coldest(const Ranking& ranking) const;
    int least_worth(const Pool& pool, int last_layer) const;
    int hottest(const Ranking& ranking) const;
    std::vector<int> cold_end(const Pool& pool, int count) const;
    int spare_copy(const Pool& pool) const;
    bool worth_keeping(const Pool& pool, int expert) const;
    int victim(Tier tier, const Pool& pool, int passed = NO_LAYER) const;
    int claim(Tier tier, Pool& pool, int passed = NO_LAYER);
    bool start_move(int expert, Tier to);

    std::vector<Entry> entries_;
    std::vector<Pool> pools_;
    std::vector<Ranking> by_worth_;  // of each layer's experts that are only in RAM
    std::vector<Move> moves_;
    CountTrial trial_;
    int layers_, per_layer_, working_slots_;
    u64 step_ = 0;
};

}  // namespace moe
