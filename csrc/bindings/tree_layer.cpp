#include "common/tree_layer.h"

#include "bindings/call.h"
#include "bindings/functions.h"

namespace ox::bindings {
namespace {

TreeType parse_tree_type(const std::string& name) {
  if (name == "gcn") return TreeType::kGcn;
  if (name == "gat") return TreeType::kGat;
  if (name == "gin") return TreeType::kGin;
  require(name == "ggnn", "type", "must be gcn, gat, gin or ggnn");
  return TreeType::kGgnn;
}

TreeLayerArgs tree_args(Call& call, py::handle hidden, py::handle statistics, py::handle x,
                        py::handle parameters, py::handle sources, py::handle counts,
                        Index first_root, const std::string& type) {
  require(call.kernels().tree_layer, "x", "must be on the CPU");
  TreeLayerArgs args{};
  args.type = parse_tree_type(type);
  args.columns = call.set_layout(x, "x");
  args.dtype = call.dtype();
  require(size_of(args.dtype) > 2, "x", "must be float32 or float64");
  require(args.columns > 0 && call.width() == kTreeWidth, "x", "must have rows of width 32");
  args.x = call.matrix(x, "x", args.columns);
  args.parameters = call.matrix(parameters, "parameters", parameter_rows(args.type));

  const IndexArray table = call.indices(sources, "sources");
  require(table.size > 0 && table.size % kTreeSources == 0, "sources", "must be rows of three");
  Index limit = 0;
  for (Index i = 0; i < table.size; ++i) limit = max(limit, table.data[i] + 1);  // -1 wraps to 0.
  require(limit <= args.columns, "sources", "must be rows of x, or -1");
  args.sources = table.data;
  args.rows = table.size / kTreeSources;
  args.first_root = first_root;
  if (!counts.is_none()) args.counts = call.vector(counts, "counts", args.rows);
  if (args.type == TreeType::kGin) {
    args.hidden = call.accumulators(hidden, "hidden", 2 * args.rows, kTreeWidth);
    args.statistics = call.accumulators(statistics, "statistics", 4, kTreeWidth);
  }
  return args;
}

void tree_layer(py::handle out, py::handle hidden, py::handle statistics, py::handle x,
                py::handle parameters, py::handle sources, py::handle counts, Index first_root,
                const std::string& type) {
  Call call(out);
  auto args = tree_args(call, hidden, statistics, x, parameters, sources, counts, first_root, type);
  args.out = call.output_matrix(out, args.rows);
  call.run(&Kernels::tree_layer, args);
}

void tree_layer_backward(py::handle grad_x, py::handle grad_parameters, py::handle grad,
                         py::handle hidden, py::handle statistics, py::handle x,
                         py::handle parameters, py::handle sources, py::handle counts,
                         Index first_root, const std::string& type) {
  Call call(grad_x);
  auto args = tree_args(call, hidden, statistics, x, parameters, sources, counts, first_root, type);
  args.backward = true;
  args.grad = call.matrix(grad, "grad", args.rows);
  args.grad_x = call.output_matrix(grad_x, args.columns);
  args.grad_parameters =
      call.accumulators(grad_parameters, "grad_parameters", parameter_rows(args.type), kTreeWidth);
  call.run(&Kernels::tree_layer, args);
}

}  // namespace

void define_tree_layer(py::module_& module) {
  module.def("tree_layer", tree_layer);
  module.def("tree_layer_backward", tree_layer_backward);
}

}  // namespace ox::bindings
