// Cuts a heavy row into splits of kSplitSize entries, counted from the row's own start, and a
// remainder. Each split is reduced to a partial result, and these are merged in order. The cuts
// depend on nothing but the row's length, so results do not depend on the thread count.
//
// Splits are numbered across the whole matrix: split s is the one that covers entry s * kSplitSize,
// and some numbers go unused. So no table is built, and no count is read back from a device.
#pragma once

#include "common/views.h"

namespace ox {

constexpr Index kSplitSize = 256;

OX_INLINE bool is_heavy(Span row) { return row.size() > kSplitSize; }

OX_INLINE Index split_count(const Csr& csr) {
  return csr.ptr && csr.entries > kSplitSize ? ceil_div(csr.entries, kSplitSize) : 0;
}

OX_INLINE Span splits_of(Span row) {
  const Index first = ceil_div(row.begin, kSplitSize);
  return {first, first + row.size() / kSplitSize};
}

OX_INLINE bool owns_split(Span row, Index split) {
  return is_heavy(row) && splits_of(row).contains(split);
}

OX_INLINE Span split_entries(Span row, Index split) {
  const Index begin = row.begin + (split - splits_of(row).begin) * kSplitSize;
  return {begin, begin + kSplitSize};
}

OX_INLINE Span remainder_of(Span row) { return {row.end - row.size() % kSplitSize, row.end}; }

// Calls `body(row, entries, split)` for each of `splits` in use. `entries` is the whole row.
template <class Body>
OX_INLINE void for_each_split(const Csr& csr, Span splits, Body body) {
  for (Index split = splits.begin, row = 0; split < splits.end; ++split) {
    row = csr.row_of(split * kSplitSize, row);
    const Span entries = csr.span(row);
    if (owns_split(entries, split)) body(row, entries, split);
  }
}

}  // namespace ox
