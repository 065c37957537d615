// The parts of moe_engine._native. Buffers cross as addresses, which Python owns and has checked.
#pragma once
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <type_traits>

#include "exact.h"

namespace moe {

namespace nb = nanobind;
using namespace nb::literals;
using NoGil = nb::call_guard<nb::gil_scoped_release>;

template <class T = float>
T* at(u64 address) {
    return (T*)address;
}

// An argument or a field as Python gives it.
template <class T>
using Given = std::conditional_t<std::is_pointer_v<T>, u64, T>;

// The function or method, taking addresses where it takes pointers.
template <class Self, class... Arguments>
auto by_address(void (*function)(Self&, Arguments...)) {
    return [=](Self& self, Given<Arguments>... values) { function(self, (Arguments)values...); };
}

template <class Self, class... Arguments>
auto by_address(void (Self::*method)(Arguments...)) {
    return [=](Self& self, Given<Arguments>... values) { (self.*method)((Arguments)values...); };
}

// Structs of include/, from the bytes of their `pack_` functions, which follow each other.
template <class... Structs>
std::tuple<Structs...> split_up(const nb::bytes& packed) {
    if (packed.size() != (sizeof(Structs) + ...))
        throw std::invalid_argument("these bytes are other structs");
    const char* at = packed.c_str();
    auto next = [&]<class S>(S value) {
        std::memcpy(&value, at, sizeof(S));
        at += sizeof(S);
        return value;
    };
    return {next(Structs{})...};
}

template <class Struct>
Struct unpacked(const nb::bytes& packed) {
    return std::get<0>(split_up<Struct>(packed));
}

// Paths cross as bytes, since they need not be UTF-8.
inline std::vector<std::string> as_paths(const std::vector<nb::bytes>& names) {
    std::vector<std::string> paths;
    for (const nb::bytes& name : names) paths.emplace_back(name.c_str(), name.size());
    return paths;
}

#define CONSTANT(name) m.attr(#name) = name

void bind_structs(nb::module_& m);
void bind_cpu(nb::module_& m);
void bind_vision(nb::module_& m);
void bind_streams(nb::module_& m);
void bind_entries(nb::module_& m);
void bind_reader(nb::module_& m);
void bind_experts(nb::module_& m);
void bind_merges(nb::module_& m);

}  // namespace moe
