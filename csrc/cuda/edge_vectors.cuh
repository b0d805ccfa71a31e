// Finds a lane's slice of an edge's vector. See EdgeVectors in common/kernels.h.
#pragma once

#include "cuda/head.cuh"

namespace ox::cuda {

// Marks a score whose kernels add edge vectors.
template <class Score>
struct WithEdgeVectors : Score {
  static constexpr bool kHasEdgeVectors = true;
};

// `head` is the offset of the head's first channel. A row number outside the table gives NaN,
// since a kernel cannot raise.
template <class T>
__device__ __forceinline__ Slice<T> edge_vector(const EdgeVectors& vectors,
                                                const HeadLayout& layout, Index edge, int64_t head,
                                                Index stripe) {
  using S = Accumulator<T>;
  if (vectors.kind == EdgeVectors::Kind::kGiven)
    return layout.load(vectors.features.row<T>(edge) + head, stripe);
  Slice<T> sum{};
  OX_NO_UNROLL
  for (Index k = 0; k < vectors.columns; ++k) {
    Index row = k;
    S factor;
    if (vectors.kind == EdgeVectors::Kind::kMapped) {
      factor = vectors.features.row<S>(edge)[k];
    } else {
      row = vectors.features.row<Index>(edge)[k];
      factor = row < vectors.map_rows ? 1 : minus_infinity<S>() * 0;
      row = min(row, vectors.map_rows - 1);
    }
    add_scaled(sum, factor,
               layout.load_aligned_accumulators<T>(vectors.map.row<S>(row) + head, stripe));
  }
  return sum;
}

}  // namespace ox::cuda
