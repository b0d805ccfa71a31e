// A small graph that the binary holds itself, its slots, and the sums over it.
#include <algorithm>
#include <memory>
#include <numeric>
#include <utility>
#include <vector>

#include "bindings/call.h"
#include "bindings/functions.h"
#include "cpu/counting_sort.h"

namespace ox::bindings {
namespace {

// Edges that are checked and sorted both ways on the CPU. On a small graph, seven tensors for these
// arrays would take longer to allocate and to read than the kernels do to run.
class HostEdges {
 public:
  HostEdges(Index edges, Index sources, Index targets)
      : edges_(edges), nodes_{sources, targets}, data_(new Index[length()]) {}

  // The two rows of the edges, and then the six arrays of a CsrCsc.
  Index* data() const { return data_.get(); }
  size_t length() const { return 6 * edges_ + nodes_[0] + nodes_[1] + 2; }

  // Returns false for an index out of range.
  bool read(const IntegerRows& ends, Context& context) {
    for (Index end = 0; end < 2; ++end) {
      const auto [low, high] =
          cpu::narrow_keys(ends.dtype, ends.row(end), row(end), edges_, context.threads);
      if (low < 0 || high >= nodes_[end]) return false;
    }
    sort(context);
    return true;
  }

  // Sorts the edges that were written to the two rows.
  void sort(Context& context) { cpu::counting_sort_both({sorting_by(1), sorting_by(0)}, context); }

  Index* row(Index end) const { return data() + end * edges_; }

  // The rows are the sources (0) or the targets (1).
  Csr csr_by(Index end) const {
    const cpu::CountingSortArgs own = sorting_by(end);
    return {own.ptr, own.sorted_payload, own.order, nodes_[end], nodes_[1 - end], own.count};
  }

 private:
  cpu::CountingSortArgs sorting_by(Index end) const {
    Index* const ptr = end == 1 ? row(2) : row(4) + nodes_[1] + 1;
    Index* const others = ptr + nodes_[end] + 1;
    return {static_cast<Index>(edges_), nodes_[end], row(end), row(1 - end), ptr,
            others + edges_,            others};
  }

