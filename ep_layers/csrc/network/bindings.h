#pragma once

#include <pybind11/pybind11.h>

namespace ep::network {

void bind(pybind11::module_& module);

}  // namespace ep::network
