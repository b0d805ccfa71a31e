#pragma once

#include <algorithm>
#include <memory>

#include "bindings/call.h"
#include "cpu/counting_sort.h"

namespace ox::bindings {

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
  bool read(const IntegerRows& ends) {
    for (Index end = 0; end < 2; ++end) {
      const auto [low, high] = cpu::narrow_keys(ends.dtype, ends.row(end), row(end), edges_, 1);
      if (low < 0 || high >= nodes_[end]) return false;
    }
    sort();
    return true;
  }

  // Sorts the edges that were written to the two rows.
  void sort() {
    for (Index end = 0; end < 2; ++end) cpu::counting_sort_alone(sorting_by(end));
  }

  Index* row(Index end) const { return data() + end * edges_; }

  // The rows are the sources (0) or the targets (1).
  Csr csr_by(Index end) const {
    const cpu::CountingSortArgs own = sorting_by(end);
    return {own.ptr, own.sorted_payload, own.order, nodes_[end], nodes_[1 - end], own.count};
  }

  bool reaches_every_target() const {
    const Index *const ptr = csr_by(1).ptr, *const end = ptr + nodes_[1] + 1;
    return std::adjacent_find(ptr, end) == end;
  }

 private:
  cpu::CountingSortArgs sorting_by(Index end) const {
    Index* const ptr = end == 1 ? row(2) : row(4) + nodes_[1] + 1;
    Index* const others = ptr + nodes_[end] + 1;
    return {static_cast<Index>(edges_),
            nodes_[end],
            row(end),
            row(1 - end),
            ptr,
            others + edges_,
            others};
  }

  size_t edges_;
  Index nodes_[2];
  std::unique_ptr<Index[]> data_;
};

}  // namespace ox::bindings
