// How a lane group holds one attention head. Each lane has a slice of kHeadMultiple channels, as
// 16-byte tiles that interleave with those of the other lanes. A head wider than a warp can hold is
// cut into stripes.
#pragma once

#include "cuda/tile.cuh"
#include "cuda/warp.cuh"

namespace ox::cuda {

constexpr int kStripe = kWarp * kHeadMultiple;

template <class T>
using Slice = Pack<Accumulator<T>, kHeadMultiple>;

struct HeadLayout {
  Index width, stripes;
  int lane_bits;

  explicit HeadLayout(int64_t channels)
      : width(static_cast<Index>(channels)),
        stripes(ceil_div<Index>(width, kStripe)),
        lane_bits(ceil_log2(channels / kHeadMultiple, kWarp)) {}

  __device__ int lanes() const { return 1 << lane_bits; }
  __device__ Index lane() const { return threadIdx.x & (lanes() - 1); }

  // Calls `body(reg, channel)` for each of this lane's tiles, with the tile's first index in the
  // slice and in the head. An idle lane has none.
  template <class T, class Body>
  __device__ __forceinline__ void for_each_tile(Index stripe, Body body) const {
    constexpr int kWidth = Tile<T, true>::kWidth;
    const Index busy = min<Index>(kStripe, width - stripe * kStripe) / kHeadMultiple;
    if (lane() >= busy) return;
    OX_UNROLL
    for (int reg = 0; reg < kHeadMultiple; reg += kWidth) {
      body(reg, stripe * kStripe + reg * busy + lane() * kWidth);
    }
  }

  template <class T>
  __device__ __forceinline__ Slice<T> load(const T* head, Index stripe) const {
    Slice<T> slice{};
    for_each_tile<T>(stripe, [&](int reg, Index channel) {
      const auto tile = Tile<T, true>::load(head + channel);
      OX_UNROLL
      for (int i = 0; i < Tile<T, true>::kWidth; ++i) slice.at[reg + i] = tile.at[i];
    });
    return slice;
  }

  template <class T>
  __device__ __forceinline__ void store(T* head, Index stripe, const Slice<T>& slice) const {
    for_each_tile<T>(stripe, [&](int reg, Index channel) {
      Values<Tile<T, true>> tile;
      OX_UNROLL
      for (int i = 0; i < Tile<T, true>::kWidth; ++i) tile.at[i] = slice.at[reg + i];
      Tile<T, true>::store(head + channel, tile);
    });
  }

  // These three move accumulators, in the channel order of a head of T. What the first loads is the
  // caller's, and need not start on 16 bytes.
  template <class T>
  __device__ __forceinline__ Slice<T> load_accumulators(const Accumulator<T>* head,
                                                        Index stripe) const {
    Slice<T> slice{};
    for_each_tile<T>(stripe, [&](int reg, Index channel) {
      OX_UNROLL
      for (int i = 0; i < Tile<T, true>::kWidth; ++i) slice.at[reg + i] = head[channel + i];
    });
    return slice;
  }

  template <class T>
  __device__ __forceinline__ Slice<T> load_aligned_accumulators(const Accumulator<T>* head,
                                                                Index stripe) const {
    using Part = Tile<Accumulator<T>, true>;
    Slice<T> slice{};
    for_each_tile<T>(stripe, [&](int reg, Index channel) {
      OX_UNROLL
      for (int first = 0; first < Tile<T, true>::kWidth; first += Part::kWidth) {
        const auto part = Part::load(head + channel + first);
        OX_UNROLL
        for (int i = 0; i < Part::kWidth; ++i) slice.at[reg + first + i] = part.at[i];
      }
    });
    return slice;
  }

  template <class T>
  __device__ __forceinline__ void store_accumulators(Accumulator<T>* head, Index stripe,
                                                     const Slice<T>& slice) const {
    using Part = Tile<Accumulator<T>, true>;
    for_each_tile<T>(stripe, [&](int reg, Index channel) {
      OX_UNROLL
      for (int first = 0; first < Tile<T, true>::kWidth; first += Part::kWidth) {
        Values<Part> part;
        OX_UNROLL
        for (int i = 0; i < Part::kWidth; ++i) part.at[i] = slice.at[reg + first + i];
        Part::store(head + channel + first, part);
      }
    });
  }
};

template <class S, int N>
__device__ __forceinline__ void add_scaled(Pack<S, N>& sums, S factor, const Pack<S, N>& values) {
  OX_UNROLL
  for (int i = 0; i < N; ++i) sums.at[i] += factor * values.at[i];
}

template <class S, int N>
__device__ __forceinline__ S dot(const Pack<S, N>& a, const Pack<S, N>& b) {
  S sum = 0;
  OX_UNROLL
  for (int i = 0; i < N; ++i) sum += a.at[i] * b.at[i];
  return sum;
}

}  // namespace ox::cuda
