// The image encoder's ops on the CPU, and the constants of vision.h.
#include "bindings/bindings.h"
#include "cpu/vision_ops.h"

namespace moe {

void bind_vision(nb::module_& m) {
    CONSTANT(PATCH_VALUES);
    CONSTANT(VISION_HEAD);
    m.attr("VISION_STORE") = int(VISION_STORE);
    m.attr("VISION_ADD") = int(VISION_ADD);
    m.attr("VISION_TANH_GELU") = int(VISION_TANH_GELU);
    m.attr("VISION_EXACT_GELU") = int(VISION_EXACT_GELU);
    nb::class_<CpuVision>(m, "CpuVision")
        .def(nb::init<Cpu&>(), "cpu"_a, nb::keep_alive<1, 2>())
        .def("matrix", by_address(&CpuVision::matrix), "out"_a, "data"_a, "format"_a, "rows"_a,
             "width"_a, "padded_rows"_a, "padded_width"_a)
        .def("vector", by_address(&CpuVision::vector), "out"_a, "data"_a, "format"_a, "count"_a,
             "padded_count"_a)
        .def("patches", by_address(&CpuVision::patches), "out"_a, "rgb"_a, "columns"_a, "first"_a,
             "count"_a)
        .def("positions", by_address(&CpuVision::positions), "out"_a, "table"_a, "side"_a,
             "width"_a, "rows"_a, "columns"_a)
        .def("norm", by_address(&CpuVision::norm), "out"_a, "x"_a, "weight"_a, "bias"_a, "rows"_a,
             "width"_a, "epsilon"_a)
        .def(
            "multiply",
            [](CpuVision& cpu, u64 out, u64 x, u64 panels, u64 bias, int rows, int outputs,
               int width, int ending) {
                cpu.multiply({at(out), at(x), at(panels), at(bias), rows, outputs, width, ending});
            },
            "out"_a, "x"_a, "panels"_a, "bias"_a, "rows"_a, "outputs"_a, "width"_a, "ending"_a,
            NoGil())
        .def(
            "store_heads",
            [](CpuVision& cpu, u64 stored, int patches, int heads, int dim, u64 qkv, u64 turns,
               int columns, int first, int rows) {
                const VisionHeads all{at(stored), patches, heads, dim};
                cpu.store_heads(all, at(qkv), at(turns), columns, first, rows);
            },
            "stored"_a, "patches"_a, "heads"_a, "dim"_a, "qkv"_a, "turns"_a, "columns"_a, "first"_a,
            "rows"_a)
        .def(
            "attend",
            [](CpuVision& cpu, u64 out, u64 stored, int patches, int heads, int dim, int first,
               int rows) { cpu.attend(at(out), {at(stored), patches, heads, dim}, first, rows); },
            "out"_a, "stored"_a, "patches"_a, "heads"_a, "dim"_a, "first"_a, "rows"_a, NoGil());
}

}  // namespace moe
