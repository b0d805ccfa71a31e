#pragma once

#include <cstdint>
#include <type_traits>

#include "common/portable.h"

namespace ox {

enum class Dtype { kFloat32, kFloat64, kFloat16, kBFloat16, kInt32, kInt64, kOther };

OX_INLINE int64_t size_of(Dtype dtype) {
  if (dtype == Dtype::kFloat64 || dtype == Dtype::kInt64) return 8;
  return dtype == Dtype::kFloat32 || dtype == Dtype::kInt32 ? 4 : 2;
}

struct Float16 {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

// Sums, edge weights and their gradients are held in this type.
template <class T>
using Accumulator = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Calls `body` with a value of the storage type. The bindings admit floating types only.
template <class Body>
void with_float_type(Dtype dtype, Body body) {
  switch (dtype) {
    case Dtype::kFloat64: return body(double{});
    case Dtype::kFloat16: return body(Float16{});
    case Dtype::kBFloat16: return body(BFloat16{});
    default: return body(float{});
  }
}

}  // namespace ox
