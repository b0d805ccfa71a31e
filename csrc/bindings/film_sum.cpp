#include "bindings/activation.h"
#include "bindings/call.h"
#include "bindings/functions.h"

namespace ox::bindings {
namespace {

// Runs one pass. `out` takes the result, or given `grad` the gradient of `shift`, or of `x` by
// source. `graph` is the three arrays of this pass's rows, or the six of all pairs.
void film_sum(py::handle out, py::handle grad_gate, py::handle x, py::handle gate, py::handle shift,
              py::handle grad, bool by_source, const std::string& activation, double slope,
              const py::tuple& graph, bool self_pairs) {
  Call call(out);
  const Index targets = call.set_layout(shift, "shift"), sources = call.set_layout(x, "x");
  require(size_of(call.dtype()) > 2, "x", "must be float32 or float64");
  FilmArgs args{};
  args.dtype = call.dtype();
  args.width = call.width();
  args.activation = parse_activation(activation);
  require(activation != "identity" && (by_source || activation != "softplus"), "activation",
          "is unknown to this pass");
  args.slope = slope;
  args.pass = by_source ? Pass::kBySource : grad.is_none() ? Pass::kForward : Pass::kByTarget;
  args.x = call.matrix(x, "x", sources);
  args.gate = call.matrix(gate, "gate", targets);
  args.shift = call.matrix(shift, "shift", targets);
  if (args.pass != Pass::kForward) args.grad = call.matrix(grad, "grad", targets);
  const Index rows = by_source ? sources : targets;
  args.out = call.output_matrix(out, rows);
  if (!grad_gate.is_none()) args.grad_gate = call.output_matrix(grad_gate, targets);

  args.over_pairs = graph.size() > 3;
  args.self_pairs = self_pairs;
  if (args.over_pairs) {
    const AllPairs pairs = call.all_pairs(graph, sources, targets, self_pairs);
    args.csr = (by_source ? pairs.targets : pairs.sources).perm;
    args.rows = by_source ? pairs.sources : pairs.targets;
  } else {
    args.csr = call.csr(graph, by_source ? targets : sources);
    require(args.csr.rows == rows, "the graph", "does not match the rows of the inputs");
  }
  if (args.width > 0 && rows > 0) call.run(&Kernels::film_sum, args);
}

}  // namespace

void define_film_sum(py::module_& module) { module.def("film_sum", film_sum); }

}  // namespace ox::bindings
