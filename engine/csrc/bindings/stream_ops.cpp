// The CPU's ops for residual streams, n-grams and the indexer, and the table of n-grams.
#include "streams.h"

#include "bindings/fields.h"
#include "cpu/index_ops.h"
#include "cpu/stream_ops.h"
#include "ngram_hash.h"
#include "row_table.h"

namespace moe {

static void bind_stream_ops(nb::module_& m) {
    m.def("grouped_norm", by_address(grouped_norm), "cpu"_a, "out"_a, "x"_a, "weight"_a, "gate"_a,
          "runs"_a, "weight_rows"_a, "width"_a, "epsilon"_a);
    m.def("scaled_silu", by_address(scaled_silu), "cpu"_a, "out"_a, "x"_a, "scale"_a, "rows"_a,
          "width"_a);
    m.def("blend_streams", by_address(blend_streams), "cpu"_a, "input"_a, "total"_a, "shares"_a,
          "normal"_a, "gates"_a, "injections"_a, "rows"_a, "streams"_a, "width"_a);
    m.def("add_to_streams", by_address(add_to_streams), "cpu"_a, "x"_a, "total"_a, "shares"_a,
          "rows"_a, "streams"_a, "width"_a);
    m.def("gate_by_match", by_address(gate_by_match), "cpu"_a, "out"_a, "keys"_a, "queries"_a,
          "value"_a, "rows"_a, "streams"_a, "width"_a);
    m.def(
        "add_spaced_convolution",
        [](Cpu& cpu, nb::bytes packed, int spacing) {
            add_spaced_convolution(cpu, unpacked<Convolution>(packed), spacing);
        },
        "cpu"_a, "packed"_a, "spacing"_a);
}

static void bind_indexer(nb::module_& m) {
    CONSTANT(INDEX_HEADS);
    CONSTANT(INDEX_DIM);
    CONSTANT(GROUP_TOKENS);
    CONSTANT(PAGE_GROUPS);
    CONSTANT(SCORE_TILE_ROWS);
    CONSTANT(SCORE_TILE_PAGES);
    CONSTANT(SELECT_THREADS);
    CONSTANT(SELECTED_PREFILL_ROWS);
    m.attr("OPEN_GROUP_FLOATS") = INDEX_DIM * sizeof(OpenGroup) / sizeof(float);
    using S = Indexer;
    def_packer<S>(m, "pack_indexer", FIELD(rows), FIELD(queries), FIELD(keys), FIELD(q_norm),
                  FIELD(k_norm), FIELD(frequencies), FIELD(count), FIELD(rotated),
                  FIELD(key_format), FIELD(page_offset), FIELD(state_offset), FIELD(epsilon),
                  FIELD(magnitude));
    m.def(
        "select_groups",
        [](Cpu& cpu, nb::bytes packed, u64 chosen, int kept) {
            auto layer = unpacked<Indexer>(packed);
            nb::gil_scoped_release released;
            select_groups(cpu, layer, at<int>(chosen), kept);
        },
        "cpu"_a, "packed"_a, "chosen"_a, "kept"_a);
}

static void bind_row_table(nb::module_& m) {
    CONSTANT(DELIVERY_HEADER_BYTES);
    nb::class_<RowTable>(m, "RowTable")
        .def(
            "__init__",
            [](RowTable* self, const std::vector<nb::bytes>& names, Cpu& cpu, u64 offset,
               u64 row_bytes, int format, int width, float scale, int cached_rows) {
                new (self) RowTable(as_paths(names), cpu, {offset, row_bytes, format, width, scale},
                                    cached_rows);
            },
            "paths"_a, "cpu"_a, "offset"_a, "row_bytes"_a, "format"_a, "width"_a, "scale"_a,
            "cached_rows"_a, nb::keep_alive<1, 3>())
        .def(
            "fetch",
            [](RowTable& table, u64 ids, size_t count, u64 delivery, u64 largest_gap) {
                table.fetch(at<u64>(ids), count, at<u8>(delivery), largest_gap);
            },
            "ids"_a, "count"_a, "delivery"_a, "largest_gap"_a, NoGil())
        .def("wait", &RowTable::wait, NoGil())
        .def(
            "decode",
            [](RowTable& table, size_t first, size_t count, u64 out) {
                table.decode(first, count, at(out));
            },
            "first"_a, "count"_a, "out"_a, NoGil())
        .def("seconds_until", &RowTable::seconds_until, "count"_a, NoGil())
        .def_prop_ro("arrived", &RowTable::arrived)
        .def_prop_ro("bytes_read", [](RowTable& table) { return table.reader.bytes_read(); });
    m.def(
        "hash_ngrams",
        [](u64 out, const std::vector<u64>& ids, const std::vector<u64>& multipliers,
           const std::vector<u64>& sizes, const std::vector<u64>& offsets, size_t layers,
           u64 boundary, bool cuts) {
            hash_ngrams(at<u64>(out), ids, multipliers, sizes, offsets, layers, boundary, cuts);
        },
        "out"_a, "ids"_a, "multipliers"_a, "sizes"_a, "offsets"_a, "layers"_a, "boundary"_a,
        "cuts"_a);
    m.def("row_table_bytes", &RowTable::bytes_for, "row_bytes"_a, "cached_rows"_a, "batch_rows"_a);
}

void bind_streams(nb::module_& m) {
    bind_stream_ops(m);
    bind_indexer(m);
    bind_row_table(m);
}

}  // namespace moe
