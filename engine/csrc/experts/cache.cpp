#include "experts/cache.h"

#include <algorithm>
#include <stdexcept>
#include <unordered_map>

namespace moe {

// In steps. At 16 and above, a 6 GB card hits less often than under LRU on the benchmark traces.
constexpr double HALF_LIFE = 8;
// From 32 to 48 the fewest experts are read, on those traces and on a trained model's routing.
constexpr double WORTH_HALF_LIFE = 32;
constexpr int SMALL_PART = 4;       // of the experts; a larger cache gains little by heat
constexpr int STEPS_PER_TRIAL = 4;  // each takes 0.2 ms for 10,000 experts
// A promotion must be twice as hot as what it replaces, or it would not repay its bus time.
constexpr double PROMOTION_MARGIN = 1;
constexpr int MOST_WRITTEN_BACK = 64;  // each costs a RAM slot
// Unused experts are far colder than any used one. A suite's lie between these two heats.
constexpr double UNUSED = -1000, BEST_UNUSED = -600;
constexpr double STALE_HALF_LIVES = 32;
// What is read ahead displaces RAM's coldest experts, so it gets a quarter of the spare slots, and
// no more than a disk reads during a long prompt's slowest mixer.
constexpr int AHEAD_PART = 4;
constexpr u64 MOST_HELD_AHEAD_BYTES = 1 << 30;

ExpertCache::ExpertCache(const std::vector<int>& pool_of_layer, const std::vector<u64>& slot_bytes,
                         int experts_per_layer, int working_slots)
    : by_worth_(pool_of_layer.size()),
      layers_(pool_of_layer.size()),
      per_layer_(experts_per_layer),
      working_slots_(working_slots) {
    for (u64 bytes : slot_bytes) pools_.push_back({.slot_bytes = bytes});
    for (int layer = 0; layer < layers_; layer++) {
        Pool& pool = pools_.at(pool_of_layer[layer]);
        pool.layers.push_back(layer);
        for (int index = 0; index < experts_per_layer; index++) {
            double heat = unused_heat(entries_.size());
            pool.experts++;
            pool.at[NOWHERE].insert({heat, int(entries_.size())});
            entries_.push_back({pool_of_layer[layer], heat, heat});
        }
    }
}

// Unused experts have a fixed order, so a prompt that sweeps through them all keeps replacing the
// same few instead of flushing RAM.
double ExpertCache::unused_heat(int expert) const {
    return UNUSED - 1e-5 * (expert % per_layer_ * layers_ + expert / per_layer_);
}

int ExpertCache::most_ahead(const Pool& pool) const {
    if (pool.slots[RAM] >= pool.experts) return pool.experts;
    return std::clamp<i64>((pool.slots[RAM] - working_slots_) / AHEAD_PART, 0,
                           MOST_HELD_AHEAD_BYTES / pool.slot_bytes);
}

int ExpertCache::spare_holds(const Pool& pool) const {
    if (pool.slots[RAM] >= pool.experts) return pool.experts;
    return pool.slots[RAM] - working_slots_ - most_ahead(pool);
}

int ExpertCache::slot_count(Tier tier) const {
    int count = 0;
    for (const Pool& pool : pools_) count += pool.slots[tier];
    return count;
}

int ExpertCache::cached_count(Tier tier) const {
    int count = 0;
    for (const Pool& pool : pools_) count += pool.at[BOTH].size() + pool.at[1 << tier].size();
    return count;
}

bool ExpertCache::has_room_for_all(Tier tier) const {
    return std::ranges::all_of(pools_, [&](const Pool& p) { return p.slots[tier] >= p.experts; });
}

ExpertCache::Place ExpertCache::place(int expert) const {
    return Place((slot(VRAM, expert) != NO_SLOT) | (slot(RAM, expert) != NO_SLOT) << 1);
}

std::vector<u8> ExpertCache::places(int layer) const {
    if (layer < 0 || layer >= layers_) throw std::out_of_range("no such layer");
    std::vector<u8> all(per_layer_);
    for (int index = 0; index < per_layer_; index++) all[index] = place(layer * per_layer_ + index);
    return all;
}

template <class Change>
void ExpertCache::update(int expert, Change change) {
    Entry& entry = entries_[expert];
    Pool& pool = pools_[entry.pool];
    auto node = pool.at[place(expert)].extract({entry.heat, expert});
    Ranking& by_worth = by_worth_[expert / per_layer_];
    if (place(expert) == ONLY_RAM) by_worth.erase({entry.worth, expert});
    change(entry);
    if (place(expert) == ONLY_RAM) by_worth.insert({entry.worth, expert});
    node.value().first = entry.heat;
    pool.at[place(expert)].insert(std::move(node));
}

bool ExpertCache::is_small() const {
    const size_t slots = slot_count(VRAM) + slot_count(RAM);
    return slots && slots * SMALL_PART < entries_.size();
}

void ExpertCache::next_step() {
    step_++;
    if (step_ % STEPS_PER_TRIAL || !is_small()) return trial_.end();
    std::vector<double> heats, worths;
    for (const Entry& e : entries_) heats.push_back(e.heat), worths.push_back(e.worth);
    trial_.begin(std::move(heats), std::move(worths), slot_count(VRAM) + slot_count(RAM));
}

void ExpertCache::touch(int expert) {
    trial_.note_use(entries_[expert].heat, entries_[expert].worth);
    add_uses(expert, 1, 1);
}

static double log2_of_sum(double a, double b) {
    return std::max(a, b) + log2(1 + exp2(-fabs(a - b)));
}

// Each count is in uses at this step.
void ExpertCache::add_uses(int expert, double for_heat, double for_worth) {
    update(expert, [&](Entry& e) {
        e.heat = log2_of_sum(e.heat, step_ / HALF_LIFE + log2(for_heat));
        e.worth = log2_of_sum(e.worth, step_ / WORTH_HALF_LIFE + log2(for_worth));
    });
}

void ExpertCache::seed(const std::vector<std::vector<int>>& recent) {
    std::unordered_map<int, std::pair<double, double>> uses;
    for (size_t ago = 0; ago < recent.size(); ago++) {
        const double for_heat = exp2(-(ago / HALF_LIFE));
        const double for_worth = exp2(-(ago / WORTH_HALF_LIFE));
        for (int expert : recent[ago])
            uses[expert].first += for_heat, uses[expert].second += for_worth;
    }
    for (auto [expert, counts] : uses) add_uses(expert, counts.first, counts.second);
}

void ExpertCache::prefer(const std::vector<int>& experts) {
    std::vector<double> heats(entries_.size());
    for (size_t expert = 0; expert < heats.size(); expert++) heats[expert] = unused_heat(expert);
    for (size_t rank = experts.size(); rank-- > 0;)
        heats.at(experts[rank]) = BEST_UNUSED - (BEST_UNUSED - UNUSED) * rank / experts.size();
    for (size_t expert = 0; expert < heats.size(); expert++)
        if (heat(expert) < step_ / HALF_LIFE - STALE_HALF_LIVES)
            update(expert, [&](Entry& e) { e.heat = e.worth = heats[expert]; });
}

int ExpertCache::coldest(const Ranking& ranking) const {
    for (auto [heat, expert] : ranking)
        if (!entries_[expert].holds) return expert;
    return NONE;
}

// Of the experts that are only in RAM, up to this layer.
int ExpertCache::least_worth(const Pool& pool, int last_layer) const {
    int least = NONE;
    for (int layer : pool.layers) {
        if (layer > last_layer) break;
        const int expert = coldest(by_worth_[layer]);
        if (expert != NONE && (least == NONE || entries_[expert].worth < entries_[least].worth))
            least = expert;
    }
    return least;
}

int ExpertCache::hottest(const Ranking& ranking) const {
    for (auto it = ranking.rbegin(); it != ranking.rend(); ++it)
        if (!entries_[it->second].holds) return it->second;
    return NONE;
}

// VRAM's coldest experts, the coldest first.
std::vector<int> ExpertCache::cold_end(const Pool& pool, int count) const {
    std::vector<int> experts;
    auto a = pool.at[ONLY_VRAM].begin(), a_end = pool.at[ONLY_VRAM].end();
    auto b = pool.at[BOTH].begin(), b_end = pool.at[BOTH].end();
    while (int(experts.size()) < count && (a != a_end || b != b_end))
        experts.push_back((b == b_end || (a != a_end && *a < *b) ? a++ : b++)->second);
    return experts;
}

// An expert whose copy in RAM is not needed.
int ExpertCache::spare_copy(const Pool& pool) const {
    int expert = hottest(pool.at[BOTH]);
    return expert != NONE && heat(expert) > pool.cold_line ? expert : NONE;
}

// Whether an expert that leaves VRAM deserves a slot in RAM.
bool ExpertCache::worth_keeping(const Pool& pool, int expert) const {
    if (!pool.free[RAM].empty() || spare_copy(pool) != NONE) return true;
    int rival = least_worth(pool, layers_);
    return rival != NONE && entries_[rival].worth < entries_[expert].worth;
}

int ExpertCache::victim(Tier tier, const Pool& pool, int passed) const {
    if (tier == RAM) {
        int expert = spare_copy(pool);
        if (expert == NONE) expert = least_worth(pool, passed);
        if (expert == NONE && trial_.favours_heat() && is_small())
            expert = coldest(pool.at[ONLY_RAM]);
        if (expert == NONE) expert = least_worth(pool, layers_);
        return expert != NONE ? expert : hottest(pool.at[BOTH]);
    }
    int copied = coldest(pool.at[BOTH]), sole = coldest(pool.at[ONLY_VRAM]);
    if (sole == NONE || (copied != NONE && heat(copied) < heat(sole))) return copied;
    if (!worth_keeping(pool, sole)) return sole;
    return copied != NONE && heat(copied) <= pool.cold_line ? copied : NONE;
}

int ExpertCache::claim(Tier tier, Pool& pool, int passed) {
    if (pool.free[tier].empty()) {
        int expert = victim(tier, pool, passed);
        if (expert == NONE) return NO_SLOT;
        drop(tier, expert);
    }
    int slot = pool.free[tier].back();
    pool.free[tier].pop_back();
    return slot;
}

int ExpertCache::admit(Tier tier, int expert, int passed) {
    if (entries_[expert].moving) return NO_SLOT;
    int slot = claim(tier, pools_[pool_of(expert)], passed);
    if (slot != NO_SLOT) update(expert, [&](Entry& e) { e.slot[tier] = slot; });
    return slot;
}

void ExpertCache::drop(Tier tier, int expert) {
    pools_[pool_of(expert)].free[tier].push_back(slot(tier, expert));
    update(expert, [&](Entry& e) { e.slot[tier] = NO_SLOT; });
}

std::vector<int> ExpertCache::worth_loading(int most) const {
    std::vector<int> experts;
    for (const Pool& pool : pools_) {
        int room = pool.free[RAM].size();
        for (auto it = pool.at[BOTH].rbegin(); room < most && it != pool.at[BOTH].rend(); ++it)
            room += it->first > pool.cold_line;
        auto rival = pool.at[ONLY_RAM].begin();
        auto beats_rival = [&](double heat) {
            // Only a use or a suite is a reason to replace one expert with another.
            if (rival == pool.at[ONLY_RAM].end() || heat <= UNUSED) return false;
            double other = (rival++)->first;
            return other <= BEST_UNUSED && other < heat;
        };
        for (auto it = pool.at[NOWHERE].rbegin(); it != pool.at[NOWHERE].rend(); ++it, room--) {
            if (room <= 0 && !beats_rival(it->first)) break;
            if (int(experts.size()) == most) return experts;
            experts.push_back(it->second);
        }
    }
    return experts;
}

bool ExpertCache::start_move(int expert, Tier to) {
    Tier from = to == VRAM ? RAM : VRAM;
    hold(expert);
    int target = claim(to, pools_[pool_of(expert)]);
    if (target == NO_SLOT) return release(expert), false;
    entries_[expert].moving = true;
    moves_.push_back({expert, from, to, slot(from, expert), target});
    return true;
}

std::vector<Move> ExpertCache::start_moves(double bytes_up, double bytes_down) {
    if (!moves_.empty()) return {};
    for (Pool& pool : pools_) {
        int ram_room = spare_holds(pool);
        double part = double(pool.experts) / entries_.size() / pool.slot_bytes;

        int reserve =
            std::clamp(pool.slots[VRAM] / 16, 1, MOST_WRITTEN_BACK) - int(pool.free[VRAM].size());
        std::vector<int> cold = cold_end(pool, reserve);
        pool.cold_line = cold.empty() ? -INFINITY : heat(cold.back());
        double budget = bytes_down * part;
        for (int expert : cold) {
            if (budget <= 0 || ram_room <= 0) break;
            if (place(expert) == ONLY_VRAM && worth_keeping(pool, expert) &&
                start_move(expert, RAM))
                budget--, ram_room--;
        }

        // Budgets below one expert add up over the steps.
        budget = bytes_up * part + fmod(step_ * 0.618034, 1.0);
        for (; budget >= 1 && ram_room > 0; budget--, ram_room--) {
            int expert = hottest(pool.at[ONLY_RAM]);
            if (expert == NONE) break;
            if (pool.free[VRAM].empty()) {
                int rival = victim(VRAM, pool);
                if (rival == NONE || heat(expert) < heat(rival) + PROMOTION_MARGIN) break;
            }
            start_move(expert, VRAM);
        }
    }
    return moves_;
}

void ExpertCache::finish_moves() {
    for (const Move& move : moves_)
        update(move.expert,
               [&](Entry& e) { e.slot[move.to] = move.to_slot, e.moving = false, e.holds--; });
    moves_.clear();
}

std::vector<Move> ExpertCache::resize(Tier tier, int index, int slots) {
    Pool& pool = pools_.at(index);
    std::vector<int>& free = pool.free[tier];
    std::vector<Move> moves;
    for (int slot = slots - 1; slot >= pool.slots[tier]; slot--) free.push_back(slot);
    while (pool.slots[tier] - int(free.size()) > slots) {
        int expert = tier == RAM ? victim(RAM, pool) : cold_end(pool, 1)[0];
        if (tier == VRAM && place(expert) == ONLY_VRAM && worth_keeping(pool, expert))
            moves.push_back({expert, VRAM, RAM, slot(VRAM, expert), admit(RAM, expert)});
        drop(tier, expert);
    }
    std::erase_if(free, [&](int slot) { return slot >= slots; });
    for (int expert = 0; slots < pool.slots[tier] && expert < int(entries_.size()); expert++) {
        if (pool_of(expert) != index || slot(tier, expert) < slots) continue;
        moves.push_back({expert, tier, tier, slot(tier, expert), free.back()});
        entries_[expert].slot[tier] = free.back();
        free.pop_back();
    }
    pool.slots[tier] = slots;
    return moves;
}

bool ExpertCache::consistent() const {
    for (int index = 0; index < int(pools_.size()); index++) {
        const Pool& pool = pools_[index];
        for (Tier tier : {VRAM, RAM}) {
            std::vector<int> owned = pool.free[tier];
            for (const Entry& e : entries_)
                if (e.pool == index && e.slot[tier] != NO_SLOT) owned.push_back(e.slot[tier]);
            for (const Move& move : moves_)
                if (move.to == tier && pool_of(move.expert) == index) owned.push_back(move.to_slot);
            std::sort(owned.begin(), owned.end());
            if (int(owned.size()) != pool.slots[tier]) return false;
            for (int slot = 0; slot < pool.slots[tier]; slot++)
                if (owned[slot] != slot) return false;
        }
    }
    for (int expert = 0; expert < int(entries_.size()); expert++) {
        const Entry& e = entries_[expert];
        if (e.holds != e.moving || !pools_[e.pool].at[place(expert)].count({e.heat, expert}))
            return false;
        if (by_worth_[expert / per_layer_].count({e.worth, expert}) != (place(expert) == ONLY_RAM))
            return false;
    }
    return true;
}

}  // namespace moe
