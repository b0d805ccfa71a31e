#include "common/messages.h"
#include "bindings/activation.h"
#include "bindings/call.h"
#include "bindings/functions.h"

namespace ox::bindings {
namespace {

Combine parse_combine(const std::string& name) {
  if (name == "sum") return Combine::kSum;
  if (name == "mean") return Combine::kMean;
  if (name == "max") return Combine::kMax;
  if (name == "min") return Combine::kMin;
  if (name == "normalized") return Combine::kNormalized;
  if (name == "softmax") return Combine::kSoftmax;
  if (name == "none") return Combine::kNone;
  throw py::value_error("unknown reduction '" + name + "'");
}

// Reads the tensors of one call, which differ in width and dtype.
struct MessageReader {
  Call& call;
  const MessagesArgs& args;

  Matrix input(py::handle tensor, const char* name, Index rows, int64_t width) const {
    return tensor.is_none() ? Matrix{} : call.accumulators(tensor, name, rows, width);
  }

  Matrix output(py::handle tensor, Index rows, int64_t width) const {
    if (tensor.is_none()) return {};
    require(call.set_layout(tensor, "out") == rows && call.width() == width, "out",
            "has the wrong shape");
    require(call.dtype() == args.dtype, "out", "must have the dtype of stats");
    return call.output_matrix(tensor, rows);
  }

  // Reads a row of floats for each edge. Those that are as wide as a message may have 16 bits.
  Matrix per_edge(py::handle tensor, const char* name, bool is_wide, bool is_output) const {
    call.set_layout(tensor, name);
    const bool is_short = is_wide && size_of(call.dtype()) == 2 && args.dtype == Dtype::kFloat32;
    require(call.dtype() == args.dtype || is_short, name,
            "has another dtype than the other inputs");
    require(!is_wide || call.width() == args.width, name,
            "has another width than the other inputs");
    const Index edges = args.by_target.entries;
    return is_output ? call.output_matrix(tensor, edges) : call.matrix(tensor, name, edges);
  }

  // `parts` is (source, target, edge, map, activation, slope, whether the map is a table), and
  // `grads` is empty or has a tensor or None for each of the first four.
  TermArgs term(const py::tuple& parts, const py::tuple& grads) const {
    require(parts.size() == 7 && (grads.empty() || grads.size() == 4), "a term", "is malformed");
    const Index sources = args.by_target.columns, targets = args.by_target.rows;
    TermArgs term{};
    term.activation = parse_activation(parts[4].cast<std::string>());
    term.slope = parts[5].cast<double>();
    term.in.source = input(parts[0], "source", sources, args.width);
    term.in.target = input(parts[1], "target", targets, args.width);
    if (!parts[2].is_none()) read_edge(term, parts[2], parts[3], parts[6].cast<bool>());
    if (grads.empty()) return term;
    term.grad.source = output(grads[0], sources, args.width);
    term.grad.target = output(grads[1], targets, args.width);
    if (!grads[2].is_none()) {
      term.grad.edge = per_edge(grads[2], "out", term.edge_kind == EdgeKind::kWide, true);
      require(term.edge_kind != EdgeKind::kAbsent && call.dtype() == term.edge_dtype &&
                  call.width() == term.features,
              "out", "must be like edge");
    }
    term.grad.map = output(grads[3], term.map_rows, args.width);
    require(!term.grad.map.data || term.map_rows == 1 || term.grad.map.stride == args.width, "out",
            "must be contiguous");
    return term;
  }

