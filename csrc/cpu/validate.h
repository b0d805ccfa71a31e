#pragma once

#include <cstddef>

#include "common/views.h"

namespace ox::cpu {

// Throws. It is out of line, so that no exception code is compiled per instruction set.
[[noreturn]] void reject_graph(const char* fault);

namespace {

OX_COMPILED_ONCE Index largest(const Index* values, Index count) {
  Index result = 0;
  for (Index i = 0; i < count; ++i) result = max(result, values[i]);
  return result;
}

// Throws unless `ptr` climbs from 0 to `entries`. Returns the longest row's length.
OX_COMPILED_ONCE Index validate_offsets(const Index* ptr, Index rows, Index entries) {
  if (!ptr) return 1;
  // A step down wraps to 2^31 or more, unless an offset is itself that large.
  Index longest = 0, highest = 0;
  for (size_t row = 0; row < rows; ++row) {
    longest = max(longest, ptr[row + 1] - ptr[row]);
    highest = max(highest, ptr[row]);
  }
  if (ptr[0] != 0 || ptr[rows] != entries || max(longest, highest) > entries) {
    reject_graph("its offsets must climb from 0 to the number of edges");
  }
  return longest;
}

// Returns what is wrong with some of the entries, or null.
inline const char* fault_among(const Csr& csr, Span entries) {
  if (entries.size() == 0) return nullptr;
  if (largest(csr.index + entries.begin, entries.size()) >= csr.columns) {
    return "a node index is out of range";
  }
  if (csr.edge && largest(csr.edge + entries.begin, entries.size()) >= csr.entries) {
    return "an edge number is out of range";
  }
  return nullptr;
}

// Throws unless `csr` is well formed. Returns the longest row's length.
inline Index validate(const Csr& csr) {
  if (const char* fault = fault_among(csr, {0, csr.entries})) reject_graph(fault);
  return validate_offsets(csr.ptr, csr.rows, csr.entries);
}

}  // namespace
}  // namespace ox::cpu
