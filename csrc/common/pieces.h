// How a heavy row is split. Its entries are cut into whole pieces, counted from the row's own
// start, and a remainder. The cuts depend on nothing but the row's length, so results do not
// depend on the thread count. Each whole piece covers exactly one multiple of kPiece, which gives
// it a slot for its partial result with no table to build and no count to read back from a device.
#pragma once

#include "common/views.h"

namespace ox {

constexpr Index kPiece = 256;

OX_INLINE bool is_heavy(Span row) { return row.size() > kPiece; }

OX_INLINE Index slot_count(const Csr& csr) {
  return csr.ptr && csr.entries > kPiece ? ceil_div(csr.entries, kPiece) : 0;
}

OX_INLINE Span slots_of(Span row) {
  const Index first = ceil_div(row.begin, kPiece);
  return {first, first + row.size() / kPiece};
}

OX_INLINE bool owns_slot(Span row, Index slot) {
  return is_heavy(row) && slots_of(row).contains(slot);
}

OX_INLINE Span piece_in(Span row, Index slot) {
  const Index begin = row.begin + (slot - slots_of(row).begin) * kPiece;
  return {begin, begin + kPiece};
}

OX_INLINE Span remainder_of(Span row) { return {row.end - row.size() % kPiece, row.end}; }

// Calls `body(row, entries, slot)` for each of `slots` that holds a piece.
template <class Body>
OX_INLINE void each_piece(const Csr& csr, Span slots, Body body) {
  for (Index slot = slots.begin, row = 0; slot < slots.end; ++slot) {
    row = csr.row_of(slot * kPiece, row);
    const Span entries = csr.span(row);
    if (owns_slot(entries, slot)) body(row, entries, slot);
  }
}

}  // namespace ox
