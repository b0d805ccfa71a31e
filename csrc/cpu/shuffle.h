// Moves between the lanes of SIMD vectors.
#pragma once

#include <utility>

#include "cpu/simd.h"

namespace ox::cpu::OX_ISA {

template <int Half, int Group, class V, int... I>
OX_INLINE V zip(V a, V b, std::integer_sequence<int, I...>) {
  constexpr int N = sizeof...(I);
#define OX_ZIPPED (I / Group * Group + Half * Group / 2 + I % Group / 2 + I % 2 * N)
#ifdef __clang__
  return __builtin_shufflevector(a, b, OX_ZIPPED...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){OX_ZIPPED...});
#endif
#undef OX_ZIPPED
}

// Interleaves the first or second halves of `a` and `b`, in each group of lanes. Groups of 16 bytes
// take one instruction.
template <int Half, int Group, class V>
OX_INLINE V zip(V a, V b) {
  return zip<Half, Group>(a, b, std::make_integer_sequence<int, sizeof(V) / sizeof(a[0])>{});
}

// Transposes an N by N block.
template <int N, class T>
OX_INLINE void transpose(T* to, int64_t to_stride, const T* from, int64_t from_stride) {
  Vector<T, N> rows[N], zipped[N];
  OX_UNROLL
  for (int i = 0; i < N; ++i) rows[i] = read<Vector<T, N>>(from + i * from_stride);
  OX_UNROLL
  for (int step = 0; step < __builtin_ctz(N); ++step) {
    OX_UNROLL
    for (int i = 0; i < N / 2; ++i) {
      zipped[2 * i] = zip<0, N>(rows[i], rows[i + N / 2]);
      zipped[2 * i + 1] = zip<1, N>(rows[i], rows[i + N / 2]);
    }
    OX_UNROLL
    for (int i = 0; i < N; ++i) rows[i] = zipped[i];
  }
  OX_UNROLL
  for (int i = 0; i < N; ++i) write(to + i * to_stride, rows[i]);
}

// Lane i is the sum of the lanes of `values[i]`. Count is a power of two, and at most N.
template <int Count, class T, int N, int Left = Count>
OX_INLINE Vector<T, Count> sums_of_lanes(Vector<T, N>* values) {
  if constexpr (Left == 1) {
    return folded<Count, T, N>(values[0]);
  } else {
    constexpr int kGroup = Count * sizeof(T) < 16 ? 16 / sizeof(T) : Count;
    OX_UNROLL
    for (int i = 0; i < Left / 2; ++i) {
      values[i] = zip<0, kGroup>(values[i], values[i + Left / 2]) +
                  zip<1, kGroup>(values[i], values[i + Left / 2]);
    }
    return sums_of_lanes<Count, T, N, Left / 2>(values);
  }
}

}  // namespace ox::cpu::OX_ISA
