#pragma once

#include <pybind11/pybind11.h>

namespace ox::bindings {

void define_attention(pybind11::module_& module);

}  // namespace ox::bindings
