// The attention functions of oversquash_ext._C. Their first four arguments are tuples:
//   settings  (score, heads, scale, slope, dropout)
//   inputs    (query, key, value, weight or None, bias or None, seed or None)
//   results   (out, stats)
//   grads     () going forward, or (grad, then one for each of the first five inputs, grad_lse)
#include "bindings/call.h"
#include "bindings/functions.h"

namespace ox::bindings {
namespace {

Score parse_score(const std::string& name) {
  if (name == "gat") return Score::kGat;
  if (name == "gatv2") return Score::kGatv2;
  if (name == "dot") return Score::kDot;
  throw py::value_error("unknown score '" + name + "'");
}

class AttentionCall {
 public:
  AttentionCall(const py::tuple& settings, const py::tuple& inputs, const py::tuple& results,
                const py::tuple& grads)
      : call(results[0]), inputs_(inputs), results_(results), grads_(grads) {
    args.score = parse_score(settings[0].cast<std::string>());
    args.heads = settings[1].cast<int64_t>();
    args.scale = settings[2].cast<double>();
    args.slope = settings[3].cast<double>();
    args.dropout = settings[4].cast<double>();
    require(0 <= args.dropout && args.dropout <= 1, "dropout", "must lie between 0 and 1");
    args.backward = !grads.empty();

    args.targets = call.set_layout(results[0], "out");
    args.sources = call.set_layout(inputs[2], "value");
    args.dtype = call.dtype();
    require(0 < args.heads && args.heads <= call.width() &&
                call.width() % (args.heads * kHeadMultiple) == 0,
            "value", "must hold heads whose width is a multiple of 8");
    args.width = call.width() / args.heads;

    args.query = query_or_key(inputs[0], "query", args.targets, false);
    args.key = query_or_key(inputs[1], "key", args.sources, false);
    args.value = heads(inputs[2], "value", args.sources, false);
    args.out = heads(results[0], "out", args.targets, !args.backward);
    const bool is_weighted = args.score == Score::kGatv2;
    if (is_weighted) args.weight = call.accumulators(inputs[3], "weight", 1, call.width()).data;
    const IndexArray seed = call.indices(inputs[5], "seed");
    require(seed.size == (args.dropout > 0 ? 2 : 0), "seed",
            "must be two words, given with dropout alone");
    args.seed = seed.size > 0 ? seed.data : nullptr;
    if (!args.backward) return;

    args.grad = heads(grads[0], "grad", args.targets, false);
    args.grad_query = query_or_key(grads[1], "grad_query", args.targets, true);
    args.grad_key = query_or_key(grads[2], "grad_key", args.sources, true);
    args.grad_value = heads(grads[3], "grad_value", args.sources, true);
    if (is_weighted) args.grad_weight = packed(grads[4], "grad_weight", 1, call.width()).data;
    if (!grads[6].is_none())
      args.grad_lse = call.accumulators(grads[6], "grad_lse", args.targets, args.heads);
  }

  void read_stats(Index rows) { args.stats = packed(results_[1], "stats", rows, 2 * args.heads); }

  void read_bias(Index edges) {
    if (inputs_[4].is_none()) return;
    args.bias = call.accumulators(inputs_[4], "bias", edges, args.heads);
    if (args.backward && !grads_[5].is_none())
      args.grad_bias = packed(grads_[5], "grad_bias", edges, args.heads);
  }

  // Reads (features, map or None, grad_features or None, grad_map or None).
  void read_vectors(const py::tuple& tensors, Index edges) {
    require(args.score != Score::kGat, "edge_attr", "cannot be used with GAT's score");
    EdgeVectors& vectors = args.vectors;
    const py::object features = tensors[0], map = tensors[1];
    const bool needs_features = args.backward && !tensors[2].is_none();
    if (map.is_none()) {
      vectors.kind = EdgeVectors::Kind::kGiven;
      vectors.features = heads(features, "edge_attr", edges, false);
      if (needs_features) vectors.grad_features = heads(tensors[2], "grad_edge_attr", edges, true);
      return;
    }
    vectors.map_rows = static_cast<Index>(py::len(map));
    vectors.map = packed(map, "edge_map", vectors.map_rows, call.width());
    require(vectors.map_rows > 0 && reinterpret_cast<uintptr_t>(vectors.map.data) % 16 == 0,
            "edge_map", "must have rows, and start on 16 bytes");
    if (args.backward && !tensors[3].is_none()) {
      vectors.grad_map = {packed(tensors[3], "grad_edge_map", vectors.map_rows, call.width()).data,
                          call.width()};
    }
    if (features.attr("is_floating_point")().cast<bool>()) {
      vectors.kind = EdgeVectors::Kind::kMapped;
      vectors.columns = vectors.map_rows;
      vectors.features = call.accumulators(features, "edge_attr", edges, vectors.columns);
      if (needs_features)
        vectors.grad_features = packed(tensors[2], "grad_edge_attr", edges, vectors.columns);
      return;
    }
    const IntegerRows rows = call.integer_rows(features, "edge_attr");
    require(rows.dtype == Dtype::kInt32 && rows.rows == edges, "edge_attr",
            "must have a row of int32 for each edge");
    vectors.kind = EdgeVectors::Kind::kLookedUp;
    vectors.columns = rows.size;
    vectors.features = {rows.data, rows.stride};
  }

