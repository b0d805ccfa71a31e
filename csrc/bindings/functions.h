// Each adds the functions of its own file to the module.
#pragma once

#include <pybind11/pybind11.h>

namespace ox::bindings {

void define_attend_radial(pybind11::module_& module);
void define_attention(pybind11::module_& module);
void define_by_group(pybind11::module_& module);
void define_film_sum(pybind11::module_& module);
void define_host_edges(pybind11::module_& module);
void define_index_keys(pybind11::module_& module);
void define_messages(pybind11::module_& module);
void define_norm_relu(pybind11::module_& module);
void define_tree_layer(pybind11::module_& module);

}  // namespace ox::bindings
