// Helpers that all 32 lanes of a warp must call together.
#pragma once

#include "common/pack.h"
#include "cuda/launch.cuh"

#ifdef __CUDA_ARCH__
#define OX_NO_UNROLL _Pragma("unroll 1")
#else
#define OX_NO_UNROLL
#endif

namespace ox::cuda {

// Returns ceil(log2(min(count, limit))), or 0 for a count of 0.
inline int ceil_log2(int64_t count, int limit) {
  int bits = 0;
  while ((1 << bits) < count && (1 << bits) < limit) ++bits;
  return bits;
}

// Sums within each lane group: `lanes` adjacent lanes, a power of two.
template <class T, int N>
__device__ __forceinline__ Pack<T, N> lane_group_sums(Pack<T, N> values, int lanes) {
  OX_NO_UNROLL
  for (int step = lanes / 2; step > 0; step /= 2) {
    OX_UNROLL
    for (int i = 0; i < N; ++i) values.at[i] += __shfl_xor_sync(kWholeWarp, values.at[i], step);
  }
  return values;
}

template <class T>
__device__ __forceinline__ T lane_group_sum(T value, int lanes) {
  return lane_group_sums(Pack<T, 1>{{value}}, lanes).at[0];
}

// Returns the sum over this lane and those below it, or with `Downward` those above it.
template <bool Downward, class T>
__device__ __forceinline__ T warp_inclusive_sum(T value) {
  const int lane = threadIdx.x % kWarp;
  OX_UNROLL
  for (int step = 1; step < kWarp; step *= 2) {
    const T other = Downward ? __shfl_down_sync(kWholeWarp, value, step)
                             : __shfl_up_sync(kWholeWarp, value, step);
    if (Downward ? lane + step < kWarp : lane >= step) value += other;
  }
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
    count = min(step, count - skipped);
  }
  return first;
}

}  // namespace ox::cuda
