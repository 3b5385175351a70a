// The extension takes addresses, sizes and streams, and includes no PyTorch header. Python checks
// every tensor before the call. Structs arrive as the named tuples of kernels/launch_args.py, since
// tuples cost the host least. _C.pyi describes the module to type checkers.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <tuple>

// pybind11 reads a tuple as any sequence, and for a named tuple that is a method call for each
// field, which would triple the cost of passing a launch's arguments.
namespace pybind11::detail {

template <typename First, typename... Rest>
class type_caster<std::tuple<First, Rest...>> : public tuple_caster<std::tuple, First, Rest...> {
 public:
  bool load(handle source, bool convert) {
    PyObject* fields = source.ptr();
    if (!PyTuple_Check(fields) || PyTuple_GET_SIZE(fields) != 1 + sizeof...(Rest)) return false;
    PyObject** field = &PyTuple_GET_ITEM(fields, 0);
    return std::apply([&](auto&... casters) { return (casters.load(*field++, convert) && ...); },
                      this->subcasters);
  }
};

}  // namespace pybind11::detail

namespace ep {

using Address = uintptr_t;
using WithoutGil = pybind11::call_guard<pybind11::gil_scoped_release>;

template <typename T>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

// Each of these folders has a bindings.cpp.
namespace deep_ep {
void bind(pybind11::module_& module);
}
namespace experts {
void bind(pybind11::module_& module);
}
namespace forwarding {
void bind(pybind11::module_& module);
}
namespace network {
void bind(pybind11::module_& module);
}

}  // namespace ep
