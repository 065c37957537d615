// moe_engine._native. Buffers cross as addresses, which the Python side owns and has checked.
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "experts/service.h"

namespace nb = nanobind;
using namespace moe;
using NoGil = nb::call_guard<nb::gil_scoped_release>;
using Triple = std::tuple<u64, u64, u64>;

template <class T = float>
static T* at(u64 address) {
    return (T*)address;
}

// One of the structs of tables.h.
template <class T>
static T unpacked(const nb::bytes& fields) {
    if (fields.size() != sizeof(T)) throw std::invalid_argument("wrong number of fields");
    T value;
    std::memcpy(&value, fields.c_str(), sizeof(T));
    return value;
}

static std::vector<Triple> triples(const std::vector<Copy>& copies) {
    std::vector<Triple> out;
    for (const Copy& copy : copies) out.emplace_back(copy.target, copy.source, copy.bytes);
    return out;
}

static void bind_cpu(nb::module_& m) {
    m.def("instruction_sets", [] {
        std::vector<std::string> names;
        for (const Kernels* kernels : usable_kernels()) names.push_back(kernels->name);
        return names;
    });
    using Target = std::tuple<u64, int, int, u64, u64>;  // weights, format, rows, bias, out
    nb::class_<Cpu>(m, "Cpu")
        .def(nb::init<int, const std::string&>())
        .def("set_threads", [](Cpu& cpu, int threads) { cpu.pool.resize(threads); })
        .def(
            "linear",
            [](Cpu& cpu, u64 x, int rows, int width, const std::vector<Target>& targets) {
                std::vector<Product> products;
                for (auto [weights, format, count, bias, out] : targets)
                    products.push_back(
                        {{at<u8>(weights), format, count, width, at(bias)}, at(out)});
                cpu.linear(at(x), rows, products);
            },
            NoGil())
        .def("dequantise",
             [](Cpu& cpu, u64 out, u64 weights, int format, int rows, int width) {
                 cpu.dequantise({at<u8>(weights), format, rows, width}, at(out));
             })
        .def(
            "norm",
            [](Cpu& cpu, u64 out, u64 x, u64 weight, u64 gate, int rows, int width, float epsilon) {
                cpu.norm(at(out), at(x), at(weight), at(gate), rows, width, epsilon);
            })
        .def("swiglu", [](Cpu& cpu, u64 out, u64 gate, u64 up, int rows,
                          int width) { cpu.swiglu(at(out), at(gate), at(up), rows, width); })
        .def("add", [](Cpu& cpu, u64 total, u64 x, u64 gate, float scale, int rows,
                       int width) { cpu.add(at(total), at(x), at(gate), scale, rows, width); })
        .def("route",
             [](Cpu& cpu, u64 experts, u64 weights, u64 logits, int rows, int count, int used) {
                 cpu.route(at<int>(experts), at(weights), at(logits), rows, count, used);
             })
        .def("attention",
             [](Cpu& cpu, nb::bytes fields, u64 queries) {
                 auto layer = unpacked<Attention>(fields);
                 nb::gil_scoped_release released;
                 cpu.attention(layer, at(queries));
             })
        .def("convolve",
             [](Cpu& cpu, nb::bytes fields) { cpu.convolve(unpacked<Convolution>(fields)); })
        .def("delta_rule",
             [](Cpu& cpu, nb::bytes fields) { cpu.delta_rule(unpacked<DeltaRule>(fields)); });
}

