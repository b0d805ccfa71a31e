// Arithmetic on the rows of a tree layer, which are narrow enough to stay in registers.
#pragma once

#include <utility>

#include "common/tree_layer.h"
#include "cpu/exp.h"

namespace ox::cpu::OX_ISA::tree {

template <class T>
struct Row {
  static constexpr int kLanes = kVectorBytes / sizeof(T), kUnits = kTreeWidth / kLanes;
  using V = Vector<T, kLanes>;
  V units[kUnits];

  // Calls `function` on each vector of the rows.
  template <class Function, class... Rows>
  static OX_INLINE Row map(const Function& function, const Rows&... rows) {
    Row result;
    OX_UNROLL
    for (int i = 0; i < kUnits; ++i) result.units[i] = function(rows.units[i]...);
    return result;
  }

  static OX_INLINE Row of(const Matrix& matrix, Index row) {
    Row result;
    OX_UNROLL
    for (int i = 0; i < kUnits; ++i) result.units[i] = read<V>(matrix.row<T>(row) + i * kLanes);
    return result;
  }

  OX_INLINE void store(const Matrix& matrix, Index row) const {
    OX_UNROLL
    for (int i = 0; i < kUnits; ++i) write(matrix.row<T>(row) + i * kLanes, units[i]);
  }

  OX_INLINE T operator[](int channel) const { return units[channel / kLanes][channel % kLanes]; }

#define OX_ROW_OPERATOR(op)                                      \
  friend OX_INLINE Row operator op(const Row& a, const Row& b) { \
    return map([](V x, V y) { return x op y; }, a, b);           \
  }                                                              \
  friend OX_INLINE Row operator op(T a, const Row& b) {          \
    return map([a](V y) { return a op y; }, b);                  \
  }
  OX_ROW_OPERATOR(+)
  OX_ROW_OPERATOR(-)
  OX_ROW_OPERATOR(*)
  OX_ROW_OPERATOR(/)
#undef OX_ROW_OPERATOR

  OX_INLINE void operator+=(const Row& other) { *this = *this + other; }
};

// `otherwise` where `sign` is at most zero, and elsewhere `value`. So a NaN passes.
template <class T>
OX_INLINE Row<T> if_positive(const Row<T>& sign, const Row<T>& value,
                             const Row<T>& otherwise = {}) {
  return Row<T>::map([](auto s, auto a, auto b) { return s <= 0 ? b : a; }, sign, value, otherwise);
}

template <class T>
OX_INLINE Row<T> larger(const Row<T>& a, const Row<T>& b) {
  return Row<T>::map([](auto x, auto y) { return x < y ? y : x; }, a, b);
}

// For values up to zero.
template <class T>
OX_INLINE Row<T> exp(const Row<T>& x) {
  return Row<T>::map(Exp{}, x);
}

template <class T>
OX_INLINE Row<T> sigmoid(const Row<T>& x) {
  const Row<T> small = exp(if_positive(x, 0 - x, x));
  return if_positive(x, 1 + Row<T>{}, small) / (1 + small);
}

template <int Distance, class V, int... I>
OX_INLINE V swap_lanes(V value, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return __builtin_shufflevector(value, value, (I ^ Distance)...);
#else
  return __builtin_shuffle(value, decltype(value < value){(I ^ Distance)...});
#endif
}

// Gives each channel the sum of its run of `Run` channels.
template <int Run, class T>
OX_INLINE Row<T> run_sums(const Row<T>& x) {
  constexpr int kHalf = Run / 2, kLanes = Row<T>::kLanes;
  if constexpr (Run == 1) {
    return x;
  } else {
    Row<T> other;
    OX_UNROLL
    for (int i = 0; i < Row<T>::kUnits; ++i) {
      if constexpr (kHalf >= kLanes) {
        other.units[i] = x.units[i ^ (kHalf / kLanes)];
      } else {
        other.units[i] = swap_lanes<kHalf>(x.units[i], std::make_integer_sequence<int, kLanes>{});
      }
    }
    return run_sums<kHalf>(x + other);
  }
}

template <class T>
OX_INLINE Row<T> head_sums(const Row<T>& x) {
  return run_sums<kTreeWidth / kTreeHeads>(x);
}

template <class T>
OX_INLINE Row<T> mean_of(const Row<T>& x) {
  return T{1} / kTreeWidth * run_sums<kTreeWidth>(x);
}

// out[i] is the sum over k < depth of left[i * Stride + k * Step] * right[k]. With strides that are
// constants, this is faster than the general product of small_product.h.
template <int Stride, int Step, class T>
__attribute__((noinline)) void product(Row<T>* out, T* left, Row<T>* right, int rows, int depth,
                                       bool adds) {
  constexpr int kRows = kVectorBytes == 64 ? 8 : 4, kUnits = 2;  // Half of the registers sum.
  for (int first = 0; first < rows; first += kRows, out += kRows, left += kRows * Stride) {
    for (int at = 0; at < Row<T>::kUnits; at += kUnits) {
      typename Row<T>::V sums[kRows][kUnits] = {};
      for (int k = 0; k < depth; ++k) {
        OX_UNROLL
        for (int n = 0; n < kRows * kUnits; ++n) {
          const int i = n / kUnits, unit = n % kUnits;
          sums[i][unit] += left[i * Stride + k * Step] * right[k].units[at + unit];
        }
      }
      OX_UNROLL
      for (int n = 0; n < kRows * kUnits; ++n) {
        auto& to = out[n / kUnits].units[at + n % kUnits];
        to = adds ? to + sums[n / kUnits][n % kUnits] : sums[n / kUnits][n % kUnits];
      }
    }
  }
}

// out[i] = left[i] times the square matrix `right`. Both have room for a multiple of 8 rows.
template <class T>
void times(Row<T>* out, Row<T>* left, Row<T>* right, int rows, bool adds = false) {
  for (int i = rows; i % 8 != 0; ++i) left[i] = {};
  product<kTreeWidth, 1>(out, reinterpret_cast<T*>(left), right, rows, kTreeWidth, adds);
}

// Adds the gradient of a linear map, given its inputs `x` and its outputs' gradients.
template <class T>
void add_map_gradient(Row<T>* sums, Row<T>* grad, Row<T>* x, int rows) {
  product<1, kTreeWidth>(sums, reinterpret_cast<T*>(grad), x, kTreeWidth, rows, true);
}

}  // namespace ox::cpu::OX_ISA::tree
