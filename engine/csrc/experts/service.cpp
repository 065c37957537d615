#include "experts/service.h"

#include "spin.h"

namespace moe {

// About one expert's read. Waking from a sleep would add some 30 us to each miss.
constexpr double READ_SPIN_SECONDS = 0.002;

static u32 read_ticket(const u32& ticket) { return __atomic_load_n(&ticket, __ATOMIC_ACQUIRE); }
static void write_ticket(u32& ticket, u32 value) {
    __atomic_store_n(&ticket, value, __ATOMIC_RELEASE);
}

ExpertService::ExpertService(Cpu& cpu, ExpertStore& store, ExpertCompute& compute, Mailbox* mailbox,
                             int used, double upload_share, double timeout_seconds)
    : split(upload_share),
      early(store, split.bus),
      cpu_(cpu),
      store_(store),
      compute_(compute),
      box_(*mailbox),
      used_(used),
      timeout_seconds_(timeout_seconds),
      thread_([this] { work(); }) {
    compute.read_spin_seconds = READ_SPIN_SECONDS;
}

ExpertService::~ExpertService() {
    state_ = STOPPING;
    state_.notify_all();
    thread_.join();
}

bool ExpertService::begin(int rows, int layers, bool may_upload_early) {
    if (state_ != IDLE || rows < 1 || rows > MAX_ROWS)
        throw std::logic_error("cannot begin this step");
    rows_ = rows, layers_ = layers;
    // With less RAM an upload must wait for a write-back, and guesses are for the disk.
    const ExpertCache& cache = store_.cache;
    uploads_early_ = may_upload_early && compute_.prefetcher.depth && cache.has_room_for_all(RAM) &&
                     !cache.has_room_for_all(VRAM);
    const bool needs_copier = uploads_early_ && early.begin_step(rows, layers);
    state_ = SERVING;
    state_.notify_all();
    return needs_copier;
}

std::optional<Copy> ExpertService::await_copy() {
    return early.await_copy([&] { return state_ != SERVING; });
}

void ExpertService::finish() {
    state_.wait(SERVING);
    early.end_step();
    if (read_ticket(box_.timed_out)) throw StallError("the GPU gave up waiting for the host");
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void ExpertService::work() {
    for (;;) {
        if (!spin_until([&] { return state_ != IDLE; }, 0.002)) state_.wait(IDLE);
        if (state_ == STOPPING) return;
        cpu_.pool.wake();
        try {
            for (int i = 0; i < layers_; i++) await_request(), serve_layer();
        } catch (...) {
            failure_ = std::current_exception();
        }
        int serving = SERVING;
        state_.compare_exchange_strong(serving, IDLE);
        state_.notify_all();
    }
}

void ExpertService::await_request() {
    ticket_++;
    for (int row = 0; row < rows_; row++) {
        auto posted = [&] {
            if (!uploading_bytes_ || read_ticket(box_.uploaded) == ticket_ - 1) early.advance();
            return read_ticket(box_.requested[row]) == ticket_ || state_ == STOPPING;
        };
        if (!spin_until(posted, timeout_seconds_) || state_ == STOPPING)
            throw StallError("the GPU stopped answering");
    }
    if (u64 bytes = std::exchange(uploading_bytes_, 0)) {
        double seconds = box_.upload_nanoseconds * 1e-9;
        split.bus.record(bytes, seconds);
        bus_bytes += bytes, bus_seconds += seconds;
    }
}

void ExpertService::serve_layer() {
    const int layer = box_.layer, first = layer * store_.experts_per_layer,
              hidden = store_.layout(first).parts[0].width;
    choices_.assign(first, store_.experts_per_layer, box_.experts, rows_ * used_);
    compute_.skip_tail(choices_, box_.weights);
    const std::vector<int> chosen = experts_of(choices_.all);
    early.meet(chosen);
    for (int expert : chosen) store_.count_hit(expert, early.has_brought(expert));
    // The GPU needs their slots until its next request. Only early uploads evict before that.
    Lease lease(store_, chosen);
    std::vector<Choice> on_cpu;
    write_plan(on_cpu);
    // With its answers the GPU goes on, and overwrites the request.
    compute_.prefetcher.note_input(layer, activations_of(&box_), rows_, hidden);
    write_ticket(box_.planned, ticket_);
    // Guessing takes the CPU's threads, so it waits until they are idle. If that is during a read,
    // the disk goes straight on to the guesses.
    bool has_guessed = false;
    auto guess = [&] {
        if (!std::exchange(has_guessed, true)) guess_after(layer, chosen);
    };
    if (!on_cpu.empty()) compute(on_cpu, hidden, guess);
    guess();
    // Reranking takes microseconds, so it waits until the GPU has its answers.
    for (int expert : chosen) store_.cache.touch(expert);
}

void ExpertService::guess_after(int layer, const std::vector<int>& chosen) {
    Prefetcher& prefetcher = compute_.prefetcher;
    if (!store_.cache.has_room_for_all(RAM)) return prefetcher.guess_after(layer, chosen);
    if (!uploads_early_) return;
    std::vector<int> guesses;
    if (early.has_time_after(layer)) guesses = prefetcher.guess_uploads(layer);
    early.expect(layer, guesses, chosen);
}

void ExpertService::compute(const std::vector<Choice>& on_cpu, int hidden,
                            const std::function<void()>& while_reading) {
    double start = now_seconds(), seconds = compute_.seconds;
    u64 bytes = compute_.bytes;
    bool reads_disk =
        std::ranges::any_of(on_cpu, [&](const Choice& c) { return store_.loading(c.expert); });
    try {
        compute_.set_input(activations_of(&box_), rows_, hidden);
        compute_.compute(on_cpu, results_of(&box_, hidden), while_reading);
    } catch (const ReadError&) {
        failure_ = std::current_exception();  // the graph must still be led to its end
    }
    write_ticket(box_.computed, ticket_);
    compute_.decode_seconds += compute_.seconds - seconds,
        compute_.decode_bytes += compute_.bytes - bytes;
    if (!reads_disk) split.cpu.record(compute_.bytes - bytes, now_seconds() - start);
}

void ExpertService::write_plan(std::vector<Choice>& on_cpu) {
    ExpertCache& cache = store_.cache;
    Plan& plan = box_.plan;
    u32 jobs = 0;
    std::fill_n(plan.cpu_result, rows_ * used_, SKIPPED);
    auto add_job = [&](const Choice& choice, u64 source) {
        Job& job = plan.jobs[jobs++];
        job.slot = (u8*)store_.address(VRAM, choice.expert).own;
        job.source = (const u8*)source;
        for (int part = 0; part < 6; part++)
            job.offsets[part] = store_.part_offset(choice.expert, part);
        job.count = choice.pairs.size();
        for (u32 i = 0; i < job.count; i++) plan.cpu_result[job.pairs[i] = choice.pairs[i]] = 0;
    };

    std::vector<Choice> hits, misses;
    for (const Choice& choice : choices_.all) {
        if (early.is_on_its_way(choice.expert)) on_cpu.push_back(choice);
        else if (cache.slot(VRAM, choice.expert) != NO_SLOT) hits.push_back(choice);
        else (store_.loading(choice.expert) ? on_cpu : misses).push_back(choice);
    }
    std::ranges::sort(
        misses, [&](auto& a, auto& b) { return cache.heat(a.expert) > cache.heat(b.expert); });
    u32 wanted = split.uploads(misses.size());
    for (const Choice& choice : misses) {
        const u64 source = store_.address(RAM, choice.expert).on_gpu;  // 0 if it is not pinned
        if (jobs < wanted && source && cache.admit(VRAM, choice.expert) != NO_SLOT) {
            add_job(choice, source);
            uploading_bytes_ += cache.slot_bytes(choice.expert);
        } else {
            on_cpu.push_back(choice);
        }
    }
    uploads += plan.upload_count = jobs;
    for (const Choice& choice : hits) add_job(choice, 0);
    plan.job_count = jobs;
    plan.cpu_pair_count = 0;
    for (const Choice& choice : on_cpu)
        for (int pair : choice.pairs) plan.cpu_result[pair] = ++plan.cpu_pair_count;
}

}  // namespace moe
