// All pairs within each graph, from one set of nodes to another, or to the same.
#pragma once

#include "common/views.h"

namespace ox {

struct NodeSet {
  Csr perm;   // the nodes sorted by graph, with a row for each graph
  Csr batch;  // a row per node, naming its graph

  OX_INLINE Index graph_at(Index position) const { return batch.column(perm.column(position)); }
};

// One graph, as a span of each set's `perm`.
struct GraphSpans {
  Span sources, targets;
};

// Both sets have the same graphs. Only one set, given twice, can do without self pairs.
struct AllPairs {
  NodeSet sources, targets;
  bool self_pairs;

  OX_INLINE Index graphs() const { return targets.perm.rows; }
  OX_INLINE GraphSpans graph(Index i) const { return {sources.perm.span(i), targets.perm.span(i)}; }
  OX_INLINE bool is_one_set() const {
    return sources.perm.ptr == targets.perm.ptr && sources.perm.index == targets.perm.index &&
           sources.perm.entries == targets.perm.entries;
  }
};

}  // namespace ox
