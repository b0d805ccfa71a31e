#pragma once

#include <cuda_runtime.h>

#include "common/portable.h"

namespace ox::cuda {

// See common/activations.h.
struct Math {
  template <class S>
  static OX_INLINE S exp(S x) {
    return ::exp(x);
  }
  template <class S>
  static OX_INLINE S expm1(S x) {
    return ::expm1(x);
  }
  template <class S>
  static OX_INLINE S erfc(S x) {
    return ::erfc(x);
  }
};

}  // namespace ox::cuda