static void bind_reader(nb::module_& m) {
    nb::exception<ReadError>(m, "ReadError");
    nb::class_<Reader>(m, "Reader")
        .def("__init__",
             [](Reader* self, const std::vector<nb::bytes>& names, int threads, bool try_direct) {
                 std::vector<std::string> paths;
                 for (const nb::bytes& name : names) paths.emplace_back(name.c_str(), name.size());
                 new (self) Reader(paths, threads, try_direct);
             })
        .def(
            "read",
            [](Reader& reader, const std::vector<Triple>& ranges) {
                ReadGroup group;
                for (auto [offset, length, buffer] : ranges)
                    reader.submit(group, offset, length, at<u8>(buffer));
                reader.check(reader.wait(group));
            },
            NoGil())
        .def_prop_ro("direct", &Reader::direct)
        .def_prop_ro("bytes_read", &Reader::bytes_read)
        .def_prop_ro("busy_seconds", &Reader::busy_seconds);
}

static void bind_cache(nb::module_& m) {
    nb::enum_<Tier>(m, "Tier").value("VRAM", VRAM).value("RAM", RAM);
    nb::class_<Move>(m, "Move")
        .def_ro("expert", &Move::expert)
        .def_ro("source", &Move::from)
        .def_ro("target", &Move::to)
        .def_ro("source_slot", &Move::from_slot)
        .def_ro("target_slot", &Move::to_slot);
    nb::class_<ExpertCache>(m, "ExpertCache")
        .def(nb::init<const std::vector<int>&, const std::vector<u64>&, int, int>())
        .def("slot", &ExpertCache::slot)
        .def("slot_count", &ExpertCache::slot_count)
        .def("cached_count", &ExpertCache::cached_count)
        .def("places",
             [](const ExpertCache& cache, int layer) {
                 std::vector<u8> places = cache.places(layer);
                 return nb::bytes(places.data(), places.size());
             })
        .def("next_step", &ExpertCache::next_step)
        .def("touch",
             [](ExpertCache& cache, const std::vector<int>& experts, int steps_ago) {
                 for (int expert : experts) cache.touch(expert, steps_ago);
             })
        .def("prefer", &ExpertCache::prefer)
        .def("worth_loading", &ExpertCache::worth_loading)
        .def("hold", &ExpertCache::hold)
        .def("release", &ExpertCache::release)
        .def("spare_holds",
             [](const ExpertCache& cache, int expert) { return cache.spare_holds(expert); })
        .def("admit", &ExpertCache::admit)
        .def("start_moves", &ExpertCache::start_moves)
        .def("finish_moves", &ExpertCache::finish_moves)
        .def("resize", &ExpertCache::resize)
        .def("consistent", &ExpertCache::consistent);
    nb::class_<Split>(m, "Split")
        .def(nb::init<double>())
        .def("restart", [](Split& s, double share) { s = Split(share); })
        .def("uploads", &Split::uploads)
        .def("record_bus",
             [](Split& s, double bytes, double seconds) { s.bus.record(bytes, seconds); })
        .def("record_cpu",
             [](Split& s, double bytes, double seconds) { s.cpu.record(bytes, seconds); })
        .def_prop_ro("bus_rate", [](const Split& s) { return 1 / s.bus.value; })
        .def_prop_ro("cpu_rate", [](const Split& s) { return 1 / s.cpu.value; });
}

