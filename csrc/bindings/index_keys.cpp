// The functions that build a graph's arrays: a sort for the CPU, and for CUDA the steps round
// torch's.
#include "bindings/call.h"
#include "bindings/functions.h"
#include "cpu/counting_sort.h"

namespace ox::bindings {
namespace {

// The arguments that both ways of sorting take.
PlaceKeysArgs sorting(const Call& call, py::handle ptr, py::handle order, py::handle sorted_payload,
                      py::handle keys, py::handle payload) {
  const IndexArray offsets = call.indices(ptr, "ptr"), key_array = call.indices(keys, "keys"),
                   places = call.indices(order, "order"), from = call.indices(payload, "payload"),
                   to = call.indices(sorted_payload, "sorted_payload");
  require(offsets.size > 0, "ptr", "must not be empty");
  require(places.size == key_array.size, "order", "must be as long as keys");
  require(payload.is_none() || (from.size == key_array.size && to.size == from.size), "payload",
          "and sorted_payload must be as long as keys");
  return {key_array.size, offsets.size - 1, key_array.data, nullptr,
          from.data,      offsets.data,     places.data,    to.data};
}

int64_t counting_sort(py::handle ptr, py::handle order, py::handle sorted_payload, py::handle keys,
                      py::handle payload) {
  Call call(ptr);
  require(call.on_cpu(), "ptr", "must be on the CPU");
  const PlaceKeysArgs args = sorting(call, ptr, order, sorted_payload, keys, payload);
  const py::gil_scoped_release unlocked;
  return cpu::counting_sort({args.count, args.buckets, args.keys, args.payload, args.ptr,
                             args.order, args.sorted_payload},
                            call);
}

// Sorts int32 `edges` [2, E] both ways. `links` are the six arrays of a Links.
void sort_edges(const py::tuple& links, py::handle edges) {
  Call call(edges);
  require(call.on_cpu(), "edges", "must be on the CPU");
  require(links.size() == 6, "links", "must be six arrays");
  const IntegerRows ends = call.integer_rows(edges, "edges");
  require(ends.dtype == Dtype::kInt32 && ends.rows == 2, "edges", "must be int32 [2, E]");
  cpu::CountingSortArgs both[2];
  for (int side = 0; side < 2; ++side) {
    const IndexArray ptr = call.indices(links[3 * side], "ptr"),
                     others = call.indices(links[3 * side + 1], "index"),
                     order = call.indices(links[3 * side + 2], "edge");
    require(ptr.size > 0 && others.size == ends.size && order.size == ends.size, "links",
            "do not fit the edges");
    const auto row = [&](Index end) { return static_cast<const Index*>(ends.row(end)); };
    both[side] = {ends.size, ptr.size - 1, row(1 - side), row(side),
                  ptr.data,  order.data,   others.data};
  }
  const py::gil_scoped_release unlocked;
  cpu::counting_sort_both(both, call);
}

// Copies one row of keys, or several, to 32 bits. Returns each row's least and greatest.
py::list narrow_keys(py::handle copy, py::handle keys) {
  const Call call(copy);
  require(call.on_cpu(), "copy", "must be on the CPU");
  const IntegerRows from = call.integer_rows(keys, "keys"), to = call.integer_rows(copy, "copy");
  require(to.dtype == Dtype::kInt32 && to.rows == from.rows && to.size == from.size, "copy",
          "must be int32, and shaped like keys");
  py::list extremes;
  for (Index row = 0; row < from.rows; ++row) {
    const auto [low, high] = [&] {
      const py::gil_scoped_release unlocked;
      return cpu::narrow_keys(from.dtype, from.row(row), static_cast<Index*>(to.row(row)),
                              from.size, call.threads);
    }();
    extremes.append(py::make_tuple(low, high));
  }
  return extremes;
}

void place_keys(py::handle ptr, py::handle order, py::handle sorted_payload, py::handle sorted_keys,
                py::handle payload, py::handle permutation) {
  Call call(ptr);
  require(call.kernels().place_keys, "ptr", "must be on a CUDA device");
  PlaceKeysArgs args = sorting(call, ptr, order, sorted_payload, sorted_keys, payload);
  if (!permutation.is_none()) {
    const IntegerArray array = call.integers(permutation, "permutation");
    require(array.dtype == Dtype::kInt64 && array.size == args.count, "permutation",
            "must be int64, and as long as keys");
    args.permutation = static_cast<const int64_t*>(array.data);
  }
  call.run(&Kernels::place_keys, args);
}

void survey_keys(py::handle findings, py::handle copy, py::handle keys, bool counts_squares) {
  Call call(findings);
  require(call.kernels().survey_keys, "findings", "must be on a CUDA device");
  const IntegerArray report = call.integers(findings, "findings"),
                     from = call.integers(keys, "keys");
  const IndexArray to = call.indices(copy, "copy");
  require(report.dtype == Dtype::kInt64 && report.size >= 4 && report.size <= 1 << 16, "findings",
          "must be int64, four for each part");
  require(from.size > 0 && to.size == from.size, "copy", "must be as long as keys, and not empty");
  call.run(&Kernels::survey_keys,
           SurveyKeysArgs{from.dtype, from.size, report.size / 4, counts_squares, from.data,
                          to.data, static_cast<int64_t*>(report.data)});
}

}  // namespace

void define_index_keys(py::module_& module) {
  module.def("counting_sort", counting_sort);
  module.def("sort_edges", sort_edges);
  module.def("narrow_keys", narrow_keys);
  module.def("place_keys", place_keys);
  module.def("survey_keys", survey_keys);
}

}  // namespace ox::bindings
