// The reader of the model's files.
#include "reader.h"

#include "bindings/bindings.h"

namespace moe {

void bind_reader(nb::module_& m) {
    CONSTANT(SECTOR);
    CONSTANT(SHARD_STRIDE);
    nb::exception<ReadError>(m, "ReadError");
    nb::class_<Reader>(m, "Reader")
        .def(
            "__init__",
            [](Reader* self, const std::vector<nb::bytes>& names, int threads, bool try_direct) {
                new (self) Reader(as_paths(names), threads, try_direct);
            },
            "paths"_a, "threads"_a, "try_direct"_a)
        .def(
            "read",
            [](Reader& reader, const std::vector<std::tuple<u64, u64, u64>>& ranges) {
                ReadGroup group;
                for (auto [offset, length, buffer] : ranges)
                    reader.submit(group, offset, length, at<u8>(buffer));
                reader.check(reader.wait(group));
            },
            "ranges"_a, "Reads the whole sectors around each (offset, length, buffer).", NoGil())
        .def_prop_ro("direct", &Reader::direct)
        .def_prop_ro("bytes_read", &Reader::bytes_read)
        .def_prop_ro("busy_seconds", &Reader::busy_seconds);
    m.def("reading_seconds", &Reader::any_busy_seconds);
}

}  // namespace moe
