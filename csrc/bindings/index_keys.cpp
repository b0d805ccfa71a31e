// The functions that check a graph and build its arrays.
#include "bindings/call.h"
#include "bindings/functions.h"
#include "cpu/counting_sort.h"

namespace ox::bindings {
namespace {

// Checks the outputs of a sort of `count` keys, and returns its arguments but for the keys.
cpu::CountingSortArgs sorting(const Call& call, Index count, py::handle ptr, py::handle order,
                              py::handle sorted_payload, py::handle payload) {
  const IndexArray offsets = call.indices(ptr, "ptr"), places = call.indices(order, "order"),
                   from = call.indices(payload, "payload"),
                   to = call.indices(sorted_payload, "sorted_payload");
  require(offsets.size > 0, "ptr", "must not be empty");
  require(places.size == count, "order", "must be as long as keys");
  require(payload.is_none() || (from.size == count && to.size == count), "payload",
          "and sorted_payload must be as long as keys");
  return {count, offsets.size - 1, nullptr, from.data, offsets.data, places.data, to.data};
}

// Returns the arguments that sort a graph in one direction, whose arrays are (ptr, index, edge).
cpu::CountingSortArgs sorting_by(const Call& call, const IntegerRows& ends, Index end,
                                 const py::tuple& csr_csc) {
  require(ends.dtype == Dtype::kInt32 && ends.rows == 2, "edges", "must be int32 [2, E]");
  require(csr_csc.size() == 6, "csr_csc", "must be six arrays");
  const Index first = end == 1 ? 0 : 3;
  auto args = sorting(call, ends.size, csr_csc[first], csr_csc[first + 2], py::none(), py::none());
  const IndexArray others = call.indices(csr_csc[first + 1], "index");
  require(others.size == ends.size, "csr_csc", "do not fit the edges");
  args.keys = static_cast<const Index*>(ends.row(end));
  args.payload = static_cast<const Index*>(ends.row(1 - end));
  args.sorted_payload = others.data;
  return args;
}

// Returns the fields of a RunLengths.
std::tuple<int64_t, int64_t, bool> counting_sort(py::handle ptr, py::handle order,
                                                 py::handle sorted_payload, py::handle keys,
                                                 py::handle payload) {
  Call call(ptr);
  require(call.on_cpu(), "ptr", "must be on the CPU");
  const IndexArray key_array = call.indices(keys, "keys");
  auto args = sorting(call, key_array.size, ptr, order, sorted_payload, payload);
  args.keys = key_array.data;
  const py::gil_scoped_release unlocked;
  const cpu::RunLengths runs = cpu::counting_sort(args, call);
  return {runs.squares, runs.longest, runs.came_sorted};
}

// Sorts int32 `edges` [2, E] both ways. `csr_csc` holds the six arrays of a CsrCsc.
void sort_edges(const py::tuple& csr_csc, py::handle edges) {
  Call call(edges);
  require(call.on_cpu(), "edges", "must be on the CPU");
  const IntegerRows ends = call.integer_rows(edges, "edges");
  const cpu::CountingSortArgs both[] = {sorting_by(call, ends, 1, csr_csc),
                                        sorting_by(call, ends, 0, csr_csc)};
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

// Narrows and sorts keys on CUDA, in one launch. For one row of keys, `arrays` are (ptr, order).
// For two, they are those of a CsrCsc.
void sort_keys(py::handle findings, py::handle copy, const py::tuple& arrays, py::handle keys) {
  Call call(findings);
  require(call.kernels().sort_keys, "findings", "must be on a CUDA device");
  const IntegerRows from = call.integer_rows(keys, "keys"), to = call.integer_rows(copy, "copy");
  require(to.dtype == Dtype::kInt32 && to.rows == from.rows && to.size == from.size, "copy",
          "must be int32, and shaped like keys");
  const IntegerArray report = call.integers(findings, "findings");
  require(report.dtype == Dtype::kInt64 && report.size == 3 * from.rows, "findings",
          "must be int64, three for each row");
  const auto key_row = [&](Index row) -> KeyRow {
    const auto own = from.rows == 1
                         ? sorting(call, from.size, arrays[0], arrays[1], py::none(), py::none())
                         : sorting_by(call, to, row, arrays);
    return {from.row(row),     own.buckets, static_cast<Index*>(to.row(row)),
            own.payload,       own.ptr,     own.order,
            own.sorted_payload};
  };
  call.run(&Kernels::sort_keys,
           SortKeysArgs{from.dtype, from.size, from.rows, key_row(0), key_row(from.rows - 1),
                        static_cast<KeyFindings*>(report.data)});
}

// Appends a self loop to each node. `results` are the looped edges, the six arrays of their CsrCsc,
// the weights and their index.
void add_self_loops(const py::tuple& results, py::handle edges, const py::tuple& by_target,
                    const py::tuple& by_source) {
  Call call(results[0]);
  const IntegerRows ends = call.integer_rows(edges, "edges"),
                    looped = call.integer_rows(results[0], "looped");
  const Index nodes = looped.size - ends.size;
  SelfLoopsArgs args{};
  args.by_target = call.csr(by_target, nodes);
  args.by_source = call.csr(by_source, nodes);
  for (const Csr& csr : {args.by_target, args.by_source}) {
    require(csr.rows == nodes && csr.entries == ends.size && (csr.edge || csr.entries == 0),
            "the graph", "must number its edges, and have as many sources as targets");
  }
  for (const IntegerRows& rows : {ends, looped}) {
    require(rows.dtype == Dtype::kInt32 && rows.rows == 2, "edges", "must be int32 [2, E]");
  }
  const auto output = [&](int place, Index size) {
    const IndexArray array = call.indices(results[place], "results");
    require(array.size == size, "results", "do not fit the graph");
    return array.data;
  };
  const auto direction = [&](Index end, int first) -> SelfLoopsArgs::Looped {
    return {static_cast<Index*>(looped.row(end)), output(first, nodes + 1),
            output(first + 1, looped.size), output(first + 2, looped.size)};
  };
  args.source = static_cast<const Index*>(ends.row(0));
  args.target = static_cast<const Index*>(ends.row(1));
  args.looped_by_target = direction(1, 1);
  args.looped_by_source = direction(0, 4);
  args.dtype = call.set_dtype(results[7], "weight");
  args.weight = call.vector(results[7], "weight", looped.size);
  args.weight_index = output(8, looped.size);
  if (nodes > 0) call.run(&Kernels::add_self_loops, args);
}

// Fills `verdicts` with the worst EdgeVerdict of each part of the edges.
void check_batch(py::handle verdicts, py::handle batch, py::handle edge_index) {
  Call call(verdicts);
  const IndexArray out = call.indices(verdicts, "verdicts");
  const IntegerArray graphs = call.integers(batch, "batch");
  const IntegerRows ends = call.integer_rows(edge_index, "edge_index");
  require(out.size > 0 && out.size <= 1 << 16, "verdicts", "must have 1 to 65,536 entries");
  require(ends.rows == 2, "edge_index", "must be [2, E]");
  call.run(&Kernels::check_batch,
           CheckBatchArgs{graphs.dtype, ends.dtype, graphs.size, ends.size, out.size, graphs.data,
                          ends.row(0), ends.row(1), out.data});
}

}  // namespace

void define_index_keys(py::module_& module) {
  module.def("counting_sort", counting_sort);
  module.def("sort_edges", sort_edges);
  module.def("narrow_keys", narrow_keys);
  module.def("sort_keys", sort_keys);
  module.def("add_self_loops", add_self_loops);
  module.def("check_batch", check_batch);
}

}  // namespace ox::bindings
