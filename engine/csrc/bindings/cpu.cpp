// The CPU's ops.
#include "bindings/bindings.h"
#include "cpu/latent_attention.h"
#include "cpu/ops.h"

namespace moe {

void bind_cpu(nb::module_& m) {
    CONSTANT(SWIGLU);
    CONSTANT(CLAMPED_SWIGLU);
    CONSTANT(GEGLU);
    CONSTANT(LIMITED_SWIGLU);
    CONSTANT(SWIGLU_LIMIT);
    CONSTANT(LOGIT);
    CONSTANT(SIGMOID);
    CONSTANT(ROOT_SOFTPLUS);
    m.def("instruction_sets", [] {
        std::vector<std::string> names;
        for (const Kernels* kernels : usable_kernels()) names.push_back(kernels->name);
        return names;
    });
    nb::class_<CpuProduct>(m, "CpuProduct")
        .def(
            "__init__",
            [](CpuProduct* self, u64 weights, int format, int rows, int width, u64 bias, u64 out) {
                new (self) CpuProduct{{at<u8>(weights), format, rows, width, at(bias)}, at(out)};
            },
            nb::kw_only(), "weights"_a, "format"_a, "rows"_a, "width"_a, "bias"_a, "out"_a);
    nb::class_<Cpu>(m, "Cpu")
        .def(nb::init<int, const std::string&>(), "threads"_a, "instruction_set"_a)
        .def(
            "set_threads", [](Cpu& cpu, int threads) { cpu.pool.resize(threads); }, "threads"_a)
        .def(
            "linear",
            [](Cpu& cpu, u64 x, int rows, const std::vector<CpuProduct>& products) {
                cpu.linear(at(x), rows, products);
            },
            "x"_a, "rows"_a, "products"_a, NoGil())
        .def(
            "dequantise",
            [](Cpu& cpu, u64 out, u64 weights, int format, int rows, int width) {
                cpu.dequantise({at<u8>(weights), format, rows, width}, at(out));
            },
            "out"_a, "weights"_a, "format"_a, "rows"_a, "width"_a)
        .def("norm", by_address(&Cpu::norm), "out"_a, "x"_a, "weight"_a, "gate"_a, "rows"_a,
             "width"_a, "epsilon"_a)
        .def("activate", by_address(&Cpu::activate), "out"_a, "gate"_a, "up"_a, "activation"_a,
             "rows"_a, "width"_a)
        .def("soft_cap", by_address(&Cpu::soft_cap), "values"_a, "limit"_a, "rows"_a, "width"_a)
        .def("add", by_address(&Cpu::add), "total"_a, "x"_a, "gate"_a, "scale"_a, "rows"_a,
             "width"_a)
        .def(
            "route",
            [](Cpu& cpu, u64 experts, u64 weights, u64 logits, int rows, int count, int used,
               int score, u64 choice_bias, u64 scales) {
                cpu.route(at<int>(experts), at(weights), at(logits), rows, count, used,
                          {score, at(choice_bias), at(scales)});
            },
            "experts"_a, "weights"_a, "logits"_a, "rows"_a, "count"_a, "used"_a, "score"_a,
            "choice_bias"_a, "scales"_a)
        .def(
            "attention",
            [](Cpu& cpu, nb::bytes packed, u64 queries, u64 groups, int kept) {
                auto layer = unpacked<Attention>(packed);
                nb::gil_scoped_release released;
                cpu.attention(layer, at(queries), at<int>(groups), kept);
            },
            "packed"_a, "queries"_a, "groups"_a = 0, "kept"_a = 0)
        .def(
            "latent_attention",
            [](Cpu& cpu, nb::bytes packed, CpuProduct to_latent, CpuProduct from_latent) {
                auto layer = unpacked<Latent>(packed);
                nb::gil_scoped_release released;
                latent_attention(cpu, layer, to_latent, from_latent);
            },
            "packed"_a, "to_latent"_a, "from_latent"_a)
        .def(
            "convolve",
            [](Cpu& cpu, nb::bytes packed) { cpu.convolve(unpacked<Convolution>(packed)); },
            "packed"_a)
        .def(
            "delta_rule",
            [](Cpu& cpu, nb::bytes packed) { cpu.delta_rule(unpacked<DeltaRule>(packed)); },
            "packed"_a);
}

}  // namespace moe
