// The CPU's ops for mixed streams and compressed attention.
#include "cpu/entry_ops.h"

#include "bindings/fields.h"
#include "mixed_streams.h"

namespace moe {

struct Angles {
    static void of(float angle, float& sine, float& cosine) { sincosf(angle, &sine, &cosine); }
};

// Defines a function that calls body(structs..., row, column) for every row and column.
template <class... Structs, class Body>
static void def_pointwise(nb::module_& m, const char* name, Body body) {
    auto run = [body](Cpu& cpu, int rows, int columns, nb::bytes packed) {
        const auto structs = split_up<Structs...>(packed);
        cpu.for_rows(rows, columns, [&](i64 r) {
            const auto own = structs;  // which no store can change
            for (int i = 0; i < columns; i++) body(std::get<Structs>(own)..., r, i);
        });
    };
    m.def(name, run, "cpu"_a, "rows"_a, "columns"_a, "packed"_a);
}

static constexpr auto PLAIN = [](const auto&... given) { apply(given...); };
static constexpr auto TURNING = [](const auto&... given) { apply<Angles>(given...); };

static void bind_mixed_streams(nb::module_& m) {
    CONSTANT(MIXED_STREAMS);
    CONSTANT(STREAM_WEIGHTS);
    m.attr("ROW_TOKEN_OFFSET") = offsetof(Row, token);
    {
        using S = ColumnCopy;
        def_packer<S>(m, "pack_column_copy", FIELD(target), FIELD(source), FIELD(target_pitch),
                      FIELD(source_pitch));
        def_pointwise<S>(m, "copy_columns", PLAIN);
    }
    {
        using S = StreamWeighing;
        def_packer<S>(m, "pack_stream_weighing", FIELD(weights), FIELD(scale), FIELD(base),
                      FIELD(width), FIELD(iterations), FIELD(epsilon));
        def_pointwise<S>(m, "weigh_streams", PLAIN);
    }
    {
        using S = StreamSum;
        def_packer<S>(m, "pack_stream_sum", FIELD(out), FIELD(streams), FIELD(weights),
                      FIELD(width), FIELD(pitch), FIELD(weights_pitch));
        def_pointwise<S>(m, "sum_streams", PLAIN);
    }
    {
        using S = StreamMixing;
        def_packer<S>(m, "pack_stream_mixing", FIELD(streams), FIELD(result), FIELD(weights),
                      FIELD(width), FIELD(pitch));
        def_pointwise<S>(m, "mix_streams", PLAIN);
    }
    using S = TokenRouting;
    def_packer<S>(m, "pack_token_routing", FIELD(logits), FIELD(tokens), FIELD(table),
                  FIELD(experts), FIELD(used), FIELD(pitch));
    def_pointwise<S>(m, "route_by_token", PLAIN);
}

static void bind_entry_ops(nb::module_& m) {
    CONSTANT(RUN_ENTRIES);
    CONSTANT(MOST_INDEX_HEADS);
    CONSTANT(INDEX_HEAD_GROUP);
    CONSTANT(ENTRY_SCORE_THREADS);
    CONSTANT(ENTRY_SCORE_TILE);
    m.attr("OPEN_POOLS_FLOATS") = sizeof(OpenPools) / sizeof(float);
    {
        using S = Entries;
        def_packer<S>(m, "pack_entries", FIELD(width), FIELD(ratio), FIELD(format), FIELD(offset),
                      FIELD(ring_pages), FIELD(ring_page_bytes), FIELD(staged_ring));
    }
    {
        using S = Pooling;
        def_packer<S>(m, "pack_pooling", FIELD(rows), FIELD(out), FIELD(values), FIELD(gates),
                      FIELD(bias), FIELD(width), FIELD(ratio), FIELD(halves), FIELD(state_offset));
        def_pointwise<S>(m, "pool_tokens", PLAIN);
    }
    {
        using S = EntryStore;
        def_packer<S>(m, "pack_entry_store", FIELD(rows), FIELD(x), FIELD(frequencies));
        def_pointwise<S, Entries>(m, "store_entries", TURNING);
    }
    {
        using S = HeadTurn;
        def_packer<S>(m, "pack_head_turn", FIELD(rows), FIELD(x), FIELD(frequencies), FIELD(heads),
                      FIELD(width), FIELD(runs), FIELD(spread), FIELD(back));
        def_pointwise<S>(m, "turn_heads", TURNING);
    }
    {
        using S = EntryChoice;
        def_packer<S>(m, "pack_entry_choice", FIELD(rows), FIELD(queries), FIELD(weights),
                      FIELD(chosen), FIELD(runs), FIELD(count), FIELD(heads), FIELD(pitch),
                      FIELD(kept), FIELD(kept_runs), FIELD(rates_runs));
        auto choose = [](Cpu& cpu, nb::bytes packed) {
            const auto [choice, keys] = split_up<S, Entries>(packed);
            nb::gil_scoped_release released;
            choose_entries(cpu, choice, keys);
        };
        m.def("choose_entries", choose, "cpu"_a, "packed"_a);
    }
    using S = EntryAttention;
    def_packer<S>(m, "pack_entry_attention", FIELD(rows), FIELD(q), FIELD(sinks), FIELD(chosen),
                  FIELD(count), FIELD(heads), FIELD(window), FIELD(pitch), FIELD(kept),
                  FIELD(scale));
    auto attend = [](Cpu& cpu, nb::bytes packed) {
        const auto [layer, window, entries] = split_up<S, Entries, Entries>(packed);
        nb::gil_scoped_release released;
        attend_entries(cpu, layer, window, entries);
    };
    m.def("attend_entries", attend, "cpu"_a, "packed"_a);
}

void bind_entries(nb::module_& m) {
    bind_mixed_streams(m);
    bind_entry_ops(m);
}

}  // namespace moe
