// The product of two matrices that fit the first-level cache.
#pragma once

#include "cpu/heads.h"

namespace ox::cpu::OX_ISA {

// The result must have room for a multiple of this many rows.
constexpr int kProductRows = 8;

// out[i][c] = sum over k < depth of left.row(i)[k * step] * right[k][c]. The width is a multiple of
// kHeadMultiple.
struct SmallProduct {
  Matrix out, left;
  int64_t step;
  Matrix right;
  Index rows;
  int64_t depth, width;
  bool adds;  // to what `out` holds
};

template <class T, int Units, int L>
OX_INLINE void multiply_columns(const SmallProduct& product, int64_t at) {
  constexpr int kRows = Units == 1 ? kProductRows : kProductRows / 2;
  for (Index first = 0; first < product.rows; first += kRows) {
    const T* left[kRows];
    OX_UNROLL
    for (int i = 0; i < kRows; ++i) left[i] = product.left.row<T>(min(first + i, product.rows - 1));
    Vector<T, L> sums[kRows][Units] = {};
    const T* right = product.right.row<T>(0) + at;
    for (int64_t k = 0; k < product.depth; ++k, right += product.right.stride) {
      OX_UNROLL
      for (int i = 0; i < kRows; ++i) {
        OX_UNROLL
        for (int unit = 0; unit < Units; ++unit)
          sums[i][unit] += left[i][k * product.step] * load<L>(right + unit * L);
      }
    }
    OX_UNROLL
    for (int i = 0; i < kRows; ++i) {
      OX_UNROLL
      for (int unit = 0; unit < Units; ++unit) {
        T* const to = product.out.row<T>(first + i) + at + unit * L;
        write(to, product.adds ? load<L>(to) + sums[i][unit] : sums[i][unit]);
      }
    }
  }
}

template <class T>
__attribute__((noinline)) void multiply(const SmallProduct product) {
  constexpr int L = kWide<T>, kUnits = kVectorBytes == 64 ? 4 : 2;  // Half of the registers sum.
  int64_t at = 0;
  for (; at + kUnits * L <= product.width; at += kUnits * L)
    multiply_columns<T, kUnits, L>(product, at);
  for (; at + L <= product.width; at += L) multiply_columns<T, 1, L>(product, at);
  if constexpr (L > kHeadMultiple) {
    if (at < product.width) multiply_columns<T, 1, kHeadMultiple>(product, at);
  }
}

}  // namespace ox::cpu::OX_ISA
