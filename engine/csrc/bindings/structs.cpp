// The structs and constants of include/ that Python needs.
#include <algorithm>

#include "bindings/fields.h"
#include "draws.h"
#include "formats.h"
#include "kv_formats.h"
#include "latent.h"
#include "launches.h"
#include "mailbox.h"
#include "tables.h"

namespace moe {

static void bind_rows(nb::module_& m) {
    using S = Row;
    def_packer<S>(m, "pack_row", FIELD(position), FIELD(rope_time), FIELD(rope_height),
                  FIELD(rope_width), FIELD(before), FIELD(after), FIELD(pages), FIELD(state),
                  FIELD(snapshot), FIELD(token));
    def_class<S>(m, "Row", FIELD(position), FIELD(rope_time), FIELD(rope_height), FIELD(rope_width),
                 FIELD(before), FIELD(after), FIELD(pages), FIELD(state), FIELD(snapshot), FIELD(token));
    m.attr("ROW_BYTES") = sizeof(Row);
    m.def(
        "read_rows",
        [](u64 table, int count) { return std::vector(at<Row>(table), at<Row>(table) + count); },
        "table"_a, "count"_a, "Copies rows out of a table in RAM.");
}

static void bind_layers(nb::module_& m) {
    CONSTANT(CONV_TAPS);
    CONSTANT(DELTA_DIM);
    {
        using S = Attention;
        def_packer<S>(m, "pack_attention", FIELD(rows), FIELD(out), FIELD(q), FIELD(k), FIELD(v),
                      FIELD(q_norm), FIELD(k_norm), FIELD(frequencies), FIELD(sinks), FIELD(count),
                      FIELD(heads), FIELD(kv_heads), FIELD(dim), FIELD(window), FIELD(rotated),
                      FIELD(adjacent), FIELD(gated), FIELD(kv_format), FIELD(page_offset),
                      FIELD(ring_pages), FIELD(ring_page_bytes), FIELD(ring_offset),
                      FIELD(staged_ring), FIELD(scale), FIELD(epsilon), FIELD(magnitude));
    }
    {
        using S = Convolution;
        def_packer<S>(m, "pack_convolution", FIELD(rows), FIELD(out), FIELD(x), FIELD(taps),
                      FIELD(count), FIELD(channels), FIELD(state_offset));
    }
    {
        using S = DeltaRule;
        def_packer<S>(m, "pack_delta_rule", FIELD(rows), FIELD(out), FIELD(qkv), FIELD(alpha),
                      FIELD(beta), FIELD(decay), FIELD(bias), FIELD(count), FIELD(key_heads),
                      FIELD(value_heads), FIELD(grouped), FIELD(state_offset), FIELD(epsilon));
    }
}

static void bind_latent(nb::module_& m) {
    CONSTANT(LATENT_RANK);
    CONSTANT(LATENT_ROTATED);
    CONSTANT(LATENT_WIDTH);
    CONSTANT(LATENT_PARTIAL);
    CONSTANT(LATENT_HEAD_GROUP);
    CONSTANT(LATENT_THREADS);
    CONSTANT(LATENT_PREFILL_QUERIES);
    CONSTANT(LATENT_MOST_SPLITS);
    using S = Latent;
    def_packer<S>(m, "pack_latent", FIELD(rows), FIELD(q), FIELD(kv), FIELD(norm),
                  FIELD(frequencies), FIELD(count), FIELD(heads), FIELD(plain_dim),
                  FIELD(kv_format), FIELD(page_offset), FIELD(scale), FIELD(epsilon));
}

struct KvLayout {
    int id, bytes_per_32;
    bool rotated;
};

template <class Kv>
static KvLayout layout_of() {
    return {Kv::ID, Kv::tile_bytes(32) / PAGE_TOKENS, is_rotated(Kv::ID)};
}

static void bind_kv_formats(nb::module_& m) {
    CONSTANT(PAGE_TOKENS);
    nb::class_<KvLayout>(m, "KvLayout")
        .def_ro("id", &KvLayout::id)
        .def_ro("bytes_per_32", &KvLayout::bytes_per_32)
        .def_ro("rotated", &KvLayout::rotated);
    m.def(
        "kv_layout",
        [](const std::string& name) {
            if (name == "KvF32") return layout_of<KvF32>();
            if (name == "KvF16") return layout_of<KvF16>();
            if (name == "KvQ8") return layout_of<KvQ8>();
            if (name == "KvQ4") return layout_of<KvQ4>();
            if (name == "KvFp4") return layout_of<KvFp4>();
            if (name == "KvTq3") return layout_of<KvTq3>();
            throw std::invalid_argument("no such KV format: " + name);
        },
        "name"_a, "Describes the struct of that name in kv_formats.h.");
}

static nb::bytes pack_products(const std::vector<Product>& products) {
    if (products.size() > MAX_PRODUCTS) throw std::invalid_argument("too many products");
    Products packed{};
    std::copy(products.begin(), products.end(), packed.at);
    return nb::bytes(&packed, sizeof(packed));
}

static void bind_launches(nb::module_& m) {
    CONSTANT(GROUP);
    CONSTANT(SPAN);
    CONSTANT(TEAM);
    CONSTANT(SLICE_WARPS);
    CONSTANT(WIDE_SLICE_WARPS);
    CONSTANT(SLICE_ROWS);
    CONSTANT(ROUNDED_GROUP_BYTES);
    CONSTANT(GEMM_TILE);
    CONSTANT(PREFILL_QUERIES);
    CONSTANT(PREFILL_WARP_DIMS);
    CONSTANT(DELTA_BLOCK_VALUES);
    CONSTANT(DELTA_CHUNK);
    CONSTANT(DELTA_PREPARE_THREADS);
    CONSTANT(DELTA_SCAN_THREADS);
    CONSTANT(DELTA_DIRECTIONS_BYTES);
    CONSTANT(DELTA_MIXING_BYTES);
    CONSTANT(LATENT_STEP_HEADS);
    CONSTANT(ENTRY_STEP_HEADS);
    CONSTANT(EXPANSION_TILE);
    CONSTANT(EXPANDED_QUERIES);
    CONSTANT(EXPANDED_PLAIN_DIM);
    CONSTANT(EXPANDED_VALUE_DIM);
    CONSTANT(MAX_TARGETS);
    CONSTANT(MAX_PRODUCTS);
    m.attr("TARGETS_BYTES") = sizeof(Targets);
    m.attr("PROGRESS_BYTES") = sizeof(Progress);
    {
        using S = Target;
        def_packer<S>(m, "pack_target", FIELD(weights), FIELD(bias), FIELD(out), FIELD(format),
                      FIELD(rows), FIELD(slice_rows), FIELD(blocks));
    }
    {
        using S = Product;
        def_class<S>(m, "Product", FIELD(weights), FIELD(bias), FIELD(out), FIELD(format),
                     FIELD(outputs), FIELD(first), FIELD(end));
    }
    m.def("pack_products", &pack_products, "products"_a);
    {
        using S = ExpertShapes;
        def_packer<S>(m, "pack_expert_shapes", FIELD(hidden), FIELD(width), FIELD(used),
                      FIELD(activation), FIELD(gate_format), FIELD(up_format), FIELD(down_format));
    }
}

static void bind_draws(nb::module_& m) {
    CONSTANT(PEAK_LOGITS);
    CONSTANT(BLOCK_LOGITS);
    CONSTANT(NEGLIGIBLE);
    m.attr("DRAW_BYTES") = sizeof(Draw);
    {
        using S = Edit;
        def_dtype<S>(m, "edit_fields", FIELD(token), FIELD(repeat), FIELD(add));
    }
    {
        using S = Draw;
        def_packer<S>(m, "pack_draw", FIELD(forced), FIELD(top_k), FIELD(seed), FIELD(mask),
                      FIELD(edits), FIELD(edit_count), FIELD(temperature), FIELD(top_p),
                      FIELD(log_min_p), FIELD(padding));
    }
}

static void bind_mailbox(nb::module_& m) {
    CONSTANT(MAX_ROWS);
    CONSTANT(MAX_USED);
    m.attr("LINK_BYTES") = sizeof(Link);
    m.def(
        "mailbox_bytes",
        [](int hidden) {
            return sizeof(Mailbox) + (MAX_ROWS + MAX_PAIRS) * hidden * sizeof(float);
        },
        "hidden"_a);
}

void bind_structs(nb::module_& m) {
    bind_rows(m);
    bind_layers(m);
    bind_latent(m);
    bind_kv_formats(m);
    bind_launches(m);
    bind_draws(m);
    bind_mailbox(m);
}

}  // namespace moe
