// Borrowed views of tensors. Every index read through them is clamped, so a kernel stays in
// bounds whatever the arrays hold.
#pragma once

#include <cstdint>

#include "common/portable.h"

namespace ox {

// Nodes and edges number under 2^31, so sums of two indices do not wrap. Element offsets are
// 64-bit.
using Index = uint32_t;
constexpr Index kMaxCount = 0x7ffffffe;

// Rows of adjacent elements, `stride` elements apart.
struct Matrix {
  void* data;
  int64_t stride;

  template <class T>
  OX_INLINE T* row(Index i) const {
    return static_cast<T*>(data) + i * stride;
  }
};

struct Span {
  Index begin, end;

  OX_INLINE Index size() const { return end - begin; }
  OX_INLINE bool contains(Index i) const { return begin <= i && i < end; }
};

// Compressed sparse rows. `entries > 0` implies `rows > 0` and `columns > 0`.
struct Csr {
  const Index* ptr;    // [rows + 1]; null when row r holds entry r alone
  const Index* index;  // [entries], the column of each entry
  const Index* edge;   // [entries], each entry's place in the caller's edge order; may be null
  Index rows, columns, entries;

  OX_INLINE Index offset(Index row) const { return ptr ? min(ptr[row], entries) : row; }
  OX_INLINE Index column(Index entry) const { return min(index[entry], columns - 1); }
  OX_INLINE Index edge_id(Index entry) const { return min(edge[entry], entries - 1); }

  OX_INLINE Span span(Index row) const {
    const Index begin = offset(row);
    return {begin, max(begin, offset(row + 1))};
  }

  // Returns the row that holds `entry`, which must not lie before row `first`.
  OX_INLINE Index row_of(Index entry, Index first = 0) const {
    if (entry < offset(first + 1)) return first;
    if (first + 2 <= rows && entry < offset(first + 2)) return first + 1;
    for (Index last = rows; last - first > 1;) {
      const Index middle = (first + last) / 2;
      if (offset(middle) <= entry) {
        first = middle;
      } else {
        last = middle;
      }
    }
    return first;
  }
};

}  // namespace ox