  void read_edge(TermArgs& term, py::handle edge, py::handle map, bool is_table) const {
    if (!map.is_none()) {
      term.map_rows = static_cast<Index>(py::len(map));
      term.in.map = input(map, "edge_map", term.map_rows, args.width);
    }
    if (is_table) {
      const IntegerRows rows = call.integer_rows(edge, "edge");
      require(rows.dtype == Dtype::kInt32 && rows.rows == args.by_target.entries, "edge",
              "must have a row of int32 for each edge");
      require(term.map_rows > 0 || rows.size == 0, "edge_map", "has no rows");
      term.edge_kind = EdgeKind::kTable;
      term.in.edge = {rows.data, rows.stride};
      term.edge_dtype = rows.dtype;
      term.features = rows.size;
      return;
    }
    term.edge_kind = map.is_none() ? EdgeKind::kWide : EdgeKind::kMapped;
    term.in.edge = per_edge(edge, "edge", map.is_none(), false);
    term.edge_dtype = call.dtype();
    term.features = static_cast<Index>(call.width());
    require(map.is_none() || term.features == term.map_rows, "edge_map",
            "must have a row for each column of edge");
  }
};

// Fills `out` and `stats`. Given `grads`, which is (the value's, the gate's, the weight's), it
// reads them instead, with the result's gradient in `out`. An absent gate is an empty tuple.
void messages(py::handle out, py::handle stats, const py::tuple& value, const py::tuple& gate,
              py::handle weight, const py::tuple& grads, const std::string& reduce, double eps,
              bool shares_edge, Index heads, Index width, Index sources, const py::tuple& by_target,
              const py::tuple& by_source) {
  Call call(out);
  MessagesArgs args{};
  const MessageReader read{call, args};
  const Index targets = call.set_layout(stats, "stats");
  args.dtype = args.out_dtype = call.dtype();
  args.combine = parse_combine(reduce);
  args.eps = eps;
  args.width = width;
  args.heads = heads;
  args.backward = !grads.empty();
  args.is_gated = !gate.empty();
  args.shares_edge = shares_edge;
  const int fields = fields_of(args.combine);
  require(size_of(args.dtype) > 2, "stats", "must be float32 or float64");
  require(call.width() == (fields > 1 ? fields : 0) * args.width, "stats", "has the wrong width");
  require(heads == 0 ? weight.is_none() : width % heads == 0, "heads", "must divide the width");
  require(!args.backward || grads.size() == 3, "grads", "must be (value, gate, weight)");
  if (fields > 1) args.stats = call.output_matrix(stats, targets);

  args.by_target = call.csr(by_target, sources);
  if (args.backward) args.by_source = call.csr(by_source, targets);
  const Index edges = args.by_target.entries;
  const auto is_whole = [&](const Csr& csr, Index rows) {
    return csr.ptr && csr.edge && csr.rows == rows && csr.entries == edges;
  };
  require(edges > 0 && width > 0, "the messages", "must not be empty");
  require(
      is_whole(args.by_target, targets) && (!args.backward || is_whole(args.by_source, sources)),
      "the graph", "does not match the rows of the inputs");

  const py::tuple none;
  args.value = read.term(value, args.backward ? py::tuple(grads[0]) : none);
  if (args.is_gated) args.gate = read.term(gate, args.backward ? py::tuple(grads[1]) : none);
  require(
      !shares_edge || (args.gate.edge_kind == args.value.edge_kind && !args.gate.grad.edge.data &&
                       args.gate.in.edge.data == args.value.in.edge.data &&
                       args.gate.features == args.value.features),
      "the gate", "does not share the value's edge");
  args.weight = read.input(weight, "weight", edges, heads);
  if (args.backward && args.weight.data) args.grad_weight = read.output(grads[2], edges, heads);

  const bool is_per_edge = args.combine == Combine::kNone;
  require(!is_per_edge || weight.is_none(), "weight", "needs a reduction");
  if (is_per_edge && heads == 0) {
    args.out = read.per_edge(out, "out", true, !args.backward);
    args.out_dtype = call.dtype();
  } else {
    const Index rows = is_per_edge ? edges : targets, columns = is_per_edge ? heads : width;
    args.out =
        args.backward ? read.input(out, "grad", rows, columns) : read.output(out, rows, columns);
  }
  call.run(&Kernels::messages, args);
}

}  // namespace

void define_messages(py::module_& module) { module.def("messages", messages); }

}  // namespace ox::bindings