  Matrix packed(py::handle tensor, const char* name, Index rows, int64_t width) const {
    const Matrix matrix = call.accumulators(tensor, name, rows, width);
    require(rows <= 1 || matrix.stride == width, name, "must be contiguous");
    return matrix;
  }

  Call call;
  AttentionArgs args{};

 private:
  Matrix heads(py::handle tensor, const char* name, Index rows, bool is_output) const {
    const Matrix matrix =
        is_output ? call.output_matrix(tensor, rows) : call.matrix(tensor, name, rows);
    const uintptr_t stride_bytes = rows > 1 ? matrix.stride * size_of(args.dtype) : 0;
    require(rows == 0 || (reinterpret_cast<uintptr_t>(matrix.data) | stride_bytes) % 16 == 0, name,
            "must have rows that start on 16 bytes");
    return matrix;
  }

  Matrix query_or_key(py::handle tensor, const char* name, Index rows, bool is_output) const {
    if (args.score != Score::kGat) return heads(tensor, name, rows, is_output);
    return is_output ? packed(tensor, name, rows, args.heads)
                     : call.accumulators(tensor, name, rows, args.heads);
  }

  const py::tuple &inputs_, &results_, &grads_;
};

void attend_edges(const py::tuple& settings, const py::tuple& inputs, const py::tuple& results,
                  const py::tuple& grads, const py::tuple& by_target, const py::tuple& by_source,
                  Index loops, const py::tuple& vectors) {
  AttentionCall shared(settings, inputs, results, grads);
  const Index targets = shared.args.targets, sources = shared.args.sources;
  Csr rows = shared.call.csr(by_target, sources), columns = shared.call.csr(by_source, targets);
  require(rows.rows == targets && columns.rows == sources && rows.entries == columns.entries,
          "the graph", "does not match the rows of the inputs");
  require(rows.entries == 0 || (rows.edge && columns.edge), "the graph", "must number its edges");
  require(loops <= min(targets, sources), "loops", "exceeds the number of nodes");
  shared.read_stats(targets);
  shared.read_bias(rows.entries + loops);
  if (!vectors.empty() && rows.entries + loops > 0)
    shared.read_vectors(vectors, rows.entries + loops);
  const bool needs_edges =
      shared.args.bias.data || shared.args.seed || shared.args.backward || !vectors.empty();
  if (!needs_edges) rows.edge = columns.edge = nullptr;
  if (targets == 0 || sources == 0) return;
  shared.call.run(&Kernels::attend_edges, AttendEdgesArgs{shared.args, rows, columns, loops});
}

AttendPairsArgs over_pairs(const AttentionCall& shared, const py::tuple& ends, bool self_pairs) {
  const AttentionArgs& args = shared.args;
  return {args, shared.call.all_pairs(ends, args.sources, args.targets, self_pairs), nullptr, {}};
}

void attend_pairs(const py::tuple& settings, const py::tuple& inputs, const py::tuple& results,
                  const py::tuple& grads, const py::tuple& ends, bool self_pairs) {
  AttentionCall shared(settings, inputs, results, grads);
  // It may have further rows, which only attend_sorted would use.
  shared.read_stats(max<size_t>(py::len(results[1]), shared.args.targets));
  const AttendPairsArgs args = over_pairs(shared, ends, self_pairs);
  if (args.targets > 0 && args.sources > 0) shared.call.run(&Kernels::attend_pairs, args);
}

// Going forward, it first calls `fill_events()` if the backend cannot sort them itself.
void attend_sorted(const py::tuple& settings, const py::tuple& inputs, const py::tuple& results,
                   const py::tuple& grads, const py::tuple& ends, py::handle events,
                   const py::function& fill_events, py::handle max_scores) {
  AttentionCall shared(settings, inputs, results, grads);
  const Index nodes = shared.args.targets + shared.args.sources;
  shared.read_stats(nodes);
  AttendPairsArgs args = over_pairs(shared, ends, true);
  require(args.score == Score::kGat && !args.seed && args.scale == 1 && 0 <= args.slope &&
              args.slope <= 1,
          "sorting", "needs GAT's score, a slope from 0 to 1, and no dropout");
  const IndexArray list = shared.call.indices(events, "events");
  require(list.size == args.heads * nodes, "events",
          "must hold one for each source and target, for each head");
  args.events = list.data;
  if (!max_scores.is_none())
    args.max_scores = shared.packed(max_scores, "max_scores", args.targets, args.heads);
  if (args.targets == 0 || args.sources == 0) return;
  if (!args.backward && shared.call.kernels().sort_events) {
    shared.call.run(&Kernels::sort_events, args);
  } else if (!args.backward) {
    fill_events();
  }
  shared.call.run(&Kernels::attend_sorted, args);
}

}  // namespace

void define_attention(py::module_& module) {
  module.attr("HEAD_MULTIPLE") = kHeadMultiple;
  module.def("attend_edges", attend_edges);
  module.def("attend_pairs", attend_pairs);
  module.def("attend_sorted", attend_sorted);
}

}  // namespace ox::bindings
