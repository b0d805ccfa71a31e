// Prefetches the rows that a pass of `messages` will read or write. Even a node's own rows need it:
// the processor's prefetcher loses track of streams that move only between a block's steps.
#pragma once

#include "cpu/message_block.h"

namespace ox::cpu::OX_ISA {
namespace {

class MessagePrefetcher {
 public:
  OX_COMPILED_ONCE MessagePrefetcher(const MessagesArgs& args, Pass pass, bool of_edges)
      : csr_(pass == Pass::kBySource ? args.by_source : args.by_target) {
    const Index* const source = pass == Pass::kBySource ? nullptr : csr_.index;
    const Index* const target = pass == Pass::kBySource ? csr_.index : nullptr;
    for (int t = 0; t <= args.is_gated; ++t) {
      const TermArgs& term = t ? args.gate : args.value;
      add(term.in.source, args.width, args.dtype, source);
      add(term.in.target, args.width, args.dtype, target);
      add(target ? term.grad.source : term.grad.target, args.width, args.dtype, nullptr);
      if (t && args.shares_edge) continue;
      add(term.in.edge, term.features, term.edge_dtype, csr_.edge);
      if (of_edges) add(term.grad.edge, term.features, term.edge_dtype, csr_.edge);
    }
    add(args.weight, args.heads, args.dtype, csr_.edge);
    if (of_edges) add(args.grad_weight, args.heads, args.dtype, csr_.edge);
    add(args.stats, fields_of(args.combine) * args.width, args.dtype, target);
    if (args.combine == Combine::kNone) {
      add(args.out, args.heads ? args.heads : args.width, args.out_dtype, csr_.edge);
    } else {
      add(args.out, args.width, args.dtype, target);
    }
  }

  // For a row a little after `row`.
  OX_INLINE void of_row(Index row) const {
    const Index ahead = min(row + kRowsAhead, csr_.rows - 1);
    for (int array = 0; array < own_count_; ++array) own_[array].fetch(ahead);
  }

  // For the block that starts at entry `first`.
  OX_INLINE void of_block(Index first) const {
    if (first + kBlockEdges > csr_.entries) return;
    for (int array = 0; array < gathered_count_; ++array) {
      const Rows rows = gathered_[array];
      for (int i = 0; i < kBlockEdges; ++i) rows.fetch(rows.index[first + i]);
    }
  }

 private:
  static constexpr Index kRowsAhead = 12;
  static constexpr int kMostArrays = 14;
  static constexpr int64_t kMostBytes = 768;  // The processor follows a longer row by itself.

  struct Rows {
    uintptr_t address;
    int64_t stride, bytes;
    const Index* index;  // the row of each entry

    OX_INLINE void fetch(Index row) const {
      const uintptr_t start = address + row * stride;
      for (int64_t byte = 0; byte < bytes; byte += 64) {
        __builtin_prefetch(reinterpret_cast<const void*>(start + byte));
      }
    }
  };

  // Without an `index`, the array has a row for each row of the pass.
  void add(Matrix matrix, int64_t width, Dtype dtype, const Index* index) {
    if (!matrix.data || matrix.stride == 0) return;
    Rows& rows = index ? gathered_[gathered_count_++] : own_[own_count_++];
    rows = {reinterpret_cast<uintptr_t>(matrix.data), matrix.stride * size_of(dtype),
            min(width * size_of(dtype), kMostBytes), index};
  }

  const Csr csr_;
  Rows own_[kMostArrays], gathered_[kMostArrays];
  int own_count_ = 0, gathered_count_ = 0;
};

}  // namespace
}  // namespace ox::cpu::OX_ISA
