// A Tile is the run of channels that one CPU thread or CUDA lane holds in registers. Each backend
// defines its own, with:
//   Stored, Scalar   the element type in memory, and its accumulator
//   Unit             one register: a SIMD vector on the CPU, a Scalar on CUDA
//   kUnits, kWidth   registers and channels in the tile
//   kAlignment       of running reductions, for wide moves to and from scratch memory
//   load, store      between Stored* and Pack<Unit, kUnits>
#pragma once

#include <cstdint>

#include "common/portable.h"

namespace ox {

template <class T, int N>
struct Pack {
  T at[N];
};

template <class Tile>
using Values = Pack<typename Tile::Unit, Tile::kUnits>;

template <class Tile>
OX_INLINE int64_t tile_count(int64_t width) {
  return ceil_div<int64_t>(width, Tile::kWidth);
}

// The last tile slides back to end at the row's end, so no load is partial. The channels that two
// tiles share get the same value twice.
template <class Tile>
OX_INLINE int64_t tile_start(int64_t tile, int64_t width) {
  return min(tile * Tile::kWidth, width - Tile::kWidth);
}

template <class Unit, int N, class Scalar>
OX_INLINE Pack<Unit, N> scaled(Pack<Unit, N> values, Scalar factor) {
  OX_UNROLL
  for (int i = 0; i < N; ++i) values.at[i] *= factor;
  return values;
}

template <class Unit, int N, class Scalar>
OX_INLINE Pack<Unit, N> divided(Pack<Unit, N> values, Scalar divisor) {
  OX_UNROLL
  for (int i = 0; i < N; ++i) values.at[i] /= divisor;
  return values;
}

}  // namespace ox
