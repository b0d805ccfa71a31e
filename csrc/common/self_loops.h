// The three rounds of `add_self_loops`. Within a round, items may run in any order.
//
// The loops are numbered after the edges, and end their rows, so nothing is sorted again. As in
// GCN, they replace the listed loops, which stay in the arrays and weigh zero:
//   weight        1 / sqrt(degree[source] degree[target]), for a graph without weights of its own
//   weight_index  for one with weights, indices into [a loop's default, 0, the given weights...].
//                 A loop takes the weight of its node's last listed one.
#pragma once

#include <math.h>

#include "common/kernels.h"

namespace ox {

// `Atomics` has `decrement` and `raise`, for an Index.
template <class Atomics>
struct SelfLoops {
  static constexpr Index kDefaultWeight = 0, kZeroWeight = 1, kGivenWeights = 2;

  SelfLoopsArgs args;
  Index* degrees;  // [nodes]

  OX_INLINE Index nodes() const { return args.by_target.rows; }
  OX_INLINE Index edges() const { return args.by_target.entries; }

  OX_INLINE void add_loop(Index node) const {
    degrees[node] = args.by_target.span(node).size() + 1;
    args.weight_index[edges() + node] = kDefaultWeight;
    end_row(args.by_target, args.looped_by_target, node);
    end_row(args.by_source, args.looped_by_source, node);
  }

  OX_INLINE void move_edge(Index edge) const {
    const Index source = node_at(args.source, edge), target = node_at(args.target, edge);
    args.looped_by_source.ends[edge] = source;
    args.looped_by_target.ends[edge] = target;
    args.weight_index[edge] = source == target ? kZeroWeight : kGivenWeights + edge;
    if (source == target) {
      Atomics::decrement(degrees + target);
      Atomics::raise(args.weight_index + edges() + target, kGivenWeights + edge);
    }
    move_entry(args.by_target, args.target, args.looped_by_target, edge);
    move_entry(args.by_source, args.source, args.looped_by_source, edge);
  }

  // Writes the weight of an edge or a loop.
  OX_INLINE void weigh(Index edge) const {
    args.dtype == Dtype::kFloat64 ? weigh_as<double>(edge) : weigh_as<float>(edge);
  }

 private:
  using Looped = SelfLoopsArgs::Looped;

  OX_INLINE Index node_at(const Index* ends, Index edge) const {
    return min(ends[edge], nodes() - 1);
  }

  OX_INLINE void end_row(const Csr& csr, const Looped& looped, Index node) const {
    const Index place = csr.offset(node + 1) + node;
    if (node == 0) looped.ptr[0] = 0;
    looped.ptr[node + 1] = place + 1;
    looped.ends[edges() + node] = looped.index[place] = node;
    looped.edge[place] = edges() + node;
  }

  // Each entry moves on by the number of its row, which frees a place at each row's end.
  OX_INLINE void move_entry(const Csr& csr, const Index* rows, const Looped& looped,
                            Index entry) const {
    const Index edge = csr.edge_id(entry), place = entry + node_at(rows, edge);
    looped.index[place] = csr.column(entry);
    looped.edge[place] = edge;
  }

  template <class S>
  OX_INLINE void weigh_as(Index edge) const {
    const S product = static_cast<S>(degrees[args.looped_by_source.ends[edge]]) *
                      static_cast<S>(degrees[args.looped_by_target.ends[edge]]);
    static_cast<S*>(args.weight)[edge] =
        args.weight_index[edge] == kZeroWeight ? 0 : 1 / square_root(product);
  }

  static OX_INLINE float square_root(float x) { return sqrtf(x); }
  static OX_INLINE double square_root(double x) { return sqrt(x); }
};

}  // namespace ox