static void bind_store(nb::module_& m) {
    nb::class_<Part>(m, "Part").def(nb::init<int, int, int, u64, u64, u64, u64>());
    nb::class_<LayerLayout>(m, "LayerLayout").def(nb::init<int, std::vector<Part>, bool>());
    using Experts = const std::vector<int>&;
    nb::class_<ExpertStore>(m, "ExpertStore")
        .def(nb::init<Reader&, std::vector<LayerLayout>, const std::vector<u64>&, int, int>(),
             nb::keep_alive<1, 2>())
        .def_ro("cache", &ExpertStore::cache)
        .def_prop_ro(
            "hits",
            [](const ExpertStore& s) { return Triple(s.hits.vram, s.hits.ram, s.hits.disk); })
        .def_ro("uses", &ExpertStore::uses)
        .def_rw("tracing", &ExpertStore::tracing)
        .def("take_journal", [](ExpertStore& s) { return std::exchange(s.journal, {}); })
        .def("cached", &ExpertStore::cached)
        .def("acquire", &ExpertStore::acquire)
        .def("release", &ExpertStore::release, NoGil())
        .def(
            "locate",
            [](ExpertStore& store, Experts experts) {
                std::vector<std::vector<u64>> places;  // in VRAM, slot, each part's offset
                for (int e : experts) {
                    store.await(e);
                    Tier tier = store.cache.slot(VRAM, e) != NO_SLOT ? VRAM : RAM;
                    places.push_back({tier == VRAM, store.address(tier, e).own});
                    for (size_t part = 0; part < store.layout(e).parts.size(); part++)
                        places.back().push_back(store.part_offset(e, part));
                }
                return places;
            },
            NoGil())
        .def("warm", &ExpertStore::warm, NoGil())
        .def("start_moves",
             [](ExpertStore& s, double up, double down) {
                 std::vector<std::pair<bool, Triple>> moves;  // downwards, copy
                 for (Copy c : s.start_moves(up, down))
                     moves.emplace_back(c.to == RAM, Triple(c.target, c.source, c.bytes));
                 return moves;
             })
        .def("grow",
             [](ExpertStore& store, Tier tier, int pool,
                const std::vector<std::pair<u64, u64>>& added) {
                 std::vector<SlotAddress> slots;
                 for (auto [own, on_gpu] : added) slots.push_back({own, on_gpu});
                 store.grow(tier, pool, slots);
             })
        .def("shrink", [](ExpertStore& s, Tier tier, int pool, int slots) {
            return triples(s.shrink(tier, pool, slots));
        });
    nb::class_<ExpertCompute>(m, "ExpertCompute")
        .def(nb::init<Cpu&, ExpertStore&, int, int>(), nb::keep_alive<1, 2>(),
             nb::keep_alive<1, 3>())
        .def(
            "add_experts",
            [](ExpertCompute& c, int layer, u64 x, u64 u, int rows, u64 chosen, u64 weights,
               float scale, bool decoding) {
                c.add_experts(layer, at(x), at(u), rows, at<int>(chosen), at(weights), scale,
                              decoding);
            },
            NoGil())
        .def(
            "compute_some",
            [](ExpertCompute& c, Experts experts, u64 u, int rows, u64 chosen, u64 out) {
                return c.compute_some(experts, at(u), rows, at<int>(chosen), at(out));
            },
            NoGil())
        .def_ro("skipped", &ExpertCompute::skipped)
        .def_ro("decode_bytes", &ExpertCompute::decode_bytes)
        .def_ro("decode_seconds", &ExpertCompute::decode_seconds);
}

static void bind_service(nb::module_& m) {
    nb::exception<StallError>(m, "StallError");
    m.def("mailbox_bytes", [](int hidden) {
        return sizeof(Mailbox) + (MAX_ROWS + MAX_PAIRS) * hidden * sizeof(float);
    });
    m.attr("PLAN_BYTES") = sizeof(Plan);
    nb::class_<ExpertService>(m, "ExpertService")
        .def(
            "__init__",
            [](ExpertService* self, Cpu& cpu, ExpertStore& store, ExpertCompute& compute,
               u64 mailbox, int used, double upload_share, double timeout_seconds) {
                new (self) ExpertService(cpu, store, compute, at<Mailbox>(mailbox), used,
                                         upload_share, timeout_seconds);
            },
            nb::keep_alive<1, 4>())
        .def("begin", &ExpertService::begin)
        .def("finish", &ExpertService::finish, NoGil())
        .def_ro("split", &ExpertService::split)
        .def_ro("uploads", &ExpertService::uploads)
        .def_ro("bus_bytes", &ExpertService::bus_bytes)
        .def_ro("bus_seconds", &ExpertService::bus_seconds);
}

NB_MODULE(_native, m) {
    nb::set_leak_warnings(false);
    bind_cpu(m);
    bind_reader(m);
    bind_cache(m);
    bind_store(m);
    bind_service(m);
}
