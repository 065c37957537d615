// The expert cache, and the store, CPU products and service that are built on it.
#include "bindings/bindings.h"
#include "experts/service.h"

namespace moe {

using Experts = const std::vector<int>&;
using CopyTuple = std::tuple<u64, u64, u64>;  // `Copy` in memory/base.py

static CopyTuple as_tuple(const Copy& copy) { return {copy.target, copy.source, copy.bytes}; }

// Where an acquired expert's bytes are.
struct Location {
    bool in_vram;
    u64 slot;
    std::vector<u32> offsets;  // of each part in the slot
};

static std::vector<Location> locate(ExpertStore& store, Experts experts) {
    std::vector<Location> locations;
    for (int expert : experts) {
        store.await(expert);
        Tier tier = store.cache.slot(VRAM, expert) != NO_SLOT ? VRAM : RAM;
        Location location{tier == VRAM, store.address(tier, expert).own, {}};
        for (size_t part = 0; part < store.layout(expert).parts.size(); part++)
            location.offsets.push_back(store.part_offset(expert, part));
        locations.push_back(std::move(location));
    }
    return locations;
}

static void bind_cache(nb::module_& m) {
    nb::enum_<Tier>(m, "Tier").value("VRAM", VRAM).value("RAM", RAM);
    m.attr("ONLY_IN_RAM") = 1 << RAM;  // in `places`
    nb::class_<Move>(m, "Move")
        .def_ro("expert", &Move::expert)
        .def_ro("source", &Move::from)
        .def_ro("target", &Move::to)
        .def_ro("source_slot", &Move::from_slot)
        .def_ro("target_slot", &Move::to_slot);
    nb::class_<ExpertCache>(m, "ExpertCache")
        .def(nb::init<const std::vector<int>&, const std::vector<u64>&, int, int>(),
             "pool_of_layer"_a, "slot_bytes"_a, "experts_per_layer"_a, "working_slots"_a)
        .def("slot", &ExpertCache::slot, "tier"_a, "expert"_a)
        .def("slot_count", &ExpertCache::slot_count, "tier"_a)
        .def("cached_count", &ExpertCache::cached_count, "tier"_a)
        .def("next_step", &ExpertCache::next_step)
        .def(
            "touch",
            [](ExpertCache& cache, Experts experts) {
                for (int expert : experts) cache.touch(expert);
            },
            "experts"_a)
        .def("seed", &ExpertCache::seed, "recent"_a)
        .def("prefer", &ExpertCache::prefer, "experts"_a)
        .def("worth_loading", &ExpertCache::worth_loading, "most"_a)
        .def("hold", &ExpertCache::hold, "expert"_a)
        .def("release", &ExpertCache::release, "expert"_a)
        .def(
            "spare_holds",
            [](const ExpertCache& cache, int expert) { return cache.spare_holds(expert); },
            "expert"_a)
        .def("admit", &ExpertCache::admit, "tier"_a, "expert"_a, "passed"_a = NO_LAYER)
        .def("start_moves", &ExpertCache::start_moves, "bytes_up"_a, "bytes_down"_a)
        .def("finish_moves", &ExpertCache::finish_moves)
        .def("resize", &ExpertCache::resize, "tier"_a, "pool"_a, "slots"_a)
        .def("consistent", &ExpertCache::consistent);
}

static void bind_split(nb::module_& m) {
    nb::class_<Split>(m, "Split")
        .def(nb::init<double>(), "fixed_share"_a)
        .def(
            "restart", [](Split& s, double share) { s = Split(share); }, "fixed_share"_a)
        .def("uploads", &Split::uploads, "misses"_a)
        .def(
            "record_bus",
            [](Split& s, double bytes, double seconds) { s.bus.record(bytes, seconds); },
            "nbytes"_a, "seconds"_a)
        .def(
            "record_cpu",
            [](Split& s, double bytes, double seconds) { s.cpu.record(bytes, seconds); },
            "nbytes"_a, "seconds"_a)
        .def_prop_ro("bus_rate", [](const Split& s) { return 1 / s.bus.value; })
        .def_prop_ro("cpu_rate", [](const Split& s) { return 1 / s.cpu.value; });
}

static void bind_store(nb::module_& m) {
    nb::class_<Part>(m, "Part").def(nb::init<int, int, int, u64, u64, u64, u64>(), "format"_a,
                                    "rows"_a, "width"_a, "file_offset"_a, "file_stride"_a,
                                    "nbytes"_a, "slot_offset"_a);
    nb::class_<LayerLayout>(m, "LayerLayout")
        .def(nb::init<int, std::vector<Part>, int>(), "pool"_a, "parts"_a, "activation"_a);
    nb::class_<Hits>(m, "Hits")
        .def_ro("vram", &Hits::vram)
        .def_ro("ram", &Hits::ram)
        .def_ro("disk", &Hits::disk);
    nb::class_<Location>(m, "Location")
        .def_ro("in_vram", &Location::in_vram)
        .def_ro("slot", &Location::slot)
        .def_ro("offsets", &Location::offsets);
    nb::class_<ExpertStore>(m, "ExpertStore")
        .def(nb::init<Reader&, std::vector<LayerLayout>, const std::vector<u64>&, int, int>(),
             "reader"_a, "layers"_a, "slot_bytes"_a, "experts_per_layer"_a, "working_slots"_a,
             nb::keep_alive<1, 2>())
        .def_ro("cache", &ExpertStore::cache)
        .def_prop_ro("hits", [](const ExpertStore& store) { return store.hits; })
        .def_ro("uses", &ExpertStore::uses)
        .def_rw("tracing", &ExpertStore::tracing)
        .def("take_journal", [](ExpertStore& store) { return std::exchange(store.journal, {}); })
        .def("cached", &ExpertStore::cached, "expert"_a)
        .def(
            "places",
            [](const ExpertStore& store, int layer) {
                std::vector<u8> places = store.places(layer);
                return nb::bytes(places.data(), places.size());
            },
            "layer"_a)
        .def("acquire", &ExpertStore::acquire, "experts"_a)
        .def("read_ahead", &ExpertStore::read_ahead, "experts"_a, "layer"_a, "most"_a, NoGil())
        .def("stop_reading_ahead", &ExpertStore::stop_reading_ahead, NoGil())
        .def_prop_ro("held_ahead", &ExpertStore::held_ahead)
        .def("release", &ExpertStore::release, "experts"_a, NoGil())
        .def("locate", &locate, "experts"_a, NoGil())
        .def("warm", &ExpertStore::warm, "most"_a, NoGil())
        .def(
            "start_moves",
            [](ExpertStore& store, double bytes_up, double bytes_down) {
                std::vector<std::pair<bool, CopyTuple>> moves;
                for (const Copy& copy : store.start_moves(bytes_up, bytes_down))
                    moves.emplace_back(copy.to == RAM, as_tuple(copy));
                return moves;
            },
            "bytes_up"_a, "bytes_down"_a,
            "Gives the copies to start, each as (goes to RAM, (target, source, bytes)).")
        .def(
            "grow",
            [](ExpertStore& store, Tier tier, int pool,
               const std::vector<std::pair<u64, u64>>& added) {
                std::vector<SlotAddress> slots;
                for (auto [own, on_gpu] : added) slots.push_back({own, on_gpu});
                store.grow(tier, pool, slots);
            },
            "tier"_a, "pool"_a, "added"_a, "Adds slots, each as (address, address on the GPU).")
        .def(
            "shrink",
            [](ExpertStore& store, Tier tier, int pool, int slots) {
                std::vector<CopyTuple> copies;
                for (const Copy& copy : store.shrink(tier, pool, slots))
                    copies.push_back(as_tuple(copy));
                return copies;
            },
            "tier"_a, "pool"_a, "slots"_a,
            "Gives the copies to make at once, each as (target, source, bytes).");
}

static void bind_prefetcher(nb::module_& m) {
    nb::class_<Prefetcher>(m, "Prefetcher")
        .def(
            "set_router",
            [](Prefetcher& prefetcher, int layer, u64 weights, int format, int rows, int width,
               u64 bias, int score, u64 choice_bias) {
                prefetcher.set_router(layer, {at<u8>(weights), format, rows, width, at(bias)},
                                      {score, at(choice_bias), nullptr});
            },
            "layer"_a, "weights"_a, "format"_a, "rows"_a, "width"_a, "bias"_a, "score"_a,
            "choice_bias"_a)
        .def(
            "set_input_factors",
            [](Prefetcher& prefetcher, int layer, u64 factors) {
                prefetcher.set_input_factors(layer, at(factors));
            },
            "layer"_a, "factors"_a)
        .def_rw("depth", &Prefetcher::depth)
        .def_ro("guesses", &Prefetcher::guesses)
        .def_ro("right", &Prefetcher::right)
        .def_rw("kept_share", &Prefetcher::kept_share)
        .def_rw("wrong_share", &Prefetcher::wrong_share);
}

static void bind_compute(nb::module_& m) {
    nb::class_<ExpertCompute>(m, "ExpertCompute")
        .def(nb::init<Cpu&, ExpertStore&, int, int>(), "cpu"_a, "store"_a, "used"_a, "required"_a,
             nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>())
        .def(
            "add_experts",
            [](ExpertCompute& compute, int layer, u64 total, u64 u, int rows, u64 chosen,
               u64 weights, float scale, bool decoding) {
                compute.add_experts(layer, at(total), at(u), rows, at<int>(chosen), at(weights),
                                    scale, decoding);
            },
            "layer"_a, "total"_a, "u"_a, "rows"_a, "chosen"_a, "weights"_a, "scale"_a, "decoding"_a,
            NoGil())
        .def(
            "compute_some",
            [](ExpertCompute& compute, Experts experts, u64 u, int rows, u64 chosen, u64 out) {
                return compute.compute_some(experts, at(u), rows, at<int>(chosen), at(out));
            },
            "experts"_a, "u"_a, "rows"_a, "chosen"_a, "out"_a, NoGil())
        .def_ro("prefetcher", &ExpertCompute::prefetcher)
        .def_ro("skipped", &ExpertCompute::skipped)
        .def_ro("decode_bytes", &ExpertCompute::decode_bytes)
        .def_ro("decode_seconds", &ExpertCompute::decode_seconds);
}

static void bind_service(nb::module_& m) {
    nb::exception<StallError>(m, "StallError");
    nb::class_<EarlyUploads>(m, "EarlyUploads")
        .def_ro("count", &EarlyUploads::count)
        .def_ro("right", &EarlyUploads::right)
        .def_ro("nbytes", &EarlyUploads::bytes);
    nb::class_<ExpertService>(m, "ExpertService")
        .def(
            "__init__",
            [](ExpertService* self, Cpu& cpu, ExpertStore& store, ExpertCompute& compute,
               u64 mailbox, int used, double upload_share, double timeout_seconds) {
                new (self) ExpertService(cpu, store, compute, at<Mailbox>(mailbox), used,
                                         upload_share, timeout_seconds);
            },
            "cpu"_a, "store"_a, "compute"_a, "mailbox"_a, "used"_a, "upload_share"_a,
            "timeout_seconds"_a, nb::keep_alive<1, 4>())
        .def("begin", &ExpertService::begin, "rows"_a, "layers"_a, "may_upload_early"_a)
        .def(
            "await_copy",
            [](ExpertService& service) -> std::optional<CopyTuple> {
                const std::optional<Copy> copy = service.await_copy();
                return copy ? std::optional(as_tuple(*copy)) : std::nullopt;
            },
            NoGil(), "The next early upload, once the last has ended. None when the step has.")
        .def("finish", &ExpertService::finish, NoGil())
        .def_ro("split", &ExpertService::split)
        .def_ro("early", &ExpertService::early)
        .def_ro("uploads", &ExpertService::uploads)
        .def_ro("bus_bytes", &ExpertService::bus_bytes)
        .def_ro("bus_seconds", &ExpertService::bus_seconds);
}

void bind_experts(nb::module_& m) {
    bind_cache(m);
    bind_split(m);
    bind_store(m);
    bind_prefetcher(m);
    bind_compute(m);
    bind_service(m);
}

}  // namespace moe
