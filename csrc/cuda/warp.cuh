// Helpers that all 32 lanes of a warp must call together.
#pragma once

#include "cuda/launch.cuh"

namespace ox::cuda {

// The base-2 logarithm of the least power of two that is at least `count`, up to `limit`.
inline int log2_covering(int64_t count, int limit) {
  int bits = 0;
  while ((1 << bits) < count && (1 << bits) < limit) ++bits;
  return bits;
}

// Sums within aligned groups of `lanes` lanes, a power of two.
template <class T>
__device__ __forceinline__ T group_sum(T value, int lanes) {
  for (int step = lanes / 2; step > 0; step /= 2) value += __shfl_xor_sync(kWholeWarp, value, step);
  return value;
}

// Csr::row_of with 32 probes at a time: four dependent loads for a million rows, not twenty.
__device__ __forceinline__ Index warp_row_of(const Csr& csr, Index entry) {
  const Index lane = threadIdx.x % kWarp;
  Index first = 0;
  for (Index count = csr.rows; count > 1;) {
    const Index step = ceil_div<Index>(count, kWarp);
    const bool passed = lane > 0 && lane * step < count && csr.offset(first + lane * step) <= entry;
    const Index skipped = __popc(__ballot_sync(kWholeWarp, passed)) * step;
    first += skipped;
    count = lesser(step, count - skipped);
  }
  return first;
}

}  // namespace ox::cuda
