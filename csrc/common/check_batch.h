// Judges one edge for `check_batch`.
#pragma once

#include "common/kernels.h"

namespace ox {

// In rising order of precedence. graph/_crossing.py reads these numbers.
enum EdgeVerdict : Index { kWithinGraph, kCrossesGraphs, kOutOfRange };

OX_INLINE int64_t integer_at(const void* values, Dtype dtype, int64_t place) {
  return dtype == Dtype::kInt64 ? static_cast<const int64_t*>(values)[place]
                                : static_cast<const int32_t*>(values)[place];
}

OX_INLINE Index judge_edge(const CheckBatchArgs& args, Index edge) {
  // As unsigned numbers, negative ones are out of range too.
  const uint64_t source = integer_at(args.source, args.edge_dtype, edge),
                 target = integer_at(args.target, args.edge_dtype, edge);
  if (source >= args.nodes || target >= args.nodes) return kOutOfRange;
  const bool is_within = integer_at(args.batch, args.batch_dtype, source) ==
                         integer_at(args.batch, args.batch_dtype, target);
  return is_within ? kWithinGraph : kCrossesGraphs;
}

}  // namespace ox
