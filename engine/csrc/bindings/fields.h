// Lets Python fill a C++ struct by the names of its fields.
#pragma once
#include <cstddef>
#include <cstring>
#include <type_traits>

#include "bindings/bindings.h"

namespace moe {

template <class Type, size_t Offset>
struct Field {
    using Value = Given<Type>;
    static constexpr size_t OFFSET = Offset;
    const char* name;

    static void write(void* whole, Value value) {
        std::memcpy((char*)whole + Offset, &value, sizeof(value));
    }
    static Value read(const void* whole) {
        Value value;
        std::memcpy(&value, (const char*)whole + Offset, sizeof(value));
        return value;
    }
};

// A field of the struct that `S` names where this is used.
#define FIELD(name) Field<decltype(S::name), offsetof(S, name)>{#name}

// Whether these are all the struct's fields, in order, with no padding.
template <class S, class... Fields>
constexpr bool are_all_fields() {
    size_t end = 0;
    bool in_order = true;
    ((in_order &= Fields::OFFSET == end, end += sizeof(typename Fields::Value)), ...);
    return in_order && end == sizeof(S);
}

// Defines a function that takes every field as a keyword argument and gives the struct's bytes.
template <class S, class... Fields>
void def_packer(nb::module_& m, const char* name, Fields... fields) {
    static_assert(are_all_fields<S, Fields...>(), "list every field of the struct, in order");
    auto pack = [](typename Fields::Value... values) {
        char packed[sizeof(S)];
        (Fields::write(packed, values), ...);
        return nb::bytes(packed, sizeof(S));
    };
    m.def(name, pack, nb::kw_only(), nb::arg(fields.name)...);
}

// Defines a class that is made from every field as a keyword argument, and lets each be read.
template <class S, class... Fields>
void def_class(nb::module_& m, const char* name, Fields... fields) {
    static_assert(are_all_fields<S, Fields...>(), "list every field of the struct, in order");
    auto fill = [](S* self, typename Fields::Value... values) {
        (Fields::write(self, values), ...);
    };
    nb::class_<S> type(m, name);
    type.def("__init__", fill, nb::kw_only(), nb::arg(fields.name)...);
    (type.def_prop_ro(fields.name, [](const S& self) { return Fields::read(&self); }), ...);
}

// Such as "i4" or "f8".
template <class Value>
std::string numpy_code() {
    std::string kind = std::is_floating_point_v<Value> ? "f" : std::is_signed_v<Value> ? "i" : "u";
    return kind.append(std::to_string(sizeof(Value)));
}

// Defines a function that gives the struct's fields in the form that `numpy.dtype` takes.
template <class S, class... Fields>
void def_dtype(nb::module_& m, const char* name, Fields... fields) {
    static_assert(are_all_fields<S, Fields...>(), "list every field of the struct, in order");
    std::vector<std::pair<std::string, std::string>> described{
        {fields.name, numpy_code<typename Fields::Value>()}...};
    m.def(name, [described] { return described; });
}

}  // namespace moe
