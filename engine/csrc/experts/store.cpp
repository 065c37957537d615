#include "experts/store.h"

#include <algorithm>
#include <numeric>

namespace moe {

static std::vector<int> pools_of(const std::vector<LayerLayout>& layers) {
    std::vector<int> pools;
    for (const LayerLayout& layer : layers) pools.push_back(layer.pool);
    return pools;
}

static Stage stage_of_part(size_t index) { return index % 3 == 2 ? OUTWARD : INWARD; }

ExpertStore::ExpertStore(Reader& reader, std::vector<LayerLayout> layers,
                         const std::vector<u64>& slot_bytes, int experts_per_layer,
                         int working_slots)
    : cache(pools_of(layers), slot_bytes, experts_per_layer, working_slots),
      uses(layers.size() * experts_per_layer),
      experts_per_layer(experts_per_layer),
      reader_(reader),
      layers_(std::move(layers)),
      slots_(slot_bytes.size()),
      reads_(layers_.size() * experts_per_layer),
      loading_(reads_.size()),
      ahead_(reads_.size()),
      held_ahead_(slot_bytes.size()) {}

SlotAddress ExpertStore::address(Tier tier, int expert) const {
    return slots_[cache.pool_of(expert)][tier].at(cache.slot(tier, expert));
}

u32 ExpertStore::part_offset(int expert, int index) const {
    if (index >= int(layout(expert).parts.size())) return 0;
    const Part& part = layout(expert).parts[index];
    return part.slot_offset +
           (part.file_offset + expert % experts_per_layer * part.file_stride) % SECTOR;
}

Matrix ExpertStore::matrix_in_ram(int expert, int index) const {
    const Part& part = layout(expert).parts[index];
    const u8* slot = (const u8*)address(RAM, expert).own;
    const u32 bias = part_offset(expert, 3 + index);
    return {slot + part_offset(expert, index), part.format, part.rows, part.width,
            bias ? (const float*)(slot + bias) : nullptr};
}

bool ExpertStore::cached(int expert) const {
    if (!loading_[expert]) return has_slot(expert);
    return has_arrived(expert) && std::ranges::none_of(reads_[expert].stages, &ReadGroup::error);
}

bool ExpertStore::has_arrived(int expert) const {
    return has_arrived(expert, INWARD) && has_arrived(expert, OUTWARD);
}

bool ExpertStore::has_arrived(int expert, Stage stage) const {
    return Reader::has_ended(reads_[expert].stages[stage]);
}

std::vector<u8> ExpertStore::places(int layer) const {
    std::vector<u8> all = cache.places(layer);
    for (int index = 0; index < experts_per_layer; index++)
        if (!cached(layer * experts_per_layer + index)) all[index] = 0;
    return all;
}

void ExpertStore::count_hit(int expert, bool is_early) {
    uses[expert]++;
    if (tracing) journal.push_back(expert);
    if (cache.slot(VRAM, expert) != NO_SLOT && !is_early) hits.vram++;
    else if (!is_missing(expert)) hits.ram++;
    else hits.disk++;
}

void ExpertStore::acquire(const std::vector<int>& experts) {
    for (int expert : experts) {
        cache.hold(expert);
        if (ahead_[expert] == HELD && (hurry(expert) || has_arrived(expert)))
            settle(expert);  // so one that has failed or was cancelled is read again
        end_ahead(expert);
    }
    for (int expert : experts) {
        if (has_slot(expert)) continue;
        const bool is_swept = expert / experts_per_layer == sweep_layer_;
        if (cache.admit(RAM, expert, is_swept ? sweep_layer_ - 1 : NO_LAYER) == NO_SLOT) {
            release(experts);
            throw std::logic_error("more experts are held than RAM has slots");
        }
        start_read(expert, NEEDED);
    }
    if (is_sweeping()) continue_ahead();
}

void ExpertStore::start_read(int expert, Urgency urgency) {
    u8* slot = (u8*)address(RAM, expert).own;
    const std::vector<Part>& parts = layout(expert).parts;
    Reads& reads = reads_[expert] = {{}, turns_++};
    loading_[expert] = true;
    for (Stage stage : {INWARD, OUTWARD}) {
        for (size_t index = 0; index < parts.size(); index++) {
            if (stage_of_part(index) != stage) continue;
            const Part& part = parts[index];
            u64 offset = part.file_offset + expert % experts_per_layer * part.file_stride;
            reader_.submit(reads.stages[stage], offset, part.bytes, slot + part.slot_offset,
                           urgency);
        }
    }
}

// Makes an expert's reads ahead needed, and gives their error so far.
int ExpertStore::hurry(int expert) {
    reads_[expert].turn = turns_++;
    int error = 0;
    for (ReadGroup& group : reads_[expert].stages) error = std::max(error, reader_.hurry(group));
    return error;
}

// The later stage goes first, or the disk could start on it in between.
void ExpertStore::cancel(int expert) {
    for (Stage stage : {OUTWARD, INWARD}) reader_.cancel(reads_[expert].stages[stage]);
}

// Waits for an expert's reads, and forgets it if they failed.
int ExpertStore::settle(int expert) {
    if (!loading_[expert]) return 0;
    loading_[expert] = false;
    int error = 0;
    for (ReadGroup& group : reads_[expert].stages) error = std::max(error, reader_.wait(group));
    if (error) cache.drop(RAM, expert);
    return error;
}

void ExpertStore::await(int expert) { reader_.check(settle(expert)); }

void ExpertStore::await_inward(int expert) {
    if (loading_[expert] && reader_.wait(reads_[expert].stages[INWARD])) await(expert);
}

void ExpertStore::release(const std::vector<int>& experts) {
    continue_ahead();  // first, since a decode step's GPU may still be uploading from these slots
    for (int expert : experts) settle(expert), cache.release(expert);
}

void ExpertStore::read_ahead(const std::vector<int>& experts, int layer, int most) {
    for (int expert : cancel_all_but(experts)) settle(expert), end_ahead(expert);
    sweep_layer_ = layer, most_held_ = most;
    expect(experts, AHEAD);
}

void ExpertStore::stop_reading_ahead() {
    read_ahead({}, NO_LAYER, 0);
    borrowed_ = 0;
}

void ExpertStore::read_guesses(std::vector<int> experts) {
    for (int expert : cancel_all_but(experts)) {
        if (has_arrived(expert)) settle(expert), end_ahead(expert);
        else experts.push_back(expert);  // it stays held until a later call
    }
    sweep_layer_ = NO_LAYER, most_held_ = experts.size();
    expect(std::move(experts), GUESS);
}

// Gives those of the others that are still held. All are cancelled before any is awaited, or the
// disk would go on to the rest meanwhile.
std::vector<int> ExpertStore::cancel_all_but(const std::vector<int>& experts) {
    std::vector<char> seen(ahead_.size());
    std::vector<int> held;
    for (int expert : experts) seen.at(expert) = true;
    for (int expert : expected_) {
        if (std::exchange(seen[expert], true)) continue;
        if (ahead_[expert] == HELD) cancel(expert), held.push_back(expert);
        else ahead_[expert] = UNEXPECTED;
    }
    return held;
}

void ExpertStore::expect(std::vector<int> experts, Urgency urgency) {
    expected_ = std::move(experts);
    next_expected_ = 0;
    ahead_urgency_ = urgency;
    for (int expert : expected_)
        if (ahead_[expert] == UNEXPECTED) ahead_[expert] = EXPECTED;
    continue_ahead();
}

int ExpertStore::held_ahead() const { return std::reduce(held_ahead_.begin(), held_ahead_.end()); }

// Starts the next reads ahead. They never take the slot of another expert that is expected. A
// sweep borrows the slots that it holds from all layers, and then takes only from those that it has
// passed, since it would have to read a later layer's experts again.
void ExpertStore::continue_ahead() {
    if (next_expected_ == expected_.size() || held_ahead() >= most_held_) return;
    std::vector<int> spared = expected_;
    std::erase_if(spared, [&](int expert) { return ahead_[expert] != EXPECTED; });
    for (int expert : spared) cache.hold(expert);
    for (; next_expected_ < expected_.size(); next_expected_++) {
        const int expert = expected_[next_expected_], pool = cache.pool_of(expert);
        if (ahead_[expert] != EXPECTED || has_slot(expert)) continue;
        const int held = held_ahead();
        if (held >= most_held_ || held_ahead_[pool] >= cache.most_ahead(pool)) break;
        if (cache.admit(RAM, expert, held < borrowed_ ? sweep_layer_ : NO_LAYER) == NO_SLOT) break;
        if (is_sweeping()) borrowed_ = std::max(borrowed_, held + 1);
        ahead_[expert] = HELD;
        held_ahead_[pool]++;
        cache.hold(expert);
        start_read(expert, ahead_urgency_);
    }
    for (int expert : spared) cache.release(expert);
}

void ExpertStore::end_ahead(int expert) {
    if (ahead_[expert] == HELD) {
        held_ahead_[cache.pool_of(expert)]--;
        cache.release(expert);
    }
    ahead_[expert] = UNEXPECTED;
}

int ExpertStore::warm(int most) {
    std::vector<int> experts = cache.worth_loading(most);
    Lease lease(*this, experts);
    for (int expert : experts) await(expert);
    return experts.size();
}

std::vector<Copy> ExpertStore::copies(const std::vector<Move>& moves) const {
    std::vector<Copy> copies;
    for (const Move& move : moves) {
        const auto& slots = slots_[cache.pool_of(move.expert)];
        copies.push_back({slots[move.to].at(move.to_slot).own,
                          slots[move.from].at(move.from_slot).own, cache.slot_bytes(move.expert),
                          move.to});
    }
    return copies;
}

std::vector<Copy> ExpertStore::start_moves(double bytes_up, double bytes_down) {
    return copies(cache.start_moves(bytes_up, bytes_down));
}

void ExpertStore::grow(Tier tier, int pool, const std::vector<SlotAddress>& added) {
    std::vector<SlotAddress>& slots = slots_.at(pool)[tier];
    slots.insert(slots.end(), added.begin(), added.end());
    cache.resize(tier, pool, slots.size());
}

std::vector<Copy> ExpertStore::shrink(Tier tier, int pool, int slots) {
    if (tier == RAM) stop_reading_ahead();  // slots are about to move
    std::vector<Copy> needed = copies(cache.resize(tier, pool, slots));
    slots_[pool][tier].resize(slots);
    return needed;
}

}  // namespace moe
