// How a group of lanes holds one attention head. Each lane has kHeadMultiple channels, as 16-byte
// tiles that interleave with its neighbours'. A head wider than a warp can hold is cut into
// stripes.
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
        lane_bits(log2_covering(channels / kHeadMultiple, kWarp)) {}

  __device__ int lanes() const { return 1 << lane_bits; }
  __device__ Index lane() const { return threadIdx.x & (lanes() - 1); }

  // Calls `body(slot, channel)` for each of this lane's tiles. An idle lane has none.
  template <class T, class Body>
  __device__ __forceinline__ void each_tile(Index stripe, Body body) const {
    constexpr int kWidth = Tile<T, true>::kWidth;
    const Index busy = lesser<Index>(kStripe, width - stripe * kStripe) / kHeadMultiple;
    if (lane() >= busy) return;
    OX_UNROLL
    for (int slot = 0; slot < kHeadMultiple; slot += kWidth) {
      body(slot, stripe * kStripe + slot * busy + lane() * kWidth);
    }
  }

  template <class T>
  __device__ __forceinline__ Slice<T> load(const T* head, Index stripe) const {
    Slice<T> slice{};
    each_tile<T>(stripe, [&](int slot, Index channel) {
      const auto tile = Tile<T, true>::load(head + channel);
      OX_UNROLL
      for (int i = 0; i < Tile<T, true>::kWidth; ++i) slice.at[slot + i] = tile.at[i];
    });
    return slice;
  }

  template <class T>
  __device__ __forceinline__ void store(T* head, Index stripe, const Slice<T>& slice) const {
    each_tile<T>(stripe, [&](int slot, Index channel) {
      Values<Tile<T, true>> tile;
      OX_UNROLL
      for (int i = 0; i < Tile<T, true>::kWidth; ++i) tile.at[i] = slice.at[slot + i];
      Tile<T, true>::store(head + channel, tile);
    });
  }

  // These two move accumulators, in the channel order of a head of T. What is loaded is the
  // caller's, and need not start on 16 bytes.
  template <class T>
  __device__ __forceinline__ Slice<T> load_beside(const Accumulator<T>* head, Index stripe) const {
    Slice<T> slice{};
    each_tile<T>(stripe, [&](int slot, Index channel) {
      OX_UNROLL
      for (int i = 0; i < Tile<T, true>::kWidth; ++i) slice.at[slot + i] = head[channel + i];
    });
    return slice;
  }

  template <class T>
  __device__ __forceinline__ void store_beside(Accumulator<T>* head, Index stripe,
                                               const Slice<T>& slice) const {
    using Part = Tile<Accumulator<T>, true>;
    each_tile<T>(stripe, [&](int slot, Index channel) {
      OX_UNROLL
      for (int first = 0; first < Tile<T, true>::kWidth; first += Part::kWidth) {
        Values<Part> part;
        OX_UNROLL
        for (int i = 0; i < Part::kWidth; ++i) part.at[i] = slice.at[slot + first + i];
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
