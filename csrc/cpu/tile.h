#pragma once

#include "common/pack.h"
#include "cpu/simd.h"

namespace ox::cpu::OX_ISA {

// Hides how a pointer was computed. Otherwise GCC keeps a separate offset for every vector of a
// tile, and runs out of registers.
template <class T>
OX_INLINE T* opaque(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

// See common/pack.h. `Bytes` counts accumulators; anything under one of them means one channel.
template <class T, int Bytes>
struct Tile {
  using Stored = T;
  using Scalar = Accumulator<T>;
  static constexpr int kWidth = Bytes < sizeof(Scalar) ? 1 : Bytes / sizeof(Scalar);
  static constexpr int kLanes = Bytes < kVectorBytes ? kWidth : kVectorBytes / sizeof(Scalar);
  static constexpr int kUnits = kWidth / kLanes;
  using Unit = Vector<Scalar, kLanes>;
  static constexpr int kAlignment = sizeof(Unit);

  static OX_INLINE Pack<Unit, kUnits> load(const T* from) {
    from = opaque(from);
    Pack<Unit, kUnits> values;
    OX_UNROLL
    for (int i = 0; i < kUnits; ++i) values.at[i] = Codec<T, kLanes>::load(from + i * kLanes);
    return values;
  }

  static OX_INLINE void store(T* to, const Pack<Unit, kUnits>& values) {
    to = opaque(to);
    OX_UNROLL
    for (int i = 0; i < kUnits; ++i) Codec<T, kLanes>::store(to + i * kLanes, values.at[i]);
  }
};

// Calls `body` with the widest tile that fits in a row. Eight vectors leave registers to spare.
template <int Bytes = 8 * kVectorBytes, class Body>
void with_tile(Dtype dtype, int64_t width, Body body) {
  if constexpr (Bytes > 4) {
    const int64_t row_bytes = width * (dtype == Dtype::kFloat64 ? 8 : 4);
    constexpr int kNarrower = Bytes > 256 ? 256 : Bytes > 64 ? 64 : Bytes > 16 ? 16 : 4;
    if (row_bytes < Bytes) return with_tile<kNarrower>(dtype, width, body);
  }
  with_float_type(dtype, [&](auto stored) { body(Tile<decltype(stored), Bytes>{}); });
}

}  // namespace ox::cpu::OX_ISA
