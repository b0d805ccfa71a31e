// A row's entries as attention sees them: with self loops in place of the listed ones.
#pragma once

#include "common/views.h"

namespace ox {

// The entry that stands for a row's own loop.
constexpr Index kLoop = 0xffffffff;

struct Neighbour {
  Index node, edge;
  bool is_replaced;  // by the row's own loop
};

OX_INLINE Neighbour neighbour_at(const Csr& csr, Index loops, Index row, Index entry) {
  if (entry == kLoop) return {row, csr.entries + row, false};
  const Index node = csr.column(entry);
  return {node, csr.edge ? csr.edge_id(entry) : 0, node == row && row < loops};
}

}  // namespace ox