  size_t edges_;
  Index nodes_[2];
  std::unique_ptr<Index[]> data_;
};

// Sorts `edge_index` [2, E]. Returns None for an index out of range, which Python then names.
py::object host_edges(py::handle edge_index, int64_t sources, int64_t targets) {
  Call call(edge_index);
  require(call.on_cpu(), "edge_index", "must be on the CPU");
  const IntegerRows ends = call.integer_rows(edge_index, "edge_index");
  require(ends.rows == 2, "edge_index", "must be [2, E]");
  for (const int64_t nodes : {sources, targets}) {
    require(nodes >= 0 && nodes <= kMaxCount, "num_nodes", "must lie between 0 and 2^31 - 2");
  }
  HostEdges edges(ends.size, static_cast<Index>(sources), static_cast<Index>(targets));
  const bool is_sound = [&] {
    const py::gil_scoped_release unlocked;
    return edges.read(ends, call);
  }();
  return is_sound ? py::cast(std::move(edges)) : py::none();
}

// Numbers the slots at one end of the edges: the distinct (relation, node) pairs, in that order.
// Writes each edge's slot, counts each relation's, and returns each slot's node.
std::vector<Index> number_slots(const Csr& by_node, const std::vector<Index>& types,
                                Index* slot_of_edge, std::vector<Index>& counts) {
  std::vector<Index> latest(counts.size()), ends(counts.size());
  // Calls `visit(node, edge, is_new)` for the edges of each node in turn.
  const auto walk = [&](const auto& visit) {
    std::fill(latest.begin(), latest.end(), by_node.rows);
    for (Index node = 0; node < by_node.rows; ++node) {
      for (Index entry = by_node.ptr[node]; entry < by_node.ptr[node + 1]; ++entry) {
        const Index edge = by_node.edge[entry];
        visit(node, edge, std::exchange(latest[types[edge]], node) != node);
      }
    }
  };
  walk([&](Index, Index edge, bool is_new) { counts[types[edge]] += is_new; });
  std::exclusive_scan(counts.begin(), counts.end(), ends.begin(), Index{0});
  std::vector<Index> nodes(ends.back() + counts.back());
  walk([&](Index node, Index edge, bool is_new) {
    const Index slot = slot_of_edge[edge] = (ends[types[edge]] += is_new) - 1;
    nodes[slot] = node;
  });
  return nodes;
}

// A graph with an edge for each slot, which is at `end` of it, and its node at the other.
HostEdges joining_slots(const std::vector<Index>& node_of_slot, Index nodes, Index end,
                        Context& context) {
  const Index slots = static_cast<Index>(node_of_slot.size());
  HostEdges edges(slots, end == 0 ? slots : nodes, end == 0 ? nodes : slots);
  std::iota(edges.row(end), edges.row(end) + slots, 0);
  std::copy(node_of_slot.begin(), node_of_slot.end(), edges.row(1 - end));
  edges.sort(context);
  return edges;
}

// Returns the fields of a HostSlots: see graph/_host.py.
py::tuple host_slots(const HostEdges& edges, py::handle edge_type, Index relations) {
  Call call(edge_type);
  const IndexArray given = call.indices(edge_type, "edge_type");
  const Csr by_end[] = {edges.csr_by(0), edges.csr_by(1)};
  require(call.on_cpu() && given.size == by_end[0].entries, "edge_type", "does not fit the edges");
  require(relations > 0, "relations", "must be positive");
  const std::vector<Index> types(given.data, given.data + given.size);
  for (const Index type : types) require(type < relations, "edge_type", "is out of range");

  std::vector<Index> counts[2], of_edges[2], nodes[2];
  py::list sizes[2];
  for (Index end = 0; end < 2; ++end) {
    counts[end].resize(relations);
    of_edges[end].resize(given.size);
    nodes[end] = number_slots(by_end[end], types, of_edges[end].data(), counts[end]);
    for (const Index count : counts[end]) sizes[end].append(count);
  }
  HostEdges between(given.size, nodes[0].size(), nodes[1].size());
  for (Index end = 0; end < 2; ++end) {
    std::copy(of_edges[end].begin(), of_edges[end].end(), between.row(end));
  }
  between.sort(call);
  return py::make_tuple(sizes[0], sizes[1], joining_slots(nodes[0], by_end[0].rows, 1, call),
                        joining_slots(nodes[1], by_end[1].rows, 1, call), std::move(between),
                        joining_slots(nodes[1], by_end[1].rows, 0, call));
}

// Sums or averages each target's sources. Transposed, each source gets its share of its targets.
void sum_edges(py::handle out, py::handle x, py::handle weight, const HostEdges& edges,
               bool is_mean, bool transposed) {
  Call call(out);
  require(call.on_cpu(), "out", "must be on the CPU");
  AggregateArgs args{};
  args.csr = edges.csr_by(transposed ? 0 : 1);
  args.x = call.layout_matrix(x, "x", args.csr.columns);
  args.dtype = call.dtype();
  args.width = call.width();
  args.reduce = is_mean ? Reduce::kMean : Reduce::kSum;
  args.out = call.output_matrix(out, args.csr.rows);
  args.weight = call.per_edge(weight, "weight", args.csr);
  args.transposed = transposed;
  if (!args.weight) args.csr.edge = nullptr;
  if (is_mean && transposed) args.column_ptr = edges.csr_by(1).ptr;
  if (args.width > 0 && args.csr.rows > 0) call.run(&Kernels::aggregate, args);
}

}  // namespace

void define_host_edges(py::module_& module) {
  py::class_<HostEdges>(module, "HostEdges", py::module_local(), py::buffer_protocol())
      .def_buffer([](const HostEdges& edges) {
        return py::buffer_info(edges.data(), static_cast<py::ssize_t>(edges.length()));
      });
  module.def("host_edges", host_edges);
  module.def("host_slots", host_slots);
  module.def("sum_edges", sum_edges);
}

}  // namespace ox::bindings
